"""Waiters and holders for the lock tests."""

import threading
from concurrent.futures import Future
from time import monotonic

from celery_redislock.timing.lease import Lease
from celery_redislock.values.options import LockOptions
from testbed import wait_until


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
    return store.acquire(bid)
