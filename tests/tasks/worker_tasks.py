"""The tasks that the tests of this package run on workers."""

import time

from pydantic import BaseModel

from celery_redislock import SingletonTask, current_lock, signals, singleton_task
from tests.support import Journal, make_app
from tests.support.stalls import SHORT_LEASE

PERIOD = 2

app = make_app()
journal = Journal()


def work(task, label, gate=None):
    run = {"label": label, "id": task.request.id, "token": current_lock().token}
    journal.record("started", retries=task.request.retries, **run)
    if gate:
        journal.wait_at_gate(gate)
    journal.record("finished", **run)
    return label


def declare(name, key="{label}", **options):
    return singleton_task(app=app, name=name, bind=True, key=key, max_retries=0, **options)(work)


auto = declare("auto", backoff=0.1, dedupe=False)
other = declare("other")
short_lease = declare("short_lease", lease=SHORT_LEASE, on_locked="skip", dedupe=False)
retrying = declare("retrying", on_locked="retry", backoff=0.1)
waiting = declare("waiting", on_locked="wait", max_wait=60)
raising = declare("raising", on_locked="raise")
pair = declare("pair", limit=2, on_locked="retry", backoff=0.1)
striped = declare("striped", stripes=1, on_locked="skip", backoff=0.1)
hourly = declare("hourly", once_per=3600, dedupe=False)


class Hourly(SingletonTask):
    once_per = 3600
    on_locked = "retry"
    backoff = 0.1


@app.task(base=Hourly, name="takeover", bind=True, key="{label}")
def takeover(self, label):
    """Its first run fails, once the test has seen the other beat's call meet it."""
    if not journal.events("failing", label=label):
        journal.record("failing", label=label, id=self.request.id)
        journal.wait_at_gate(label)
        raise RuntimeError("the source is down")
    return work(self, label)


@singleton_task(app=app, name="refresh", bind=True, key="{label}", once_per=PERIOD)
def refresh(self, label):
    work(self, label)
    time.sleep(0.1)


class Order(BaseModel):
    id: str
    region: str = "eu"


@singleton_task(app=app, name="ship", key="{order.region}:{order.id}", pydantic=True)
def ship(order: Order):
    return current_lock().name


@singleton_task(app=app, name="own_name")
def own_name(*args, **kwargs):
    return current_lock().name


@signals.lock_acquired.connect
def record_grant(name, task_id, token, **_):
    journal.record("granted", name=name, id=task_id, at=token / 1e6)  # By Redis's clock.


@signals.lock_contended.connect
def record_contention(name, task_id, holder, outcome, **_):
    journal.record("contended", name=name, id=task_id, holder=holder, outcome=outcome)


@signals.task_skipped.connect
def record_skip(name, task_id, reason, **_):
    journal.record("skipped", name=name, id=task_id, reason=reason)
