from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

from celery_redislock.cache.signals import cache_hit
from testbed import RedisServer


@pytest.fixture
def new_app():
    """Each app has connections and a local tier of its own, as another process would."""

    def make(url, **config):
        app = Celery("shop", broker="memory://", set_as_current=False)
        app.conf.update(redislock_url=url, **config)
        return app

    return make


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
