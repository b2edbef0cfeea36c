"""A Bloom filter on plain Redis."""

import hashlib
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any
from uuid import UUID

from ..process import logger
from ..values.errors import LockConfigError, LockLost, LockUnavailable
from ..values.names import Name, clean_name
from ..values.options import count, parse
from ..values.stable import as_sent
from ..values.text import encode, quoted
from .apps import store_finder
from .options import share
from .store import BLOOM, new_ticket

_PARSERS = {"capacity": count(1, 10**10), "error_rate": share(1e-9, 0.5)}
_SMALLEST, _LARGEST = 1024, 64 * 2**20
#: The filter is sized for this share of `error_rate`, which makes that a bound and not a mean.
_HEADROOM = 0.9
_BATCH = 500
_UPLOAD_TIMEOUT = 30.0
_FORTY_BITS = 2**40 - 1


class BloomFilter:
    """The ids that may exist. It denies nothing until `rebuild` has filled it."""

    def __init__(
        self, name: Name, capacity: int, error_rate: float = 0.01, *, app: Any = None
    ) -> None:
        self.name = clean_name(name, "BloomFilter")
        self._subject = f"BloomFilter {quoted(self.name)}"
        given = {"capacity": capacity or 0, "error_rate": error_rate or 0}
        clean = parse(self._subject, given, _PARSERS)
        self.capacity: int = clean["capacity"]
        self.error_rate: float = clean["error_rate"]
        rate = self.error_rate * _HEADROOM
        self._hashes = round(-math.log2(rate))
        bits = -self._hashes * self.capacity / math.log(1 - rate ** (1 / self._hashes))
        self._size = max(math.ceil(bits / 8), _SMALLEST)
        if self._size > _LARGEST:
            raise LockConfigError(
                f"{self._subject}: it would take {self._size / 2**20:,.0f} MiB, and the most is "
                "64 MiB. Lower capacity, or raise error_rate."
            )
        self._store = store_finder(app)

    def __contains__(self, item: object) -> bool:
        """False only if the id is certainly absent, which an unreachable Redis cannot say."""
        if not is_id(item):
            return True
        store = self._store()
        key = store.filter_key(self.name)
        try:
            return bool(store.outages.ask(key, self._run, "has", *self._hash(item)))
        except LockUnavailable:
            return True

    def add(self, item: Name) -> None:
        self.update([item])

    def update(self, items: Iterable[Name]) -> None:
        remaining = iter(self._several(items))
        while batch := list(islice(remaining, _BATCH)):
            self._run("add", *(number for item in batch for number in self._hash(item)))

    def rebuild(self, all_ids: Iterable[Name]) -> None:
        """Replaces the contents in one step. Ids added since the last rebuild stay in."""
        lock = self._store().locks.lock(f"bloom:{self.name}", max_wait=math.inf)
        with lock:
            ticket = new_ticket()
            self._run("begin", ticket)
            bits = self._bits_of(self._several(all_ids))
            if not self._run("finish", ticket, bits, timeout=_UPLOAD_TIMEOUT):
                raise LockLost(
                    f"{self._subject}: its key was lost, or another rebuild began, while it was "
                    "being rebuilt. Nothing was changed; rebuild it again."
                )

    def __repr__(self) -> str:
        return f"<{self._subject}>"

    def _bits_of(self, items: Iterable[Name]) -> bytes:
        """Sets the bits that bloom.lua would."""
        bits, length, total = bytearray(self._size), self._size * 8, 0
        steps = [(i, i * i) for i in range(self._hashes)]
        for item in items:
            total += 1
            first, second, third = self._hash(item)
            for i, square in steps:
                position = (first + i * second + square * third) % length
                bits[position >> 3] |= 128 >> (position & 7)
        if total > self.capacity:
            logger.warning(
                "%s has %d ids, so it lets more through than its error_rate. Raise its capacity.",
                self._subject,
                total,
            )
        return bytes(bits)

    def _hash(self, item: Any) -> tuple[int, int, int]:
        """Three numbers, small enough for Lua to compute with exactly."""
        if type(item) is not int and not is_id(item):
            raise LockConfigError(
                f"{self._subject}: an id must be a str, an int or a UUID, "
                f"not a {type(item).__name__}."
            )
        text = _plain(str(item if type(item) is int else as_sent(item)))
        number = int.from_bytes(hashlib.blake2b(encode(text), digest_size=15).digest(), "big")
        return number >> 80, number >> 40 & _FORTY_BITS, number & _FORTY_BITS

    def _several(self, items: Iterable[Name]) -> Iterable[Name]:
        if isinstance(items, str | bytes):
            raise LockConfigError(f"{self._subject}: give a list of ids: [{quoted(items)}].")
        return items

    def _run(self, action: str, *args: bytes | int, timeout: float | None = None) -> bool:
        store = self._store()
        keys = (store.filter_key(self.name),)
        return bool(store.link.run(BLOOM, keys, (action, self._size, self._hashes, *args), timeout))


def _plain(text: str) -> str:
    """One spelling for those that a database may take for the same id."""
    text = text.strip().casefold()
    if len(text) >= 32:
        with suppress(ValueError):
            text = UUID(text).hex
    return text.lstrip("0") if text.isdecimal() else text


def is_id(item: object) -> bool:
    sent = as_sent(item)
    return isinstance(sent, Name) and not isinstance(sent, bool)
