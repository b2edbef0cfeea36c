"""First come, first served, and woken by the release."""

import subprocess
import sys
from time import monotonic

import pytest

from celery_redislock.timing.lease import Lease
from celery_redislock.values.options import LockOptions
from testbed import wait_until
from tests.locks.helpers import (
    SAFE_LEASE,
    bid_and_die,
    in_thread,
    is_free,
    keep_places_for,
    snapshot,
    take_turn,
    wait_for_waiters,
)

LONG_LEASE = 600


@pytest.fixture
def no_heartbeat(monkeypatch):
    """With long leases, a waiter that nothing wakes does not ask again before the test is over."""
    keep_places_for(LONG_LEASE, monkeypatch.setattr)


def test_waiters_enter_in_the_order_of_arrival(locks, new_locks):
    processes, waiters = [new_locks(), new_locks()], []
    with locks.lock("a"):
        for index in range(6):
            waiters.append(in_thread(take_turn, processes[index % 2], "a"))
            wait_for_waiters(locks, "a", index + 1)
    latecomer = take_turn(locks, "a")
    tokens = [waiter.result(60) for waiter in waiters] + [latecomer]
    assert tokens == sorted(tokens)


def test_a_waiter_that_gives_up_leaves_the_line(locks, rival):
    with locks.lock("a"):
        assert not rival.lock("a").acquire(timeout=0.05)
    assert is_free(locks, "a")


def test_the_next_waiter_watches_another_clients_lock_once_the_first_gives_up(
    deployment, locks, rival, no_heartbeat
):
    store = locks.keeper.store
    keys = store.keys("a")
    for client in deployment.clients:
        client.set(keys[0], "another", px=60_000)
    first = Lease("a", keys, LockOptions(lease=LONG_LEASE), b"{}")
    first.channel = store.layout.root + b"wake:nobody"
    first.begin(monotonic())
    store.acquire(first)
    waiter = in_thread(lambda: take_turn(rival, "a", lease=LONG_LEASE))
    wait_for_waiters(locks, "a", 2)
    assert not locks.lock("a").acquire(timeout=0.5)
    store.release(first)
    for client in deployment.clients:
        client.delete(keys[0])
    assert waiter.result(10)


def test_a_dead_waiter_delays_the_rest_only_for_its_lease(locks, rival):
    with locks.lock("a"):
        assert bid_and_die(rival, "a", lease=1, wait=True).status == "held"
        waiter = in_thread(take_turn, rival, "a")
    assert waiter.result(30)


@pytest.mark.parametrize(("lease", "kept"), [(8, 8), (LONG_LEASE, 15)])
def test_a_place_is_kept_for_a_lease_and_at_most_15_seconds(deployment, locks, rival, lease, kept):
    patience = locks.keeper.store.keys("a")[0] + b":patience"
    with locks.lock("a"):
        answer = bid_and_die(rival, "a", lease=lease, wait=True)
        left = max(client.pttl(patience) for client in deployment.clients)
    assert answer.number <= kept * 1000 / 3 < left <= kept * 1000


def test_nobody_passes_a_waiter_that_is_slow_to_wake(locks, rival):
    with locks.lock("a"):
        bid_and_die(rival, "a", lease=15, wait=True)
    assert not is_free(locks, "a")


@pytest.mark.slow
def test_a_live_waiter_keeps_its_place_behind_a_long_holder(locks, rival):
    with locks.lock("a"):
        patient = in_thread(lambda: take_turn(rival, "a", lease=SAFE_LEASE))
        wait_for_waiters(locks, "a", 1)
        later = in_thread(take_turn, rival, "a")
        assert not rival.lock("a").acquire(timeout=SAFE_LEASE + 0.3)
    assert patient.result(30) < later.result(30)


def test_a_waiter_is_woken_and_does_not_poll(locks, rival, monkeypatch, no_heartbeat):
    store, bids = rival.keeper.store, []
    acquire = store.acquire
    monkeypatch.setattr(store, "acquire", lambda bid: bids.append(bid) or acquire(bid))

    def is_quiet():
        before = len(bids)
        assert not in_thread(lambda: locks.lock("a").acquire(timeout=0.5)).result(30)
        return len(bids) == before

    with locks.lock("a", lease=LONG_LEASE):
        waiter = in_thread(lambda: take_turn(rival, "a", lease=LONG_LEASE))
        wait_for_waiters(locks, "a", 1)
        wait_until(is_quiet, message="the waiter to subscribe, and to stop asking")
    assert waiter.result(10)


CROWD = """
import sys
kind, url, prefix, count = sys.argv[1:]
if kind == "gevent":
    from gevent import monkey
    monkey.patch_all()
if kind == "eventlet":
    import eventlet
    eventlet.monkey_patch()
import threading, time
from celery_redislock import Locks
from celery_redislock.storage import cluster, fanout, server
from tests.locks.helpers import keep_places_for

# On a busy machine, the crowd's own requests take longer than a bid or a place in line is given.
cluster.DEFAULT_TIMEOUT = fanout.DEFAULT_TIMEOUT = server.DEFAULT_TIMEOUT = fanout._PATIENCE = 60
keep_places_for(60)

locks, turns = Locks(url, prefix=prefix), []

def take_turn():
    with locks.lock("a", lease=60, max_wait=300) as lock:
        turns.append(lock.token)
        time.sleep(0)
        turns.append(lock.token)

with locks.lock("renewed", lease=10):
    unrenewed_end = time.monotonic() + 10
    waiters = [threading.Thread(target=take_turn) for _ in range(int(count))]
    for waiter in waiters:
        waiter.start()
    for waiter in waiters:
        waiter.join()
    time.sleep(max(unrenewed_end - time.monotonic(), 0))
assert turns[::2] == turns[1::2] == sorted(set(turns))
print(len(turns) // 2)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("deployment", "kind", "count"),
    [
        ("server", "threads", 1000),
        ("cluster", "gevent", 1000),
        ("sentinel", "gevent", 1000),
        ("quorum", "threads", 1000),
        ("quorum", "gevent", 50),
        ("quorum", "eventlet", 50),
    ],
    indirect=["deployment"],
)
def test_a_crowd_of_waiters_shares_a_few_connections(deployment, locks, label, kind, count):
    def connections():
        return [s.client.info("clients")["connected_clients"] for s in deployment.servers]

    command = [sys.executable, "-c", CROWD, kind, deployment.url, label, str(count)]
    with locks.lock("a"):
        before = connections()
        crowd = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        try:
            wait_until(
                lambda: crowd.poll() is not None or snapshot(locks, "a").waiters == count, 150
            )
            assert max(now - then for now, then in zip(connections(), before, strict=True)) < 50
        except BaseException:
            crowd.kill()
            raise
    assert crowd.communicate(timeout=200)[0].strip() == str(count)
