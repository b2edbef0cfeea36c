"""One result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    #: An "error" breaks or endangers locks now. A "warning" slows them, or could not be checked.
    level: Literal["ok", "warning", "error"]
    #: "connection", "latency", "version", "eviction", "memory", "permissions" or "lock".
    topic: str
    #: The address of the server that it is about, if it is about one.
    server: str | None
    message: str
    fix: str | None = None
