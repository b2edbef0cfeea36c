"""Real processes that are killed while they wait or hold a permit."""

import sys

import pytest

from testbed import Process
from tests.locks.helpers import (
    SAFE_LEASE,
    in_thread,
    is_free,
    snapshot,
    take_turn,
    wait_for_waiters,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("deployment", ["server", "cluster", "quorum"], indirect=True),
]

HOLD = f"""
import sys, time
from celery_redislock import Locks

url, prefix, limit = sys.argv[1:]
Locks(url, prefix=prefix).lock("a", lease={SAFE_LEASE}, limit=limit).acquire()
print("holding")
time.sleep(600)
"""


def victim(deployment, label, limit=1):
    return Process([sys.executable, "-c", HOLD, deployment.url, label, str(limit)])


def test_a_killed_waiter_leaves_the_line_to_those_behind_it(deployment, locks, rival, label):
    with locks.lock("a"), victim(deployment, label) as waiter:
        wait_for_waiters(locks, "a", 1)
        behind = in_thread(take_turn, rival, "a")
        wait_for_waiters(locks, "a", 2)
        waiter.kill()
    assert behind.result(30)
    assert is_free(locks, "a")


def test_a_killed_holder_returns_its_permit_and_no_other(deployment, locks, rival, label):
    limit = 1 if deployment.kind == "quorum" else 2
    others = [locks.lock("a", limit=limit) for _ in range(limit - 1)]
    assert all(lock.acquire() for lock in others)
    with victim(deployment, label, limit) as holder:
        holder.wait_for_log("holding", 60)
        assert not rival.lock("a", limit=limit).acquire(timeout=SAFE_LEASE + 0.2)
        holder.kill()
    seen = snapshot(locks, "a")
    assert min(holder.expires for holder in seen.holders) <= seen.now + SAFE_LEASE
    assert take_turn(rival, "a", limit=limit) > max(holder.token for holder in seen.holders)
    for lock in others:
        lock.release()
