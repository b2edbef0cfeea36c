"""Children and workers that die, are replaced, fork or hit a time limit."""

import os
import signal
import time
from contextlib import contextmanager

import psutil
import pytest
from billiard.exceptions import SoftTimeLimitExceeded

from testbed import wait_until
from tests.faults.leases import LEASE
from tests.faults.scene import BEFORE_EXPIRY, SCHEDULING, TIMEOUT, key
from tests.support.processes import is_dead


def assert_freed_by_death(scene, label, pid):
    """The lease is 30 s, so expiry cannot be what frees it."""

    def has_died():
        held = scene.holder(label) is not None
        dead = is_dead(pid)
        assert held or dead, "the lock was free while its process lived"
        return dead

    wait_until(has_died, TIMEOUT)
    scene.wait_until_free(label, timeout=BEFORE_EXPIRY)


def test_a_killed_child_frees_its_lock_and_no_other(scene, label):
    other = f"{label}-other"
    bystander, _ = scene.start(scene.tasks.default, other)
    _, started = scene.start(scene.tasks.default, label)
    assert scene.holder(label)
    os.kill(started.pid, signal.SIGKILL)
    assert_freed_by_death(scene, label, started.pid)
    scene.finish(bystander, other)


@pytest.mark.parametrize(
    "manner", [["work_in_thread"], pytest.param(["hold_gil", 30], marks=pytest.mark.slow)], ids=str
)
def test_a_hard_time_limit_frees_the_lock_at_the_death(scene, label, manner):
    _, started = scene.start(scene.tasks.default, label, *manner, time_limit=3)
    assert_freed_by_death(scene, label, started.pid)


def test_a_terminated_child_keeps_its_lock_until_it_is_dead(scene, label):
    result, started = scene.start_waiting(scene.tasks.default, label, "clean_up_slowly")
    result.revoke(terminate=True)
    scene.journal.wait_for("cleaning", label=label)
    wait_until(lambda: result.state == "REVOKED")
    assert scene.holder(label)
    scene.journal.open_gate(f"{label}-cleanup")
    assert_freed_by_death(scene, label, started.pid)
    scene.finish(scene.tasks.default.delay(label), label)


@pytest.mark.slow
def test_a_body_that_exits_frees_its_lock_at_the_death(scene, label):
    _, started = scene.start(scene.tasks.default, label, "call_exit")
    scene.journal.open_gate(label)
    assert_freed_by_death(scene, label, started.pid)


@pytest.mark.slow
def test_a_child_that_dies_while_redis_is_away_is_released_afterwards(scene, label):
    _, started = scene.start(scene.tasks.default, label)
    scene.proxy.cut()
    os.kill(started.pid, signal.SIGKILL)
    scene.stays_held(label, 1)
    scene.proxy.heal()
    scene.wait_until_free(label, timeout=BEFORE_EXPIRY)


def test_a_forked_process_neither_holds_nor_releases_its_parents_locks(scene, label):
    result, _ = scene.start(scene.tasks.brief, label, "fork")
    scene.journal.wait_for("forked", label=label)
    assert scene.journal.wait_for("in fork").held is False
    scene.wait_for_renewal(label)
    scene.finish(result, label)
    assert not [lost for lost in scene.journal.events("lost") if lost.label.startswith(label)]


@pytest.mark.slow
def test_a_soft_time_limit_inside_acquire_gives_up_the_place_in_line(scene, label):
    """tests/timing/test_landing.py tries every other point."""
    scene.redis.set(key(label), "another")
    result = scene.tasks.default.apply_async([label], lock={"on_locked": "wait"}, soft_time_limit=4)
    wait_until(lambda: scene.redis.exists(f"{key(label)}:line"))
    with pytest.raises(SoftTimeLimitExceeded):
        result.get(timeout=TIMEOUT)
    assert not scene.redis.exists(f"{key(label)}:line")
    assert not scene.journal.events("started", label=label)


def test_a_soft_time_limit_inside_release_leaves_no_lock(scene, label):
    result, started = scene.start(scene.tasks.default, label)
    scene.proxy.freeze()
    scene.journal.open_gate(label)
    scene.journal.wait_for("finished", label=label)
    wait_until(lambda: psutil.Process(started.pid).status() == psutil.STATUS_SLEEPING)
    os.kill(started.pid, signal.SIGUSR1)  # How the pool says that the soft limit has passed.
    with pytest.raises(SoftTimeLimitExceeded):
        result.get(timeout=TIMEOUT)
    scene.proxy.cut()  # The first release never arrives.
    scene.proxy.heal()
    scene.wait_until_free(label, timeout=BEFORE_EXPIRY)


