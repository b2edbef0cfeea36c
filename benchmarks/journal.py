"""Who ran when. It is a file, so that keeping it costs every side the same, and Redis nothing."""

import struct
import time
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import PATIENCE, require
from testbed import wait_until

_RECORD = struct.Struct("qdd")


class Run(NamedTuple):
    number: int
    started: float
    ended: float


class Journal:
    """Any process writes, and one reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        self._read_to = path.stat().st_size

    def work(self, number: int, seconds: float = 0) -> None:
        started = time.monotonic()
        if seconds:
            time.sleep(seconds)
        with self.path.open("ab", buffering=0) as file:
            file.write(_RECORD.pack(number, started, time.monotonic()))

    def take(self, at_least: int = 0) -> list[Run]:
        """The runs that ended since the last call, in the order in which they started."""

        def unread() -> int:
            return (self.path.stat().st_size - self._read_to) // _RECORD.size

        wait_until(
            lambda: unread() >= at_least, PATIENCE, lambda: f"{at_least} runs, and saw {unread()}"
        )
        with self.path.open("rb") as file:
            file.seek(self._read_to)
            data = file.read(unread() * _RECORD.size)
        self._read_to += len(data)
        return sorted(map(Run._make, _RECORD.iter_unpack(data)), key=lambda run: run.started)

    def take_exactly(self, numbers: Iterable[int]) -> list[Run]:
        expected = sorted(numbers)
        runs = self.take(len(expected))
        require(sorted(run.number for run in runs) == expected, "not every call ran exactly once")
        return runs


def require_one_at_a_time(runs: Iterable[Run]) -> None:
    in_order = sorted(runs, key=lambda run: run.started)
    require(all(a.ended <= b.started for a, b in pairwise(in_order)), "two holders overlapped")
