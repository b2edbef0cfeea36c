"""One app's cache: its Redis, and what this process keeps beside it."""

import os
from contextlib import suppress
from typing import Any

from ..forks import reset_now_and_after_fork
from ..locks.callers import current_caller
from ..locks.lock import Lock
from ..locks.locks import Locks
from ..locks.settings import setting
from ..storage.layout import Layout
from ..storage.link import Keys, Link
from ..storage.scripts import Script
from ..storage.server import DEFAULT_TIMEOUT
from ..storage.sources import is_quorum, open_link, with_app_options
from ..storage.store import RENEWED
from ..values.errors import LockConfigError, LockUnavailable
from .entry import Entry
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
_STATE = b":state"
#: Lua hashes each byte of an argument while Redis serves nobody, so a larger entry is uploaded.
_LARGEST_ARGUMENT = 2**18
_UPLOAD_TTL = 60_000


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

    def glance(self, key: bytes, with_state: bool) -> tuple[bytes | None, bytes | None]:
        """The entry's bytes and its state, by the cheapest request that there is."""
        command = (b"MGET", key, key + _STATE) if with_state else (b"MGET", key)
        reply = self.outages.ask(key, self.link.command, key, command)
        return reply[0], reply[1] if with_state else None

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
        self, key: bytes, entry: Entry, ticket: bytes, lock: Lock | None, announce: bool
    ) -> None:
        """Stores the entry, unless its ticket is void or its lock is lost."""
        proof = ((), b"") if lock is None else self._proof_of(lock, key)
        if proof is None:
            return self.abandon_load(key, ticket)
        data, (lock_keys, owner) = entry.header + entry.payload, proof
        if len(data) > _LARGEST_ARGUMENT:
            upload = key + b":upload:" + ticket
            command = (b"SET", upload, data, b"PX", _UPLOAD_TTL)
            self.outages.ask(key, self.link.command, upload, command)
            data = b""
        keys = (key, *lock_keys)
        self.outages.ask(key, self._write, keys, data, entry, ticket, owner, announce)

    def put(self, key: bytes, entry: Entry) -> None:
        self.flights.close(key)
        self._write((key,), entry.header + entry.payload, entry, b"", b"", announce=True)

    def claim_refresh(self, key: bytes, pause: float) -> bool:
        """True for one caller in each `pause`, until the entry is written."""
        claim = (b"SET", key + _STATE, b"stale", b"NX", b"PX", int(pause * 1000))
        return bool(self.link.command(key, claim))

    def _proof_of(self, lock: Lock, key: bytes) -> tuple[Keys, bytes] | None:
        """The key and owner for the write to check, if it can. None if the lock is lost.

        Redis is asked one way or the other, as a holder hears of a loss only at its next renewal.
        """
        keeper, link = self.locks.keeper, self.link
        lease = current_caller().open_hold(keeper, lock.name)
        if lease is None or not lease.is_live():
            return None
        lock_key = lease.keys[0]
        if list(keeper.store.links) == [link] and link.shard_of(lock_key) == link.shard_of(key):
            return (lock_key,), lease.owner
        return ((), b"") if keeper.store.renew([lease], DEFAULT_TIMEOUT) == [RENEWED] else None

    def _write(
        self, keys: Keys, data: bytes, entry: Entry, ticket: bytes, owner: bytes, announce: bool
    ) -> None:
        args = (data, entry.fresh_ms, entry.stale_ms, ticket, owner, self._channel, int(announce))
        try:
            self.link.run(WRITE, keys, args)
        finally:
            self.tier.on_message(keys[0])


def new_ticket() -> bytes:
    return os.urandom(12).hex().encode()
