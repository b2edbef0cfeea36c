"""A native thread that calls a function when it is due, and ends when it has long been idle."""

import math
from collections.abc import Callable
from time import monotonic

from ..process import logger, native, start_native_thread

IDLE_EXIT = 10.0


class Ticker:
    def __init__(self, name: str, tick: Callable[[], float], rest: Callable[[], None]) -> None:
        """`tick` returns when it wants to be called next. `rest` is called as the thread ends."""
        self._name, self._tick, self._rest = name, tick, rest
        new_lock = native("_thread", "allocate_lock")
        self._mutex, self._bell = new_lock(), new_lock()
        self._running = False
        self._idle_exit = IDLE_EXIT
        #: Callers compare with this first: most of them have no need to wake the thread.
        self.due = math.inf

    def expect(self, when: float) -> None:
        with self._mutex:
            # `due` is set last, so that an interrupt in here promises nothing.
            if not self._running:
                self._idle_exit = IDLE_EXIT
                start_native_thread(self._name, self._run)
                self._running = True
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

    def _run(self) -> None:
        last_tick = monotonic()
        while True:
            with self._mutex:
                now = monotonic()
                idle = self.due == math.inf
                pause = (last_tick + self._idle_exit if idle else self.due) - now
                if pause <= 0:
                    if idle:
                        self._rest()
                        self._running = False
                        return
                    self.due = math.inf
            if pause > 0:
                self._bell.acquire(True, pause)
                continue
            try:
                again = self._tick()
            except Exception:
                logger.exception("The %s thread met an unexpected error.", self._name)
                again = monotonic() + 0.1
            last_tick = monotonic()
            with self._mutex:
                self.due = min(self.due, again)
