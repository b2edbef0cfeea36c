"""The Celery app that every worker and beat runs. The broker's Redis also holds the locks."""

import os
import time
from typing import Any

from celery import Celery
from celery.signals import after_task_publish

from celery_redislock import current_lock, signals, singleton_task
from examples.periodic_refresh.history import LEASE, PERIOD, REBUILD, REFRESH, History

REDIS_URL = os.environ["REDIS_URL"]

app = Celery("periodic_refresh", broker=REDIS_URL, backend=REDIS_URL)
app.conf.beat_schedule = {"refresh the prices": {"task": REFRESH, "schedule": PERIOD}}
history = History(REDIS_URL, node=os.environ.get("NODE_NAME", "caller"))


# dedupe=False sends every tick to a worker, so that the timeline shows them all.
@singleton_task(app=app, name=REFRESH, key="cache:prices", once_per=PERIOD, dedupe=False)
def refresh_prices() -> None:
    work(seconds=0.3)
    history.redis.set("cache:prices", f"prices as of {time.ctime()}", ex=10 * PERIOD)


@singleton_task(app=app, name=REBUILD, key="search-index", lease=LEASE, backoff=0.5)
def rebuild_index(seconds: float) -> None:
    work(seconds)


def work(seconds: float) -> None:
    task = app.current_task
    history.record("started", task.name, task.request.id, token=current_lock().token)
    time.sleep(seconds)
    history.record("finished", task.name, task.request.id)


# The rest only feeds the timeline.


@after_task_publish.connect
def record_publish(sender: str, headers: dict[str, Any], **_: Any) -> None:
    history.record("sent", sender, headers["id"])


@signals.task_skipped.connect
def record_skip(sender: Any, task_id: str, reason: str, holder: str | None, **_: Any) -> None:
    history.record("skipped", sender.name, task_id, reason=reason, holder=holder)


@signals.lock_contended.connect
def record_deferral(sender: Any, task_id: str, outcome: str, holder: str | None, **_: Any) -> None:
    if outcome == "retry":
        history.record("deferred", sender.name, task_id, holder=holder)
