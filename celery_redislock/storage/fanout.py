"""One request to several servers at once: write to every socket, then read what comes.

A server that falls behind still gets every request, in order, but is no longer waited for.
"""

import random
import select
import threading
from collections.abc import Callable, Collection, Sequence
from time import monotonic
from typing import Any

import hiredis

from ..forks import notice_fork, reset_now_and_after_fork
from ..process import start_thread
from .link import ScriptCall
from .scripts import Script
from .server import DEFAULT_TIMEOUT, Server
from .wire import BROKEN, Wire, pack_command

#: By server, its replies to the calls; or None if it did not give them.
Replies = list[list[Any] | None]

_CHANNELS = 8
#: Once a majority has answered, how long another server may be silent and still be waited for:
#: when its answer cannot change the outcome, and when it can.
_COURTESY, _PATIENCE = 0.005, 0.5
#: A server that is still being connected to has not had the request at all.
_DIAL_COURTESY = 0.1
_REDIAL_PAUSE = 0.1
_DIAL_POLL = 0.001
#: Unanswered bytes beyond which a send might block.
_MOST_BACKLOG = 32 * 1024
_READ_SIZE = 65536


class _Line:
    """A connection to one server, which is opened in the background."""

    #: The scripts that were loaded over this connection.
    scripts: set[Script]
    #: The replies to the last request so far, and how many it has.
    replies: list[Any]
    wanted: int
    #: Replies still to come that nobody waits for any more, and the bytes of their requests.
    unwanted: int
    backlog: int

    def __init__(self, server: Server) -> None:
        self.server = server
        self.wire: Wire | None = None
        self.dialing = False
        self.redial_at = 0.0
        #: Since when the server has owed an answer or a connection.
        self.silent_since: float | None = None
        self.problem = ""
        self._forget()

    def dial(self, now: float) -> None:
        self.silent_since = self.silent_since or now
        self.dialing = True
        try:
            start_thread("dial", self._dial)
        except BaseException:
            self.dialing = False
            raise

    def send(self, request: bytes, count: int, now: float) -> None:
        assert self.wire is not None
        if self.backlog > _MOST_BACKLOG:
            raise TimeoutError("timed out")
        self.silent_since = self.silent_since or now
        self.unwanted += self.wanted - len(self.replies)
        self.wanted, self.replies = count, []
        self.backlog += len(request)
        self.wire.socket.sendall(request)

    def receive(self) -> bool:
        """Reads what has come. Returns whether the last request is answered."""
        assert self.wire is not None
        if not (data := self.wire.socket.recv(_READ_SIZE)):
            raise ConnectionResetError("the server closed the connection")
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            if self.unwanted:
                self.unwanted -= 1
            else:
                self.replies.append(reply)
        if self.unwanted or len(self.replies) < self.wanted:
            self.silent_since = monotonic()
            return False
        self.silent_since, self.backlog = None, 0
        return True

    def hang_up(self) -> None:
        wire, self.wire = self.wire, None
        self._forget()
        if wire is not None:
            wire.close()

    def _forget(self) -> None:
        self._reader = hiredis.Reader()
        self.scripts = set()
        self.replies = []
        self.wanted = self.unwanted = self.backlog = 0

    def _dial(self) -> None:
        try:
            wire = self.server.dedicated_wire()
            self.fileno = wire.socket.fileno()
            self.wire, self.silent_since = wire, None
        except BROKEN as error:
            self.problem, self.redial_at = str(error), monotonic() + _REDIAL_PAUSE
        finally:
            self.dialing = False


