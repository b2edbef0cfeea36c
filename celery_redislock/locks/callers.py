"""Reentrancy: who is calling, and the leases that it holds.

They are kept on the thread, greenlet or asyncio task itself, so nothing that it spawns inherits
them, and they end with it.
"""

import threading
import weakref
from asyncio import _get_running_loop, current_task
from collections.abc import Callable
from typing import Any

from ..forks import notice_fork
from ..process import current_greenlet, thread_id
from ..timing.keeper import Keeper
from ..timing.lease import Lease


class Caller:
    __slots__ = ("holds", "runner", "thread")

    def __init__(self, runner: Any) -> None:
        self.holds: dict[tuple[Keeper, str], Lease] = {}
        self.runner: Callable[[], Any] = weakref.ref(runner)
        self.thread = thread_id()

    def open_hold(self, keeper: Keeper, name: str) -> Lease | None:
        """A lease that has ended is one that a forked process inherited."""
        lease = self.holds.get((keeper, name))
        return None if lease is None or lease.ended else lease

    def release_scoped(self, since: float) -> None:
        """Releases what a task's `with` blocks left: a time limit can land before `__exit__`."""
        for (keeper, name), lease in list(self.holds.items()):
            if lease.scoped and lease.granted_at >= since:
                del self.holds[keeper, name]
                keeper.release(lease)


class _Thread:
    """Stands for a thread. Only the thread's locals refer to it, so it ends with the thread."""


_thread_locals = threading.local()


def current_caller() -> Caller:
    """The innermost of asyncio task, greenlet and thread."""
    notice_fork()
    runner: Any = None if (loop := _get_running_loop()) is None else current_task(loop)
    # Not a main greenlet: it outlives the locals of a thread that C code lends to Python.
    if runner is None and (runner := current_greenlet()) is None:
        runner = _thread_locals
    try:
        caller: Caller = runner._redislock_caller
    except AttributeError:
        caller = runner._redislock_caller = Caller(
            vars(runner).setdefault("thread", _Thread()) if runner is _thread_locals else runner
        )
    return caller
