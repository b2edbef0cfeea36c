"""One holder at a time, with a token and a lease."""

import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from celery_redislock import LockError, LockHeld, LockLost
from testbed import wait_until
from tests.locks.helpers import (
    SAFE_LEASE,
    bid_and_die,
    in_thread,
    is_free,
    once_granted,
    snapshot,
    take_turn,
)


def test_a_holder_excludes_others_from_that_name_only(locks, rival):
    with locks.lock("a") as lock:
        assert lock.held
        assert not is_free(rival, "a")
        assert is_free(rival, "b")
        with pytest.raises(LockHeld) as refusal, rival.lock("a", max_wait=0.05):
            pass
        assert refusal.value.name == "a"
    assert not lock.held
    assert is_free(rival, "a")


def test_an_exception_releases(locks, rival):
    with pytest.raises(KeyError), locks.lock("a"):
        raise KeyError
    assert is_free(rival, "a")


def test_contenders_never_overlap_and_tokens_rise(new_locks):
    turns = []

    def contend(locks):
        for _ in range(15):
            with locks.lock("a", max_wait=60) as lock:
                turns.append(lock.token)
                time.sleep(0.0005)
                turns.append(lock.token)

    for contender in [in_thread(contend, new_locks()) for _ in range(5)]:
        contender.result(100)
    assert turns[::2] == turns[1::2] == sorted(set(turns))
    assert len(turns) == 150


def test_only_the_holder_can_release(locks, rival):
    with locks.lock("a") as lock:
        with pytest.raises(LockError, match="not held"):
            rival.lock("a").release()
        with pytest.raises(LockError, match="not held"):
            in_thread(lock.release).result(30)
        assert not is_free(rival, "a")


def test_a_former_holder_cannot_release_its_successor(deployment, locks, rival, label):
    former = locks.lock("a")
    assert former.acquire()
    deployment.wait_for_key(f"{label}:{{a}}")
    for client in deployment.clients:
        assert client.delete(f"{label}:{{a}}")
    with rival.lock("a") as successor:
        assert successor.token > former.token
        with pytest.raises(LockLost):
            former.release()
        assert not is_free(locks, "a")


def test_a_fixed_lease_is_distrusted_before_it_passes_on(locks, rival):
    lock = locks.lock("a", lease=0.5, renew=False)
    once_granted(lock.acquire)
    assert take_turn(rival, "a") > lock.token
    assert not lock.held
    with pytest.raises(LockLost, match="fixed lease"):
        lock.check()
    with pytest.raises(LockLost):
        lock.release()


def test_a_renewed_lease_outlasts_its_length(locks, rival):
    with locks.lock("a", lease=SAFE_LEASE) as lock:
        assert not rival.lock("a").acquire(timeout=SAFE_LEASE + 0.2)
        lock.check()


def test_a_deleted_key_is_noticed_at_the_next_renewal(deployment, locks, label):
    lock = locks.lock("a", lease=SAFE_LEASE)
    assert lock.acquire()

    def is_noticed():
        # Each time, because a quorum's holder takes back a server that alone has lost the key.
        for client in deployment.clients:
            client.delete(f"{label}:{{a}}")
        return not lock.held

    wait_until(is_noticed)
    with pytest.raises(LockLost, match="deleted"):
        lock.release()


def test_a_dead_holder_frees_the_lock_within_its_lease(locks):
    token = bid_and_die(locks, "a", lease=0.3)
    assert take_turn(locks, "a") > token


def test_an_operator_sees_and_stops_the_holder(locks, rival):
    store = rival.keeper.store
    lock = locks.lock("a", lease=SAFE_LEASE)
    assert lock.acquire()

    def tokens():
        views = store.inspect_many([store.keys("a"), store.keys("b")])
        return [[holder.token for holder in view.holders] for view in views]

    # A quorum's slowest server may learn the token, and the release, after the others.
    wait_until(lambda: tokens() == [[lock.token], []])
    assert len(store.stop(store.keys("a"), [snapshot(rival, "a").holders[0].owner])) == 1
    wait_until(lambda: not lock.held)
    with pytest.raises(LockLost, match="operator"):
        lock.release()
    wait_until(lambda: tokens() == [[], []], SAFE_LEASE / 2, "the release, not the expiry")


def test_a_plain_set_nx_excludes_and_is_excluded(deployment, locks, label):
    key = f"{label}:{{order:42}}"
    with locks.lock("order:42"):
        deployment.wait_for_key(key)
        assert not any(client.set(key, "go", nx=True, px=60_000) for client in deployment.clients)
    for client in deployment.clients:
        wait_until(lambda client=client: client.set(key, "go", nx=True, px=60_000))
    assert not is_free(locks, "order:42")
    waiter = in_thread(take_turn, locks, "order:42")
    wait_until(lambda: snapshot(locks, "order:42").waiters)
    assert [client.get(key) for client in deployment.clients] == [b"go"] * len(deployment.clients)
    for client in deployment.clients:
        client.delete(key)
    assert waiter.result(30)


names = st.text(st.sampled_from("{}\\:*a \n\0é\ud800") | st.characters(), min_size=1, max_size=6)


@settings(max_examples=25)
@given(names, names)
@example("}", "\\}")
@example("{}", "{")
@example("a", "a}:line")
@example("a", "A")
@example("x" * 5000, "x" * 5001)
def test_any_characters_make_a_name_of_their_own(locks, rival, name, other):
    with locks.lock(name):
        assert not is_free(rival, name)
        assert is_free(rival, other) == (other != name)
    assert is_free(rival, name)


def test_only_keys_that_expire_are_left(deployment, locks, rival, label):
    with locks.lock("a"):
        assert not rival.lock("a").acquire(timeout=0.05)
    for client in deployment.clients:

        def keys(client=client):
            return list(client.scan_iter(f"{label}:*", count=10_000))

        wait_until(lambda keys=keys: all(key.endswith(b":token") for key in keys()), 10)
        assert all(client.pttl(key) > 0 for key in keys())