class _Round:
    """One request's way to the servers and back."""

    def __init__(self, lines: list[_Line], script: Script, calls: Sequence[ScriptCall]) -> None:
        self._lines = lines
        self._script = script
        self._calls = calls
        self._request = self._pack(load=False, again=False)
        self._unsent: list[int] = []
        self._reading: dict[int, int] = {}
        self._retried: set[int] = set()
        self._dialed: set[int] = set()
        self.replies: Replies = [None] * len(lines)
        self.answered = 0

    def run(
        self, asked: Collection[int], needed: int, decided: Callable[[Replies], bool], end: float
    ) -> None:
        lines, now, resting = self._lines, monotonic(), []
        for index in asked:
            line = lines[index]
            if line.wire is not None:
                self._send(index, now)
            elif now >= line.redial_at:
                self._redial(index, now)
            else:
                resting.append(index)
        while self._reading or self._unsent or (resting and self.answered < needed):
            until = end
            if self.answered >= needed:
                grace = _COURTESY if decided(self.replies) else _PATIENCE
                graces = [(index, grace) for index in self._reading.values()]
                graces += [(index, max(grace, _DIAL_COURTESY)) for index in self._unsent]
                until = min(end, max((lines[i].silent_since or now) + g for i, g in graces))
            elif self.answered + len(self._reading) + len(self._unsent) < needed:
                if not resting:
                    break
                self._redial(resting.pop(), now)
            wait = max(until - now, 0)
            ready = _readable(self._reading, min(wait, _DIAL_POLL) if self._unsent else wait)
            for fileno in ready:
                self._receive(fileno)
            now = monotonic()
            if not (self._unsent and self._send_on_new_lines(now)) and not ready and now >= until:
                break
        for index in (*self._reading.values(), *self._unsent):
            line = lines[index]
            line.problem = "timed out"
            if line.wire is not None and now - (line.silent_since or now) > DEFAULT_TIMEOUT:
                line.hang_up()  # The connection may be dead while the server is not.

    def _pack(self, load: bool, again: bool) -> bytes:
        script = self._script
        calls = [(keys, script.resent(args) if again else args) for keys, args in self._calls]
        return b"".join(
            pack_command(script.command(keys, args, load and index == 0))
            for index, (keys, args) in enumerate(calls)
        )

    def _send(self, index: int, now: float) -> None:
        line, request = self._lines[index], self._request
        if self._script not in line.scripts:
            line.scripts.add(self._script)
            request = self._pack(load=True, again=index in self._retried)
        try:
            line.send(request, len(self._calls), now)
        except BROKEN as error:
            self._retry(index, error)
        else:
            self._reading[line.fileno] = index

    def _send_on_new_lines(self, now: float) -> bool:
        done = [index for index in self._unsent if not self._lines[index].dialing]
        for index in done:
            self._unsent.remove(index)
            if self._lines[index].wire is not None:
                self._send(index, now)
            elif (
                index not in self._dialed
            ):  # An earlier round's dial has failed, which is old news.
                self._redial(index, now)
        return bool(done)

    def _receive(self, fileno: int) -> None:
        index = self._reading[fileno]
        line = self._lines[index]
        try:
            if not line.receive():
                return
        except BROKEN as error:
            del self._reading[fileno]
            return self._retry(index, error)
        del self._reading[fileno]
        for reply in line.replies:
            if type(reply) is hiredis.ReplyError:
                line.problem = str(reply)
                if "NOSCRIPT" in line.problem:
                    self._retry(index, reply)
                return
        self.replies[index] = line.replies
        self.answered += 1

    def _retry(self, index: int, cause: Exception) -> None:
        """An idle connection may have gone stale, so each server gets a second try."""
        line = self._lines[index]
        line.problem = str(cause)
        line.hang_up()
        if index not in self._retried:
            self._retried.add(index)
            self._redial(index, monotonic())

    def _redial(self, index: int, now: float) -> None:
        line = self._lines[index]
        if not line.dialing and line.wire is None:
            self._dialed.add(index)
            line.dial(now)
        self._unsent.append(index)


class Fanout:
    def __init__(self, servers: Sequence[Server]) -> None:
        self._servers = servers
        self.majority = len(servers) // 2 + 1
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self._channels = [
            (threading.Lock(), [_Line(server) for server in self._servers])
            for _ in range(_CHANNELS)
        ]

    def ask(
        self,
        script: Script,
        calls: Sequence[ScriptCall],
        timeout: float | None = None,
        decided: Callable[[Replies], bool] = lambda replies: True,
        only: Collection[int] | None = None,
    ) -> tuple[Replies, str]:
        """The replies; and if they are not a majority's, what is wrong with the other servers."""
        notice_fork()
        end = monotonic() + (timeout or DEFAULT_TIMEOUT)
        asked = range(len(self._servers)) if only is None else only
        needed = min(self.majority, len(asked))
        free = (channel for channel in self._channels if not channel[0].locked())
        turn, lines = next(free, None) or random.choice(self._channels)
        with turn:
            exchange = _Round(lines, script, calls)
            try:
                exchange.run(asked, needed, decided, end)
            except BaseException:
                for line in lines:
                    line.hang_up()
                raise
            if exchange.answered >= needed:
                return exchange.replies, ""
            silent = (lines[index] for index in asked if exchange.replies[index] is None)
            return exchange.replies, "; ".join(f"{s.server.address}: {s.problem}" for s in silent)

    def close(self) -> None:
        for turn, lines in self._channels:
            if not turn.locked():
                with turn:
                    for line in lines:
                        line.hang_up()


def _readable(filenos: Collection[int], seconds: float) -> list[int]:
    if not hasattr(select, "poll"):  # eventlet removes it, and its select has no limit.
        return select.select(list(filenos), [], [], seconds)[0]
    poller = select.poll()
    for fileno in filenos:
        poller.register(fileno, select.POLLIN)
    return [fileno for fileno, _ in poller.poll(seconds * 1000)]
