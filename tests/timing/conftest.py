import time

import pytest

from celery_redislock import Locks
from celery_redislock.locks import lock
from celery_redislock.timing import backup, keeper, lease, watchdog
from celery_redislock.timing.ticker import Ticker
from testbed import FaultyProxy


class Clock:
    """The library's clock. Redis's own goes on as ever, so give leases that outlast the test."""

    def __init__(self):
        self.now = self.start = time.monotonic()

    def set(self, seconds):
        self.now = self.start + seconds


@pytest.fixture
def by_hand(monkeypatch):
    """No thread is started: the test calls the ticks."""
    monkeypatch.setattr(Ticker, "expect", lambda self, when: None)
    # A request that a stall outlasts would need one more tick than the test gives.
    monkeypatch.setattr(watchdog, "_SHORTEST_TIMEOUT", 30)
    monkeypatch.setattr(backup, "_RELEASE_TIMEOUT", 30)


@pytest.fixture
def clock(monkeypatch, by_hand):
    clock = Clock()
    for module in (backup, keeper, lease, lock, watchdog):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now, raising=False)
    return clock


@pytest.fixture
def proxy(redis_server, redis_url):
    with FaultyProxy(redis_server.port) as proxy:
        yield proxy


@pytest.fixture
def locks(redis_server, proxy):
    locks = Locks(redis_server.url_for(port=proxy.port), lease=100)
    yield locks
    locks.close()
