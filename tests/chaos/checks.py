"""The promises, as checks on a history. Each yields a sentence for every violation.

A check excuses only what the documented limits allow, and only where the history shows the cause.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate, pairwise

from celery import states

from tests.chaos.plan import KILLS, KINDS, LEASE
from tests.chaos.recording import STALL

#: A holder that is hindered for less than this must keep its lock.
HARMLESS = LEASE / 2
#: How long a body that was stopped, and has lost its lock, may go on before its interrupt.
UNWINDING = LEASE / 4
#: Once Redis has kept it waiting this long in vain, a caller publishes unchecked for a while.
SLOW_CALL, COOL_OFF = 0.25, 3.0


def never_two_at_once(history):
    for key, bodies in _grouped(history.bodies, lambda body: body.key).items():
        yield from _crowding(history, bodies, KINDS[bodies[0].kind].limit, f"hold {key}")


def one_copy_at_a_time(history):
    for bodies in _grouped(history.bodies, lambda body: (body.id, body.retries)).values():
        yield from _crowding(history, bodies, 1, "are one message")


def _crowding(history, bodies, limit, what):
    inside = []
    for body in bodies:
        inside = [other for other in inside if history.end_of(other) > body.entered] + [body]
        if len(inside) > limit:
            newest = max(other.token for other in inside)
            end = min(map(history.end_of, inside))
            late = [
                other
                for other in inside
                if other.token < newest and _is_late(history, other, body.entered, end)
            ]
            if len(inside) - len(late) > limit:
                names = " and ".join(map(str, inside))
                yield f"{names} {what} together from {body.entered:.3f} to {end:.3f}"


def _is_late(history, body, start, end):
    """Whether it was stopped as its lease ran out, and hardly ran between these times."""
    was_stopped = history.stopped(body.pid, max(body.taken, start - LEASE), end) >= STALL
    return was_stopped and end - start - history.stopped(body.pid, start, end) <= UNWINDING


def live_holders_keep_their_locks(history):
    for body in history.bodies:
        if body.error == "LockLost" and not _was_hindered(history, body, body.ended):
            yield f"{body} lost {body.key} at {body.ended:.3f}, with nothing in its way"


def _was_hindered(history, attempt, until):
    """By a fault, or by a machine so busy that it took long to get into or out of the body."""
    hindered = history.hindered(attempt.node, attempt.pid, attempt.taken, until)
    before = attempt.entered - attempt.taken if attempt.entered else 0
    after = attempt.ended - attempt.left if attempt.ended and attempt.left else 0
    return hindered + before + after >= HARMLESS


def tokens_rise(history):
    for key, bodies in _grouped(history.bodies, lambda body: body.key).items():
        for token, sharers in _grouped(bodies, lambda body: body.token).items():
            if len(sharers) > 1:
                yield f"{sharers[0]} and {sharers[1]} both have the token {token} of {key}"
        entries = [body.entered for body in bodies]
        highest = [0, *accumulate((body.token for body in bodies), max)]
        for body in bodies:
            if body.token < (earlier := highest[bisect_left(entries, body.taken)]):
                yield f"{body} got the token {body.token} of {key}, after another had {earlier}"


def tokens_refuse_late_writes_only(history):
    for body in history.bodies:
        if body.refused and not history.stopped(body.pid, body.taken, history.end_of(body)):
            yield f"{body} was never stopped, but its write to {body.key} was refused"
    writers = [body for body in history.bodies if body.count is not None]
    for (key, count), same in _grouped(writers, lambda body: (body.key, body.count)).items():
        if len(same) > 1:
            yield f"{same[0]} and {same[1]} both counted {key} up to {count}"


def one_completed_run(history):
    for bodies in _grouped(history.bodies, lambda body: (body.id, body.retries)).values():
        for first, again in pairwise(bodies):
            if not any(_may_be_repeated(history, a) for a in _predecessors(history, again)):
                yield f"{again} ran at {again.entered:.3f}, after {first} had"


def _predecessors(history, body):
    return [a for a in history.attempts_of[body.id] if a.entered and a.entered < body.entered]


def _may_be_repeated(history, body):
    """Whether Redis could not learn in time that it had finished."""
    until = (body.ended or math.inf) + HARMLESS
    return history.death(body.pid, body.taken) < until or _was_hindered(history, body, until)


def every_call_ends(history):
    results = _results(history)
    for call in _first_calls(history):
        result = results[call.id]
        if result.state not in states.READY_STATES and not why_lost(history, call):
            yield f"{call.kind}[{call.id}] on {call.key} is still {result.state}"
    # A worker pops one message at a time, so each kill explains the loss of one.
    if (vanished := len(_vanished(history))) > len(history.faults(["kill_worker"])):
        yield f"{vanished} messages reached no worker, which is more than the kills explain"
    for failure in history.events["call_failed"]:
        yield f"call {failure.number} of {failure.kind} raised {failure.error}"


def why_lost(history, call):
    """The reason why Celery alone would have lost this call too, if there is one."""
    received = [event for event in history.events["received"] if event.id == call.id]
    attempts = history.attempts_of[call.id]
    # kombu pops a message first and records it as unacknowledged afterwards.
    unseen = [message for message in _vanished(history) if message.id == call.id]
    if any(kill.time > sent.time for sent in unseen for kill in history.faults(["kill_worker"])):
        return "dropped by the broker"
    # Celery sends a retry first and stores RETRY afterwards, by when the retry may have ended.
    ends = [a.left for a in attempts if a.retries and a.left and a.state in states.READY_STATES]
    if any(a.state == states.RETRY and a.ended > end for a in attempts for end in ends):
        return "overwritten by Celery's RETRY"
    if KINDS[call.kind].acks_late:
        return None
    killed = any(not a.ended and history.death(a.pid, a.taken) < math.inf for a in attempts)
    untaken = received and not any(a.taken > received[-1].time for a in attempts)
    if killed or (untaken and history.death(received[-1].pid, received[-1].time) < math.inf):
        return "acknowledged early and killed"
    return None


def _vanished(history):
    """The messages that reached no worker after they were last put in the queue."""
    seen = {event.tag: event.time for event in history.events["received"]}
    unseen = [event for event in history.events["sent"] if event.tag not in seen]
    unseen += [event for event in history.events["restored"] if event.time > seen.get(event.tag, 0)]
    return list({event.tag: event for event in unseen}.values())


def results_are_earned(history):
    results = _results(history)
    for call in _first_calls(history):
        result, policy = results[call.id], KINDS[call.kind].policy
        name = f"{call.kind}[{call.id}]"
        if result.skipped:
            if policy not in ("auto", "skip", "latest"):
                yield f"{name} was skipped"
        elif result.state == states.SUCCESS:
            body = history.attempts.get(result.value)
            if not (body and body.worked and (body.kind, body.key) == (call.kind, call.key)):
                yield f"{name} succeeded without a run of its task and key"
            elif body.id != call.id and policy != "join":
                yield f"{name} has the result of {body}"
        elif result.state == states.FAILURE and result.error not in _errors_of(history, policy):
            yield f"{name} failed with {result.error}"


def _errors_of(history, policy):
    errors = ["PlannedFailure", "LockLost"]
    errors += ["LockHeld"] if policy in ("auto", "retry", "wait", "raise") else []
    # The sweep takes a run whose lease has run out for dead.
    return errors + (["WorkerLostError"] if history.events["fault"] else [])


def queued_calls_keep_their_order(history):
    calls = [call for call in _ordered_calls(history, "queue") if not call.own_id]
    for line in _grouped(calls, lambda call: call.key).values():
        starts = [(call, _first_body(history, call.id)) for call in line]
        for (call, ahead), (_, behind) in pairwise(start for start in starts if start[1]):
            if behind.entered < ahead.entered and not _missed_its_turn(history, call, behind):
                yield f"{behind} overtook {ahead} on {call.key} at {behind.entered:.3f}"


def _missed_its_turn(history, call, overtaker):
    """Whether a worker took it in time, and then died or was cut off before the body began."""
    return any(
        history.death(a.pid, a.taken) < (a.ended or math.inf)
        or history.hindered(a.node, a.pid, a.taken, a.entered or a.ended or math.inf)
        for a in history.attempts_of[call.id]
        if a.taken < overtaker.entered
    )


def no_update_is_lost(history):
    results, jobs = _results(history), _grouped(history.bodies, lambda body: (body.kind, body.key))
    calls = [call for call in history.events["called"] if KINDS[call.kind].policy == "latest"]
    for job, updates in _grouped(calls, lambda call: (call.kind, call.key)).items():
        newest = max((body.number for body in jobs.get(job, ())), default=-1)
        last = updates[-1]
        died = results[last.id].error == "WorkerLostError" and history.faults(KILLS)
        if newest < last.number and not (died or why_lost(history, last)):
            yield f"no run of {last.kind} on {last.key} had its last call, number {last.number}"
    for call in calls:
        body = _first_body(history, call.id)
        if body and body.number < call.number:
            yield f"call {call.number} was merged into {body}, which ran with call {body.number}"


def no_update_is_undone(history):
    """By an older call that runs after a newer one. Only a task's own retry may."""
    numbers = {call.number for call in _ordered_calls(history, "latest")}
    bodies = [body for body in history.bodies if body.number in numbers and not body.retries]
    for runs in _grouped(bodies, lambda body: (body.kind, body.key)).values():
        for before, after in pairwise(sorted(runs, key=lambda body: body.token)):
            if after.number < before.number:
                yield f"{after} ran call {after.number} after call {before.number} had run"


