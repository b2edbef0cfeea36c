"""A soft time limit lands at each point of acquire and release in turn.

Python raises a signal handler's exception as a function starts, or as a call returns. A profile
function is told of just those points.
"""

import itertools
import math
import os
import sys
import threading
from pathlib import Path
from time import monotonic

import pytest
from billiard.exceptions import SoftTimeLimitExceeded
from celery import Celery

import celery_redislock
from celery_redislock import LockError, LockHeld, Locks, SingletonTask, current_lock
from celery_redislock.locks.callers import current_caller
from celery_redislock.timing.backup import Backup, Notes
from celery_redislock.timing.ticker import Ticker
from testbed import wait_until

PACKAGE = str(Path(celery_redislock.__file__).parent) + os.sep
KEY = "redislock:{a}"

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def land_at(point, action):
    """Returns where the exception landed, or None if the action has fewer points."""
    points, where = itertools.count(), []

    def profile(frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(PACKAGE)
        if is_ours and event in ("call", "return", "c_return") and next(points) == point:
            where.append(f"{event} in {code.co_name}, {code.co_filename}:{frame.f_lineno}")
            raise SoftTimeLimitExceeded

    try:
        sys.setprofile(profile)
        action()
    except SoftTimeLimitExceeded:
        assert where
    finally:
        sys.setprofile(None)
    return where[0] if where else None


@pytest.fixture
def app(redis_url, by_hand):
    with Celery(broker="memory://") as app:
        app.conf.update(redislock_url=redis_url, redislock_lease=100)
        yield app
        Locks.for_app(app).close()


def with_block(app, redis):
    locks = Locks.for_app(app)

    def action():
        with locks.lock("a"), locks.lock("a"):
            pass

    return action


def lock_all(app, redis):
    locks = Locks.for_app(app)

    def action():
        with locks.lock_all(["a", "b"]):
            pass

    return action


def giving_up(app, redis):
    lock = Locks.for_app(app).lock("a", max_wait=0.001)

    def action():
        redis.set(KEY, "another")
        try:
            with lock:
                pytest.fail("it is held")
        except LockHeld:
            pass
        finally:
            redis.delete(KEY)

    return action


def task_call(app, redis):
    @app.task(base=SingletonTask, key="a", shared=False)
    def task(again=True):
        return task(False) if again else None

    return task


def failing_task(app, redis):
    @app.task(base=SingletonTask, key="a", once_per=60, shared=False)
    def task():
        raise KeyError

    return lambda: task.apply().state


@pytest.mark.parametrize("scenario", [with_block, lock_all, giving_up, task_call, failing_task])
def test_nothing_goes_on_renewing(app, redis_client, scenario):
    keeper = Locks.for_app(app).keeper
    backup = Backup(keeper.store)
    keeper.notes = Notes(backup.to_parent)
    backup._meet_new_children()
    action = scenario(app, redis_client)
    action()
    faults = []
    for point in itertools.count():
        started = monotonic()
        if (where := land_at(point, action)) is None:
            break
        current_caller().release_scoped(since=started)  # As a worker does after each task.
        renewed = [lease for lease in keeper.watchdog._leases if not lease.ended]
        for lease in keeper.watchdog._leases:
            lease.renew_at = 0
        if keeper.watchdog.renew_due() != math.inf or renewed:
            faults.append(f"still renewed: {where}")
        elif redis_client.keys("redislock:{?}"):
            faults.append(f"not released: {where}")
        elif backup._children[0].leases():
            faults.append(f"still noted for the parent: {where}")
        with pytest.raises(LockError):
            current_lock()

        for lease in [*renewed, *keeper.notes._slots]:
            keeper.release(lease)
            keeper.notes.erase(lease)
        redis_client.flushdb()
    assert point > 40
    assert not faults, "\n".join(faults)


def test_a_ticker_whose_start_is_cut_short_runs_on_one_thread_the_next_time():
    def threads():
        return sum(thread.name == "redislock-landing" for thread in threading.enumerate())

    for point in itertools.count():
        ticks = []
        ticker = Ticker("landing", lambda ticks=ticks: ticks.append(1) or math.inf, lambda: None)
        where = land_at(point, lambda ticker=ticker: ticker.expect(0))
        ticks.clear()
        ticker.expect(0)
        wait_until(
            lambda ticks=ticks: ticks and threads() == 1, message=f"one thread after {where}"
        )
        ticker.stop_when_idle()
        wait_until(lambda: threads() == 0)
        if where is None:
            break
    assert point > 5
