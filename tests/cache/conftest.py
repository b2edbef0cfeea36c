import math
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from celery import Celery

from celery_redislock.cache.flights import Flight
from celery_redislock.cache.signals import cache_hit
from testbed import RedisServer, wait_until


@pytest.fixture
def new_app(label):
    """Each app has connections and a local tier of its own, as another process would."""
    made = []

    def make(url, **config):
        # The memory broker's queues belong to the whole process.
        app = Celery("shop", broker="memory://", set_as_current=False)
        app.conf.update(redislock_url=url, task_default_queue=label, **config)
        made.append(app)
        return app

    yield make
    # Or their threads would go on writing and reconnecting during later tests.
    for app in made:
        if store := getattr(app, "_redislock_cache", None):
            store.refreshes._sender.shutdown()
            store.tier._needed_until = -math.inf
            store.locks.close()


@pytest.fixture
def app(new_app, redis_url):
    return new_app(redis_url)


@pytest.fixture
def own_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(64)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def tiers():
    """The tier of each hit so far."""
    seen = []

    def note(tier, **details):
        seen.append(tier)

    cache_hit.connect(note)
    yield seen
    cache_hit.disconnect(note)


@pytest.fixture
def wait_for_followers(monkeypatch):
    """Waits until that many callers are bound to another's load that is still under way."""
    followed = []

    def follow(flight):
        followed.append(flight)
        return Future.exception(flight)

    monkeypatch.setattr(Flight, "exception", follow)
    return lambda count: wait_until(lambda: sum(not f.done() for f in followed) >= count)
