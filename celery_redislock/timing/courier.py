"""Runs users' code (log handlers, signal receivers) for the watchdog, which must never wait for it.

Under gevent and eventlet a courier is a greenlet, so it is also the way from a native thread
into the hub.
"""

import posix
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..forks import reset_now_and_after_fork
from ..process import logger, start_thread


class Courier:
    def __init__(self) -> None:
        self._doorbell: tuple[socket.socket, ...] = ()
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self._errands: deque[Callable[[], None]] = deque()
        for end in self._doorbell:
            end.close()
        self._doorbell = ()
        self._started = False
        self._permit = [True]

    def start(self) -> None:
        """Call this from application code: a greenlet belongs to the thread that starts it."""
        if not self._started:
            start_thread("courier", self._run)
            self._started = True

    def post(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        with suppress(BlockingIOError, IndexError):
            # Not `os.write`, which eventlet makes wait when the socket is full.
            posix.write(self._doorbell[1].fileno(), b"!")

    def _run(self) -> None:
        try:
            self._permit.pop()
        except IndexError:  # A race, or an interrupted `start`, made a second thread.
            return
        bell, button = socket.socketpair()
        bell.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
        button.setblocking(False)
        errands, self._doorbell = self._errands, (bell, button)
        with suppress(OSError):  # A greenlet survives a fork, and finds its bell closed.
            while True:
                while errands:
                    try:
                        errands.popleft()()
                    except Exception:
                        logger.exception("A lock's report could not be delivered.")
                bell.recv(4096)


courier = Courier()
