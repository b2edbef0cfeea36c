"""One task for each kind of call. All have the same body, which records what it does."""

import secrets
from time import monotonic, sleep

import redis
from celery import signals

from celery_redislock import SingletonTask, current_lock
from tests.chaos.plan import KINDS, LEASE, VISIBILITY_TIMEOUT
from tests.chaos.recording import STALL, record
from tests.support import make_app

STEP = 0.02

# A counter that takes no request with an older token than it has seen.
FENCED_COUNTER = """
if tonumber(ARGV[1]) < tonumber(redis.call('HGET', KEYS[1], 'token') or 0) then return false end
redis.call('HSET', KEYS[1], 'token', ARGV[1])
if ARGV[2] then redis.call('HSET', KEYS[1], 'count', ARGV[2]) end
return tonumber(redis.call('HGET', KEYS[1], 'count') or 0)
"""

app = make_app(
    broker_transport="tests.chaos.recording:Transport",
    broker_transport_options={"visibility_timeout": VISIBILITY_TIMEOUT},
    worker_prefetch_multiplier=2,
    redislock_lease=LEASE,
    redislock_backoff=0.1,
)
counter = redis.Redis.from_url(app.conf.result_backend).register_script(FENCED_COUNTER)


class PlannedFailure(Exception):
    pass


def body(task, key, number, seconds, ending):
    request, token = task.request, current_lock().token
    attempt, step = request.attempt, monotonic()
    is_fenced, until = KINDS[task.name].limit == 1, step + seconds
    call = {"kind": task.name, "key": key, "number": number}
    worked = False

    def leave():
        _note_stall(step)
        record("left", attempt=attempt, worked=worked)

    try:
        record("entered", attempt=attempt, token=token, until=until, **call)
        count = counter([f"counter:{key}"], [token]) if is_fenced else None
        try:
            while step < until:
                sleep(min(STEP, until - step))
                step = _note_stall(step)
            worked = True
        finally:
            # Also after an interrupt, as code would that cannot be interrupted.
            if is_fenced:
                count = None if count is None else counter([f"counter:{key}"], [token, count + 1])
                record("wrote", attempt=attempt, count=count)
        leave()
    except BaseException:
        leave()  # An interrupt can land anywhere, in the line above too, but it lands only once.
        raise
    if ending == "raise":
        raise PlannedFailure(attempt)
    if ending == "retry" and not request.retries:
        raise task.retry(countdown=0.05)
    return {"attempt": attempt}


def _note_stall(last_step):
    now = monotonic()
    if now - last_step > STEP + STALL:
        record("stalled", began=last_step, time=now)
    return now


for name, kind in KINDS.items():
    gives_up = kind.policy in ("auto", "retry", "wait")
    app.task(
        body,
        name=name,
        bind=True,
        base=SingletonTask,
        key="{key}",
        on_locked=kind.policy,
        limit=kind.limit,
        acks_late=kind.acks_late,
        reject_on_worker_lost=kind.acks_late,
        throws=(PlannedFailure,),
        **({"max_wait": LEASE * (1 if kind.policy == "wait" else 4)} if gives_up else {}),
    )


@signals.task_received.connect
def _received(request, **_):
    record("received", id=request.id, tag=request.message.delivery_tag)


@signals.task_prerun.connect
def _taken(task, task_id, **_):
    task.request.attempt = attempt = secrets.token_hex(6)
    record("taken", id=task_id, attempt=attempt, retries=task.request.retries)


@signals.task_postrun.connect
def _ended(task, state, retval, **_):
    error = type(retval).__name__ if isinstance(retval, BaseException) else None
    record("ended", attempt=task.request.attempt, state=state, error=error)
