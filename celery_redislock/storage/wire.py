"""One connection.

redis-py opens it, with its TLS, credentials and Sentinel discovery. Requests then go straight to
its socket, because redis-py's bookkeeping per command costs more than the round trip.
"""

from collections.abc import Callable
from typing import Any, cast

import hiredis
import redis

#: Opens a connection within the given seconds.
Connector = Callable[[float], Any]
Command = tuple[bytes | str | int | float, ...]

pack_command = cast(Callable[[Command], bytes], hiredis.pack_command)

BROKEN = (OSError, redis.RedisError, hiredis.ProtocolError)
TIMED_OUT = (TimeoutError, redis.TimeoutError)
_READ_SIZE = 65536


class Wire:
    def __init__(self, connection: Any, timeout: float) -> None:
        self._connection = connection
        self._socket = connection._sock
        self._reader = hiredis.Reader()
        self._timeout = timeout

    def exchange(self, request: bytes, count: int, timeout: float) -> list[Any]:
        """Sends packed commands and reads `count` replies. An error reply is a `ReplyError`."""
        socket, reader = self._socket, self._reader
        if timeout != self._timeout:
            socket.settimeout(timeout)
            self._timeout = timeout
        if request:
            socket.sendall(request)
        replies: list[Any] = []
        while len(replies) < count:
            reply = reader.gets()
            if reply is not False:
                replies.append(reply)
            elif data := socket.recv(_READ_SIZE):
                reader.feed(data)
            else:
                raise ConnectionResetError("the server closed the connection")
        return replies

    def close(self) -> None:
        self._connection.disconnect()


class SocketlessWire(Wire):
    """For a connection class with no real socket, such as fakeredis's."""

    def exchange(self, request: bytes, count: int, timeout: float) -> list[Any]:
        if request:
            self._connection.send_packed_command([request])
        return [self._read(timeout) for _ in range(count)]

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
    kind = Wire if hasattr(connection._sock, "recv") else SocketlessWire
    return kind(connection, timeout)
