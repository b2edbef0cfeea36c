"""Empty tasks on distinct keys, from the first `delay()` to the end of the last body."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks.harness import FLOOR, OURS, Bench, one_core, payload
from benchmarks.peers import PLUGINS, REDIS_LOCK
from benchmarks.rows import Row, Samples, Target, figures
from benchmarks.tasks import BARE, ONCE_PER, PLAIN, POLICIES, Tasks, open_tasks

OTHER_POOLS = ("solo", "threads", "gevent", "eventlet")
#: With a limit, some pools sleep for up to a second between batches, and that is all one sees.
NO_PREFETCH_LIMIT = ["--prefetch-multiplier=0"]
PEERS = (*PLUGINS, REDIS_LOCK)
_PLAIN_BESIDE_OURS = "plain task in our worker"

#: By name: given a count and the data for each call, it returns tasks per second.
Sides = Mapping[str, Callable[[int, str], float]]

_numbers = itertools.count()


def prefork(bench: Bench) -> Iterator[Row]:
    rates = _measure_on_several_workers(bench, (OURS, *PEERS, FLOOR, PLAIN))
    yield Row("Tasks, prefork", "/s", *rates, against=PLUGINS, target=Target(ratio=1))
    yield Row("Tasks, prefork, against a plain task", "/s", *rates, against=[PLAIN])
    name = "Tasks, prefork: time added to a plain task"
    added = _added(rates[0]), _added(rates[1])
    yield Row(name, "s", *added, against=[REDIS_LOCK], target=Target(ratio=2))

    with _workers(bench, "prefork") as sides:
        variants = (*POLICIES, ONCE_PER)
        rates = _measure(bench, sides, (*variants, *PEERS), count=60, rounds=11)
        for variant in variants:
            option = variant if variant == ONCE_PER else f'on_locked="{variant}"'
            pinned, unpinned = ({**samples, OURS: samples[variant]} for samples in rates)
            yield Row(f"Tasks, prefork, `{option}`", "/s", pinned, unpinned, against=PEERS)

        label, size = bench.size(("1 MB", 10**6), quick=("10 kB", 10**4))
        rates = _measure(bench, sides, (OURS, *PEERS), count=6, rounds=3, size=size)
        yield Row(f"Tasks, prefork, {label}", "/s", *rates)


def pools(bench: Bench) -> Iterator[Row]:
    for pool in OTHER_POOLS:
        with _workers(bench, pool) as sides:
            rates = _measure(bench, sides, (OURS, *PEERS, FLOOR), count=60, rounds=9)
            yield Row(f"Tasks, {pool}", "/s", *rates)


def distant_locks(bench: Bench) -> Iterator[Row]:
    """The broker is near. Caller and worker each have a link, so the worker's can be counted."""
    with bench.slow_link() as callers_link, bench.slow_link() as workers_link:
        urls = (bench.redis.url_for(port=link.port) for link in (callers_link, workers_link))
        with _workers(bench, "solo", *urls) as sides:
            rates = _measure(bench, sides, (OURS, *PEERS, FLOOR), count=40, rounds=3)
            yield Row("Tasks, solo, locks over a 1 ms link", "/s", *rates)

            def trips_by_now() -> int:
                sides[_PLAIN_BESIDE_OURS](1, "")  # The last release has ended.
                return workers_link.round_trips

            count = bench.size(200, quick=5)
            for variant, suffix in ((OURS, ""), (ONCE_PER, ", `once_per`")):
                sides[variant](1, "")
                before = trips_by_now()
                sides[variant](count, "")
                trips = {OURS: [round((trips_by_now() - before) / count, 1)]}
                yield Row(f"Round trips of a run{suffix}", "", trips, target=Target(at_most=2))


@contextmanager
def _workers(
    bench: Bench, pool: str, callers_url: str = "", workers_url: str | None = None
) -> Iterator[Sides]:
    """The other sides have a worker of their own, so that they do not pay for our signals."""
    with (
        open_tasks(bench, locks_url=callers_url) as ours,
        open_tasks(bench, bench.redis.url_for(db=1), callers_url) as others,
        ours.worker(pool, NO_PREFETCH_LIMIT, workers_url),
        others.worker(pool, NO_PREFETCH_LIMIT, workers_url, without_us=True),
    ):
        own = {side: ours.by_arguments[side] for side in (OURS, ONCE_PER, *POLICIES)}
        own[_PLAIN_BESIDE_OURS] = ours.by_arguments[PLAIN]
        theirs = {side: others.by_arguments[side] for side in (PLAIN, *PLUGINS)}
        theirs |= {REDIS_LOCK: others.by_key[REDIS_LOCK], FLOOR: others.by_arguments[BARE]}
        yield {
            side: partial(_rate, tasks, task)
            for tasks, chosen in ((ours, own), (others, theirs))
            for side, task in chosen.items()
        }


def _measure_on_several_workers(bench: Bench, names: Sequence[str]) -> tuple[Samples, Samples]:
    """Two starts of one worker differ by as much as two sides do."""
    pinned: dict[str, list[float]] = {name: [] for name in names}
    unpinned: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(bench.size(4, quick=1)):
        with _workers(bench, "prefork") as sides:
            rates = _measure(bench, sides, names, count=60, rounds=12)
        for name in names:
            pinned[name] += rates[0][name]
            unpinned[name] += rates[1][name]
    return pinned, unpinned


def _measure(
    bench: Bench, sides: Sides, names: Sequence[str], count: int, rounds: int, size: int = 100
) -> tuple[Samples, Samples]:
    """Tasks per second, pinned and unpinned."""
    count, data = bench.size(count, quick=3), payload(size)
    for name in names:
        sides[name](min(count, 40), data)

    def turn(name: str) -> float:
        sides[name](count // 10 + 1, data)  # Or the worker that idles longer would start colder.
        return sides[name](count, data)

    turns = {name: partial(turn, name) for name in names}
    with one_core():
        pinned = bench.take_turns(turns, rounds)
    return pinned, bench.take_turns(turns, max(rounds // 2, 3))


def _rate(tasks: Tasks, task: Any, count: int, data: str) -> float:
    numbers = list(itertools.islice(_numbers, count))
    started = time.monotonic()
    for number in numbers:
        task.delay(f"key:{number}", number, data=data)
    return count / (max(run.ended for run in tasks.journal.take_exactly(numbers)) - started)


def _added(rates: Samples) -> Samples:
    seconds = figures(rates, lambda rate: 1 / rate)
    return {
        side: [own - plain for own, plain in zip(seconds[side], seconds[PLAIN], strict=True)]
        for side in seconds
    }
