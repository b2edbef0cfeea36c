"""Reentrancy: who is calling, and the leases that it holds.

They are kept on the thread, greenlet or asyncio task itself, so nothing that it spawns inherits
them, and they end with it.
"""

import threading
import weakref
from asyncio import _get_running_loop, current_task
from collections.abc import Callable
from sys import modules
from typing import Any

from ..forks import notice_fork
from ..timing.keeper import Keeper
from ..timing.lease import Lease


class Caller:
    __slots__ = ("holds", "runner")

    def __init__(self, runner: Any) -> None:
        self.holds: dict[tuple[Keeper, str], Lease] = {}
        self.runner: Callable[[], Any] = weakref.ref(runner)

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
    runner: Any
    if (loop := _get_running_loop()) is None or (runner := current_task(loop)) is None:
        runner = modules["greenlet"].getcurrent() if "greenlet" in modules else _thread_locals
    try:
        caller: Caller = runner._redislock_caller
    except AttributeError:
        is_thread = runner is _thread_locals or getattr(runner, "parent", runner) is None
        caller = runner._redislock_caller = _threads_caller() if is_thread else Caller(runner)
    return caller


def _threads_caller() -> Caller:
    """A thread is the same caller before and after `greenlet` gives it a main greenlet."""
    thread = vars(_thread_locals).setdefault("thread", _Thread())
    caller: Caller = vars(_thread_locals).setdefault("_redislock_caller", Caller(thread))
    return caller
