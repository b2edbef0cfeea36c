"""Interrupts of direct calls, on the main thread and on another."""

import json
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery

from celery_redislock import LockLost, Locks, SingletonTask, current_lock
from celery_redislock.timing import interrupts
from celery_redislock.timing.interrupts import Interruptible, LockInterrupt
from celery_redislock.timing.lease import Lease
from celery_redislock.values.options import LockOptions
from testbed.resource import PROJECT_ROOT


@pytest.fixture
def app(redis_url):
    with Celery(broker="memory://") as app:
        app.conf.redislock_url = redis_url
        yield app
        Locks.for_app(app).close()


@pytest.fixture(params=["main thread", "other thread"])
def on_thread(request):
    with ThreadPoolExecutor(1) as executor:
        yield (
            (lambda f: f())
            if request.param == "main thread"
            else (lambda f: executor.submit(f).result())
        )


@pytest.fixture
def run(app):
    """Runs a function as the body of a singleton task."""

    def declare(on_lost):
        @app.task(name=on_lost, base=SingletonTask, key="{name}", on_lost=on_lost, shared=False)
        def task(name, body):
            return body()

        return task

    tasks = {on_lost: declare(on_lost) for on_lost in ("interrupt", "continue")}
    return lambda name, body, on_lost="interrupt": tasks[on_lost](name, body)


@pytest.fixture
def lose(app):
    """Tells the watchdog, from another thread, that locks are lost."""
    watchdog, threads = Locks.for_app(app).keeper.watchdog, []

    def lose(*names):
        leases = {lease.name: lease for lease in watchdog._leases}
        # An interrupt that landed inside `start` could come out of it as a `RuntimeError`.
        starting = threading.Lock()

        def tell():
            with starting:
                time.sleep(0.01)
            for name in names:
                watchdog.lose(leases[name], "a test")

        with starting:
            threads.append(threading.Thread(target=tell))
            threads[-1].start()

    yield lose
    for thread in threads:
        thread.join()


def work(seconds=20):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.001)
    return "uninterrupted"


def work_until_lost():
    while current_lock().held:
        time.sleep(0.001)
    return work(0.15)


def caught(function):
    """A `BaseException` that escaped would end the test run."""
    try:
        return function()
    except BaseException as error:
        return error


def test_except_exception_does_not_catch_the_interrupt(run, lose, on_thread):
    def body():
        try:
            lose("a")
            work()
        except Exception:
            pytest.fail("caught")

    error = caught(lambda: on_thread(lambda: run("a", body)))
    assert isinstance(error, LockLost)
    assert isinstance(error.__cause__, LockInterrupt)


def test_cleanup_is_not_interrupted_again(run, lose, on_thread):
    cleanup = []

    def body():
        try:
            lose("a")
            work()
        finally:
            cleanup.append(work(0.3))

    assert isinstance(caught(lambda: on_thread(lambda: run("a", body))), LockLost)
    assert cleanup == ["uninterrupted"]


def test_an_interrupt_that_lands_in_a_finalizer_is_sent_again(run, lose, on_thread, monkeypatch):
    ignored, ends = [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda info: ignored.append(info.exc_type.__name__))

    class Slow:
        def __del__(self):
            lose("a")
            work()

    def body():
        Slow()
        ends.append(work(10))

    assert isinstance(caught(lambda: on_thread(lambda: run("a", body))), LockLost)
    assert "LockInterrupt" in ignored  # Earlier tests' garbage may add errors of its own.
    assert not ends


@pytest.mark.parametrize(
    ("outer", "inner", "inner_name", "lost", "outer_sees", "outcome"),
    [
        ("interrupt", "interrupt", "a", "a", LockInterrupt, LockLost),
        ("interrupt", "continue", "a", "a", LockInterrupt, LockLost),
        ("continue", "interrupt", "a", "a", LockLost, str),
        ("continue", "continue", "a", "a", str, str),
        ("interrupt", "interrupt", "b", "a", LockInterrupt, LockLost),
        ("interrupt", "continue", "b", "a", LockInterrupt, LockLost),
        ("interrupt", "interrupt", "b", "b", LockLost, str),
        ("interrupt", "continue", "b", "b", str, str),
        ("continue", "interrupt", "b", "b", LockLost, str),
    ],
)
def test_nested_calls_are_each_told_as_they_asked(
    run, lose, on_thread, redis_client, outer, inner, inner_name, lost, outer_sees, outcome
):
    seen = []

    def inner_body():
        lose(lost)
        return work_until_lost() if outer_sees is str else work()

    def outer_body():
        try:
            seen.append(type(run(inner_name, inner_body, inner)))
        except BaseException as error:
            seen.append(type(error))
            if not isinstance(error, LockLost):
                raise
        assert current_lock().name == "a"
        return "done"

    assert isinstance(caught(lambda: on_thread(lambda: run("a", outer_body, outer))), outcome)
    assert issubclass(seen[0], outer_sees)
    assert not redis_client.keys("redislock:{?}")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_an_outer_task_cannot_work_on_by_catching_the_inner_loss(run, lose, on_thread, order):
    ends = []

    def inner_body():
        try:
            lose(*order)
            work()
        finally:
            raise KeyError

    def outer_body():
        try:
            run("b", inner_body)
        except (KeyError, LockLost):
            ends.clear()
        ends.append(work(10))

    error = caught(lambda: on_thread(lambda: run("a", outer_body)))
    assert isinstance(error, LockLost)
    assert '"a"' in str(error)
    assert not ends


def test_a_handler_that_the_application_reset_does_not_end_the_process(run, lose):
    def body():
        handler = signal.signal(interrupts._SIGNAL, signal.SIG_DFL)
        try:
            lose("a")
            work()
        finally:
            signal.signal(interrupts._SIGNAL, handler)

    assert isinstance(caught(lambda: run("a", body)).__cause__, LockInterrupt)


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


def test_an_interrupt_that_races_the_bodys_end_never_lands_later(on_thread, frequent_switches):
    current, done, outcomes = [None], threading.Event(), set()
    lengths = random.Random(1)

    def lose_all_the_time():
        while not done.is_set():
            if (lease := current[0]) and (on_lost := lease.on_lost):
                lease.mark_lost("a test")
                on_lost()

    def body():
        for _ in range(lengths.randrange(2000)):
            pass
        if lengths.random() < 0.3:
            time.sleep(0)
        return "value"

    def many_runs():
        runs = 0
        while runs < 300 or len(outcomes) < 2:
            runs += 1
            lease = Lease("a", (b"a", b""), LockOptions(), b"")
            lease.begin(0)
            current[0] = lease
            try:
                outcomes.add(Interruptible(lease).run(body))
            except LockLost:
                outcomes.add("lost")
            body()  # The next task.

    loser = threading.Thread(target=lose_all_the_time)
    loser.start()
    try:
        assert caught(lambda: on_thread(many_runs)) is None
    finally:
        done.set()
        loser.join()
    assert outcomes == {"value", "lost"}


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_only_the_greenlets_that_lost_their_locks_are_interrupted(redis_url, library):
    command = [sys.executable, "-m", "tests.timing.greenlets", library, redis_url]
    output = subprocess.check_output(command, cwd=PROJECT_ROOT, timeout=90)
    losers = ["sleeps", "yields", "works and waits", "main greenlet"]
    assert json.loads(output) == {"bystander": "done"} | dict.fromkeys(losers, "LockLost")
