"""After a fork, every thread, connection and lease still belongs to the parent."""

import mmap
import os
import sys
import threading
import weakref
from typing import Protocol

_MADV_WIPEONFORK = 18


class ForkAware(Protocol):
    def reset(self) -> None:
        """Forget all that belongs to the parent."""


def _canary() -> memoryview:
    """A byte that reads 1 until a fork. Where the kernel cannot do that, it always reads 0."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    # An emulator may accept any advice, and follow none.
    if sys.platform == "linux" and not _accepts(page, -1) and _accepts(page, _MADV_WIPEONFORK):
        page[0] = 1
    return memoryview(page)


def _accepts(page: mmap.mmap, advice: int) -> bool:
    try:
        page.madvise(advice)
    except OSError:
        return False
    return True


_fork_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()
_noticing = threading.Lock()
_pid, _unforked = os.getpid(), _canary()


def reset_now_and_after_fork(owner: ForkAware) -> None:
    owner.reset()
    _fork_aware.add(owner)


def notice_fork() -> None:
    """uWSGI forks without running Python's hooks. The canary spares a system call."""
    if not _unforked[0] and os.getpid() != _pid:
        with _noticing:
            if os.getpid() != _pid:
                _after_fork()


def _after_fork() -> None:
    global _pid, _unforked
    for owner in list(_fork_aware):
        owner.reset()
    _pid, _unforked = os.getpid(), _canary()


os.register_at_fork(after_in_child=_after_fork)
