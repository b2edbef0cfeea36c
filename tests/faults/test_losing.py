"""What a task is told when its lock is lost, and what an outage of Redis costs."""

import time

import pytest

from celery_redislock import LockUnavailable
from testbed import wait_until
from tests.faults.leases import LEASE, LONG_LEASE
from tests.faults.scene import BEFORE_EXPIRY, SCHEDULING, TIMEOUT, Scene, key


def test_on_lost_continue_only_reports(scene, label):
    result, _ = scene.start(scene.tasks.stubborn, label)
    scene.redis.delete(key(label))
    scene.journal.wait_for("lost", label=label)
    scene.setup.worker.assert_log_exists(f'stubborn[{result.id}] lost the lock "{label}"')
    scene.finish(result, label)


@pytest.mark.parametrize(
    ("task", "reason"),
    [("capped", "max_hold"), pytest.param("fixed", "fixed lease", marks=pytest.mark.slow)],
)
def test_a_limit_on_the_hold_interrupts_the_body(scene, label, task, reason):
    sent = time.time()
    result, started = scene.start(getattr(scene.tasks, task), label, "sleep")
    assert scene.expiry(label) < started.time + 1.11 * LEASE
    scene.fails_as_lost(result, label, reason)
    unwound = scene.journal.wait_for("unwound", label=label)
    assert sent + 0.9 * LEASE < unwound.time < started.time + LEASE + SCHEDULING
    assert scene.holder(label) is None


def test_a_loss_does_not_hide_the_bodys_own_exception(scene, label):
    result, _ = scene.start_waiting(scene.tasks.brief, label, "fail_in_cleanup")
    scene.redis.delete(key(label))
    with pytest.raises(KeyError, match=label):
        result.get(timeout=TIMEOUT)
    scene.journal.wait_for("lost", label=label)


def test_a_loss_that_only_the_release_sees_fails_the_task(scene, label):
    result, _ = scene.start(scene.tasks.default, label)
    scene.redis.set(key(label), "another")
    scene.journal.open_gate(label)
    scene.fails_as_lost(result, label, "lost the lock")
    assert scene.holder(label) == b"another"


@pytest.mark.slow
def test_a_body_that_is_cut_off_is_interrupted_in_time_and_renewal_recovers(scene, label):
    result, _ = scene.start(scene.tasks.timed, label)
    scene.proxy.cut()
    expiry = scene.expiry(label)
    assert scene.journal.wait_for("unwound", label=label).time < expiry
    scene.fails_as_lost(result, label, "could not be renewed")
    scene.proxy.heal()

    # Both children, so that one of them is the one that was cut off.
    labels = [f"{label}-1", f"{label}-2"]
    results = [scene.start(scene.tasks.brief, name)[0] for name in labels]
    scene.stays_held(labels[1], 1.2 * LEASE)
    for name, later in zip(labels, results, strict=True):
        scene.finish(later, name)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "freeze"])
def test_an_outage_of_nearly_half_the_lease_costs_nothing(scene, label, fault):
    result, started = scene.start(scene.tasks.timed, label)
    # The worst moment: just before the first renewal.
    wait_until(lambda: time.time() > started.time + 0.25 * LONG_LEASE)
    getattr(scene.proxy, fault)()
    scene.stays_held(label, 0.48 * LONG_LEASE)
    scene.proxy.heal()
    scene.wait_for_renewal(label)
    wait_until(lambda: time.time() > started.time + LONG_LEASE)
    scene.finish(result, label)


def test_a_failed_release_does_not_fail_the_task_and_is_made_up_for(scene, label):
    result, _ = scene.start(scene.tasks.default, label)
    scene.proxy.cut()
    scene.finish(result, label)
    assert scene.holder(label)
    scene.proxy.heal()
    scene.wait_until_free(label, timeout=BEFORE_EXPIRY)


