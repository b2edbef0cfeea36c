"""Unwinding a body that has lost its lock, wherever it runs.

On the main thread a signal does it, which also ends a sleep or a blocking read. A waiting
greenlet is thrown into. Any other thread gets an asynchronous exception, which Python raises
once the thread is back from C.

An interrupt can miss, or be swallowed by a bare `except` or a finalizer. So the watchdog keeps
asking for one, and it is sent whenever none is unwinding the body.
"""

import ctypes
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..forks import reset_now_and_after_fork
from ..process import call_in_hub, current_greenlet, green_library, native, thread_id
from .courier import Courier
from .lease import Lease

T = TypeVar("T")

# Celery has taken SIGUSR1 and SIGUSR2.
_SIGNAL = signal.SIGRTMIN + 6 if hasattr(signal, "SIGRTMIN") else signal.SIGURG
_new_mutex = native("_thread", "allocate_lock")
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class LockInterrupt(BaseException):
    """Unwinds a body whose lock is lost. The task then fails with `LockLost`."""


class _MainThread:
    def __init__(self) -> None:
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self.id: int | None = None
        self._signalled: set[Interruptible] = set()

    def claim(self, thread: int) -> None:
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(_SIGNAL, self._on_signal)
            self.id = thread

    def signal(self, thread: int, run: "Interruptible") -> bool:
        # Without our handler, the signal would end the process.
        if thread != self.id or signal.getsignal(_SIGNAL) != self._on_signal:
            return False
        self._signalled.add(run)
        signal.pthread_kill(thread, _SIGNAL)
        return True

    def _on_signal(self, number: int, frame: Any) -> None:
        with suppress(KeyError):
            while True:
                self._signalled.pop().raise_if_running()


_main_thread = _MainThread()
#: Not the common courier, which a slow log handler or signal receiver can hold up.
_to_hub = Courier()


class Interruptible:
    """One run of a body. It is interrupted only while it runs, and not while it unwinds."""

    __slots__ = (
        "_armed",
        "_greenlet",
        "_kind",
        "_lease",
        "_mutex",
        "_thread",
        "_throw_posted",
        "_unwinding",
    )

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._thread = thread_id()
        self._greenlet = current_greenlet()
        if _main_thread.id is None:
            _main_thread.claim(self._thread)
        if "greenlet" in sys.modules and green_library():
            self._greenlet = sys.modules["greenlet"].getcurrent()  # The main one too can wait.
            if self._thread == _main_thread.id:
                _to_hub.start()
        self._mutex = _new_mutex()
        self._armed = self._throw_posted = False
        self._kind: type[LockInterrupt] | None = None
        #: The interrupts that were raised, for as long as anything refers to them.
        self._unwinding: list[weakref.ref[LockInterrupt]] = []

    def run(self, body: Callable[[], T]) -> T:
        """The body's value or its own exception, else `LockLost`."""
        lease = self._lease
        own: BaseException | None = None
        try:
            try:
                self._armed = True
                lease.on_lost = self._interrupt
                if lease.lost:
                    raise lease.loss()
                return body()
            except BaseException as error:
                own = error
                raise
            finally:
                # Python raises from outside only at a call or a loop, so not before this.
                self._armed, lease.on_lost = False, None
                if lease.lost:
                    self._take_delivery()
        except LockInterrupt as interrupt:
            if type(interrupt) is not self._kind:
                raise  # It is meant for a task further out.
            if own is None or type(own) is self._kind:
                raise lease.loss() from interrupt
            raise own from own.__cause__
        finally:
            own = None  # A cycle through this frame would keep an outer interrupt alive.

    def raise_if_running(self) -> None:
        is_current = self._greenlet is None or self._greenlet.gr_frame is None
        if is_current and self._kind and self._armed and not self._unwinding:
            raise self._kind

    def _take_delivery(self) -> None:
        """An interrupt that is still on its way lands here, and not in the next task."""
        if not self._lease.ended:  # In a forked process nobody would release the mutex.
            with self._mutex:
                pass
        for _ in range(3):
            thread_id()

    def _interrupt(self) -> None:
        with self._mutex:
            if not self._armed or self._unwinding:
                return
            self._kind = self._kind or _interrupt_class(self._unwinding)
            if self._greenlet is not None and self._greenlet.gr_frame is not None:
                if self._thread == _main_thread.id and green_library() and not self._throw_posted:
                    self._throw_posted = True
                    _to_hub.post(lambda: call_in_hub(self._throw))
            elif not _main_thread.signal(self._thread, self) and not self._unwinding:
                _raise_in_thread(self._thread, self._kind)

    def _throw(self) -> None:
        self._throw_posted = False
        if self._armed and not self._unwinding:
            self._greenlet.throw(self._kind)


def _interrupt_class(alive: "list[weakref.ref[LockInterrupt]]") -> type[LockInterrupt]:
    """A class for one run's interrupts, because only a class can be sent to another thread."""

    def register(interrupt: LockInterrupt, *_: Any) -> None:
        alive.append(weakref.ref(interrupt, alive.remove))

    return type("LockInterrupt", (LockInterrupt,), {"__init__": register, "__module__": __name__})
