"""Keeping a lock, and being stopped without it, under each pool."""

import time

import pytest

from testbed import RedisServer
from tests.faults.leases import LEASE, LONG_LEASE
from tests.faults.scene import POOLS, SCHEDULING, TIMEOUT, key, scene_of


@pytest.fixture(scope="module", params=POOLS)
def pool(request):
    return request.param


@pytest.fixture(scope="module")
def pool_scene(start_module_celery, pool):
    with scene_of(start_module_celery, pool=pool, concurrency=1) as scene:
        yield scene
        scene.setup.worker.kill()


@pytest.fixture
def scene(pool_scene):
    yield pool_scene
    pool_scene.proxy.heal()


@pytest.mark.slow
def test_busy_python_keeps_its_lock(scene, label):
    result, _ = scene.start(scene.tasks.brief, label, "spin", 3 * LEASE)
    scene.finish(result, label)


def test_holding_the_gil_keeps_the_lock_under_prefork_and_is_reported_elsewhere(scene, pool, label):
    if pool == "prefork":
        result, _ = scene.start(scene.tasks.brief, label, "hold_gil", 3 * LEASE)
        scene.finish(result, label)
    else:
        result, _ = scene.start(scene.tasks.brief, label, "hold_gil", LEASE + 1)
        scene.fails_as_lost(result, label, "lost the lock")


@pytest.mark.parametrize("fault", ["deleted", "taken"])
def test_a_body_whose_key_is_gone_is_interrupted(scene, pool, label, fault):
    # Only a signal or a hub can end one long sleep.
    waiting = "wait" if pool == "threads" else "sleep"
    manner = waiting if fault == "deleted" else "spin"
    result, started = scene.start(scene.tasks.brief, label, manner)
    if fault == "deleted":
        scene.redis.delete(key(label))
    else:
        scene.redis.set(key(label), "another", px=60_000)
    gone_at = time.time()

    unwound = scene.journal.wait_for("unwound", label=label)
    assert unwound.by == "LockInterrupt"
    assert unwound.time < gone_at + LEASE / 3 + SCHEDULING
    scene.fails_as_lost(result, label, "deleted")
    if fault == "taken":
        assert scene.holder(label) == b"another"
        assert scene.redis.pttl(key(label)) > LEASE * 1000

    following, next_start = scene.start(scene.tasks.default, f"{label}-next", "spin", 0.2)
    scene.finish(following, f"{label}-next")
    assert next_start.pid == started.pid


@pytest.mark.slow
def test_a_body_is_interrupted_before_its_lease_ends_while_the_renewal_hangs(scene, label):
    result, _ = scene.start(scene.tasks.timed, label)
    scene.proxy.freeze()
    expiry = scene.expiry(label)
    unwound = scene.journal.wait_for("unwound", label=label)
    assert expiry - LONG_LEASE / 2 < unwound.time < max(expiry, scene.expiry(label))
    scene.proxy.heal()
    scene.fails_as_lost(result, label, "could not be renewed")


def test_a_body_that_swallows_the_interrupt_gets_another(scene, label):
    result, _ = scene.start_waiting(scene.tasks.brief, label, "catch_everything")
    scene.redis.delete(key(label))
    scene.journal.wait_for("unwound", label=label, by="LockInterrupt")
    scene.fails_as_lost(result, label, "deleted")
    assert len(scene.journal.events("swallowed", label=label)) == 3


@pytest.mark.slow
def test_a_lock_outlasts_a_broker_outage_and_a_warm_shutdown(new_scene, pool, label):
    with RedisServer() as broker:
        scene = new_scene(pool=pool, concurrency=1, config={"broker_url": broker.url})
        worker = scene.setup.worker.process
        result, _ = scene.start(scene.tasks.brief, label)
        broker.stop()
        scene.stays_held(label, 1.2 * LEASE)
        broker.start()
        worker.warm_shutdown()
        scene.stays_held(label, 1.2 * LEASE)
        scene.finish(result, label)
        worker.wait(TIMEOUT)
        assert scene.holder(label) is None
