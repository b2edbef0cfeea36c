"""Calls of one task are duplicates only on one key."""

from contextlib import contextmanager

from celery.signals import before_task_publish

from celery_redislock import was_skipped
from tests.messages.scene import get


@contextmanager
def rewriting_the_key(key):
    def rewrite(body, **_):
        body[1]["key"] = key

    before_task_publish.connect(rewrite)
    try:
        yield
    finally:
        before_task_publish.disconnect(rewrite)


def test_a_claim_ends_although_the_worker_sees_another_key(scene):
    with rewriting_the_key(f"{scene.key}-rewritten"):
        result = scene.tasks.job["auto"].delay(key=scene.key)
    assert get(result) == "run"
    assert scene.journal.events("started", key=f"{scene.key}-rewritten")
    scene.assert_tidy()


def test_a_run_that_is_replaced_by_a_call_for_another_key_closes_its_own_period(start_celery):
    hourly = start_celery("tests.policies.other_key_tasks", pool="solo").tasks.hourly
    assert get(hourly.delay("a", then="b")) == "b"
    assert was_skipped(get(hourly.apply_async(["a"], task_id="not deduplicated")))
