"""Tasks on a worker that serves metrics, beside receivers that always fail."""

import os

from celery.signals import worker_process_init

from celery_redislock import cached, signals, singleton_task
from celery_redislock.metrics import enable_metrics
from tests.support import Journal, make_app

app = make_app(worker_proc_alive_timeout=60)  # A child loads `warmed` before it reports in.
journal = Journal()

if "METRICS_PORT" in os.environ:
    for name in signals.__all__:
        getattr(signals, name).connect(lambda **_: 1 / 0, weak=False)
    worker_process_init.connect(lambda **_: warmed(), weak=False)
    enable_metrics(port=os.environ["METRICS_PORT"])
    enable_metrics()


@singleton_task(app=app, name="gated", key="secret:{label}", lease=9, dedupe=False)
def gated(label):
    try:
        journal.record("started", label=label)
        journal.wait_at_gate(label)
    finally:
        journal.wait_at_gate(f"{label}-counted")  # Its child may exit right after this.


@singleton_task(app=app, name="reading")
def reading(number):
    return square(3)


@cached(app=app, ttl=600)
def square(number):
    return number * number


@cached(app=app, name="warmed", ttl=600)
def warmed():
    return "as a child starts"
