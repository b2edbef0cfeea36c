"""One message, one completed run, however often the broker delivers it."""

import pytest
from celery import chain

from testbed import wait_until
from tests.messages.scene import POLICIES, SHORT_LEASES, TASKS, TIMEOUT, Scene, get


def send_repeatably(scene, signature):
    result, deliver = scene.intercept(signature)
    deliver()
    return result, deliver


@pytest.mark.parametrize("task", [*(f"late.{policy}" for policy in POLICIES), "late_pair"])
def test_a_copy_is_held_over_until_the_original_finishes(scene, task):
    head = scene.app.tasks[task].si(scene.key, "holder", True)
    result, redeliver = send_repeatably(scene, chain(head, scene.tasks.echo.s(scene.key)))
    scene.wait_for("started")
    redeliver()
    scene.wait_for("contended", outcome="hold_copy")
    assert result.parent.state == "PENDING"
    scene.finish()
    scene.wait_for("contended", outcome="drop_copy")
    assert (get(result), get(result.parent)) == ("holder", "holder")
    assert scene.started() == ["holder"]
    assert len(scene.events("echoed")) == 1


@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_a_copy_of_a_call_that_did_not_run_does_not_run_either(scene, policy):
    with scene.lock():
        result, redeliver = send_repeatably(scene, scene.tasks.late[policy].si(scene.key))
        get(result, propagate=False)
    redeliver()
    scene.wait_for("contended", outcome="drop_copy")
    assert scene.started() == []


@pytest.mark.parametrize("by_name", [False, True])
def test_a_task_id_that_is_sent_again_on_purpose_runs(scene, by_name):
    for count in (1, 2):
        options = {"args": [scene.key], "task_id": scene.key}
        if by_name:
            scene.app.send_task("late.auto", **options)
        else:
            scene.tasks.late["auto"].apply_async(**options)
        scene.wait_for("ended", count)


def test_a_rejected_message_runs_again(scene):
    assert get(scene.tasks.requeued["auto"].delay(scene.key, "run")) == "run"
    assert scene.started() == ["run", "run"]


def test_a_failure_that_is_not_acknowledged_may_be_delivered_again(scene):
    _, redeliver = send_repeatably(scene, scene.tasks.unacknowledged.si(scene.key, "fails"))
    scene.wait_for("ended")
    redeliver()
    scene.wait_for("ended", count=2)


def test_a_finished_message_is_recorded_only_if_it_can_have_copies(scene):
    get(scene.tasks.job["auto"].delay(scene.key))
    assert scene.keys() == []
    get(scene.tasks.late["auto"].delay(scene.key))
    [record] = scene.keys()
    wait_until(lambda: scene.redis.hexists(record, "done"), TIMEOUT)
    assert 7000 < scene.redis.ttl(record) <= 7200


@pytest.mark.slow
def test_a_copy_runs_once_the_first_holder_is_dead(new_scene):
    scene = new_scene(concurrency=1, args=["--prefetch-multiplier=1"], config=SHORT_LEASES)
    first = scene.setup.worker
    result, redeliver = send_repeatably(scene, scene.tasks.late["auto"].si(scene.key, "run", True))
    scene.wait_for("started")
    scene.setup.add_worker()
    redeliver()
    scene.wait_for("contended", outcome="hold_copy")
    first.kill()
    scene.wait_for("started", count=2)
    scene.finish("run")
    assert get(result) == "run"
    scene.assert_tidy()
    assert (len(scene.events("started")), len(scene.events("ended"))) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [False, True])
def test_the_redis_brokers_own_redeliveries_run_once(start_celery, label, by_name):
    options = {"visibility_timeout": 1, "polling_interval": 0.1}
    config = {"broker_transport_options": options}
    scene = Scene(start_celery(TASKS, config=config, concurrency=3), label)

    def send(name, *args, **options):
        if by_name:
            return scene.app.send_task(name, args, **options)
        return scene.app.tasks[name].apply_async(args, **options)

    def redeliver_until(condition):
        # Workers do this themselves, but only every 100 seconds.
        with scene.app.connection_for_write() as connection:
            qos = connection.default_channel.qos
            wait_until(lambda: qos.restore_visible(interval=1) or condition(), TIMEOUT)

    def deliveries(result):
        return scene.setup.worker.logs().count(f"[{result.id}] received")

    later = send("job.retry", label, "countdown", countdown=8)
    redeliver_until(lambda: deliveries(later) >= 3)
    assert get(later) == "countdown"
    scene.wait_for("contended", count=2, outcome="drop_copy", id=later.id)

    slow = send("late.auto", label, "holder", True)
    redeliver_until(lambda: scene.events("contended", outcome="hold_copy", id=slow.id))
    scene.finish()
    scene.wait_for("contended", outcome="drop_copy", id=slow.id)
    assert get(slow) == "holder"
    assert scene.started() == ["countdown", "holder"]
    scene.assert_tidy()


@pytest.mark.slow
@pytest.mark.parametrize("by_name", [False, True])
def test_rabbitmq_redelivers_a_dead_holders_message_and_it_runs(start_celery, label, by_name):
    scene = Scene(start_celery(TASKS, broker="rabbitmq", config=SHORT_LEASES), label)
    first, args = scene.setup.worker, (label, "run", True)
    task = scene.tasks.late["skip"]
    result = scene.app.send_task(task.name, args) if by_name else task.delay(*args)
    scene.wait_for("started")
    scene.setup.add_worker()
    first.kill()
    scene.wait_for("started", count=2)
    scene.finish("run")
    assert get(result) == "run"
    scene.assert_tidy()
