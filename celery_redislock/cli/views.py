"""Facts as lines for a terminal. Whatever a user named goes through `printable`."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, tzinfo

from msgspec import to_builtins

from ..operations import Finding, HolderInfo, JobInfo, LockInfo
from ..values.text import closest, printable, quoted

Row = Sequence[object]

#: One long name must not push every other row's columns off the screen.
_WIDEST_PADDING = 60
_HOLDER_COLUMNS = ("TASK", "TASK ID", "WORKER", "HELD", "LEASE LEFT")
OUTCOMES = {
    "free": "Nothing was released: that holder had already gone.",
    "stopped": "Released: the holder has stopped.",
    "expired": "Released when its lease ran out. The holder is dead, or has not stopped.",
    "forced": "Released by force. The holder may run on until its next renewal.",
    "pending": "The holder has been told to stop, and still has the lock. It keeps it until it "
    "stops or its lease runs out; --force frees it now.",
    "foreign": "Another client set this key, and cannot be told to stop. --force deletes it.",
}

_to_json = json.JSONEncoder(default=datetime.isoformat).encode


def as_json(fact: object) -> str:
    """In ASCII, so that no control character is left as it is."""
    return _to_json(to_builtins(fact, builtin_types=(datetime,)))


def as_json_list(facts: Iterable[object]) -> str:
    """One at a time: as objects, a long list would keep the garbage collector busy."""
    return f"[{', '.join(map(as_json, facts))}]"


def duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def table(header: Row, rows: Sequence[Row], indent: str = "") -> list[str]:
    cells = [["-" if cell is None else printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def list_lines(locks: Sequence[LockInfo], pattern: str, unlisted: int) -> Iterator[str]:
    if locks:
        rows = [row for lock in locks for row in _lock_rows(lock)]
        yield from table(("NAME", *_HOLDER_COLUMNS, "WAITING"), rows)
    elif pattern == "*":
        yield "No lock is in use."
    else:
        hint = "" if "*" in pattern else f" For a part of a name, write {quoted(f'*{pattern}*')}."
        yield f"No lock in use matches {quoted(pattern)}.{hint}"
    if unlisted:
        yield f"and {unlisted:,} more: give a PATTERN, or --limit 0 for all."


def doubts(name: str, lock: LockInfo, tasks: Collection[str]) -> list[str]:
    """A mistyped name is a free lock too, and must not pass for an idle job."""
    if lock.in_use or lock.jobs or name in tasks:
        return []
    by_function = {task.rpartition(".")[2].lower(): task for task in tasks}
    match = closest(name.rpartition(".")[2], by_function, cutoff=0.8)
    guess = f" Did you mean the task {quoted(by_function[match])}?" if match else ""
    return [f"If you expected a holder, `locks list` has the exact names in use.{guess}"]


def holder_lines(lock: LockInfo) -> list[str]:
    if not lock.holders:
        return [f"The lock {quoted(lock.name)} is free."]
    share = f" ({len(lock.holders)} of {lock.limit} permits)" if lock.limit > 1 else ""
    rows = [(*_holder_cells(holder), holder.token) for holder in lock.holders]
    heading = f"The lock {quoted(lock.name)} is held{share}:"
    return [heading, *table((*_HOLDER_COLUMNS, "TOKEN"), rows, "  ")]


def detail_lines(lock: LockInfo, zone: tzinfo) -> Iterator[str]:
    yield from holder_lines(lock)
    yield f"Waiters: {lock.waiters}"
    yield f"Parked calls: {lock.parked}"
    if lock.next_calls:
        rows = [(c.task, c.task_id, c.policy, duration(c.parked_for)) for c in lock.next_calls]
        yield from table(("TASK", "TASK ID", "POLICY", "PARKED"), rows, "  ")
        if unlisted := lock.parked - len(rows):
            yield f"  and {unlisted:,} more"
    for job in lock.jobs:
        yield from _job_lines(job, zone)


def finding_lines(findings: Sequence[Finding]) -> Iterator[str]:
    server = None
    for finding in findings:
        if finding.server != server:
            server = finding.server
            yield printable(server or "All together")
        yield f"  {finding.level:<8}{finding.topic:<12} {printable(finding.message)}"
        if finding.fix:
            yield f"  {'':<8}{'':<12} Fix: {printable(finding.fix)}"


def _lock_rows(lock: LockInfo) -> list[Row]:
    if lock.unreadable:
        return [(lock.name, None, None, "(unreadable)", None, None, None)]
    next_task = lock.next_calls[0].task if lock.next_calls else None
    holders = list(map(_holder_cells, lock.holders)) or [(next_task, None, None, None, None)]
    return [(lock.name, *cells, lock.waiters + lock.parked) for cells in holders]


def _holder_cells(holder: HolderInfo) -> Row:
    left = duration(holder.lease_left) or "no expiry"
    worker = holder.worker if holder.owner else "(another client)"
    held = duration(holder.held_for)
    return holder.task, holder.task_id, worker, held, left + " (stopping)" * holder.stopping


def _job_lines(job: JobInfo, zone: tzinfo) -> Iterator[str]:
    def when(time: datetime) -> str:
        return time.astimezone(zone).isoformat(" ", "seconds")

    yield f"Task {printable(job.task)}:"
    if job.last_started and job.last_ended and job.next_due:
        took = duration((job.last_ended - job.last_started).total_seconds())
        yield f"  Last successful run: {when(job.last_started)}, for {took}"
        yield f"  Next due: {when(job.next_due)}"
    elif job.next_due:
        yield "  Last successful run: none on record"
        yield "  Next due: now"
    if job.queued_id:
        yield f"  Queued: {printable(job.queued_id)}, for {duration(job.queued_for)}"
