"""Turns the history into a timeline, and checks the demo's claims against it."""

from collections.abc import Iterator
from dataclasses import dataclass

from examples.periodic_refresh.history import LEASE, PERIOD, REBUILD, REFRESH, Event, select

SKIP_REASONS = {
    "period": "this period's run is done",
    "duplicate": "the same job is running",
    "locked": "the lock is held",
}


@dataclass(frozen=True)
class RebuildCalls:
    """The task ids that the four calls of `rebuild_index` were given."""

    long: str
    repeated: str
    skipping: str
    retrying: str


def timeline(events: list[Event], task: str, calls: RebuildCalls) -> Iterator[str]:
    labels = {e.task_id: f"tick from {e.node}" for e in select(events, "sent", task=REFRESH)}
    labels[calls.repeated] = "second delay()"
    unpublished = "tick" if task == REFRESH else "second delay()"  # Such a call has no id.
    labels[calls.long] = "long run"
    labels[calls.skipping] = 'on_locked="skip"'
    labels[calls.retrying] = 'on_locked="retry"'
    for event in select(events, "started", "finished", "skipped", "deferred", task=task):
        outcome = {
            "started": "RUNS",
            "finished": "done",
            "skipped": f"skipped: {SKIP_REASONS.get(event.reason or '', event.reason)}",
            "deferred": "back to the broker: the lock is held",
        }[event.kind]
        if event.holder in labels:
            outcome += f" ({labels[event.holder]})"
        label = labels.get(event.task_id, unpublished)
        yield f"{event.time - events[0].time:5.1f} s  {event.node:<8}  {label:<17}  {outcome}"


def claims(events: list[Event], calls: RebuildCalls) -> Iterator[tuple[bool, str]]:
    """Each claim, after whether the history bears it out."""
    ticks = select(events, "sent", task=REFRESH)
    beats = len({tick.node for tick in ticks})
    periods = int((ticks[-1].time - ticks[0].time) / PERIOD) + 1
    runs = len(select(events, "finished", task=REFRESH))
    yield (
        beats == 2 and abs(runs - periods) <= 1,
        f"Once per period: {beats} beats sent {len(ticks)} ticks in {periods} periods, "
        f"and {runs} ran.",
    )

    yield (
        all(ran_one_at_a_time(events, task) for task in (REFRESH, REBUILD)),
        "Never two at once: each run ended before the next began, under a higher fencing token.",
    )

    start, *_, end = select(events, "started", "finished", task_id=calls.long)
    held_back = select(events, "skipped", "deferred", holder=calls.long)
    yield (
        any(start.time + LEASE < event.time < end.time for event in held_back),
        f"A run of {end.time - start.time:.1f} s still held its lock after its {LEASE} s lease.",
    )

    def course(task_id: str) -> set[str]:
        return {event.kind for event in events if event.task_id == task_id} - {"sent"}

    yield (
        calls.repeated == calls.long,
        "A second delay() published nothing, and got the running call's result.",
    )
    yield course(calls.skipping) == {"skipped"}, 'The "skip" duplicate did not run, and said why.'
    yield (
        course(calls.retrying) == {"deferred", "started", "finished"},
        'The "retry" duplicate went back to the broker, and ran afterwards.',
    )


def ran_one_at_a_time(events: list[Event], task: str) -> bool:
    steps = select(events, "started", "finished", task=task)
    starts = select(steps, "started")
    in_turn = [(kind, start.task_id) for start in starts for kind in ("started", "finished")]
    tokens = [start.token or 0 for start in starts]
    return [(s.kind, s.task_id) for s in steps] == in_turn and tokens == sorted(set(tokens))
