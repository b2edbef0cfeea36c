"""The in-process tier: copies of entries, dropped when Redis says that they have changed."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakSet

from cachetools import LRUCache

from ..storage.link import Link
from ..storage.subscription import subscribe
from ..values.errors import LockUnavailable

MOST_BYTES = 32 * 2**20
_BYTES_PER_COPY = 512
_SUBSCRIPTION_WAIT = 0.2
_IDLE_EXIT = 10.0

#: Makes a value that is the caller's own.
Maker = Callable[[], Any]

_tiers: "WeakSet[LocalTier]" = WeakSet()


class LocalTier:
    """It lasts as long as its subscription, which ends once its last copy is long dead."""

    def __init__(self, link: Link, channel: bytes) -> None:
        self._mutex = threading.Lock()
        self._copies: LRUCache[bytes, tuple[float, Maker, int]] = LRUCache(
            MOST_BYTES, getsizeof=lambda copy: copy[2]
        )
        self._subscribed = threading.Event()
        self._link, self._channel = link, channel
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
            subscribe(self._link.broadcaster, self._channel, self)
            self._subscribed.wait(_SUBSCRIPTION_WAIT)
        return self._changes

    def keep(
        self,
        key: bytes,
        payload: bytes,
        loads: Callable[[bytes], Any],
        expires: float,
        mark: int,
        in_outage: bool,
    ) -> None:
        """Keeps nothing whose change may have been announced already, or would not be heard."""
        copy = (expires, partial(loads, payload), len(key) + len(payload) + _BYTES_PER_COPY)
        with self._mutex:
            will_hear = not self.ended and (in_outage or self._subscribed.is_set())
            if will_hear and mark == self._changes:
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
        # A former primary that lives on tells of no write, and only a link that is used finds out.
        with suppress(LockUnavailable):
            self._link.server_of(self._channel)
        with self._mutex:
            self.ended = monotonic() > self._needed_until + _IDLE_EXIT
        return not self.ended


def clear_all() -> None:
    """Empties every tier in this process, as a test does before the next one."""
    for tier in list(_tiers):
        tier.clear()
