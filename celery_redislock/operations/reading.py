"""Reading locks, whatever another program has left under their keys."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..storage.store import Store
from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import decode, quoted
from .facts import LockInfo, lock_info

#: How Redis says that a script met data that it did not expect, as opposed to an outage or an ACL.
_BAD_DATA = re.compile("WRONGTYPE|attempt to|bad argument")


class Unreadable(LockConfigError):
    pass


@contextmanager
def reading(store: Store, name: str) -> Iterator[None]:
    try:
        yield
    except (LockUnavailable, ValueError, LookupError, TypeError, OverflowError) as error:
        if isinstance(error, LockUnavailable) and not _BAD_DATA.search(str(error)):
            raise
        key = quoted(decode(store.layout.lock_key(name)))
        raise Unreadable(
            f"The lock {quoted(name)} is unreadable: the key {key}, or one that starts with it, "
            "is damaged or another program's. Delete that key, or use another redislock_prefix."
        ) from error


def read_locks(store: Store, names: Sequence[str]) -> list[LockInfo]:
    """In one request. A batch with an unreadable lock is halved until that one stands alone."""
    try:
        with reading(store, names[0]):
            snapshots = store.inspect_many(list(map(store.keys, names)), tickets=1)
            return list(map(lock_info, names, snapshots))
    except Unreadable:
        if len(names) == 1:
            return [LockInfo(names[0], 1, [], 0, 0, [], [], unreadable=True)]
    half = len(names) // 2
    return read_locks(store, names[:half]) + read_locks(store, names[half:])
