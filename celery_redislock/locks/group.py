"""Several locks, held all or none."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from .lock import Lock


@contextmanager
def hold_all(locks: Iterable[Lock], wait: float) -> Iterator[list[Lock]]:
    """Everybody takes locks in the order of their names, so no two can wait for each other."""
    given = list(locks)
    give_up = monotonic() + wait
    with ExitStack() as stack:
        for lock in sorted(given, key=lambda lock: lock.name):
            lock.enter_within(max(give_up - monotonic(), 0))
            stack.push(lock)
        for lock in given:  # The first may have been lost while waiting for the last.
            lock.check()
        yield given
