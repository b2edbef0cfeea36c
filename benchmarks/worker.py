"""The app that the benchmarks' workers and `celery` commands load."""

import logging
import os
from pathlib import Path

from celery import signals

from benchmarks.journal import Journal
from benchmarks.tasks import Tasks
from celery_redislock.tasks import worker as hooks

app = Tasks(
    os.environ["BENCH_BROKER_URL"],
    os.environ["BENCH_LOCKS_URL"],
    Journal(Path(os.environ["BENCH_JOURNAL"])),
).app

if "BENCH_WITHOUT_US" in os.environ:
    assert signals.worker_init.disconnect(hooks._on_worker_init)
    assert signals.worker_process_init.disconnect(hooks._follow_tasks)

# The testbed needs INFO to see a worker start. No side should pay for a line per task.
for name in ("celery.app.trace", "celery.worker.strategy", "celery_redislock", "redis_lock"):
    logging.getLogger(name).setLevel(logging.ERROR)
