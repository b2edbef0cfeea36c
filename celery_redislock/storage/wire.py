"""One connection.

redis-py opens it, with its TLS, credentials and Sentinel discovery. Requests then go straight to
its socket, because redis-py's bookkeeping per command costs more than the round trip.
"""

import socket
import struct
from collections.abc import Callable
from typing import Any, cast

import hiredis
import redis

#: Opens a connection within the given seconds.
Connector = Callable[[float], Any]
Command = tuple[bytes | str | int | float, ...]

pack_command = cast(Callable[[Command], bytes], hiredis.pack_command)

BROKEN = (OSError, redis.RedisError, hiredis.ProtocolError)
TIMED_OUT = (TimeoutError, BlockingIOError, redis.TimeoutError)
#: Most replies are short, and a buffer this small comes from Python's own allocator.
_FIRST_READ, _LATER_READS = 448, 65536


class Wire:
    def __init__(self, connection: Any, timeout: float) -> None:
        self._connection = connection
        self.socket = connection._sock
        self._reader = hiredis.Reader()
        self._timeout = timeout
        self._set_timeout(timeout)

    def exchange(self, request: bytes, count: int, timeout: float) -> list[Any]:
        """Sends packed commands, and reads until at least `count` replies have come.

        An error reply is a `ReplyError`.
        """
        sock, reader = self.socket, self._reader
        if timeout != self._timeout:
            self._set_timeout(timeout)
            self._timeout = timeout
        if request:
            sock.sendall(request)
        replies, size = [], _FIRST_READ
        while data := sock.recv(size):
            reader.feed(data)
            while (reply := reader.gets()) is not False:
                replies.append(reply)
            if len(replies) >= count:
                return replies
            size = _LATER_READS
        raise ConnectionResetError("the server closed the connection")

    def close(self) -> None:
        self._connection.disconnect()

    def _set_timeout(self, timeout: float) -> None:
        self.socket.settimeout(timeout)


class PlainWire(Wire):
    """The kernel keeps the timeout: Python would add a `poll` to every send and receive."""

    def _set_timeout(self, timeout: float) -> None:
        interval = struct.pack("ll", *divmod(max(int(timeout * 1e6), 1), 1_000_000))
        self.socket.settimeout(None)
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, interval)


class SocketlessWire(Wire):
    """For a connection class with no real socket, such as fakeredis's."""

    def exchange(self, request: bytes, count: int, timeout: float) -> list[Any]:
        if request:
            self._connection.send_packed_command([request])
        return [self._read(timeout) for _ in range(count)]

    def _set_timeout(self, timeout: float) -> None:
        pass

    def _read(self, timeout: float) -> Any:
        if not self._connection.can_read(timeout):
            raise TimeoutError("timed out")
        try:
            return self._connection.read_response(disable_decoding=True)
        except redis.exceptions.NoScriptError:
            return hiredis.ReplyError("NOSCRIPT")
        except redis.ResponseError as error:
            return hiredis.ReplyError(str(error))


def open_wire(connect: Connector, timeout: float) -> Wire:
    connection = connect(timeout)
    opened = connection._sock
    if type(opened).__module__ == "socket":  # Neither TLS nor a greenlet's.
        return PlainWire(connection, timeout)
    return (Wire if hasattr(opened, "recv") else SocketlessWire)(connection, timeout)
