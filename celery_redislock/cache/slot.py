"""One entry, and the call that computes it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..locks.lock import Lock
from ..values.errors import LockUnavailable
from .bloom import BloomFilter, is_id
from .entry import NOTHING, Entry, Format
from .options import CacheOptions
from .signals import cache_hit, cache_loaded
from .store import CacheStore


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

    def report_hit(self, tier: str) -> None:
        if cache_hit.receivers:
            cache_hit.send(self.name, tier=tier)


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

    def fresh(self) -> Entry | None:
        entry = self._read()
        return entry if entry and entry.is_fresh else None

    def hit(self) -> Entry | None:
        """The entry, if a reader may have it. A stale one is sent to be refreshed."""
        source, store, options = self.source, self.store, self.source.options
        keep = self.local_keeper()
        entry = self._read()
        if entry is None or not (entry.is_fresh or options.stale_ttl):
            return None
        if entry.is_fresh:
            keep(entry)
        else:
            with suppress(LockUnavailable):
                if store.claim_refresh(self.key, options.refresh_pause):
                    task = store.app.tasks[source.task_name]
                    store.refreshes.request(task, self.args, self.kwargs)
        source.report_hit("redis" if entry.is_fresh else "stale")
        return entry

    def compute(self) -> Entry:
        source, started = self.source, monotonic()
        value = source.function(*self.args, **self.kwargs)
        if cache_loaded.receivers:
            cache_loaded.send(source.name, seconds=monotonic() - started)
        return source.format.entry_of(value)

    def put(self, entry: Entry) -> None:
        try:
            self.store.put(self.key, entry)
        finally:
            self.admit()

    def evict(self) -> None:
        self.store.put(self.key, NOTHING)

    def local_keeper(self, in_outage: bool = False) -> Callable[[Entry], None]:
        """To be got before an entry is fetched, so that a change meanwhile is noticed."""
        options = self.source.options
        if not options.local_ttl:
            return lambda entry: None
        tier = self.store.live_tier()
        mark, asked_at = tier.mark(), monotonic()

        def keep(entry: Entry) -> None:
            since = monotonic() if in_outage else asked_at
            expires = since + min(options.local_ttl, entry.fresh_ms / 1000)
            tier.keep(self.key, entry.payload, options.serializer.loads, expires, mark, in_outage)

        return keep

    def is_denied(self) -> bool:
        bloom = self.source.bloom
        return bloom is not None and self.source.id_of(self.args, self.kwargs) not in bloom

    def admit(self) -> None:
        source = self.source
        if source.bloom and is_id(item := source.id_of(self.args, self.kwargs)):
            source.bloom.add(item)

    def lock(self) -> Lock:
        return self.store.locks.lock(lock_name(self.name), lease=self.source.options.lease)

    def _read(self) -> Entry | None:
        found = self.store.read(self.key)
        return None if found is None else self.source.format.unpack(*found)
