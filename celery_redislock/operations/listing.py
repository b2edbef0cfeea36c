"""Finding the locks that are in use, in steps too short to hold Redis up."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ..storage.layout import Layout
from ..storage.server import Server
from ..values.errors import LockConfigError, LockUnavailable
from ..values.names import Name, clean_name
from ..values.text import quoted
from .facts import LockInfo
from .reading import read_locks
from .targets import locks_of

_SCAN_STEP = 2000
_BATCH = 500
#: A lock's own key, or one that shows that calls wait for it.
_IN_USE = re.compile(rb"(.*\})(?::line|:parked)?", re.DOTALL)
_GLOB_CHARACTER = re.compile(rb"[\\*?\[\]]")


def list_locks(target: Any, pattern: str = "*") -> list[LockInfo]:
    """The locks that have holders, waiters or parked calls, by name."""
    return describe_locks(target, lock_names(target, pattern))


def lock_names(target: Any, pattern: str = "*") -> list[str]:
    """The sorted names of `list_locks`. In `pattern`, only `*` is special."""
    store = locks_of(target).keeper.store
    layout, keys, errors = store.layout, set[bytes](), []
    glob = _glob(layout, start=pattern.partition("*")[0])
    for link in store.links:
        try:
            for server in link.servers():
                keys.update(
                    found[1] for found in map(_IN_USE.fullmatch, _scan(server, glob)) if found
                )
        except LockUnavailable as error:
            errors.append(error)
    # A held lock is on a majority of the links, so any majority has them all.
    if 2 * len(errors) >= len(store.links):
        raise errors[0]
    wanted = re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", pattern)))
    return sorted(name for name in _names(layout, keys) if name and wanted.match(name))


def describe_locks(target: Any, names: Sequence[Name]) -> list[LockInfo]:
    """Those of the named locks that are still in use."""
    if isinstance(names, str):
        raise LockConfigError(f"describe_locks takes a list of names: write [{quoted(names)}].")
    return list(each_in_use(target, names))


def each_in_use(target: Any, names: Sequence[Name]) -> Iterator[LockInfo]:
    store = locks_of(target).keeper.store
    for start in range(0, len(names), _BATCH):
        batch = list(map(clean_name, names[start : start + _BATCH]))
        yield from (lock for lock in read_locks(store, batch) if lock.in_use)


def _names(layout: Layout, keys: Iterable[bytes]) -> Iterator[str]:
    for key in keys:
        with suppress(UnicodeDecodeError):  # Another client's key, which no lock's name leads to.
            yield layout.name_of(key)


def _glob(layout: Layout, start: str) -> bytes:
    opening = layout.lock_key(start)[:-1] if start else layout.root + b"{"
    return _GLOB_CHARACTER.sub(rb"\\\g<0>", opening) + b"*"


def _scan(server: Server, glob: bytes) -> Iterator[bytes]:
    cursor = b"0"
    while True:
        cursor, keys = server.command(b"", (b"SCAN", cursor, b"MATCH", glob, b"COUNT", _SCAN_STEP))
        yield from keys
        if int(cursor) == 0:
            return
