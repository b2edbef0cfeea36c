"""What a run exercised, and what its checks found."""

from collections import Counter

from celery import states

from tests.chaos.checks import CHECKS, why_lost

_SHOWN = 5


def report(history, violations):
    calls, bodies = history.events["called"], history.bodies
    by_id = {call.id: call for call in calls}
    outcomes = Counter(_outcome(history, by_id[r.id], r) for r in history.events["result"])
    hits = {
        "killed": sum(not (body.left or body.ended) for body in bodies),
        "lost their lock": sum(body.error == "LockLost" for body in bodies),
        "had a late write refused": sum(body.refused for body in bodies),
        "were a message's second run": len(bodies) - len({(b.id, b.retries) for b in bodies}),
    }
    lines = [
        _tally(len(calls), "calls", {"deduplicated": sum(call.deduplicated for call in calls)}),
        _tally(len(by_id), "results", outcomes),
        _tally(
            len(history.events["fault"]), "faults", Counter(f.kind for f in history.events["fault"])
        ),
        _tally(len(bodies), "bodies", hits),
        "",
    ]
    for check in CHECKS:
        found = violations.get(check.__name__, [])
        lines.append(f"{check.__name__}: {f'VIOLATED {len(found)} times' if found else 'ok'}")
        lines += [f"    {violation}" for violation in found[:_SHOWN]]
    return "\n".join(lines)


def _outcome(history, call, result):
    if result.state not in states.READY_STATES:
        return why_lost(history, call) or "unfinished"
    return f"skipped ({result.skipped})" if result.skipped else result.error or "succeeded"


def _tally(total, what, parts):
    details = ", ".join(f"{count:,} {name}" for name, count in sorted(parts.items()))
    return f"{total:,} {what}: {details or 'none'}"
