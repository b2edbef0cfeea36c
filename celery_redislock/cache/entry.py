"""An entry in Redis: "1 <serializer> <stale ms> <fresh ms>", a newline, and the value."""

import math
import re
from typing import Any, NamedTuple
from urllib.parse import quote

from celery.exceptions import SoftTimeLimitExceeded

from ..process import logger
from ..values.errors import LockConfigError
from ..values.text import printable
from .options import CacheOptions

LARGEST_VALUE = 16 * 2**20
UNREADABLE: Any = object()


class Entry(NamedTuple):
    #: Decoded from `payload`, so that a miss returns what a hit will.
    value: Any
    payload: bytes
    #: In seconds from now. Not above 0 once it is stale.
    fresh_for: float
    stale_for: float
    age: float = 0.0


class Packed(NamedTuple):
    data: bytes
    fresh_ms: int
    stale_ms: int


#: What an evict writes.
NOTHING = Packed(b"", 0, 0)


class Format:
    """How one function's values become entries."""

    def __init__(self, subject: str, options: CacheOptions) -> None:
        self._subject, self._options = subject, options
        #: How the entries of this version and serializer begin.
        self.start = b"1 %s " % quote(options.serializer.name, safe=":").encode()
        self._header = re.compile(re.escape(self.start) + rb"(\d{1,15}) (\d{1,15})\n")
        self._loads = options.serializer.loads
        #: The start of an entry that is fresh for as long as it exists.
        self.never_stale = self.start + b"0 "

    def entry_of(self, value: Any) -> Entry:
        codec = self._options.serializer
        try:
            payload = codec.dumps(value)
            copy = codec.loads(payload) if len(payload) <= LARGEST_VALUE else None
        except SoftTimeLimitExceeded:
            raise
        except Exception as problem:
            raise LockConfigError(
                f"{self._subject}: the value cannot be cached by the {codec.name} serializer "
                f"({printable(problem)}). Use plain data, or another serializer=."
            ) from problem
        if len(payload) > LARGEST_VALUE:
            raise LockConfigError(
                f"{self._subject}: the value takes {len(payload):,} bytes, and the cache holds "
                "at most 16 MiB per entry. Cache it in parts."
            )
        return Entry(copy, payload, *self._options.lifetimes(value))

    def pack(self, entry: Entry) -> Packed:
        stale, fresh = int(entry.stale_for * 1000), math.ceil(entry.fresh_for * 1000)
        return Packed(b"%s%d %d\n%s" % (self.start, stale, fresh, entry.payload), fresh, stale)

    def unpack(self, data: bytes, left: int) -> Entry | None:
        """None if it is another version's, another serializer's, or damaged."""
        if left < 0 or (header := self._header.match(data)) is None:
            return None
        payload = data[header.end() :]
        if (value := self.value_of(payload)) is UNREADABLE:
            return None
        stale, fresh = int(header[1]), int(header[2])
        fresh_left = left - stale if stale else left + 1
        return Entry(value, payload, fresh_left / 1000, stale / 1000, (fresh - fresh_left) / 1000)

    def value_of(self, payload: bytes) -> Any:
        try:
            return self._loads(payload)
        except SoftTimeLimitExceeded:
            raise
        except Exception as problem:
            logger.warning("%s: an entry is unreadable: %s", self._subject, printable(problem))
            return UNREADABLE
