"""Unwinding a body that has lost its lock, wherever it runs.

On the main thread a signal does it, which also ends a sleep or a blocking read. A waiting
greenlet is thrown into. Any other thread gets an asynchronous exception, which Python raises
once the thread is back from C.
"""

import ctypes
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..process import (
    call_in_hub,
    current_greenlet,
    green_library,
    native,
    reset_now_and_after_fork,
)
from .courier import courier
from .lease import Lease

T = TypeVar("T")

# Celery has taken SIGUSR1 and SIGUSR2.
_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGURG
_thread_id: Callable[[], int] = native("_thread", "get_ident")
_new_mutex = native("_thread", "allocate_lock")


class LockInterrupt(BaseException):
    """Unwinds a body whose lock is lost. The task then fails with `LockLost`."""


class _MainThread:
    def __init__(self) -> None:
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self.id: int | None = None
        self.signalled: list[Interruptible] = []

    def is_current(self, thread: int) -> bool:
        if self.id is None:
            with suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(_SIGNAL, self._on_signal)
                self.id = thread
        return thread == self.id

    def _on_signal(self, number: int, frame: Any) -> None:
        while self.signalled:
            self.signalled.pop().raise_if_running()


_main_thread = _MainThread()


def _raise_in_thread(thread: int) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(LockInterrupt)
    )


class Interruptible:
    """One run of a body. It is interrupted at most once, and only while it runs."""

    __slots__ = ("_armed", "_greenlet", "_mutex", "_on_main", "_sent_async", "_thread")

    def __init__(self) -> None:
        self._thread = _thread_id()
        self._greenlet = current_greenlet()
        self._on_main = _main_thread.is_current(self._thread)
        self._mutex = _new_mutex()
        self._armed = self._sent_async = False

    def run(self, lease: Lease, body: Callable[[], T]) -> T:
        """The body's value or its own exception, else `LockInterrupt`."""
        own: BaseException | None = None
        try:
            try:
                self._armed = True
                lease.on_lost = self._interrupt
                if lease.lost:
                    raise LockInterrupt
                return body()
            except BaseException as error:
                own = error
                raise
            finally:
                self._disarm()
        except LockInterrupt:
            self._disarm()
            if own is None or isinstance(own, LockInterrupt):
                raise
        raise own

    def raise_if_running(self) -> None:
        if self._armed and current_greenlet() is self._greenlet:
            self._armed = False
            raise LockInterrupt

    def _disarm(self) -> None:
        with self._mutex:
            self._armed = False
        if self._sent_async:
            self._sent_async = False
            # If it is still on its way, it lands here, and not in the next task.
            for _ in range(3):
                _thread_id()

    def _interrupt(self) -> None:
        with self._mutex:
            if not self._armed:
                return
            if self._greenlet is not None and green_library():
                courier.post(lambda: call_in_hub(self._throw))
            if self._on_main:
                _main_thread.signalled.append(self)
                signal.pthread_kill(self._thread, _SIGNAL)
            elif self._greenlet is None:
                self._armed, self._sent_async = False, True
                _raise_in_thread(self._thread)

    def _throw(self) -> None:
        if self._armed:
            self._armed = False
            self._greenlet.throw(LockInterrupt)
