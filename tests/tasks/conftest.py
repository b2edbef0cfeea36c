"""Apps in the test's own process, with their locks on a real Redis."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from celery import Celery

from celery_redislock import signals


@pytest.fixture
def new_app(redis_url):
    with ExitStack() as cleanup:

        def new_app(**settings):
            app = cleanup.enter_context(Celery("shop", broker="memory://"))
            app.conf.update({"redislock_url": redis_url} | settings)
            return app

        yield new_app


@pytest.fixture
def app(new_app):
    return new_app()


@pytest.fixture
def is_locked(redis_client):
    return lambda name: bool(redis_client.exists(f"redislock:{{{name}}}"))


@pytest.fixture
def elsewhere():
    """Runs a function on another thread, which shares no lock with this one."""
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit


class Gate:
    """Keeps a call inside its body, and so its lock held, for the length of a `with` block."""

    def __init__(self, elsewhere):
        self._elsewhere = elsewhere
        self._reached, self.opened = threading.Event(), threading.Event()

    def stop_first_caller(self):
        if not self._reached.is_set():
            self._reached.set()
            assert self.opened.wait(60)

    @contextmanager
    def holding(self, task, *args):
        run = self._elsewhere(task.apply, args, task_id="holder", throw=True)
        try:
            assert self._reached.wait(30), run.exception(0)
            yield self
        finally:
            self.opened.set()
            run.result(30)


@pytest.fixture
def gate(elsewhere):
    return Gate(elsewhere)


@pytest.fixture
def heard(app):
    """Each signal of the app's tasks, as a dict of its arguments with its name under "signal"."""
    events = []

    def receiver(signal, **arguments):
        # A lock that an earlier test left behind may be renewed or lost at any time.
        if getattr(arguments["sender"], "app", None) is app:
            events.append({"signal": signal.name, **arguments})

    with ExitStack() as cleanup:
        for name in signals.__all__:
            getattr(signals, name).connect(receiver)
            cleanup.callback(getattr(signals, name).disconnect, receiver)
        yield events
