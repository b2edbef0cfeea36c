"""Taking a lock away from its holders."""

import math
import time
from dataclasses import dataclass
from typing import Any, Literal

from ..process import logger
from ..storage.link import Keys
from ..storage.store import Store
from ..values.names import Name
from ..values.options import Duration, parse, seconds
from ..values.text import quoted
from .details import show_lock
from .facts import HolderInfo, LockInfo
from .targets import locks_of

DEFAULT_TIMEOUT = 60.0
_POLL = 0.05

Outcome = Literal["free", "stopped", "expired", "forced", "pending", "foreign"]


@dataclass(frozen=True, slots=True)
class Release:
    name: str
    #: free     The holders had already gone.
    #: stopped  They let go.
    #: expired  A lease ran out: its holder is dead, or did not stop.
    #: forced   Their permits were freed at once.
    #: pending  They have been told to stop, and still held the lock at the timeout.
    #: foreign  Another client holds the key. Only `force` frees it.
    outcome: Outcome
    holders: list[HolderInfo]

    @property
    def done(self) -> bool:
        return self.outcome not in ("pending", "foreign")


def release_lock(
    target: Any, lock: Name | LockInfo, *, force: bool = False, timeout: Duration = DEFAULT_TIMEOUT
) -> Release:
    """Tells the holders to stop, and waits until they have. Parked calls stay in line.

    Given a `LockInfo`, it touches only the holders in it, and none that has come since.
    """
    given = parse("release_lock", {"timeout": timeout}, {"timeout": seconds(0, math.inf)})
    patience = given.get("timeout", DEFAULT_TIMEOUT)
    if not isinstance(lock, LockInfo):
        lock = show_lock(target, lock)
    elif lock.unreadable:
        show_lock(target, lock.name)  # Raises, unless it has been mended since.
    store = locks_of(target).keeper.store
    keys = store.keys(lock.name)
    found = store.stop(keys, [holder.owner or "" for holder in lock.holders], force)
    owners = {holder.owner for holder in found}
    outcome: Outcome
    if not found:
        outcome = "free"
    elif None in owners and not force:
        outcome = "foreign"
    else:
        verb = "was taken by force from" if force else "is being taken from"
        logger.info("The lock %s %s %s.", quoted(lock.name), verb, ", ".join(map(str, found)))
        outcome = "forced" if force else _await_end(store, keys, owners, patience)
    return Release(lock.name, outcome, [h for h in lock.holders if h.owner in owners])


def _await_end(store: Store, keys: Keys, owners: set[str | None], timeout: float) -> Outcome:
    give_up = time.monotonic() + timeout
    expiries: dict[str | None, float] = {}
    outcome: Outcome = "stopped"
    while True:
        snapshot = store.inspect(keys)
        present = {h.owner: h.expires or 0.0 for h in snapshot.holders if h.owner in owners}
        if any(expiries[owner] <= snapshot.now for owner in expiries.keys() - present.keys()):
            outcome = "expired"
        if not present:
            return outcome
        if time.monotonic() >= give_up:
            return "pending"
        expiries = present
        time.sleep(_POLL)
