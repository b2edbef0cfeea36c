"""The metrics, and what each signal adds to them. No label holds a key: keys are unbounded."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from prometheus_client import Counter, Histogram

from ..cache.signals import cache_hit, cache_loaded
from ..signals import (
    lock_acquired,
    lock_contended,
    lock_lost,
    lock_released,
    lock_renewed,
    task_skipped,
)

#: Takes a metric's name, its labels' values and an amount.
Sink = Callable[[str, Sequence[str], float], None]

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400)


class _Series(NamedTuple):
    name: str
    about: str
    signal: Any
    #: The first is the signal's sender, and the others are its arguments.
    labels: Sequence[str] = ("task",)
    #: For a histogram, the argument that it observes.
    seconds: str | None = None

    def metric(self) -> Counter | Histogram:
        name = f"redislock_{self.name}"
        if self.seconds is None:
            return Counter(name, self.about, self.labels, registry=None)
        return Histogram(
            f"{name}_seconds", self.about, self.labels, registry=None, buckets=_BUCKETS
        )

    def observe(self, sink: Sink, /, sender: Any, **details: Any) -> None:
        labels = [getattr(sender, "name", sender) or "", *(details[n] for n in self.labels[1:])]
        sink(self.name, labels, 1 if self.seconds is None else details[self.seconds])


_SERIES = (
    _Series("acquisitions", "Locks taken.", lock_acquired),
    _Series("contentions", "Calls that were held back.", lock_contended, ("task", "outcome")),
    _Series("skips", "Calls that were skipped.", task_skipped, ("task", "reason")),
    _Series("renewals", "Leases renewed.", lock_renewed),
    _Series("losses", "Locks lost while they were held.", lock_lost),
    _Series("wait", "Time spent blocking for a lock.", lock_acquired, seconds="waited"),
    _Series("hold", "Time from taking a lock to releasing it.", lock_released, seconds="held"),
    _Series("cache_hits", "Reads answered from the cache.", cache_hit, ("function", "tier")),
    _Series("cache_load", "Time spent computing entries.", cache_loaded, ("function",), "seconds"),
)
METRICS = {series.name: series.metric() for series in _SERIES}


def feed(sink: Sink) -> None:
    for series in _SERIES:
        series.signal.connect(partial(series.observe, sink), weak=False)


def record(name: str, labels: Sequence[str], amount: float) -> None:
    series = METRICS[name].labels(*labels)
    if isinstance(series, Histogram):
        series.observe(amount)
    else:
        series.inc(amount)


def start_at_zero(tasks: Iterable[str]) -> None:
    """`increase()` misses a series' first event unless it has seen a zero before."""
    for task in tasks:
        record("acquisitions", (task,), 0)
        record("losses", (task,), 0)
        record("contentions", (task, "unavailable"), 0)
