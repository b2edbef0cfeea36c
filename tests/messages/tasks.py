"""Tasks for the message and policy tests.

Each takes the lock's name, and a name for the run. A run with `gate` blocks until the gate of its
name is opened.
"""

import os
import signal

from celery import signals
from celery.exceptions import Reject

from celery_redislock import SingletonTask, current_lock
from celery_redislock.signals import lock_contended, lock_released, task_skipped
from tests.support import Journal, make_app
from tests.support.stalls import SHORT_LEASE, patient_publishing

POLICIES = ("auto", "skip", "retry", "wait", "raise", "queue", "latest", "join")

app = make_app(
    redislock_backoff=0.1,
    broker_transport_options={"polling_interval": 0.1},
    accept_content=["json", "pickle"],
)
journal = Journal()


def work(task, key, name, gate):
    request = task.request
    token = current_lock().token
    journal.record("started", key=key, name=name, id=request.id, token=token)
    if gate:
        journal.wait_at_gate(f"{key}/{name}")
    journal.record("ended", key=key, name=name)
    if name == "fails":
        raise ValueError(name)
    return name


def singleton(name, **options):
    return app.task(name=name, base=SingletonTask, bind=True, **{"key": "{key}"} | options)


def declare(task_name, **options):
    def run(self, key, name="run", gate=False, payload=None):
        return work(self, key, name, gate)

    return singleton(task_name, **options)(run)


def declare_others(policy):
    @singleton(f"retrying.{policy}", on_locked=policy, max_retries=1)
    def retrying(self, key, countdown=0, gate=False):
        name = work(self, key, f"try{self.request.retries}", gate and not self.request.retries)
        if not self.request.retries:
            try:
                self.retry(countdown=countdown)
            finally:
                journal.wait_at_gate(f"{key}/unwind")
        return name

    @singleton(
        f"autoretrying.{policy}",
        on_locked=policy,
        autoretry_for=(KeyError,),
        retry_kwargs={"countdown": 0, "max_retries": 2},
    )
    def autoretrying(self, key):
        name = work(self, key, f"try{self.request.retries}", False)
        if self.request.retries < 2:
            raise KeyError(name)
        return name

    @singleton(f"replacing.{policy}", on_locked=policy)
    def replacing(self, key, name="first"):
        work(self, key, name, False)
        if name == "first":
            try:
                self.replace(self.si(key, "second"))
            finally:
                journal.wait_at_gate(f"{key}/unwind")
        return name

    @singleton(f"calling.{policy}", on_locked=policy)
    def calling(self, key, name="first"):
        if name == "first":
            result = self.delay(key, "second")
            journal.record("called", key=key, id=result.id, deduplicated=result.deduplicated)
        return work(self, key, name, name == "first")


job = {policy: declare(f"job.{policy}", on_locked=policy) for policy in POLICIES}
late = {policy: declare(f"late.{policy}", on_locked=policy, acks_late=True) for policy in POLICIES}
for policy in POLICIES:
    declare_others(policy)

other = declare("other")
undeduplicated = declare("undeduplicated", dedupe=False)
debounced = declare("debounced", on_locked="latest", debounce=0.5)
two_at_once = declare("two_at_once", on_locked="queue", limit=2)
late_pair = declare("late_pair", on_locked="retry", limit=2, acks_late=True)
unacknowledged = declare("unacknowledged", acks_late=True, acks_on_failure_or_timeout=False)
outliving = declare("outliving", on_lost="continue", renew=False, lease=SHORT_LEASE)
brief = declare("brief", lease=SHORT_LEASE)
impatient = declare("impatient", on_locked="queue", max_wait=0.3)
tracked = {
    policy: declare(f"tracked.{policy}", on_locked=policy, track_started=True)
    for policy in ("retry", "queue")
}


def _describe(self, key, secret=None):
    request, route = self.request, self.request.delivery_info
    fields = ("id", "retries", "root_id", "parent_id", "argsrepr", "kwargsrepr", "expires")
    fields += ("timelimit", "shadow", "compression", "reply_to", "stamps", "ignore_result")
    return {name: request.get(name) for name in fields} | {
        "header": request.headers["tenant"],
        "route": [route["routing_key"], route["priority"]],
        "secret": repr(secret),
    }


describe = singleton("describe", max_retries=0)(_describe)
describe_in_line = singleton("describe_in_line", on_locked="queue")(_describe)


def _requeued(self, key, name, gate=False):
    is_first = not journal.events("started", key=key)
    work(self, key, name, gate)
    if is_first:
        raise Reject(requeue=True)
    return name


requeued = {
    policy: singleton(f"requeued.{policy}", on_locked=policy, acks_late=True)(_requeued)
    for policy in ("auto", "queue", "latest")
}


@singleton("retrying_slowly")
def retrying_slowly(self, key):
    work(self, key, f"try{self.request.retries}", gate=True)
    self.retry(countdown=0)


@app.task(name="echo")
def echo(value, key=None):
    journal.record("echoed", key=key, value=value)
    return value


@app.task(name="errback")
def errback(request, error, traceback, key):
    journal.record("errback", key=key, error=type(error).__name__)


@app.task(name="occupy")
def occupy(gate):
    journal.record("occupied", gate=gate)
    journal.wait_at_gate(gate)


@signals.worker_init.connect
def publish_patiently(**_):
    patient_publishing().start()


@lock_contended.connect
def note_contention(name, task_id, outcome, **_):
    journal.record("contended", key=name, id=task_id, outcome=outcome)


@task_skipped.connect
def note_skip(name, task_id, reason, holder, **_):
    journal.record("skipped", key=name, id=task_id, reason=reason, holder=holder)


def die_at(step):
    """Makes this worker SIGKILL itself at one step of a hand-off."""
    from celery_redislock.tasks.envelope import Envelope

    def die(**_):
        journal.record("died", step=step)
        os.kill(os.getpid(), signal.SIGKILL)

    def publish_and_die(envelope, producer, publish=Envelope.publish, **how):
        if step == "after publishing":
            publish(envelope, producer, **how)
        die()

    def die_on_second(args, **_):
        if args[1] == "second":
            die()

    if step == "before the release":
        globals()["work"] = lambda *args, work=work: (work(*args), die())
    elif step in ("after the release", "after publishing"):
        Envelope.publish = publish_and_die
    elif step == "before the result":
        lock_released.connect(die, weak=False)
    elif step == "after the ack":
        signals.task_prerun.connect(die_on_second, weak=False)


if step := os.environ.get("DIE_AT"):
    die_at(step)
