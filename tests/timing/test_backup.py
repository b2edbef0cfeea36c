"""The prefork parent's side, ticked by hand, with a real process standing in for the child."""

import os
import subprocess
import tempfile
from unittest import mock

import pytest

from celery_redislock.timing.backup import Backup, Notes
from testbed import wait_until
from tests.support.processes import is_dead

KEY = "redislock:{a}"


@pytest.fixture
def child():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def backup(clock, locks, child):
    """This process takes the locks, and notes them under the child's pid."""
    backup = Backup(locks.keeper.store)
    with mock.patch.object(os, "getpid", return_value=child.pid):
        locks.keeper.notes = Notes(backup.to_parent)
    return backup


@pytest.fixture
def lock(backup, locks):
    lock = locks.lock("a")
    assert lock.acquire()
    return lock


def kill(child):
    child.kill()
    wait_until(lambda: is_dead(child.pid))


def renews(backup, redis_client):
    redis_client.pexpire(KEY, 50_000)
    backup.tick()
    return redis_client.pttl(KEY) > 50_000


def test_the_parents_renewals_move_the_childs_deadline(backup, lock, clock, redis_client):
    assert not renews(backup, redis_client)
    for seconds in range(31, 310, 31):
        clock.set(seconds)
        assert renews(backup, redis_client)
    assert lock.held
    clock.now += 95
    assert not lock.held


def test_a_dead_child_is_released_and_its_status_left_to_the_pool(
    backup, lock, child, redis_client
):
    backup.tick()
    assert redis_client.exists(KEY)
    kill(child)
    backup.tick()
    assert not redis_client.exists(KEY)
    assert child.wait() == -9


def test_a_dead_childs_successor_is_left_alone(backup, lock, child, redis_client):
    redis_client.set(KEY, "another")
    kill(child)
    backup.tick()
    assert redis_client.get(KEY) == b"another"


def test_a_dead_child_stays_dead_when_its_pid_is_used_again(
    backup, lock, child, proxy, redis_client, monkeypatch
):
    kill(child)
    proxy.cut()
    backup.tick()
    proxy.heal()
    monkeypatch.setattr(os, "waitid", lambda *_: None)
    backup.tick()
    assert not redis_client.exists(KEY)


@pytest.mark.parametrize("how", ["lose", "abandon"])
def test_the_parent_stops_when_the_child_has_given_up(
    backup, lock, locks, clock, redis_client, how
):
    getattr(locks.keeper.watchdog, how)(lock._lease(), *(["a reason"] if how == "lose" else []))
    clock.set(31)
    assert not renews(backup, redis_client)


def test_a_forked_process_cannot_dismiss_the_parent(backup, lock, locks, clock, redis_client):
    lease = lock._lease()
    if (pid := os.fork()) == 0:
        try:
            locks.keeper.watchdog.abandon(lease)
            locks.keeper.release(lease)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    clock.set(31)
    assert renews(backup, redis_client)


def test_the_parent_stops_asking_about_a_key_that_is_gone(backup, lock, clock, proxy, redis_client):
    redis_client.delete(KEY)
    clock.set(101)
    backup.tick()
    before = proxy.round_trips
    clock.set(200)
    backup.tick()
    assert proxy.round_trips == before


def test_slots_are_used_again_and_a_lease_without_one_still_works(backup, locks):
    for _ in range(2):
        many = [locks.lock(f"lock{number}") for number in range(300)]
        assert all(lock.acquire() for lock in many)
        assert sum(lock._lease().backup is not None for lock in many) == 255
        for lock in many:
            lock.release()


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Linux only")
def test_notes_need_no_writable_directory(clock, locks, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    backup = Backup(locks.keeper.store)
    locks.keeper.notes = Notes(backup.to_parent)
    with locks.lock("a") as lock:
        assert lock._lease().backup is locks.keeper.notes
