"""What users test their own tasks with."""

import pytest
from celery import Celery

from celery_redislock import LockConfigError, LockHeld, Locks, cached, singleton_task, was_skipped
from celery_redislock.testing import hold_lock, reset_memory


@pytest.fixture
def app(redislock_reset):
    app = Celery(broker="memory://")
    app.conf.update(redislock_url="memory://", task_always_eager=True)
    return app


def declare(app, **options):
    @singleton_task(app=app, **options)
    def double(task):
        return 2 * task

    return double


def test_a_held_lock_skips_every_way_of_calling(app):
    double = declare(app)
    with hold_lock(double, task=1) as holder:
        for marker in (double(1), double.apply([1]).get(), double.delay(1).get()):
            assert (marker["reason"], marker["holder"]) == ("duplicate", holder)
        assert double(2) == 4
        assert double.lock_status(1).task_id == holder
    assert double(1) == 2


@pytest.mark.parametrize("on_locked", ["raise", "wait", "retry", "queue", "latest", "join"])
def test_other_policies_fail_with_lock_held(app, on_locked):
    double = declare(app, on_locked=on_locked)
    patience = {} if on_locked == "raise" else {"max_wait": 0.01}
    with hold_lock(double, 1) as holder, pytest.raises(LockHeld) as caught:
        double.apply([1], lock=patience).get()
    assert caught.value.holder == holder


def test_a_held_stripe_tells_the_same_key_from_a_stripe_mate(app):
    double = declare(app, key="n:{task}", stripes=1, on_locked="skip")
    with hold_lock(double, 1):
        assert was_skipped(double.apply([1], lock={"max_wait": 0}).get())
        with pytest.raises(LockHeld):
            double.apply([2], lock={"max_wait": 0}).get()


def test_every_permit_is_held(app):
    double = declare(app, key="vendor", limit=3, on_locked="raise")
    with hold_lock(double, 1), pytest.raises(LockHeld):
        double(2)
    assert double(2) == 4


def test_the_lock_is_released_when_the_test_fails(app):
    double = declare(app)
    with pytest.raises(LockHeld, match="hold_lock"), hold_lock(double, 1), hold_lock(double, 1):
        pass
    assert double(1) == 2


def test_a_plain_task_is_refused(app):
    @app.task(shared=False)
    def plain(): ...

    with pytest.raises(LockConfigError, match="singleton task"), hold_lock(plain):
        pass


def test_reset_forgets_periods_and_cache_entries(app):
    double, loads = declare(app, once_per=3600), []

    @cached(app=app, ttl=600, local_ttl=600)
    def load():
        loads.append(1)
        return len(loads)

    assert (double(1), was_skipped(double(1)), load(), load()) == (2, True, 1, 1)
    reset_memory()
    assert (double(1), load()) == (2, 2)


def test_reset_frees_a_lock_that_a_test_left_held(app):
    double = declare(app, key="n")
    assert Locks.for_app(app).lock("n").acquire()
    reset_memory()
    with hold_lock(double, 1):
        assert was_skipped(double(1))


def test_reset_leaves_a_real_server_alone(app, redis_url):
    app.conf.redislock_url = redis_url
    double = declare(app, once_per=3600)
    assert double(1) == 2
    with Locks.for_app(app).lock("n") as lock:
        reset_memory()
        assert lock.held
    assert was_skipped(double(1))
