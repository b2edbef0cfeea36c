"""A Celery setup whose locks are behind a proxy, and what the tests of faults do with it."""

import time
from contextlib import contextmanager

import pytest

from celery_redislock import LockLost
from testbed import FaultyProxy, RedisServer, wait_until
from tests.support.stalls import STALL

TIMEOUT = 60
#: What a busy machine may add to the time in which a thread wakes and reports.
SCHEDULING = STALL + 0.25
#: Too soon for a default lease to run out, which has at least 20 s left while it is renewed.
BEFORE_EXPIRY = 10
POOLS = [
    "prefork",
    *(pytest.param(p, marks=pytest.mark.slow) for p in ("threads", "solo", "gevent", "eventlet")),
]


class Scene:
    def __init__(self, setup, server, proxy):
        self.setup, self.server, self.proxy = setup, server, proxy
        self.journal, self.redis = setup.journal, server.client

    @property
    def tasks(self):
        return self.setup.tasks

    def start(self, task, label, *args, **options):
        """The result and the "started" event of a body that is now running."""
        earlier = len(self.journal.events("started", label=label))
        result = task.apply_async([label, *args], **options)
        events = self.journal.wait_for_count(earlier + 1, "started", label=label, timeout=TIMEOUT)
        return result, events[-1]

    def start_waiting(self, task, label, manner):
        """As `start`, for a manner that has to be inside its `try` before anything happens."""
        run = self.start(task, label, manner)
        self.journal.wait_for("waiting", label=label)
        return run

    def finish(self, result, label):
        """Success shows that the lock was this run's throughout: the release checks the owner."""
        self.journal.open_gate(label)
        assert result.get(timeout=TIMEOUT) == label

    def fails_as_lost(self, result, label, reason):
        with pytest.raises(LockLost, match=reason):
            result.get(timeout=TIMEOUT)
        self.journal.wait_for("lost", label=label)
        assert len(self.journal.events("lost", label=label)) == 1

    def holder(self, label):
        return self.redis.get(key(label))

    def expiry(self, label):
        return self.redis.pexpiretime(key(label)) / 1000

    def wait_for_renewal(self, label):
        before = self.expiry(label)
        wait_until(lambda: self.expiry(label) > before, message="a renewal")

    def wait_until_free(self, label, timeout=TIMEOUT):
        wait_until(lambda: self.holder(label) is None, timeout, "the lock to be free")

    def stays_held(self, label, seconds):
        holder, end = self.holder(label), time.monotonic() + seconds
        assert holder is not None
        wait_until(lambda: self.holder(label) != holder or time.monotonic() > end)
        assert self.holder(label) == holder


def key(label):
    return f"redislock:{{{label}}}"


@contextmanager
def scene_of(start_celery, config=None, **options):
    """The locks have a server of their own, so their faults spare the broker and the results."""
    with RedisServer() as server, FaultyProxy(server.port) as proxy:
        config = {"redislock_url": server.url_for(port=proxy.port), **(config or {})}
        yield Scene(start_celery("tests.faults.tasks", config=config, **options), server, proxy)
