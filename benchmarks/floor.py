"""The floor: the bytes that we send to Redis, recorded, and sent again on a bare socket."""

import socket
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any
from unittest.mock import patch

import hiredis

from benchmarks.harness import WorkNotDone, require
from testbed.resource import HOST

#: What is sent to each port before a reply is awaited.
RoundTrip = dict[int, bytes]

_PIPELINE = 1000


def record(work: Callable[[], object], ports: Collection[int]) -> list[RoundTrip]:
    """What `work` sends to those ports, whichever library sends it."""
    trips: list[RoundTrip] = [{}]

    def tap(method: str) -> Callable[..., Any]:
        original = getattr(socket.socket, method)

        def tapped(sock: socket.socket, data: Any, *args: Any) -> Any:
            port = sock.getpeername()[1] if sock.family == socket.AF_INET else 0
            result = original(sock, data, *args)
            if port in ports and method.startswith("send"):
                trips[-1][port] = trips[-1].get(port, b"") + bytes(data)[:result]
            elif port in ports and trips[-1]:
                trips.append({})
            return result

        return tapped

    with ExitStack() as taps:
        for method in ("send", "sendall", "recv", "recv_into"):
            taps.enter_context(patch.object(socket.socket, method, tap(method)))
        work()
    return [trip for trip in trips if trip]


class BareSocket:
    def __init__(self, port: int) -> None:
        self._socket = socket.create_connection((HOST, port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader, self._buffer = hiredis.Reader(), bytearray(65536)
        self.send = self._socket.sendall

    def read(self, replies: int = 1) -> Any:
        """Returns the last."""
        while replies:
            reply = self._reader.gets()
            if reply is False:
                if not (size := self._socket.recv_into(self._buffer)):
                    raise WorkNotDone("Redis closed the bare socket")
                self._reader.feed(self._buffer, 0, size)  # type: ignore[arg-type]
            elif type(reply) is hiredis.ReplyError:
                require(False, f"Redis refused a replayed command: {reply}")
            else:
                replies -= 1
        return reply

    def close(self) -> None:
        self._socket.close()


class Replay:
    """Makes the same round trips again, with no client library."""

    def __init__(self, trips: list[RoundTrip]) -> None:
        self._sockets = {port: BareSocket(port) for port in set().union(*trips)}
        self._trips = [
            [(self._sockets[port], data, _count_commands(data)) for port, data in trip.items()]
            for trip in trips
        ]

    def __call__(self) -> None:
        for trip in self._trips:
            for bare, data, _ in trip:
                bare.send(data)
            for bare, _, replies in trip:
                bare.read(replies)

    def close(self) -> None:
        for bare in self._sockets.values():
            bare.close()


def send_copies(trips: list[RoundTrip], marker: str, replacements: Iterable[str]) -> None:
    """Fills Redis as that many real calls would, but pipelined. The lengths must be equal."""
    require(len(trips) == 1, f"a call to copy made {len(trips)} round trips, not 1")
    [(port, data)] = trips[0].items()
    require(marker.encode() in data, f"the call to copy does not contain {marker!r}")
    copies = (data.replace(marker.encode(), new.encode()) for new in replacements)
    with closing(BareSocket(port)) as bare:
        while batch := list(islice(copies, _PIPELINE)):
            bare.send(b"".join(batch))
            bare.read(len(batch) * _count_commands(data))


def _count_commands(data: bytes) -> int:
    reader = hiredis.Reader()
    reader.feed(data)
    return sum(1 for _ in iter(reader.gets, False))
