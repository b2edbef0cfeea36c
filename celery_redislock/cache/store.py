"""One app's cache: its Redis, and what this process keeps beside it."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import _state
from celery.local import Proxy

from ..locks.locks import Locks
from ..locks.settings import setting
from ..process import reset_now_and_after_fork
from ..storage.layout import Layout
from ..storage.link import Keys, Link
from ..storage.scripts import Script
from ..storage.server import DEFAULT_TIMEOUT
from ..storage.sources import is_quorum, open_link, with_app_options
from ..storage.store import RENEWED
from ..timing.lease import Lease
from ..values.errors import LockConfigError, LockUnavailable
from .entry import Packed
from .flights import Flights
from .local import LocalTier
from .outages import Outages
from .refreshes import Refreshes

READ, BEGIN, ABANDON, WRITE, BLOOM = (
    Script(name, package="celery_redislock.cache")
    for name in ("read", "begin", "abandon", "write", "bloom")
)

#: The longest load that can be stored, in milliseconds. A killed loader's ticket stays so long.
_TICKET_TTL = 86_400_000
#: An entry with a stale time has a second key, which holds "fresh" or "stale" or is missing.
STATE = b":state"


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
        #: By name, the nested functions in use that only their name tells apart.
        self.nested: dict[str, object] = {}
        self._channel = lock_store.layout.root + b"cache"
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self.tier = LocalTier(self.link, self._channel)
        self.flights = Flights()
        self.refreshes = Refreshes()
        self.outages = Outages(self.link)
        #: Apart, because a Redis that grants no lock may still serve entries.
        self.lock_outages = Outages(self.locks.keeper.store.links[0])

    def live_tier(self) -> LocalTier:
        if self.tier.ended:
            self.tier = LocalTier(self.link, self._channel)
        return self.tier

    def read(self, key: bytes) -> tuple[bytes, int] | None:
        """The entry's bytes, and the milliseconds that it has left."""
        found: tuple[bytes, int] | None = self.outages.ask(key, self.link.run, READ, (key,), ())
        return found

    def begin_load(self, key: bytes, locked: bool, unless_present: bool = False) -> bytes:
        """The ticket that the load needs in order to store its value. Empty if none is needed."""
        args = (new_ticket(), _TICKET_TTL, int(locked), int(unless_present))
        ticket: bytes = self.outages.ask(key, self.link.run, BEGIN, (key,), args)
        return ticket

    def abandon_load(self, key: bytes, ticket: bytes) -> None:
        with suppress(LockUnavailable):
            self.link.run(ABANDON, (key,), (ticket,))

    def end_load(
        self, key: bytes, packed: Packed, ticket: bytes, lease: Lease | None, announce: bool
    ) -> None:
        """Redis is asked about the lease, as a holder hears of a loss only at its next renewal."""
        lock_store, link = self.locks.keeper.store, self.link
        keys: Keys = (key,)
        owner = b""
        if lease is not None:
            lock = lease.keys[0]
            if list(lock_store.links) == [link] and link.shard_of(lock) == link.shard_of(key):
                keys, owner = (key, lock), lease.owner
            elif lock_store.renew([lease], DEFAULT_TIMEOUT) != [RENEWED]:
                self.abandon_load(key, ticket)
                return
        self._write(keys, packed, ticket, owner, announce)

    def put(self, key: bytes, packed: Packed) -> None:
        self._write((key,), packed, ticket=b"", owner=b"", announce=True)

    def claim_refresh(self, key: bytes, pause: float) -> bool:
        """True for one caller in each `pause`, until the entry is written."""
        claim = (b"SET", key + STATE, b"stale", b"NX", b"PX", int(pause * 1000))
        return bool(self.link.command(key, claim))

    def _write(
        self, keys: Keys, packed: Packed, ticket: bytes, owner: bytes, announce: bool
    ) -> None:
        try:
            self.link.run(WRITE, keys, (*packed, ticket, owner, self._channel, int(announce)))
        finally:
            self.tier.on_message(keys[0])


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
