"""What an operator is told. Times come from Redis's clock; durations are seconds."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal

from ..storage.records import Holder, Snapshot


@dataclass(frozen=True, slots=True)
class HolderInfo:
    """A plain `Lock` has no task. Another client's key has nothing but `lease_left`."""

    task: str | None
    task_id: str | None
    worker: str | None
    token: int | None
    held_for: float | None
    #: None if another client set the key without an expiry.
    lease_left: float | None
    #: An operator has told it to stop.
    stopping: bool
    #: Names this one acquisition.
    owner: str | None


@dataclass(frozen=True, slots=True)
class ParkedCall:
    task: str
    task_id: str
    policy: str
    parked_for: float


@dataclass(frozen=True, slots=True)
class JobInfo:
    """One task with this key: its latest successful `once_per` run, and its queued call."""

    task: str
    last_started: datetime | None
    last_ended: datetime | None
    next_due: datetime | None
    queued_id: str | None
    queued_for: float | None


@dataclass(frozen=True, slots=True)
class LockInfo:
    name: str
    limit: int
    holders: list[HolderInfo]
    #: Callers that block until the lock is free.
    waiters: int
    parked: int
    #: The parked calls at the head of the line.
    next_calls: list[ParkedCall]
    #: Only `show_lock` looks for these.
    jobs: list[JobInfo]
    #: Its keys are damaged or another program's, so nothing else is known.
    unreadable: bool = False

    @property
    def in_use(self) -> bool:
        return bool(self.holders or self.waiters or self.parked or self.unreadable)


@dataclass(frozen=True, slots=True)
class Finding:
    #: An "error" breaks or endangers locks now. A "warning" slows them, or could not be checked.
    level: Literal["ok", "warning", "error"]
    #: "connection", "latency", "version", "eviction", "memory", "permissions", "lock" or "cache".
    topic: str
    #: The address of the server that it is about, if it is about one.
    server: str | None
    message: str
    fix: str | None = None


def lock_info(name: str, snapshot: Snapshot) -> LockInfo:
    now = snapshot.now
    holders = [_holder_info(holder, now) for holder in snapshot.holders]
    holders.sort(key=lambda holder: holder.token or 0)
    calls = [
        ParkedCall(call["task"], call["id"], call["kind"], between(call["since"] / 1000, now))
        for call in snapshot.tickets
    ]
    return LockInfo(name, snapshot.limit, holders, snapshot.waiters, snapshot.parked, calls, [])


def between(start: float, end: float) -> float:
    return round(max(0.0, end - start), 3)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, timezone.utc)


def _holder_info(holder: Holder, now: float) -> HolderInfo:
    return HolderInfo(
        task=holder.task,
        task_id=holder.task_id,
        worker=holder.worker,
        token=holder.token,
        held_for=None if holder.since is None else between(holder.since, now),
        lease_left=None if holder.expires is None else between(now, holder.expires),
        stopping=holder.stopped,
        owner=holder.owner,
    )
