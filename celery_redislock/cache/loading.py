"""Who loads a missing entry.

A process's readers share a flight. The flights' leaders take turns at the entry's lock, and the
first one loads. Its ticket lets it store the value, unless a write has voided that meanwhile.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from ..locks.lock import Lock
from ..values.errors import LockHeld, LockLost, LockUnavailable
from .entry import Entry
from .slot import Slot

#: A waiter leaves the lock's line this often, to see whether Redis is gone or a value was put.
_LOOK_UP_EVERY = 1.0


def get(slot: Slot, known_missing: bool) -> Any:
    waited = False
    while True:
        try:
            entry = None if known_missing else slot.hit()
        except LockUnavailable:
            fill = _load_in_outage
        else:
            if entry is not None:
                return entry.value
            if slot.is_denied():
                return None
            fill = _wait_or_load
            if slot.lock().held:  # The flight's leader may be waiting for this very caller.
                return fill(slot).value

        outcome = slot.store.flights.lead_or_follow(slot.key, partial(fill, slot))
        if isinstance(outcome, Entry):
            return outcome.value
        # The first flight may be older than an evict that this caller has seen, so Redis has
        # to vouch for its value. The second began after this call did, so its outcome stands.
        accepted = waited or (fill is _load_in_outage and outcome.exception() is None)
        if accepted and (payload := outcome.result()) is not None:
            return slot.source.options.serializer.loads(payload)
        waited, known_missing = True, False


def refresh(slot: Slot, unless_fresh: bool = False) -> Entry | None:
    """Returns the entry if it was loaded."""
    if unless_fresh and slot.fresh():
        return None
    lock = slot.lock()
    while not _take(lock):
        pass
    with _releasing(lock):
        if unless_fresh and slot.fresh():
            return None
        ticket = slot.store.begin_load(slot.key, locked=True)
        entry = _compute(slot, ticket)
        # Local tiers may hold what Redis has dropped to make room.
        slot.store.end_load(slot.key, entry, ticket, lock, announce=True)
        if entry.value is not None:
            slot.admit()
        return entry


def _wait_or_load(slot: Slot) -> Entry:
    store, lock = slot.store, slot.lock()
    lock_key = store.locks.keeper.store.layout.lock_key(lock.name)
    try:
        while not store.lock_outages.ask(lock_key, _take, lock):
            if entry := slot.hit():
                return entry
    except LockUnavailable:
        pass
    else:
        with _releasing(lock):
            return _load(slot, lock)
    return _load(slot, None)


def _load(slot: Slot, lock: Lock | None) -> Entry:
    store, locked, ticket = slot.store, lock is not None, b""
    with suppress(LockUnavailable):
        ticket = store.begin_load(slot.key, locked, unless_present=True)
        if not ticket and (entry := slot.hit()):
            return entry
        ticket = ticket or store.begin_load(slot.key, locked)
    if not ticket:
        return _load_in_outage(slot)
    entry = _compute(slot, ticket)
    with suppress(LockUnavailable):
        store.end_load(slot.key, entry, ticket, lock, announce=False)
    return entry


def _load_in_outage(slot: Slot) -> Entry:
    keep = slot.local_keeper(in_outage=True)
    entry = slot.compute()
    keep(entry)
    return entry


def _compute(slot: Slot, ticket: bytes) -> Entry:
    try:
        return slot.compute()
    except BaseException:
        slot.store.abandon_load(slot.key, ticket)
        raise


def _take(lock: Lock) -> bool:
    """As `with` would, so that a task's end releases it if a time limit lands just after this."""
    with suppress(LockHeld):
        lock.enter_within(_LOOK_UP_EVERY)
        return True
    return False


@contextmanager
def _releasing(lock: Lock) -> Iterator[None]:
    """A lost lock is logged, and keeps the value out of Redis. The caller still gets it."""
    try:
        yield
    finally:
        with suppress(LockLost):
            lock.release()
