"""Runs users' code (log handlers, signal receivers) for the watchdog, which must never wait for it.

Under gevent and eventlet the courier is a greenlet, so it is also the way from a native thread
into the hub.
"""

import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..process import logger, reset_now_and_after_fork, start_thread


class Courier:
    def __init__(self) -> None:
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self._errands: deque[Callable[[], None]] = deque()
        for end in getattr(self, "_doorbell", ()):
            end.close()
        self._doorbell: tuple[socket.socket, ...] = ()
        self._permit = [True]

    def start(self) -> None:
        """Call this from application code: a greenlet belongs to the thread that starts it."""
        with suppress(IndexError):
            self._permit.pop()
            try:
                self._doorbell = socket.socketpair()
                self._doorbell[1].setblocking(False)
                start_thread("courier", self._run)
            except BaseException:
                self._permit.append(True)
                raise

    def post(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        with suppress(BlockingIOError, IndexError):
            os.write(self._doorbell[1].fileno(), b"!")

    def _run(self) -> None:
        errands, bell = self._errands, self._doorbell[0]
        while True:
            while errands:
                try:
                    errands.popleft()()
                except Exception:
                    logger.exception("A lock's report could not be delivered.")
            bell.recv(4096)


courier = Courier()
