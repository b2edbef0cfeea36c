"""Listening to a channel, on a connection and a thread of its own."""

import time
from collections.abc import Callable
from typing import Protocol

from ..process import start_thread
from ..values.errors import LockUnavailable
from .server import DEFAULT_TIMEOUT, Server
from .wire import BROKEN, TIMED_OUT, Wire, pack_command

_PING_AFTER = 1.0
_RECONNECT_PAUSE = 0.2


class Listener(Protocol):
    def on_message(self, message: bytes) -> None: ...

    def on_subscription(self, active: bool) -> None:
        """Messages may have been missed before this, or will be from now on."""

    def keep_listening(self) -> bool:
        """Asked about once a second. False ends the subscription for good."""


def subscribe(server: Callable[[], Server], channel: bytes, listener: Listener) -> None:
    def run() -> None:
        while True:
            try:
                chosen = server()
                wire = chosen.dedicated_wire()
                try:
                    return _listen(chosen, wire, channel, listener)
                finally:
                    wire.close()
            except (*BROKEN, LockUnavailable):
                time.sleep(_RECONNECT_PAUSE)
                if not listener.keep_listening():
                    return

    start_thread("listener", run)


def _listen(server: Server, wire: Wire, channel: bytes, listener: Listener) -> None:
    replies = wire.exchange(pack_command((b"SUBSCRIBE", channel)), 1, DEFAULT_TIMEOUT)
    if not isinstance(replies[0], list):
        raise ConnectionRefusedError(str(replies[0]))
    listener.on_subscription(True)
    try:
        next_question = 0.0
        while True:
            for reply in replies:
                if isinstance(reply, list) and reply[0] == b"message":
                    listener.on_message(reply[2])
            if (now := time.monotonic()) >= next_question:
                if not listener.keep_listening():
                    return
                if server.is_replaced:
                    raise ConnectionAbortedError("another server has taken over")
                next_question = now + _PING_AFTER
            try:
                replies = wire.exchange(b"", 1, _PING_AFTER)
            except TIMED_OUT:
                replies = wire.exchange(pack_command((b"PING",)), 1, DEFAULT_TIMEOUT)
    finally:
        listener.on_subscription(False)
