"""The in-process tier: copies of entries, dropped when Redis says that they have changed."""

import marshal
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from time import monotonic
from typing import Any
from uuid import UUID
from weakref import WeakSet

from cachetools import LRUCache

from ..storage.link import Link
from ..storage.subscription import subscribe
from .codec import JSON, is_plain_json
from .entry import Entry

MOST_BYTES = 32 * 2**20
_BYTES_PER_COPY = 512
#: In bytes. For a larger value, setting up `_copier` costs more than it saves.
_LARGEST_COPIED = 16_384
_SUBSCRIPTION_WAIT = 0.2
_IDLE_EXIT = 10.0
_IMMUTABLE = frozenset(
    {str, bytes, int, float, bool, type(None), date, datetime, time, timedelta, Decimal, UUID}
)

#: Makes a value that is the caller's own.
Maker = Callable[[], Any]

_tiers: "WeakSet[LocalTier]" = WeakSet()


class LocalTier:
    """It lasts as long as its subscription, which ends when it has long been empty."""

    def __init__(self, link: Link, channel: bytes) -> None:
        self._mutex = threading.Lock()
        self._copies: LRUCache[bytes, tuple[float, Maker, int]] = LRUCache(
            MOST_BYTES, getsizeof=lambda copy: copy[2]
        )
        self._subscribed = threading.Event()
        self._subscribe = partial(subscribe, link.broadcaster, channel, self)
        self._needed_until = 0.0
        self._changes = 0
        self.ended = False
        _tiers.add(self)

    def get(self, key: bytes) -> Maker | None:
        with self._mutex:
            try:
                expires, make, _ = self._copies[key]
            except KeyError:
                return None
        return make if monotonic() < expires else None

    def mark(self) -> int:
        """To be taken before a value is fetched, and given to `keep` with it."""
        with self._mutex:
            is_first = not self._needed_until
            self._needed_until = max(self._needed_until, monotonic())
        if is_first:
            self._subscribe()
            self._subscribed.wait(_SUBSCRIPTION_WAIT)
        return self._changes

    def keep(
        self,
        key: bytes,
        entry: Entry,
        loads: Callable[[bytes], Any],
        expires: float,
        mark: int,
        in_outage: bool = False,
    ) -> None:
        """Keeps nothing whose change may have been announced already, or would not be heard."""
        copy = (expires, _maker(entry, loads), len(key) + len(entry.payload) + _BYTES_PER_COPY)
        with self._mutex:
            if (
                mark == self._changes
                and not self.ended
                and (in_outage or self._subscribed.is_set())
            ):
                self._copies[key] = copy
                self._needed_until = max(self._needed_until, expires)

    def clear(self) -> None:
        with self._mutex:
            self._changes += 1
            self._copies.clear()

    def on_message(self, message: bytes) -> None:
        with self._mutex:
            self._changes += 1
            self._copies.pop(message, None)

    def on_subscription(self, active: bool) -> None:
        with self._mutex:
            self._changes += 1
            self._copies.clear()
            (self._subscribed.set if active else self._subscribed.clear)()

    def keep_listening(self) -> bool:
        with self._mutex:
            self.ended = monotonic() > self._needed_until + _IDLE_EXIT
        return not self.ended


def clear_all() -> None:
    """Empties every tier in this process, as a test does before the next one."""
    for tier in list(_tiers):
        tier.clear()


def _maker(entry: Entry, loads: Callable[[bytes], Any]) -> Maker:
    value = entry.value
    if type(value) in _IMMUTABLE:
        return lambda: value
    if len(entry.payload) <= _LARGEST_COPIED:
        with suppress(TypeError, RecursionError):
            return _copier(value)
    elif loads is JSON.loads and is_plain_json(entry.payload):
        return partial(marshal.loads, marshal.dumps(value))
    return partial(loads, entry.payload)


def _copier(value: Any) -> Maker:
    """Copies dicts and lists, and shares what is immutable. That is faster than decoding."""
    if type(value) not in (dict, list):
        raise TypeError("it has to be decoded")
    members = value.items() if type(value) is dict else enumerate(value)
    nested = [(place, _copier(item)) for place, item in members if type(item) not in _IMMUTABLE]
    shallow_copy: Maker = value.copy().copy
    if not nested:
        return shallow_copy

    def copy() -> Any:
        container = shallow_copy()
        for place, make in nested:
            container[place] = make()
        return container

    return copy
