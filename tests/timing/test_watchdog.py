"""The watchdog, ticked by hand. Leases are 100 s, so times read as percentages."""

import math
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_redislock import LockLost
from celery_redislock.timing.lease import Lease
from celery_redislock.values.options import LockOptions

KEY = "redislock:{a}"


@pytest.fixture
def watchdog(clock, locks):
    return locks.keeper.watchdog


def held(locks, name="a", **options):
    lock = locks.lock(name, **options)
    assert lock.acquire(blocking=False)
    return lock


def lease_of(lock):
    return lock._lease()


def test_a_lease_is_renewed_within_each_third(locks, clock, watchdog, redis_client):
    lock = held(locks)
    for _ in range(10):
        due = watchdog.renew_due()
        assert clock.now + 20 < due <= clock.now + 100 / 3
        clock.now = due
        redis_client.pexpire(KEY, 70_000)
        watchdog.renew_due()
        assert redis_client.pttl(KEY) > 90_000
        assert clock.now + 80 < watchdog.expire_due() < clock.now + 100
    lock.release()
    assert watchdog.renew_due() == watchdog.expire_due() == math.inf


def test_leases_that_are_due_together_cost_one_round_trip(locks, clock, watchdog, proxy):
    held(locks)
    clock.set(31)
    watchdog.renew_due()  # Connects, and loads the script.
    many = [held(locks, f"lock{number}") for number in range(10)]
    clock.set(62)
    before = proxy.round_trips
    watchdog.renew_due()
    assert proxy.round_trips == before + 1
    clock.set(140)
    assert all(lock.held for lock in many)


@pytest.mark.parametrize("successor", [None, b"another"])
def test_a_renewal_finds_the_key_gone_and_leaves_it(
    locks, clock, watchdog, redis_client, successor
):
    lock = held(locks)
    redis_client.delete(KEY)
    if successor:
        redis_client.set(KEY, successor, px=50_000)
    clock.set(31)
    assert watchdog.renew_due() == math.inf
    assert not lock.held
    with pytest.raises(LockLost, match="deleted"):
        lock.release()
    assert redis_client.get(KEY) == successor
    assert redis_client.pttl(KEY) <= 50_000


def test_without_renewal_the_holder_gives_up_before_redis_would(locks, clock, watchdog, proxy):
    lock, told = held(locks), []
    lease_of(lock).on_lost = lambda: told.append(clock.now - clock.start)
    proxy.cut()
    while not told:
        clock.now = min(watchdog.renew_due(), watchdog.expire_due())
        watchdog.expire_due()
    assert 80 < told[0] < 95
    with pytest.raises(LockLost, match="could not be renewed"):
        lock.check()


@pytest.mark.parametrize("start", range(0, 35, 4))
def test_an_outage_of_half_the_lease_costs_nothing(locks, clock, watchdog, proxy, start):
    lock = held(locks)
    while (elapsed := clock.now - clock.start) < 200:
        proxy.cut() if start <= elapsed < start + 50 else proxy.heal()
        clock.now = min(watchdog.renew_due(), watchdog.expire_due())
    lock.release()


def test_the_deadline_counts_from_before_the_request(locks, clock, watchdog, monkeypatch):
    held(locks)
    watchdog.renew_due()
    renew = watchdog._store.renew

    def slow_renew(*args):
        clock.now += 40
        return renew(*args)

    monkeypatch.setattr(watchdog._store, "renew", slow_renew)
    clock.set(30)
    watchdog.renew_due()
    assert 100 < watchdog.expire_due() - clock.start < 130


def test_max_hold_cuts_the_last_renewal_short(locks, clock, watchdog, redis_client):
    lock = held(locks, max_hold=110)
    clock.set(60)
    watchdog.renew_due()
    assert 50_000 < redis_client.pttl(KEY) <= 60_001
    clock.now = watchdog.expire_due()
    assert clock.now == pytest.approx(clock.start + 110)
    with pytest.raises(LockLost, match="max_hold=110"):
        lock.check()


def test_a_fixed_lease_is_never_renewed(locks, clock, watchdog):
    lock = held(locks, renew=False)
    assert watchdog.renew_due() == math.inf
    clock.now = watchdog.expire_due()
    with pytest.raises(LockLost, match="fixed lease"):
        lock.check()


def test_the_lock_of_a_thread_that_has_ended_is_released(locks, clock, watchdog, redis_client):
    thread = threading.Thread(target=held, args=[locks])
    thread.start()
    thread.join()
    assert redis_client.exists(KEY)
    clock.set(31)
    assert watchdog.renew_due() == math.inf
    assert not redis_client.exists(KEY)


def test_a_lease_that_ended_without_being_forgotten_is_not_renewed(locks, clock, watchdog):
    lease_of(held(locks)).ended = True
    clock.set(31)
    assert watchdog.renew_due() == math.inf


def test_a_failed_release_is_repeated_until_the_key_would_have_expired(
    locks, clock, watchdog, proxy, redis_client
):
    first, second = held(locks), held(locks, "b", lease=500)
    proxy.cut()
    first.release()
    second.release()
    assert watchdog.renew_due() < clock.now + 1
    clock.set(200)
    proxy.heal()
    assert watchdog.renew_due() == math.inf
    assert redis_client.keys("redislock:{*}") == [KEY.encode()]


@given(
    length=st.floats(0.1, 1e5),
    max_hold=st.none() | st.floats(0.1, 1e5),
    share=st.floats(0, 1),
)
def test_a_deadline_always_comes_before_the_expiry_that_is_asked_for(length, max_hold, share):
    lease = Lease("a", (b"a", b""), LockOptions(length, max_hold=max_hold), b"")
    lease.begin(0)
    now = share * (max_hold or 1e6)
    deadline = lease.ask_for(now)
    assert deadline < now + int(lease.ttl) / 1000
    assert deadline <= (max_hold or math.inf)
    assert int(lease.ttl) <= math.ceil(length * 1000) + 1
