"""One process that holds very many locks."""

import resource
import threading
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.synchronize import Barrier
from typing import Any, NamedTuple

import psutil
import redis

from benchmarks.harness import OURS, Bench, in_processes, require
from benchmarks.peers import LEASE, REDIS_LOCK, REDIS_PY, lock_makers
from benchmarks.rows import Row, Target, figures

SHORT_LEASE = 3
#: With a thread per lock, taking locks gets ever slower. What is not taken by then is not held.
LONGEST_TAKING = 8


class Outcome(NamedTuple):
    not_held: int
    threads: int
    cpu_percent: float
    seconds_to_take: float
    process_bytes: float
    redis_bytes: float


def holding(bench: Bench) -> Iterator[Row]:
    count = bench.size(10_000, quick=50)
    # Longer than the lease, so that only renewal keeps a lock.
    hold = bench.size(SHORT_LEASE * 4 / 3, quick=0.1)
    turn = partial(_turn, bench, count, SHORT_LEASE, hold, LONGEST_TAKING)
    results = bench.take_turns({side: partial(turn, side) for side in (OURS, REDIS_LOCK)}, 1)
    name = f"{count:,} held on a {SHORT_LEASE} s lease"
    not_held = figures(results, lambda outcome: outcome.not_held)
    yield Row(f"{name}: not held at the end", "", not_held, target=Target(at_most=0))
    # A peer that has lost its locks has no threads left and uses no time, so it is left out.
    ours = {OURS: results[OURS]}
    yield Row(f"{name}: threads", "", figures(ours, lambda outcome: outcome.threads))
    cpu = figures(ours, lambda outcome: outcome.cpu_percent)
    yield Row(f"{name}: share of a core", "%", cpu, target=Target(at_most=10))

    count *= 10
    turn = partial(_turn, bench, count, LEASE * 10, 0, LEASE * 10)
    results = bench.take_turns({side: partial(turn, side) for side in (OURS, REDIS_PY)}, 1)
    for side, [outcome] in results.items():
        require(not outcome.not_held, f"{side}: {outcome.not_held} locks are not in Redis")
    name = f"{count:,} held"
    yield Row(f"{name}: taking one", "s", figures(results, lambda each: each.seconds_to_take))
    yield Row(f"{name}: memory for one", "B", figures(results, lambda each: each.process_bytes))
    yield Row(f"{name}: Redis memory for one", "B", figures(results, lambda each: each.redis_bytes))


def _turn(bench: Bench, count: int, lease: int, hold: float, limit: float, side: str) -> Outcome:
    bench.redis.client.flushall()
    return in_processes(1, _hold, side, bench.redis.url, count, lease, hold, limit)[0]


def _hold(
    barrier: Barrier, side: str, url: str, count: int, lease: int, hold: float, limit: float
) -> Outcome:
    # A renewal thread that finds its lock gone raises. The count of keys reports that.
    threading.excepthook = lambda failure: None
    # Those threads also need more sockets than a shell allows by default.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    new_lock, client = lock_makers(url, lease)[side], redis.Redis.from_url(url)

    def memory() -> tuple[int, int]:
        return psutil.Process().memory_info().rss, client.info("memory")["used_memory"]

    with new_lock("warm-up"):
        pass
    client.flushall()
    before, started = memory(), time.monotonic()
    held: list[Any] = []
    while len(held) < count and time.monotonic() < started + limit:
        held.append(new_lock(f"held:{len(held)}"))
        require(held[-1].acquire(blocking=False), "a free lock was refused")
    taken, cpu = time.monotonic(), time.process_time()
    time.sleep(hold)
    cpu_percent = 100 * (time.process_time() - cpu) / (time.monotonic() - taken)
    not_held = count - client.eval("return #redis.call('KEYS', '*held:*')", 0)
    require(not_held >= 0, "there are more keys than locks, so keys do not count the locks")
    process, server = ((now - then) / len(held) for now, then in zip(memory(), before, strict=True))
    each = (taken - started) / len(held)
    return Outcome(not_held, threading.active_count(), cpu_percent, each, process, server)
