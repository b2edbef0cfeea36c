"""One app's cache: its Redis, and what this process keeps beside it."""

import os
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from celery import _state
from celery.local import Proxy

from ..locks.locks import Locks
from ..locks.settings import setting
from ..process import logger, reset_now_and_after_fork
from ..storage.layout import Layout
from ..storage.link import Link
from ..storage.scripts import Script
from ..storage.sources import is_quorum, open_link, with_app_options
from ..storage.wire import Command
from ..values.errors import LockConfigError, LockUnavailable
from .flights import Flights
from .local import LocalTier
from .refreshes import Refreshes

READ, BEGIN, ABANDON, WRITE, BLOOM = (
    Script(name, package="celery_redislock.cache")
    for name in ("read", "begin", "abandon", "write", "bloom")
)

#: The longest load that can be stored, in milliseconds. A killed loader's ticket stays so long.
_TICKET_TTL = 86_400_000
#: After Redis has kept a reader waiting in vain, readers do not ask it for `_COOL_OFF` seconds.
_IN_VAIN = 1.0
_COOL_OFF = 3.0
_WARN_EVERY = 30.0


class CacheStore:
    def __init__(self, app: Any) -> None:
        self.app = app
        self.locks = Locks.for_app(app)
        lock_store, source = self.locks.keeper.store, setting(app, "cache_url")
        if is_quorum(source):
            raise LockConfigError("redislock_cache_url takes one Redis, not a list of them.")
        # Of a quorum, the first server alone holds the entries.
        self.link: Link = (
            lock_store.links[0] if source is None else open_link(with_app_options(source, app))
        )
        prefix = lock_store.layout.root.decode("utf-8", "surrogatepass")
        self.entry_key = Layout(prefix + "cache").lock_key
        self.filter_key = Layout(prefix + "bloom").lock_key
        #: By name, the nested functions in use whose entries are told apart by that name alone.
        self.nested: dict[str, object] = {}
        self._channel = lock_store.layout.root + b"cache"
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self.tier = LocalTier(self.link, self._channel)
        self.flights = Flights()
        self.refreshes = Refreshes()
        #: 0 while Redis answers.
        self.ask_again_at = 0.0
        self._warn_again_at = 0.0

    def live_tier(self) -> LocalTier:
        if self.tier.ended:
            self.tier = LocalTier(self.link, self._channel)
        return self.tier

    def read(self, key: bytes) -> tuple[bytes, int] | None:
        """The entry's bytes, and the milliseconds that it has left."""
        started = monotonic()
        if self.ask_again_at:
            if started < self.ask_again_at:
                raise LockUnavailable(f"Redis at {self.link.address} has just failed to answer.")
            self.ask_again_at = started + _COOL_OFF  # One reader finds out for all.
        try:
            found: tuple[bytes, int] | None = self.link.run(READ, (key,), ())
        except LockUnavailable:
            self.note_failure(started)
            raise
        self.ask_again_at = 0.0
        return found

    def note_failure(self, started: float) -> None:
        now = monotonic()
        self.ask_again_at = now + _COOL_OFF if now - started > _IN_VAIN else 0.0

    def warn(self, error: LockUnavailable) -> None:
        if (now := monotonic()) >= self._warn_again_at:
            self._warn_again_at = now + _WARN_EVERY
            logger.warning("Each process loads its cached values for itself. %s", error)

    def begin_load(self, key: bytes, locked: bool) -> bytes:
        """The ticket that the load needs in order to store its value."""
        ticket: bytes = self.link.run(BEGIN, (key,), (new_ticket(), _TICKET_TTL, int(locked)))
        return ticket

    def abandon_load(self, key: bytes, ticket: bytes) -> None:
        with suppress(LockUnavailable):
            self.link.run(ABANDON, (key,), (ticket,))

    def write(self, key: bytes, data: bytes, lifetime: int, ticket: bytes = b"") -> bool:
        """A lifetime of 0 removes the entry. False says that the ticket is void."""
        args: Command = (ticket, self._channel, data, lifetime)
        try:
            return bool(self.link.run(WRITE, (key,), args))
        finally:
            self.tier.on_message(key)

    def claim_refresh(self, key: bytes, pause: float) -> bool:
        """True for one caller in each `pause`, until the entry is written."""
        claim = key + b":refresh"
        return bool(self.link.command(claim, (b"SET", claim, 1, b"NX", b"PX", int(pause * 1000))))


def new_ticket() -> bytes:
    return os.urandom(12).hex().encode()


def store_finder(bound_app: Any) -> Callable[[], CacheStore]:
    """Finds the store of that app, or without one, of the app that is current at the time."""
    declared_under = _state._tls.current_app

    def find() -> CacheStore:
        app = bound_app
        if app is None:
            app = _state.get_current_app()
            # A new thread has no current app, and Celery makes up an unconfigured one for it.
            if app.main == "default" and declared_under is not None:
                app = declared_under
        store: CacheStore | None = getattr(app, "_redislock_cache", None)
        return _attach_store(app) if store is None else store

    return find


def _attach_store(app: Any) -> CacheStore:
    if isinstance(app, Proxy):
        app = app._get_current_object()
    store: CacheStore = vars(app).setdefault("_redislock_cache", CacheStore(app))
    return store