def test_a_lost_reply_to_the_acquire_runs_the_body_once(scene, label):
    dropped = scene.proxy.dropped_replies
    scene.proxy.drop_reply(to=label.encode())
    result, _ = scene.start(scene.tasks.default, label, task_id=f"id-{label}")
    assert scene.proxy.dropped_replies == dropped + 1
    scene.finish(result, label)
    assert len(scene.journal.events("started", label=label)) == 1


def test_lost_replies_to_a_renewal_and_the_release_cost_nothing(scene, label):
    result, _ = scene.start(scene.tasks.brief, label)
    dropped = scene.proxy.dropped_replies
    scene.proxy.drop_reply(to=label.encode())
    wait_until(lambda: scene.proxy.dropped_replies == dropped + 1)
    scene.wait_for_renewal(label)
    scene.finish(result, label)

    result, _ = scene.start(scene.tasks.default, f"{label}-2")
    scene.proxy.drop_reply(to=f"{label}-2".encode())
    scene.finish(result, f"{label}-2")
    assert scene.proxy.dropped_replies == dropped + 2
    assert scene.holder(f"{label}-2") is None


def test_a_flushed_script_cache_costs_nothing(scene, label):
    scene.redis.script_flush()
    result, _ = scene.start(scene.tasks.brief, label)
    scene.redis.script_flush()
    scene.wait_for_renewal(label)
    scene.redis.script_flush()
    scene.finish(result, label)
    assert scene.holder(label) is None


def out_of_memory(scene, on):
    scene.redis.config_set("maxmemory", 1 if on else 0)


def read_only(scene, on):
    # Its primary is the broker's server, with a password that keeps it from ever syncing.
    scene.redis.config_set("masterauth", "wrong" if on else "")
    scene.redis.replicaof(*((scene.server.host, scene.setup.redis.port) if on else ("NO", "ONE")))


def unreachable(scene, on):
    scene.proxy.cut() if on else scene.proxy.heal()


@pytest.mark.parametrize("fault", [unreachable, read_only, out_of_memory])
def test_a_call_waits_while_redis_cannot_grant_its_lock(scene, label, fault):
    fault(scene, True)
    try:
        result = scene.tasks.default.delay(label)
        scene.setup.worker.assert_log_exists(f"default[{result.id}] could not ask for the lock")
        assert not scene.journal.events("started", label=label)
    finally:
        fault(scene, False)
    scene.journal.wait_for("started", label=label, timeout=TIMEOUT)
    assert scene.holder(label)
    scene.finish(result, label)


def test_a_holder_renews_and_releases_on_a_server_that_is_out_of_memory(scene, label):
    result, _ = scene.start(scene.tasks.brief, label)
    out_of_memory(scene, True)
    try:
        scene.wait_for_renewal(label)
        scene.finish(result, label)
        assert scene.holder(label) is None
    finally:
        out_of_memory(scene, False)


def test_on_unavailable_raise_and_run(scene, label):
    scene.proxy.cut()
    with pytest.raises(LockUnavailable, match=label):
        scene.tasks.strict.delay(label).get(timeout=TIMEOUT)
    assert not scene.journal.events("started", label=label)
    scene.finish(scene.tasks.reckless.delay(label), label)
    scene.setup.worker.assert_log_exists(f'"{label}", and runs without it')


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_call_survives_an_outage_of_the_redis_that_is_also_the_broker(start_celery, label, pool):
    setup = start_celery("tests.faults.tasks", pool=pool)
    scene = Scene(setup, setup.redis, None)
    result = setup.tasks.default.apply_async([label], headers={"stop_before_lock": label})
    scene.journal.wait_for("arrived", label=label)
    setup.redis.stop(keep_data=True)
    scene.journal.open_gate(f"{label}-arrived")
    setup.worker.assert_log_exists("waits in place", timeout=TIMEOUT)
    assert not scene.journal.events("started", label=label)

    setup.redis.start()
    scene.journal.wait_for("started", label=label, timeout=TIMEOUT)
    assert scene.holder(label)
    scene.journal.open_gate(label)
    wait_until(lambda: result.state == "SUCCESS", TIMEOUT)
    assert len(scene.journal.events("started", label=label)) == 1
