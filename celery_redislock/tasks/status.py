"""What `task.lock_status()` tells."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal

from ..values.periods import restated
from .declaration import Declaration, Target


@dataclass(frozen=True, slots=True)
class LockStatus:
    name: str
    state: Literal["idle", "queued", "running"]
    #: The running or queued call. None if the holder is not a task message.
    task_id: str | None
    since: datetime | None
    #: With `once_per`, once there has been a successful run.
    next_due: datetime | None


def lock_status(declaration: Declaration, target: Target) -> LockStatus:
    """This job's own run or queued call comes first; else whoever has the lock, or is next."""
    store = declaration.keeper.store
    snapshot = store.inspect(store.keys(target.name), target.job, tickets=1)
    period, next_due = declaration.options.once_per, None
    if period is not None and snapshot.last_run is not None:
        next_due = _moment(restated(period, snapshot.last_run, declaration.app.timezone).due)

    own = [holder for holder in snapshot.holders if holder.about.get("job") == target.job]
    if not own and snapshot.queued:
        task_id, since = snapshot.queued
        return LockStatus(target.name, "queued", task_id, _moment(since), next_due)
    for holder in own or snapshot.holders:
        return LockStatus(target.name, "running", holder.task_id, _moment(holder.since), next_due)
    for ticket in snapshot.tickets:
        parked_at = _moment(ticket["since"] / 1000)
        return LockStatus(target.name, "queued", ticket["id"], parked_at, next_due)
    return LockStatus(target.name, "idle", None, None, next_due)


def _moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
