"""The metrics, and what each signal adds to them. No label holds a key: keys are unbounded."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prometheus_client import Counter, Histogram

from .. import signals
from ..cache import signals as cache_signals

#: Takes a metric's name, its labels' values and an amount.
Sink = Callable[[str, Sequence[str], float], None]

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 14400)


def _counter(name: str, about: str, *labels: str) -> tuple[str, Counter | Histogram]:
    return name, Counter(f"redislock_{name}", about, labels, registry=None)


def _seconds(name: str, about: str, *labels: str) -> tuple[str, Counter | Histogram]:
    full_name = f"redislock_{name}_seconds"
    return name, Histogram(full_name, about, labels, registry=None, buckets=_BUCKETS)


METRICS = dict(
    [
        _counter("acquisitions", "Locks taken.", "task"),
        _counter("contentions", "Calls that could not take their lock.", "task", "outcome"),
        _counter("skips", "Calls that were skipped.", "task", "reason"),
        _counter("renewals", "Leases renewed.", "task"),
        _counter("losses", "Locks lost while they were held.", "task"),
        _seconds("wait", "Time spent blocking for a lock.", "task"),
        _seconds("hold", "Time from taking a lock to releasing it.", "task"),
        _counter("cache_hits", "Reads answered from the cache.", "function", "tier"),
        _seconds("cache_load", "Time spent computing cache entries.", "function"),
    ]
)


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


def feed(sink: Sink) -> None:
    def acquired(sender: Any, waited: float, **_: Any) -> None:
        sink("acquisitions", (_task(sender),), 1)
        sink("wait", (_task(sender),), waited)

    def contended(sender: Any, outcome: str, **_: Any) -> None:
        sink("contentions", (_task(sender), outcome), 1)

    def skipped(sender: Any, reason: str, **_: Any) -> None:
        sink("skips", (_task(sender), reason), 1)

    def renewed(sender: Any, **_: Any) -> None:
        sink("renewals", (_task(sender),), 1)

    def lost(sender: Any, **_: Any) -> None:
        sink("losses", (_task(sender),), 1)

    def released(sender: Any, held: float, **_: Any) -> None:
        sink("hold", (_task(sender),), held)

    def hit(sender: str, tier: str, **_: Any) -> None:
        sink("cache_hits", (sender, tier), 1)

    def loaded(sender: str, seconds: float, **_: Any) -> None:
        sink("cache_load", (sender,), seconds)

    signals.lock_acquired.connect(acquired, weak=False)
    signals.lock_contended.connect(contended, weak=False)
    signals.task_skipped.connect(skipped, weak=False)
    signals.lock_renewed.connect(renewed, weak=False)
    signals.lock_lost.connect(lost, weak=False)
    signals.lock_released.connect(released, weak=False)
    cache_signals.cache_hit.connect(hit, weak=False)
    cache_signals.cache_loaded.connect(loaded, weak=False)


def _task(sender: Any) -> str:
    return "" if sender is None else str(sender.name)
