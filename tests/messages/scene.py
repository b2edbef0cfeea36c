"""One test's view of a setup: its own lock name, and what happened to that lock."""

from contextlib import contextmanager
from unittest import mock

import pytest
from kombu import Producer

from celery_redislock import Locks
from celery_redislock.signals import lock_contended
from testbed import wait_until
from tests.support.stalls import SHORT_LEASE

TASKS = "tests.messages.tasks"
POLICIES = ("auto", "skip", "retry", "wait", "raise", "queue", "latest", "join")
#: For a test that waits for a lease to run out. Others have the default, which no stall outlasts.
SHORT_LEASES = {"redislock_lease": SHORT_LEASE}
TIMEOUT = 60
SLOTS = 4


class Scene:
    def __init__(self, setup, key):
        self.setup, self.key = setup, key
        self.tasks, self.app, self.journal = setup.tasks, setup.app, setup.journal
        self.redis = setup.redis.client
        self._locks = Locks(setup.redis.url)

    def events(self, event, **fields):
        return self.journal.events(event, key=self.key, **fields)

    def wait_for(self, event, count=1, **fields):
        fields["key"] = self.key
        return self.journal.wait_for_count(count, event, timeout=TIMEOUT, **fields)[-1]

    def started(self):
        return [event.name for event in self.events("started")]

    def hold(self, task, name="holder", **options):
        """Starts a run that keeps the lock until `finish(name)`."""
        result = task.apply_async((self.key, name, True), **options)
        self.wait_for("started", name=name)
        return result

    def finish(self, name="holder"):
        self.journal.open_gate(f"{self.key}/{name}")

    def held_back(self, result, count=1):
        return self.wait_for("contended", count, id=result.id).outcome

    def wait_for_acks(self):
        """A body can start before its worker's main process has acknowledged the message."""
        inspect = self.app.control.inspect(limit=1, timeout=TIMEOUT)

        def has_acknowledged():
            [requests] = inspect.active().values()
            running = len(self.journal.events("started")) - len(self.journal.events("ended"))
            return sum(request["acknowledged"] for request in requests) == running

        wait_until(has_acknowledged, TIMEOUT)
        assert inspect.ping()  # It sends acks in the next turn of its loop.

    def lock(self, **options):
        """Not through the app's own `Locks`, or the test's calls would be the holder's own."""
        return self._locks.lock(self.key, **options)

    @contextmanager
    def lock_after(self, name):
        """Stands in line for the lock before `finish(name)`, so that nothing gets in between."""

        def finish(**_):
            self.finish(name)

        lock_contended.connect(finish)
        with self.lock(max_wait=TIMEOUT):
            lock_contended.disconnect(finish)
            yield

    def intercept(self, signature):
        """Makes a call. Returns its result, and a function that gives the broker its message."""
        with mock.patch.object(Producer, "publish") as publish:
            result = signature.delay()
        args, options = publish.call_args_list[0]

        def deliver():
            with self.app.producer_or_acquire() as producer:
                producer.publish(*args, **options)

        return result, deliver

    def most_at_once(self):
        running = most = 0
        for event in self.journal.events(key=self.key):
            running += {"started": 1, "ended": -1}.get(event.event, 0)
            most = max(most, running)
        return most

    def keys(self, suffix="*"):
        return self.redis.keys(f"redislock:{{{self.key}}}{suffix}")

    def leftovers(self):
        """What would stay in Redis for ever, or keep a later call from running."""
        due = [key for key in self.redis.keys("redislock:*due") if self._lists_lock(key)]
        lasting = [key for key in self.keys() if self.redis.pttl(key) == -1]
        return due + lasting + self.keys("") + self.keys(":queued:*")

    def assert_tidy(self):
        wait_until(lambda: not self.leftovers(), TIMEOUT, lambda: f"no {self.leftovers()}")

    def occupy_workers(self, slots=SLOTS):
        """Messages stay queued until the function that this returns is called."""
        gate = f"{self.key}/slots"
        for _ in range(slots):
            self.tasks.occupy.delay(gate)
        self.journal.wait_for_count(slots, "occupied", gate=gate, timeout=TIMEOUT)
        return lambda: self.journal.open_gate(gate)

    def _lists_lock(self, index):
        return self.redis.zscore(index, f"redislock:{{{self.key}}}") is not None


def get(result, **options):
    return result.get(timeout=TIMEOUT, **options)


@pytest.fixture(autouse=True)
def always_patient(patient_caller):
    """Nearly every test here relies on what Redis says when a call is made."""


@pytest.fixture(scope="module")
def setup(start_module_celery, broker_kind):
    args = ("--task-events", "--queues=celery,side")
    config = {"task_send_sent_event": True}
    return start_module_celery(
        TASKS, broker=broker_kind, concurrency=SLOTS, args=args, config=config
    )


@pytest.fixture
def scene(setup, label):
    """Every test ends by showing that its calls left nothing behind."""
    scene = Scene(setup, label)
    yield scene
    for gate in ("holder", "unwind", "slots"):
        scene.finish(gate)
    scene.assert_tidy()


@pytest.fixture
def new_scene(start_celery, broker_kind, label):
    """For a test that harms or configures its workers. It takes `start_celery`'s options."""
    return lambda **options: Scene(start_celery(TASKS, broker=broker_kind, **options), label)
