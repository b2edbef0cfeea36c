import pytest
from celery import Celery

from celery_redislock import Locks
from celery_redislock.storage.server import Server


@pytest.fixture
def round_trips(monkeypatch):
    """`check` sees a clock that moves only in a request: by `seconds[port]`, or by 1 ms."""
    now, seconds, pipeline = [0.0], {}, Server.pipeline

    def timed(server, *args):
        now[0] += next((s for port, s in seconds.items() if f":{port}" in server.address), 0.001)
        return pipeline(server, *args)

    monkeypatch.setattr(Server, "pipeline", timed)
    monkeypatch.setattr("celery_redislock.operations.checks.perf_counter", lambda: now[0])
    return seconds


@pytest.fixture
def app_on(monkeypatch):
    """Makes an app whose locks are at a URL. It has no task that another module has declared."""
    monkeypatch.setattr("celery._state._on_app_finalizers", set())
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
