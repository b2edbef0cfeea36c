import pytest
from celery import Celery

from celery_redislock import Locks


@pytest.fixture
def app_on():
    """Makes an app whose locks are at a URL."""
    made = []

    def make(url, **settings):
        app = Celery("operate", broker="memory://")
        app.conf.update(redislock_url=url, **settings)
        made.append(app)
        return app

    yield make
    for app in made:
        if locks := getattr(app, "_redislock_locks", None):
            locks.close()


@pytest.fixture
def app(app_on, redis_url):
    return app_on(redis_url)


@pytest.fixture
def locks(app):
    return Locks.for_app(app)
