"""More callers than connections."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redislock import Locks
from celery_redislock.storage import server


@pytest.mark.slow
def test_a_long_queue_for_a_connection_is_no_outage(redis_url, monkeypatch):
    monkeypatch.setattr(server, "MOST_CONNECTIONS", 1)
    [link] = Locks(redis_url).keeper.store.links
    pause, timeout = 0.25, 3
    callers = round(2 * timeout / pause)

    def ask(_):
        return link.command(b"", (b"BLPOP", b"empty", pause), timeout)

    with ThreadPoolExecutor(callers) as pool:
        assert list(pool.map(ask, range(callers))) == [None] * callers
    link.close()
