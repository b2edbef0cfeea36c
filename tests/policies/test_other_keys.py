"""Calls of one task are duplicates only on one key."""

from contextlib import contextmanager

from celery.signals import before_task_publish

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
