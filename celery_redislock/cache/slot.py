"""One entry, and the call that computes it: reading, loading and writing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..locks.holds import holds_of, open_hold
from ..locks.lock import Lock
from ..process import current_caller
from ..values.errors import LockLost, LockUnavailable
from .bloom import BloomFilter, is_id
from .entry import Entry, Format
from .flights import Flight
from .options import CacheOptions
from .signals import cache_hit, cache_loaded
from .store import CacheStore

#: A waiter leaves the lock's line this often, to see whether Redis is gone or a value was put.
_LOOK_UP_EVERY = 1.0


@dataclass(frozen=True, slots=True)
class Source:
    """What is the same for all entries of one function."""

    name: str
    function: Callable[..., Any]
    options: CacheOptions
    format: Format
    bloom: BloomFilter | None
    #: The id to ask the filter about, from a call's `args` and `kwargs`.
    id_of: Callable[[Any, Any], Any]


def lock_name(name: str) -> str:
    return f"cached:{name}"


@dataclass(slots=True)
class Slot:
    source: Source
    store: CacheStore
    name: str
    key: bytes
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, known_missing: bool) -> Any:
        source, loads = self.source, self.source.options.serializer.loads
        waited = False
        while True:
            try:
                entry = None if known_missing else self._hit()
            except LockUnavailable as error:
                self.store.warn(error)
                fill, redis_is_down = self._load_in_outage, True
            else:
                if entry is not None:
                    return entry.value
                if source.bloom and source.id_of(self.args, self.kwargs) not in source.bloom:
                    return None
                fill, redis_is_down = self._fill, False
                if self._lock().held:  # The flight's leader may be waiting for this very caller.
                    return fill().value

            outcome = self.store.flights.lead_or_follow(self.key, fill)
            if not isinstance(outcome, Flight):
                return outcome.value
            # The first flight may be older than an evict that this caller has seen, so Redis has
            # to vouch for its value. The second began after this call did, so its outcome stands.
            accepted = waited or (redis_is_down and outcome.exception() is None)
            if accepted and (payload := outcome.result()) is not None:
                return loads(payload)
            waited, known_missing = True, False

    def read(self) -> Entry | None:
        found = self.store.read(self.key)
        return None if found is None else self.source.format.unpack(*found)

    def fresh(self) -> Entry | None:
        entry = self.read()
        return entry if entry is not None and entry.fresh_for > 0 else None

    def refresh(self, unless_fresh: bool = False) -> Entry | None:
        """Returns the entry if it was loaded."""
        if unless_fresh and self.fresh():
            return None
        lock = self._lock()
        while not lock.acquire(timeout=_LOOK_UP_EVERY):
            pass
        with _releasing(lock):
            if unless_fresh and self.fresh():
                return None
            ticket = self.store.begin_load(self.key, locked=True)
            entry = self._load(ticket)
            self._store_loaded(entry, ticket, lock)
            if entry.value is not None:
                self._admit()
            return entry

    def put(self, entry: Entry | None) -> None:
        """None evicts."""
        self.store.flights.close(self.key)
        if entry is None:
            self.store.write(self.key, b"", 0)
            return
        try:
            self.store.write(self.key, *self.source.format.pack(entry))
        finally:
            self._admit()

    def _hit(self) -> Entry | None:
        source, store, options = self.source, self.store, self.source.options
        if options.local_ttl:
            tier = store.live_tier()
            mark, asked_at = tier.mark(), monotonic()
        entry = self.read()
        if entry is None:
            return None
        if entry.fresh_for <= 0:
            if not options.stale_ttl:
                return None
            with suppress(LockUnavailable):
                if store.claim_refresh(self.key, options.refresh_pause):
                    store.refreshes.request(store.app.tasks[source.name], self.args, self.kwargs)
        elif options.local_ttl:
            expires = asked_at + min(options.local_ttl, entry.fresh_for)
            tier.keep(self.key, entry, options.serializer.loads, expires, mark)
        if cache_hit.receivers:
            cache_hit.send(source.name, tier="redis" if entry.fresh_for > 0 else "stale")
        return entry

    def _fill(self) -> Entry:
        """Waits for another's load, or loads."""
        lock = self._lock()
        try:
            while not lock.acquire(timeout=_LOOK_UP_EVERY):
                if entry := self._hit():
                    return entry
        except LockUnavailable as error:
            self.store.warn(error)
        else:
            with _releasing(lock):
                return self._fill_now(lock)
        return self._fill_now(None)

    def _fill_now(self, lock: Lock | None) -> Entry:
        ticket = None
        try:
            if entry := self._hit():
                return entry
            ticket = self.store.begin_load(self.key, locked=lock is not None)
        except LockUnavailable as error:
            self.store.warn(error)
        if ticket is None:
            return self._load_in_outage()
        entry = self._load(ticket)
        try:
            self._store_loaded(entry, ticket, lock)
        except LockUnavailable as error:
            self.store.warn(error)
        return entry

    def _load_in_outage(self) -> Entry:
        options = self.source.options
        if not options.local_ttl:
            return self._load()
        tier, loads = self.store.live_tier(), options.serializer.loads
        mark = tier.mark()
        entry = self._load()
        expires = monotonic() + min(options.local_ttl, entry.fresh_for)
        tier.keep(self.key, entry, loads, expires, mark, in_outage=True)
        return entry

    def _load(self, ticket: bytes | None = None) -> Entry:
        source, started = self.source, monotonic()
        try:
            value = source.function(*self.args, **self.kwargs)
            if cache_loaded.receivers:
                cache_loaded.send(source.name, seconds=monotonic() - started)
            return source.format.entry_of(value)
        except BaseException:
            if ticket is not None:
                self.store.abandon_load(self.key, ticket)
            raise

    def _store_loaded(self, entry: Entry, ticket: bytes, lock: Lock | None) -> None:
        if lock is None or self._still_holds(lock):
            self.store.write(self.key, *self.source.format.pack(entry), ticket)
        else:
            self.store.abandon_load(self.key, ticket)

    def _still_holds(self, lock: Lock) -> bool:
        """Redis is asked, because a holder hears of a loss only at its next renewal."""
        keeper = self.store.locks.keeper
        hold = open_hold(holds_of(current_caller()), keeper, lock.name)
        if hold is None or not hold.lease.is_live():
            return False
        holders = keeper.store.inspect(hold.lease.keys).holders
        return hold.lease.owner.decode() in [each.owner for each in holders if not each.stopped]

    def _admit(self) -> None:
        source = self.source
        if source.bloom and is_id(item := source.id_of(self.args, self.kwargs)):
            source.bloom.add(item)

    def _lock(self) -> Lock:
        return self.store.locks.lock(lock_name(self.name), lease=self.source.options.lease)


@contextmanager
def _releasing(lock: Lock) -> Iterator[None]:
    """A lost lock is logged, and keeps the value out of Redis. The caller still gets it."""
    try:
        yield
    finally:
        with suppress(LockLost):
            lock.release()