def nothing_hangs_or_dies_by_itself(history):
    for attempt in history.attempts.values():
        if not attempt.ended and history.death(attempt.pid, attempt.taken) == math.inf:
            yield f"{attempt} never ended, and was not killed"
    for exited in history.events["exited"]:
        yield f"{exited.node} exited"


def nothing_is_left_behind(history):
    for leftover in history.events["left_behind"]:
        yield f"{leftover.key} is still in Redis"


def _ordered_calls(history, policy):
    """The calls on a mutex whose place Redis could fix as they were made."""
    return [
        call
        for call in history.events["called"]
        if (KINDS[call.kind].policy, KINDS[call.kind].limit) == (policy, 1)
        and not _may_be_unchecked(history, call)
    ]


def _may_be_unchecked(history, call):
    return any(
        other.number == call.number
        or (other.time - other.began > SLOW_CALL and 0 < call.began - other.time < COOL_OFF)
        for other in history.events["warned"]
    )


def _first_body(history, task_id):
    bodies = [attempt for attempt in history.attempts_of[task_id] if attempt.entered]
    return min(bodies, key=lambda body: body.entered, default=None)


def _first_calls(history):
    return [calls[0] for calls in _grouped(history.events["called"], lambda c: c.id).values()]


def _results(history):
    return {result.id: result for result in history.events["result"]}


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


CHECKS = (
    never_two_at_once,
    one_copy_at_a_time,
    live_holders_keep_their_locks,
    tokens_rise,
    tokens_refuse_late_writes_only,
    one_completed_run,
    every_call_ends,
    results_are_earned,
    queued_calls_keep_their_order,
    no_update_is_lost,
    no_update_is_undone,
    nothing_hangs_or_dies_by_itself,
    nothing_is_left_behind,
)


def violations(history):
    """By the name of each check that fails."""
    return {check.__name__: found for check in CHECKS if (found := list(check(history)))}
