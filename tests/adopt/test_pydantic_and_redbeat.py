"""`pydantic=True` and RedBeat, on a real worker."""

import pytest

from celery_redislock import was_skipped
from testbed import wait_until


@pytest.fixture(scope="module")
def setup(start_module_celery):
    return start_module_celery("tests.adopt.tasks")


@pytest.mark.parametrize("name", ["by_all_arguments", "by_template", "by_function"])
def test_a_model_and_its_dict_are_one_call(setup, label, name, patient_caller):
    task, order = getattr(setup.tasks, name), setup.tasks.Order(id=label)
    first = task.delay(order.model_dump())
    assert setup.journal.wait_for("started", label=label).kind == "Order"

    assert task.lock_status(order).task_id == first.id
    assert task.delay({"id": label}).id == first.id
    on_the_worker = setup.app.send_task(task.name, [{"id": label, "cents": "100"}])
    assert was_skipped(on_the_worker.get(timeout=30))
    setup.journal.open_gate(label)
    assert first.get(timeout=30) == {"id": label, "cents": 100}


def test_only_if_gets_the_model(setup, label):
    marker = setup.tasks.by_function.delay({"id": label, "cents": 0}).get(timeout=30)
    assert marker["reason"] == "only_if"


def test_redbeat_ticks_run_once_per_period(setup):
    config = {"beat_schedule": {"often": {"task": "hourly", "schedule": 0.5}}}
    config |= {"redbeat_redis_url": setup.redis.url, "beat_max_loop_interval": 0.5}
    beat = setup.add_beat(config=config, args=["--scheduler=redbeat.RedBeatScheduler"])
    wait_until(lambda: setup.worker.logs().count("skipped (period)") >= 2, 60)
    beat.kill()
    assert setup.redis.client.exists("redbeat:often")
    assert len(setup.journal.events("hourly")) == 1
