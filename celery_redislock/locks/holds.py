"""Reentrancy: the leases that a caller holds, and how often it has entered each.

They are kept on the caller itself, so nothing that it spawns inherits them.
"""

from typing import Any

from ..timing.keeper import Keeper
from ..timing.lease import Lease


class Hold:
    __slots__ = ("depth", "lease", "scoped")

    def __init__(self, lease: Lease, scoped: bool) -> None:
        self.lease = lease
        self.depth = 1
        #: Taken by a `with` block or a task, so it cannot rightly outlive the running task.
        self.scoped = scoped


Holds = dict[tuple[Keeper, str], Hold]


def holds_of(caller: Any) -> Holds:
    try:
        holds: Holds = caller._redislock_holds
    except AttributeError:
        holds = caller._redislock_holds = {}
    return holds


def open_hold(holds: Holds, keeper: Keeper, name: str) -> Hold | None:
    """A hold whose lease has ended is one that a forked process inherited."""
    hold = holds.get((keeper, name))
    return None if hold is None or hold.lease.ended else hold


def release_scoped(caller: Any, since: float) -> None:
    """Releases what a task's `with` blocks left: a time limit can land before `__exit__` runs."""
    holds = holds_of(caller)
    for (keeper, name), hold in list(holds.items()):
        if hold.scoped and hold.lease.granted_at >= since:
            del holds[keeper, name]
            keeper.release(hold.lease)
