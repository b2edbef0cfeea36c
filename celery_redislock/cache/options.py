"""The options of `@cached`."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..values.options import LOCK_PARSERS, Parser, parse, seconds
from .codec import DEFAULT, Codec, codec_of

_LONGEST_DEFAULT_NONE_TTL = 300.0
_LONGEST_DEFAULT_MIN_AGE = 10.0


def share(least: float, most: float) -> Parser:
    def parse_share(value: Any) -> float:
        try:
            return float(seconds(least, most)(value))
        except ValueError:
            raise ValueError(f"Give a number from {least:g} to {most:g}.") from None

    return parse_share


_PARSERS: dict[str, Parser] = {
    "ttl": seconds(0.001),
    "stale_ttl": seconds(0),
    "none_ttl": seconds(0),
    "local_ttl": seconds(0),
    "min_age": seconds(0),
    "jitter": share(0, 0.9),
    "lease": LOCK_PARSERS["lease"],
    "serializer": codec_of,
}


@dataclass(frozen=True, slots=True)
class CacheOptions:
    ttl: float
    none_ttl: float
    min_age: float
    stale_ttl: float = 0.0
    local_ttl: float = 0.0
    jitter: float = 0.1
    lease: float | None = None
    serializer: Codec = DEFAULT

    @classmethod
    def parse(cls, subject: str, given: Mapping[str, Any]) -> "CacheOptions":
        clean = parse(subject, given, _PARSERS)
        clean.setdefault("none_ttl", min(clean["ttl"], _LONGEST_DEFAULT_NONE_TTL))
        clean.setdefault("min_age", min(clean["ttl"] / 2, _LONGEST_DEFAULT_MIN_AGE))
        return cls(**clean)

    def lifetimes(self, value: Any) -> tuple[int, int]:
        """For how many milliseconds a new entry is fresh, and for how many it is then stale."""
        fresh, stale = (self.none_ttl, 0.0) if value is None else (self.ttl, self.stale_ttl)
        return math.ceil(1000 * fresh * (1 - self.jitter * random.random())), int(1000 * stale)

    @property
    def refresh_pause(self) -> float:
        """How long after one refresh was asked for a stale read may ask for another."""
        return min(max(self.stale_ttl / 4, 1.0), 60.0)
