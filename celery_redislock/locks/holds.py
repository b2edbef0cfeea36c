"""Reentrancy: the leases that a caller holds.

They are kept on the caller itself, so nothing that it spawns inherits them.
"""

from typing import Any

from ..timing.keeper import Keeper
from ..timing.lease import Lease

Holds = dict[tuple[Keeper, str], Lease]


def holds_of(caller: Any) -> Holds:
    try:
        holds: Holds = caller._redislock_holds
    except AttributeError:
        holds = caller._redislock_holds = {}
    return holds


def open_hold(holds: Holds, keeper: Keeper, name: str) -> Lease | None:
    """A lease that has ended is one that a forked process inherited."""
    lease = holds.get((keeper, name))
    return None if lease is None or lease.ended else lease


def release_scoped(caller: Any, since: float) -> None:
    """Releases what a task's `with` blocks left: a time limit can land before `__exit__` runs."""
    holds = holds_of(caller)
    for (keeper, name), lease in list(holds.items()):
        if lease.scoped and lease.granted_at >= since:
            del holds[keeper, name]
            keeper.release(lease)
