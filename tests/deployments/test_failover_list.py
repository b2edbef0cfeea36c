"""A failover list of independent servers: a second holder lasts only until its next renewal."""

from contextlib import suppress

import pytest

from celery_redislock import LockLost
from testbed import FaultyProxy, RedisServer, wait_until
from tests.locks.helpers import in_thread, is_free, take_turn


@pytest.mark.slow
def test_a_holder_on_the_second_server_is_told_once_the_first_is_back(started, locks_at):
    first, second = started(RedisServer()), started(RedisServer())
    proxy = started(FaultyProxy(first.port))
    locks = locks_at(f"{first.url_for(port=proxy.port)};{second.url}")
    proxy.freeze()
    lock = locks.lock("a", lease=6)
    assert lock.acquire()

    def renewals():
        return second.client.info("commandstats").get("cmdstat_pexpire", {}).get("calls", 0)

    wait_until(renewals)
    proxy.heal()
    before = renewals()
    with locks_at(f"{first.url};{second.url}").lock("a"):
        wait_until(lambda: not lock.held)
        assert renewals() == before
        with pytest.raises(LockLost):
            lock.release()


@pytest.mark.slow
def test_a_process_that_found_the_first_server_hung_returns_to_it_soon(started, locks_at):
    first, second = started(RedisServer()), started(RedisServer())
    urls = f"{first.url};{second.url}"
    locks = locks_at(urls)
    with locks_at(urls).lock("a", renew=False, lease=60):
        first.freeze()
        assert is_free(locks, "b")
        first.thaw()

        def sees_the_holder():
            with suppress(LockLost):  # It returned between taking the lock and releasing it.
                return not is_free(locks, "a")

        wait_until(sees_the_holder, 10)


def test_waiters_listen_on_the_server_that_has_the_locks(started, locks_at):
    first, second = started(RedisServer()), started(RedisServer())
    locks = locks_at(f"{first.url};{second.url}")
    first.stop()
    with locks_at(second.url).lock("a"):
        waiter = in_thread(lambda: take_turn(locks, "a", lease=1.5))
        wait_until(second.client.pubsub_channels)
        first.start()
        assert waiter.result(30)
    wait_until(first.client.pubsub_channels, 8)
