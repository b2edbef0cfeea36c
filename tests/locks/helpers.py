"""Waiters and holders for the lock tests."""

import hashlib
import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

from celery_redislock import LockUnavailable
from celery_redislock.storage.quorum import UNDO
from celery_redislock.storage.store import ACQUIRE
from celery_redislock.timing.lease import Lease
from celery_redislock.values.options import LockOptions
from testbed import wait_until
from tests.support.stalls import STALL

#: A short lease that a stall cannot cost, even where a grant has a third of it to reach a replica.
SAFE_LEASE = 3 * STALL + 0.5


def hear_every_server(monkeypatch):
    """A quorum no longer takes a stalled server for hung, where its answer would count."""
    monkeypatch.setattr("celery_redislock.storage.fanout._PATIENCE", 30)


def hear_every_replica(monkeypatch):
    monkeypatch.setattr("celery_redislock.storage.replicated._LONGEST_WAIT_MS", 30_000)


def keep_places_for(seconds, setattr=setattr):
    """A waiter's place in line lasts that long, and it asks again only every third of that."""
    for script in (ACQUIRE, UNDO):
        source, count = re.subn(rb"(LONGEST_PATIENCE =) \d+", rb"\1 %d000" % seconds, script.source)
        assert count == 1
        setattr(script, "source", source)
        setattr(script, "sha", hashlib.sha1(source).hexdigest().encode())


def once_granted(bid):
    """The result of `bid()`, whose lease is so brief that after a stall it is rightly refused."""

    def attempt():
        with suppress(LockUnavailable):
            return bid()

    return wait_until(attempt, message="a grant within its lease")


def wait_for_renewal(server, key):
    before = server.client.pexpiretime(key)
    assert before > 0
    wait_until(lambda: server.client.pexpiretime(key) > before, message=f"a renewal at {server}")


def in_thread(function, *args):
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def is_free(locks, name, **options):
    lock = locks.lock(name, **options)
    if taken := lock.acquire(blocking=False):
        lock.release()
    return taken


def snapshot(locks, name):
    store = locks.keeper.store
    return store.inspect(store.keys(name))


def wait_for_waiters(locks, name, count):
    wait_until(lambda: snapshot(locks, name).waiters == count, 60, f"{count} waiters")


def take_turn(locks, name, **options):
    """Waits for the lock, gives it back, and returns the token."""
    with locks.lock(name, max_wait=60, **options) as lock:
        return lock.token


def bid_and_die(locks, name, *, lease, limit=1, wait=False):
    """Leaves in Redis what a process does that is killed after its first request."""
    store = locks.keeper.store
    bid = Lease(name, store.keys(name), LockOptions(lease=lease, limit=limit), b"{}")
    bid.channel = store.layout.root + b"wake:nobody" if wait else b""
    bid.begin(monotonic())
    return once_granted(lambda: store.acquire(bid))
