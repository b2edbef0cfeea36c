"""Tasks that hold the lock named by their label, in one of several manners."""

import ctypes
import os
import threading
import time

from celery.signals import task_prerun, worker_init

from celery_redislock import SingletonTask, current_lock, signals
from tests.faults.leases import LEASE, LONG_LEASE
from tests.support import Journal, make_app

app = make_app()
journal = Journal()


def wait(label):
    journal.record("waiting", label=label)
    journal.wait_at_gate(label)


def sleep(label):
    time.sleep(60)


def spin(label, seconds=60):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def hold_gil(label, seconds):
    ctypes.PyDLL(None).sleep(seconds)


def catch_everything(label, times=3):
    """Not a loop, between whose rounds an interrupt could land."""
    if times:
        try:
            catch_everything(label, times - 1)
        except BaseException:
            journal.record("swallowed", label=label)
    wait(label)


def clean_up_slowly(label):
    try:
        wait(label)
    finally:
        journal.record("cleaning", label=label)
        journal.wait_at_gate(f"{label}-cleanup")
        journal.record("cleaned", label=label)


def fail_in_cleanup(label):
    try:
        wait(label)
    finally:
        raise KeyError(label)


def work_in_thread(label):
    threading.Thread(target=sleep, args=[label], daemon=True).start()
    wait(label)


def fork(label):
    """The forked process unwinds through the library, as one that calls `sys.exit` does."""
    parent = os.getpid()
    try:
        direct(f"{label}-inner", "fork_and_exit")
    finally:
        if os.getpid() != parent:
            os._exit(0)
    journal.record("forked", label=label)
    wait(label)


def fork_and_exit(label):
    if (pid := os.fork()) == 0:
        journal.record("in fork", held=current_lock().held)
        raise SystemExit
    os.waitpid(pid, 0)


def call_exit(label):
    wait(label)
    raise SystemExit(3)


def declare(name, **options):
    @app.task(name=name, base=SingletonTask, key="{label}", **options)
    def task(label, manner="wait", *args):
        try:
            token = current_lock().token if name != "reckless" else None
            journal.record("started", label=label, token=token)
            globals()[manner](label, *args)
        except BaseException as error:
            journal.record("unwound", label=label, by=type(error).__name__)
            raise
        journal.record("finished", label=label)
        return label

    return task


default = declare("default")
direct = declare("direct")
brief = declare("brief", lease=LEASE)
timed = declare("timed", lease=LONG_LEASE)
capped = declare("capped", max_hold=LEASE)
fixed = declare("fixed", lease=LEASE, renew=False)
stubborn = declare("stubborn", lease=LEASE, on_lost="continue")
strict = declare("strict", on_unavailable="raise")
reckless = declare("reckless", on_unavailable="run")


@app.task(name="occupy")
def occupy(gate):
    journal.record("occupied")
    journal.wait_at_gate(gate, timeout=120)


def record_loss(name, reason, **_):
    journal.record("lost", label=name, reason=reason)


def stop_before_lock(task, **_):
    if label := task.request.get("stop_before_lock"):
        journal.record("arrived", label=label)
        journal.wait_at_gate(f"{label}-arrived")


@worker_init.connect
def connect_receivers(**_):
    """Only in a worker of this setup: the test process imports this module too."""
    if journal.env.items() <= os.environ.items():
        signals.lock_lost.connect(record_loss)
        task_prerun.connect(stop_before_lock)