@pytest.mark.slow
def test_a_killed_worker_frees_its_lock_within_one_lease(new_scene, label):
    scene = new_scene()
    scene.start(scene.tasks.brief, label)
    scene.wait_for_renewal(label)
    children = scene.setup.worker.process.children
    scene.setup.worker.process.send_signal(signal.SIGKILL)  # The parent alone.
    wait_until(lambda: all(map(is_dead, children)))
    assert scene.redis.pttl(key(label)) <= LEASE * 1000
    scene.wait_until_free(label, timeout=LEASE + SCHEDULING)  # A renewal may be on its way.


@pytest.mark.slow
def test_starting_and_stopping_a_worker_leaves_other_locks_alone(new_scene, label):
    scene = new_scene()
    result, _ = scene.start(scene.tasks.default, label)
    holder = scene.holder(label)
    # Under the same node name, as after a redeploy.
    newcomer = scene.setup.add_worker(name=scene.setup.worker.process.name).process
    newcomer.warm_shutdown()
    newcomer.wait(TIMEOUT)
    assert scene.holder(label) == holder
    scene.finish(result, label)


@pytest.mark.slow
def test_a_paused_worker_that_resumes_leaves_its_successors_lock_alone(new_scene, label):
    scene = new_scene(concurrency=1)
    paused = scene.setup.worker.process
    first, earlier = scene.start(scene.tasks.brief, label)
    paused.freeze()
    scene.wait_until_free(label)
    scene.setup.add_worker()
    scene.setup.redis.client.client_kill_filter(_type="normal")  # Its BRPOP would take the call.
    second, later = scene.start(scene.tasks.default, label)
    holder, expiry = scene.holder(label), scene.expiry(label)
    paused.thaw()
    scene.fails_as_lost(first, label, "lost the lock")
    assert later.token > earlier.token
    assert scene.holder(label) == holder
    assert scene.expiry(label) >= expiry  # Its own renewal would have cut the 30 s to 2.
    scene.finish(second, label)


def resources(scene):
    parent = psutil.Process(scene.setup.worker.process.pid)
    return parent.num_threads(), parent.num_fds(), len(scene.redis.client_list())


@pytest.mark.slow
@pytest.mark.parametrize("args", [["--max-tasks-per-child=1"], ["--autoscale=2,1"]], ids=str)
def test_children_that_come_and_go_leak_nothing(new_scene, label, args):
    scene = new_scene(args=args, env={"AUTOSCALE_KEEPALIVE": "0.1"})
    # One child stays, and the others go one by one: autoscaling may pick a dying child again.
    scene.tasks.occupy.delay(label)
    scene.journal.wait_for("occupied")

    @contextmanager
    def new_child(number):
        """Resources are counted in the block, while no child is half started or half gone."""
        result, started = scene.start(scene.tasks.default, f"{label}-{number}")
        yield
        scene.finish(result, f"{label}-{number}")
        wait_until(lambda: not psutil.pid_exists(started.pid), TIMEOUT)

    for number in range(2):  # The first opens connections that stay.
        with new_child(number):
            threads, descriptors, connections = before = resources(scene)
    for number in range(2, 10):
        with new_child(number):
            assert scene.holder(f"{label}-{number}")

    def is_as_before():
        now = resources(scene)
        return now[0] <= threads and now[1] <= descriptors + 3 and now[2] <= connections + 2

    with new_child(10):
        wait_until(is_as_before, message=lambda: f"{resources(scene)} to fall to {before}")
    assert not scene.redis.keys(key("*"))


@pytest.mark.slow
def test_max_hold_frees_the_lock_of_a_body_that_cannot_be_interrupted(scene, label):
    result, started = scene.start(scene.tasks.capped, label, "hold_gil", 2 * LEASE)
    scene.wait_until_free(label)
    assert time.time() < started.time + 2 * LEASE
    scene.fails_as_lost(result, label, "max_hold")


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["gevent", "eventlet"])
def test_a_terminated_greenlet_frees_its_lock(new_scene, label, pool):
    """Under gevent Celery kills it twice, and the second lands inside the release."""
    scene = new_scene(pool=pool)
    result, _ = scene.start(scene.tasks.default, label)
    # Under these pools, the worker listens for commands only some time after it is ready.
    wait_until(lambda: scene.tasks.app.control.ping(timeout=0.5, limit=1))
    result.revoke(terminate=True)
    scene.journal.wait_for("unwound", label=label, by="GreenletExit")
    scene.wait_until_free(label, timeout=BEFORE_EXPIRY)
