"""Empty tasks on distinct keys, from the first `delay()` to the end of the last body."""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.harness import FLOOR, OURS, Bench, one_core, payload
from benchmarks.peers import PLUGINS, REDIS_LOCK
from benchmarks.rows import Row, Samples, Target, figures
from benchmarks.tasks import ONCE_PER, PLAIN, POLICIES, Tasks, open_tasks

OTHER_POOLS = ("solo", "threads", "gevent", "eventlet")
#: With a limit, some pools sleep for up to a second between batches, and that is all one sees.
NO_PREFETCH_LIMIT = ["--prefetch-multiplier=0"]
PEERS = (*PLUGINS, REDIS_LOCK)

_numbers = itertools.count()


def prefork(bench: Bench) -> Iterator[Row]:
    with open_tasks(bench) as tasks, tasks.worker(args=NO_PREFETCH_LIMIT):
        variants = {variant: tasks.by_arguments[variant] for variant in (*POLICIES, ONCE_PER)}
        pinned, unpinned = _measure(bench, tasks, count=150, rounds=5, variants=variants)
        row = Row("Tasks, prefork", "/s", pinned, unpinned, against=PEERS)
        yield replace(row, against=PLUGINS, target=Target(ratio=1))
        added = _added(pinned), _added(unpinned)
        name = "Tasks, prefork: time added to a plain task"
        yield Row(name, "s", *added, against=[REDIS_LOCK], target=Target(ratio=2))
        for variant in variants:
            option = variant if variant == ONCE_PER else f'on_locked="{variant}"'
            yield replace(
                row,
                name=f"Tasks, prefork, `{option}`",
                samples={**pinned, OURS: pinned[variant]},
                unpinned={**unpinned, OURS: unpinned[variant]},
            )
        label, size = bench.size(("1 MB", 10**6), quick=("10 kB", 10**4))
        large = _measure(bench, tasks, count=6, rounds=3, size=size)
        yield Row(f"Tasks, prefork, {label}", "/s", *large)


def pools(bench: Bench) -> Iterator[Row]:
    for pool in OTHER_POOLS:
        with open_tasks(bench) as tasks, tasks.worker(pool, NO_PREFETCH_LIMIT):
            yield Row(f"Tasks, {pool}", "/s", *_measure(bench, tasks, count=120, rounds=3))


def distant_locks(bench: Bench) -> Iterator[Row]:
    """The broker is near. Caller and worker each have a link, so the worker's can be counted."""
    url_for = bench.redis.url_for
    with (
        bench.slow_link() as callers_link,
        bench.slow_link() as workers_link,
        open_tasks(bench, locks_url=url_for(port=callers_link.port)) as tasks,
        tasks.worker("solo", NO_PREFETCH_LIMIT, locks_url=url_for(port=workers_link.port)),
    ):
        rates = _measure(bench, tasks, count=40, rounds=3)
        yield Row("Tasks, solo, locks over a 1 ms link", "/s", *rates)

        def round_trips(task: Any) -> float:
            def drain() -> None:
                _rate(tasks, tasks.by_arguments[PLAIN], 1, "")  # The last release has ended.

            count = bench.size(200, quick=5)
            drain()
            before = workers_link.round_trips
            _rate(tasks, task, count, "")
            drain()
            return round((workers_link.round_trips - before) / count, 1)

        for variant, suffix in ((OURS, ""), (ONCE_PER, ", `once_per`")):
            _rate(tasks, tasks.by_arguments[variant], 1, "")
            trips = {OURS: [round_trips(tasks.by_arguments[variant])]}
            yield Row(f"Round trips of a run{suffix}", "", trips, target=Target(at_most=2))


def _measure(
    bench: Bench,
    tasks: Tasks,
    count: int,
    rounds: int,
    size: int = 100,
    variants: Mapping[str, Any] | None = None,
) -> tuple[Samples, Samples]:
    """Tasks per second, pinned and unpinned."""
    compared = {side: tasks.by_arguments[side] for side in (OURS, *PLUGINS)}
    compared |= {REDIS_LOCK: tasks.by_key[REDIS_LOCK], FLOOR: tasks.by_arguments[PLAIN]}
    compared |= variants or {}
    count, data = bench.size(count, quick=3), payload(size)
    for task in compared.values():
        _rate(tasks, task, min(count, 20), data)
    sides = {side: partial(_rate, tasks, task, count, data) for side, task in compared.items()}
    with one_core():
        pinned = bench.take_turns(sides, rounds)
    return pinned, bench.take_turns(sides, min(rounds, 3))


def _rate(tasks: Tasks, task: Any, count: int, data: str) -> float:
    numbers = list(itertools.islice(_numbers, count))
    started = time.monotonic()
    for number in numbers:
        task.delay(f"key:{number}", number, data=data)
    return count / (max(run.ended for run in tasks.journal.take_exactly(numbers)) - started)


def _added(rates: Samples) -> Samples:
    seconds = figures(rates, lambda rate: 1 / rate)
    return {
        side: [own - plain for own, plain in zip(seconds[side], seconds[FLOOR], strict=True)]
        for side in (OURS, REDIS_LOCK)
    }
