"""Tasks to look at from outside."""

import time

from celery_redislock import singleton_task
from tests.support import Journal, make_app

app = make_app()
journal = Journal()


@singleton_task(app=app, name="ops.work", key="work:{label}", on_locked="queue", lease=12)
def work(label, step, deaf=False):
    """`deaf` stands for code that cannot be interrupted."""
    try:
        journal.record("started", label=label, step=step)
        journal.wait_at_gate(f"{label}-{step}")
    finally:
        journal.record("unwinding", label=label, step=step)
        if deaf:
            journal.wait_at_gate(f"{label}-unwound")
        time.sleep(0.1)
        journal.record("ended", label=label, step=step)
    return step


@singleton_task(app=app, name="ops.hourly", key="hourly:{label}", once_per=3600)
def hourly(label):
    return label


@singleton_task(app=app, name="ops.hashed", once_per=3600, stripes=4)
def hashed(label):
    return label
