"""A failover list of independent servers: a second holder lasts only until its next renewal."""

import time

import pytest

from celery_redislock import LockLost
from celery_redislock.storage import failover, failover_list
from testbed import FaultyProxy, RedisServer, wait_until
from tests.locks.helpers import SAFE_LEASE, in_thread, is_free, snapshot, take_turn


def hear_a_stalled_server(monkeypatch):
    """When looking whether an earlier one is back."""
    monkeypatch.setattr(failover_list, "SHORT_TIMEOUT", 30)


@pytest.mark.slow
def test_a_holder_on_the_second_server_is_told_once_the_first_is_back(
    started, locks_at, monkeypatch
):
    first, second = started(RedisServer()), started(RedisServer())
    proxy = started(FaultyProxy(first.port))
    locks = locks_at(f"{first.url_for(port=proxy.port)};{second.url}")
    proxy.freeze()
    lock = locks.lock("a", lease=600)  # Only the test renews it.
    assert lock.acquire()

    def renews_on_the_second():
        second.client.pexpire("redislock:{a}", 100_000)
        lock._lease().renew_at = 0
        locks.keeper.watchdog.renew_due()
        return second.client.pttl("redislock:{a}") > 100_000

    assert renews_on_the_second()
    proxy.heal()
    hear_a_stalled_server(monkeypatch)
    with locks_at(f"{first.url};{second.url}").lock("a"):
        assert not renews_on_the_second()
        assert not lock.held
        with pytest.raises(LockLost):
            lock.release()


@pytest.mark.slow
def test_a_process_that_found_the_first_server_hung_returns_to_it_soon(
    started, locks_at, monkeypatch
):
    first, second = started(RedisServer()), started(RedisServer())
    urls = f"{first.url};{second.url}"
    locks = locks_at(urls)
    with locks_at(urls).lock("a", renew=False, lease=60):
        first.freeze()
        assert not snapshot(locks, "a").holders
        first.thaw()
        hear_a_stalled_server(monkeypatch)
        time.sleep(0.3)  # It looks four times a second.
        assert not is_free(locks, "a")


def test_a_process_that_was_paused_during_a_look_soon_looks_again(started, locks_at, monkeypatch):
    first, second = started(RedisServer()), started(RedisServer())
    locks, now, find = locks_at(f"{first.url};{second.url}"), [0], failover_list.FirstPrimary.find
    monkeypatch.setattr(failover, "monotonic", lambda: now[0])
    hear_a_stalled_server(monkeypatch)
    first.stop()
    assert is_free(locks, "a")

    def find_and_be_paused(*args):
        now[0] += 600
        return find(*args)

    now[0] += 1
    with monkeypatch.context() as patch:
        patch.setattr(failover_list.FirstPrimary, "find", find_and_be_paused)
        assert not snapshot(locks, "a").holders
    first.start()
    now[0] += 11
    with locks.lock("a"):
        assert first.client.exists("redislock:{a}")


def test_waiters_listen_on_the_server_that_has_the_locks(started, locks_at):
    first, second = started(RedisServer()), started(RedisServer())
    locks = locks_at(f"{first.url};{second.url}")
    first.stop()
    with locks_at(second.url).lock("a"):
        waiter = in_thread(lambda: take_turn(locks, "a", lease=SAFE_LEASE))
        wait_until(second.client.pubsub_channels)
        first.start()
        assert waiter.result(30)
    wait_until(first.client.pubsub_channels)
