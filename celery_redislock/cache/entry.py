"""An entry in Redis: "1 <serializer> <stale ms> <fresh ms>", a newline, and the value."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote

from celery.exceptions import SoftTimeLimitExceeded

from ..process import logger
from ..values.errors import LockConfigError
from ..values.text import printable
from .options import CacheOptions

LARGEST_VALUE = 16 * 2**20
NO_VALUE: Any = object()


class Entry(NamedTuple):
    #: What `payload` decodes to, so that a miss returns what a hit will. Nobody else has it.
    value: Any
    header: bytes
    payload: bytes
    #: From now. Not above 0 once it is stale.
    fresh_ms: int
    stale_ms: int
    age_ms: int = 0

    @property
    def is_fresh(self) -> bool:
        return self.fresh_ms > 0


#: What an evict writes.
NOTHING = Entry(None, b"", b"", 0, 0)


class Format:
    """How one function's values become entries."""

    def __init__(self, subject: str, options: CacheOptions) -> None:
        self._subject, self._options, self._codec = subject, options, options.serializer
        self._start = b"1 %s " % quote(self._codec.name, safe=":").encode()
        self._never_stale = self._start + b"0 "
        self._header = re.compile(re.escape(self._start) + rb"(\d{1,15}) (\d{1,15})\n")

    def entry_of(self, value: Any) -> Entry:
        try:
            payload, copy = self._codec.dumps_and_copy(value)
        except SoftTimeLimitExceeded:
            raise
        except Exception as problem:
            raise LockConfigError(
                f"{self._subject}: the value cannot be cached by the {self._codec.name} serializer "
                f"({printable(problem)}). Use plain data, or another serializer=."
            ) from problem
        if len(payload) > LARGEST_VALUE:
            raise LockConfigError(
                f"{self._subject}: the value takes {len(payload):,} bytes, and the cache holds "
                "at most 16 MiB per entry. Cache it in parts."
            )
        fresh, stale = self._options.lifetimes(value)
        return Entry(copy, b"%s%d %d\n" % (self._start, stale, fresh), payload, fresh, stale)

    def unpack(self, data: bytes, left_ms: int) -> Entry | None:
        """None if it is another version's, another serializer's, or damaged."""
        if left_ms < 0 or (header := self._header.match(data)) is None:
            return None
        payload = data[header.end() :]
        if (value := self._decoded(payload)) is NO_VALUE:
            return None
        stale, fresh = int(header[1]), int(header[2])
        fresh_left = left_ms - stale if stale else left_ms + 1
        return Entry(value, header[0], payload, fresh_left, stale, fresh - fresh_left)

    def glance(self, data: bytes, state: bytes | None) -> Any:
        """The value, if it can be served without knowing the time that it has left."""
        if data.startswith(self._start if state else self._never_stale):
            return self._decoded(data.partition(b"\n")[2])
        return NO_VALUE

    def _decoded(self, payload: bytes) -> Any:
        try:
            return self._codec.loads(payload)
        except SoftTimeLimitExceeded:
            raise
        except Exception as problem:
            logger.warning("%s: an entry is unreadable: %s", self._subject, printable(problem))
            return NO_VALUE
