"""A native thread that calls a function when it is due, and ends when it has long been idle."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic

from ..process import green_library, logger, native, start_native_thread

IDLE_EXIT = 10.0
_LONGEST_PAUSE = 3600.0


class Ticker:
    def __init__(self, name: str, tick: Callable[[], float], rest: Callable[[], None]) -> None:
        """`tick` returns when it wants to be called next. `rest` is called as the thread ends."""
        self._name, self._tick, self._rest = name, tick, rest
        new_lock = native("_thread", "allocate_lock")
        self._mutex, self._bell = new_lock(), new_lock()
        #: Stands for the thread that runs, if one does.
        self._running: object | None = None
        self._idle_exit = IDLE_EXIT
        #: Callers compare with this first: most of them have no need to wake the thread.
        self.due = math.inf

    def expect(self, when: float) -> None:
        with self._mutex:
            # `due` is set last, so that an interrupt in here promises nothing.
            if not self._running:
                # Under gevent and eventlet, each thread that ends leaves its hub behind.
                self._idle_exit = math.inf if green_library() else IDLE_EXIT
                thread = object()
                start_native_thread(self._name, partial(self._run, thread))
                self._running = thread
            self._ring()
            self.due = min(self.due, when)

    def stop_when_idle(self) -> None:
        with self._mutex:
            self._idle_exit = 0
            self._ring()
            self.due = 0 if self._running else math.inf

    def _ring(self) -> None:
        if self._bell.locked():
            self._bell.release()

    def _run(self, thread: object) -> None:
        last_tick = monotonic()
        while True:
            with self._mutex:
                if self._running is not thread:  # Its start was interrupted.
                    return
                now = monotonic()
                idle = self.due == math.inf
                pause = (last_tick + self._idle_exit if idle else self.due) - now
                if pause <= 0:
                    if idle:
                        self._running = None
                        self._rest()
                        return
                    self.due = math.inf
            if pause > 0:
                self._bell.acquire(True, min(pause, _LONGEST_PAUSE))
                continue
            try:
                again = self._tick()
            except Exception:
                logger.exception("The %s thread met an unexpected error.", self._name)
                again = monotonic() + 0.1
            last_tick = monotonic()
            with self._mutex:
                self.due = min(self.due, again)
