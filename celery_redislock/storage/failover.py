"""A link to whichever server is the primary now: by Sentinel's word, or the first of a list."""

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Protocol

from ..values.errors import LockUnavailable
from .link import Keys, ScriptCall
from .scripts import Script
from .server import DEFAULT_TIMEOUT, Server
from .wire import Command

#: A replaced primary takes writes until it is told, so its silence is not the only sign.
_RECHECK_AFTER = 0.25
#: Slow answers are asked for less often, so that looking takes at most this share of the time.
_LOOKING_SHARE = 0.1
#: A look also seems slow when this process was paused during it, for however long.
_LONGEST_EXTRA_PAUSE = 10.0
#: For a question that a working link can do without.
SHORT_TIMEOUT = 0.25


class Finder(Protocol):
    address: str
    #: Whether its servers may share no data, so that each can have a holder of the same lock.
    independent: bool

    def find(self, current: Server | None, failed: bool, timeout: float) -> Server:
        """The primary. `failed` says that `current` has not served a request."""

    def known(self) -> Sequence[Server]:
        """The servers that `find` has returned, or may."""

    def clone(self) -> "Finder": ...

    def close(self) -> None:
        """Closes its idle connections, and those of the servers that it has found."""


class FailoverLink:
    def __init__(self, finder: Finder) -> None:
        self.address = finder.address
        self._finder = finder
        self._current: Server | None = None
        self._failed = False
        self._recheck_at = 0.0

    def run(self, script: Script, keys: Keys, args: Command, timeout: float | None = None) -> Any:
        server = self._primary(timeout)
        try:
            return server.run(script, keys, args, timeout)
        except LockUnavailable:
            if (heir := self._heir(server, timeout)) is None:
                raise
        return heir.run(script, keys, script.resent(args), timeout)

    def run_many(
        self, script: Script, calls: Sequence[ScriptCall], timeout: float | None = None
    ) -> list[Any]:
        if self._finder.independent:  # No lock is renewed on a server that others have left.
            self._recheck_at = 0.0
        try:
            server = self._primary(timeout)
        except LockUnavailable as error:
            return [error] * len(calls)
        replies = server.run_many(script, calls, timeout)
        failed = any(isinstance(reply, LockUnavailable) for reply in replies)
        if failed and (heir := self._heir(server, timeout)):
            return heir.run_many(script, calls, timeout)
        return replies

    def command(self, key: bytes, command: Command, timeout: float | None = None) -> Any:
        server = self._primary(timeout)
        try:
            return server.command(key, command, timeout)
        except LockUnavailable:
            if (heir := self._heir(server, timeout)) is None:
                raise
        return heir.command(key, command, timeout)

    def shard_of(self, key: bytes) -> bytes:
        return b""

    def shards(self) -> Sequence[bytes]:
        return (b"",)

    def server_of(self, key: bytes) -> Server:
        return self._primary(None)

    def servers(self) -> Sequence[Server]:
        return (self._primary(None),)

    def broadcaster(self) -> Server:
        return self._primary(None)

    def clone(self) -> "FailoverLink":
        # It starts from our primary, so that a lock can be renewed while no Sentinel answers.
        address = self._current and self._current.address
        clone = FailoverLink(self._finder.clone())
        clone._current = next((s for s in clone._finder.known() if s.address == address), None)
        return clone

    def close(self) -> None:
        self._finder.close()

    def _primary(self, timeout: float | None) -> Server:
        if self._current is None:
            return self._look(timeout)
        if monotonic() >= self._recheck_at:
            with suppress(LockUnavailable):
                self._look(timeout)
        return self._current

    def _heir(self, server: Server, timeout: float | None) -> Server | None:
        self._failed = self._failed or server is self._current
        with suppress(LockUnavailable):
            self._look(timeout)
        return None if self._current is server else self._current

    def _look(self, timeout: float | None) -> Server:
        started, previous = monotonic(), self._current
        failed, self._failed = self._failed, False
        self._recheck_at = started + _RECHECK_AFTER
        try:
            found = self._current = self._finder.find(previous, failed, timeout or DEFAULT_TIMEOUT)
        finally:
            # A search waits longer than a recheck does, and says nothing about what one costs.
            ended = monotonic()
            self._recheck_at = ended + _RECHECK_AFTER
            if previous is not None and not failed:
                extra = (ended - started) * (1 / _LOOKING_SHARE - 1)
                self._recheck_at += min(extra, _LONGEST_EXTRA_PAUSE)
        found.is_replaced = False
        if previous is not None and previous is not found:
            previous.is_replaced = True
            previous.close()
        return found
