"""A link to a single server, over a bounded pool of connections."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hiredis import ReplyError

from ..forks import notice_fork, reset_now_and_after_fork
from ..values.errors import LockUnavailable
from .link import Keys, ScriptCall
from .scripts import Script
from .wire import BROKEN, TIMED_OUT, Command, Connector, Wire, open_wire, pack_command

DEFAULT_TIMEOUT = 2.0
MOST_CONNECTIONS = 32
_KEY_COUNTS = (b"0", b"1", b"2", b"3")


class Server:
    def __init__(self, address: str, new_connector: Callable[[], Connector]) -> None:
        self.address = address
        self._new_connector = new_connector
        #: Its link has moved on to another server, so its subscribers have to follow.
        self.is_replaced = False
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self._connect: Connector | None = None
        self._idle: list[Wire] = []
        # Weak, so that a connection that an interrupt drops at any point stops counting.
        self._open: weakref.WeakSet[Wire] = weakref.WeakSet()
        self._opening = 0
        self._turnstile = threading.Lock()
        self._turnstile_moved_at = 0.0

    def run(self, script: Script, keys: Keys, args: Command, timeout: float | None = None) -> Any:
        # As `script.command`, without the call and the int: every acquisition comes this way.
        command = (b"EVALSHA", script.sha, _KEY_COUNTS[len(keys)]) + keys + args  # noqa: RUF005
        reply = self._exchange(pack_command(command), 1, timeout, script, command)[0]
        if type(reply) is ReplyError:
            reply = self._recover(script, [(keys, args)], [reply], timeout)[0]
            if isinstance(reply, LockUnavailable):
                raise reply
        return reply

    def run_many(
        self, script: Script, calls: Sequence[ScriptCall], timeout: float | None = None
    ) -> list[Any]:
        commands = [script.command(keys, args) for keys, args in calls]
        try:
            return self._recover(script, calls, self.pipeline(commands, timeout), timeout)
        except LockUnavailable as error:
            return [error] * len(calls)

    def command(self, key: bytes, command: Command, timeout: float | None = None) -> Any:
        reply = self._exchange(pack_command(command), 1, timeout)[0]
        if type(reply) is ReplyError:
            raise self.refusal(reply)
        return reply

    def pipeline(self, commands: Sequence[Command], timeout: float | None = None) -> list[Any]:
        """Runs the commands on one connection. An error reply is returned as a `ReplyError`."""
        if not commands:
            return []
        return self._exchange(b"".join(map(pack_command, commands)), len(commands), timeout)

    def shard_of(self, key: bytes) -> bytes:
        return b""

    def shards(self) -> Sequence[bytes]:
        return (b"",)

    def server_of(self, key: bytes) -> "Server":
        return self

    def servers(self) -> "Sequence[Server]":
        return (self,)

    def broadcaster(self) -> "Server":
        return self

    def clone(self) -> "Server":
        return Server(self.address, self._new_connector)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def dedicated_wire(self, timeout: float = DEFAULT_TIMEOUT) -> Wire:
        """A connection outside the pool. Raises one of `BROKEN`."""
        if self._connect is None:
            self._connect = self._new_connector()
        return open_wire(self._connect, timeout)

    def _exchange(
        self,
        request: bytes,
        count: int,
        timeout: float | None,
        script: Script | None = None,
        command: Command = (),
    ) -> list[Any]:
        """An idle connection may have gone stale, so a failure on one gets a second try.

        A script's command may have to say that it is one.
        """
        notice_fork()
        limit = timeout or DEFAULT_TIMEOUT
        try:
            wire, reused = self._idle.pop(), True
        except IndexError:
            wire, reused = self._spare_wire(limit)
        try:
            replies = wire.exchange(request, count, limit)
        except BROKEN as error:
            self._discard(wire)
            self.close()
            if not reused or (timeout and isinstance(error, TIMED_OUT)):
                raise self._unreachable(error) from error
        except BaseException:
            self._discard(wire)
            raise
        else:
            self._idle.append(wire)
            return replies
        if script is not None:
            request = pack_command(script.resent(command))
        return self._exchange(request, count, timeout)

    def _spare_wire(self, timeout: float) -> tuple[Wire, bool]:
        """A new connection, or when there are enough, the next one that comes free.

        While connections do come free, Redis is answering, and a long queue is no outage.
        """
        arrived_at = time.monotonic()
        with self._turnstile:
            while len(self._open) + self._opening >= MOST_CONNECTIONS:
                with suppress(IndexError):
                    wire, self._turnstile_moved_at = self._idle.pop(), time.monotonic()
                    return wire, True
                if time.monotonic() > max(arrived_at, self._turnstile_moved_at) + timeout:
                    raise self._unreachable("all connections are busy")
                time.sleep(0.0002)
        try:
            self._opening += 1
            wire = self.dedicated_wire(timeout)
            self._open.add(wire)
        except BROKEN as error:
            raise self._unreachable(error) from error
        finally:
            self._opening -= 1
        return wire, False

    def _discard(self, wire: Wire) -> None:
        self._open.discard(wire)
        wire.close()

    def _recover(
        self, script: Script, calls: Sequence[ScriptCall], replies: list[Any], timeout: float | None
    ) -> list[Any]:
        """Repeats the calls that met an empty script cache or a demoted primary."""
        failed = [index for index, reply in enumerate(replies) if type(reply) is ReplyError]
        if any("READONLY" in str(replies[index]) for index in failed):
            self.close()
        again = [
            i for i in failed if "NOSCRIPT" in str(replies[i]) or "READONLY" in str(replies[i])
        ]
        if again:
            commands = [script.command(*calls[index], load=index == again[0]) for index in again]
            for index, reply in zip(again, self.pipeline(commands, timeout), strict=True):
                replies[index] = reply
        for index in failed:
            if type(replies[index]) is ReplyError:
                replies[index] = self.refusal(replies[index])
        return replies

    def refusal(self, reply: ReplyError) -> LockUnavailable:
        """The reply is its cause, so that a cluster's link can follow a redirection."""
        error = LockUnavailable(f"Redis at {self.address} refused the request: {reply}")
        error.__cause__ = reply
        return error

    def _unreachable(self, cause: object) -> LockUnavailable:
        cause = "timed out" if isinstance(cause, TIMED_OUT) else cause
        return LockUnavailable(f"Redis at {self.address} did not answer: {cause}")
