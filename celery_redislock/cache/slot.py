"""One entry, and the call that computes it: reading, loading and writing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..locks.holds import holds_of, open_hold
from ..locks.lock import Lock
from ..process import current_caller
from ..values.errors import LockHeld, LockLost, LockUnavailable
from .bloom import BloomFilter, is_id
from .entry import NOTHING, Entry, Format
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
    task_name: str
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
                self.store.outages.warn(error)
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
        while not _take(lock):
            pass
        with _releasing(lock):
            if unless_fresh and self.fresh():
                return None
            ticket = self.store.begin_load(self.key, locked=True)
            entry = self._load(ticket)
            # Local tiers may hold what Redis has dropped to make room.
            self._store_loaded(entry, ticket, lock, announce=True)
            if entry.value is not None:
                self._admit()
            return entry

    def put(self, entry: Entry | None) -> None:
        """None evicts."""
        self.store.flights.close(self.key)
        if entry is None:
            self.store.put(self.key, NOTHING)
            return
        try:
            self.store.put(self.key, self.source.format.pack(entry))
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
                    task = store.app.tasks[source.task_name]
                    store.refreshes.request(task, self.args, self.kwargs)
        elif options.local_ttl:
            expires = asked_at + min(options.local_ttl, entry.fresh_for)
            tier.keep(self.key, entry.payload, options.serializer.loads, expires, mark)
        if cache_hit.receivers:
            cache_hit.send(source.name, tier="redis" if entry.fresh_for > 0 else "stale")
        return entry

    def _fill(self) -> Entry:
        """Waits for another's load, or loads."""
        lock = self._lock()
        lock_key = self.store.locks.keeper.store.keys(lock.name)[0]
        try:
            while not self.store.lock_outages.ask(lock_key, _take, lock):
                if entry := self._hit():
                    return entry
        except LockUnavailable as error:
            self.store.outages.warn(error)
        else:
            with _releasing(lock):
                return self._fill_now(lock)
        return self._fill_now(None)

    def _fill_now(self, lock: Lock | None) -> Entry:
        store, locked = self.store, lock is not None
        try:
            ticket = store.begin_load(self.key, locked, unless_present=True)
            if not ticket and (entry := self._hit()):
                return entry
            ticket = ticket or store.begin_load(self.key, locked)
        except LockUnavailable as error:
            store.outages.warn(error)
            ticket = b""
        if not ticket:
            return self._load_in_outage()
        entry = self._load(ticket)
        try:
            self._store_loaded(entry, ticket, lock, announce=False)
        except LockUnavailable as error:
            store.outages.warn(error)
        return entry

    def _load_in_outage(self) -> Entry:
        options = self.source.options
        if not options.local_ttl:
            return self._load()
        tier, loads = self.store.live_tier(), options.serializer.loads
        mark = tier.mark()
        entry = self._load()
        expires = monotonic() + min(options.local_ttl, entry.fresh_for)
        tier.keep(self.key, entry.payload, loads, expires, mark, in_outage=True)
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

    def _store_loaded(self, entry: Entry, ticket: bytes, lock: Lock | None, announce: bool) -> None:
        store, lease = self.store, None
        if lock is not None:
            lease = open_hold(holds_of(current_caller()), store.locks.keeper, lock.name)
            if lease is None or not lease.is_live():
                store.abandon_load(self.key, ticket)
                return
        store.end_load(self.key, self.source.format.pack(entry), ticket, lease, announce)

    def _admit(self) -> None:
        source = self.source
        if source.bloom and is_id(item := source.id_of(self.args, self.kwargs)):
            source.bloom.add(item)

    def _lock(self) -> Lock:
        return self.store.locks.lock(lock_name(self.name), lease=self.source.options.lease)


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
