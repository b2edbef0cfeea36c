"""Eight processes that all want one lock."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.synchronize import Barrier
from statistics import quantiles
from typing import NamedTuple

from benchmarks.floor import BareSocket
from benchmarks.harness import FLOOR, OURS, Bench, in_processes, one_core
from benchmarks.journal import Run, require_one_at_a_time
from benchmarks.peers import REDIS_LOCK, REDIS_PY, lock_makers
from benchmarks.rows import Row, Target, figures

PROCESSES = 8
HOLD = 0.001
#: Without a pause between turns, a lock that is not fair never leaves its first holder.
PAUSE = 0.001


class Outcome(NamedTuple):
    turns_per_second: float
    p99_wait: float


def contention(bench: Bench) -> Iterator[Row]:
    sides = {side: partial(_turn, bench, side) for side in (OURS, REDIS_LOCK, REDIS_PY, FLOOR)}
    unpinned = bench.take_turns(sides, rounds=3)
    with one_core():
        runs = bench.take_turns(sides, rounds=3), unpinned
    rates = [figures(run, lambda outcome: outcome.turns_per_second) for run in runs]
    waits = [figures(run, lambda outcome: outcome.p99_wait) for run in runs]
    name = f"{PROCESSES} contenders"
    yield Row(
        f"{name}: turns", "/s", rates[0], rates[1], against=[REDIS_LOCK], target=Target(ratio=1.15)
    )
    yield Row(f"{name}: turns, against polling", "/s", rates[0], rates[1], against=[REDIS_PY])
    yield Row(
        f"{name}: p99 wait", "s", waits[0], waits[1], against=[REDIS_LOCK], target=Target(ratio=1.5)
    )
    name += ": p99 wait, against polling"
    yield Row(name, "s", waits[0], waits[1], against=[REDIS_PY], target=Target(ratio=20))


def _turn(bench: Bench, side: str) -> Outcome:
    bench.redis.client.flushall()
    bench.redis.client.rpush("baton", 1)
    seconds = bench.size(1.5, quick=0.05)
    logs = in_processes(PROCESSES, _contend, side, bench.redis.url, bench.redis.port, seconds)
    turns = [turn for log in logs for turn in log]
    require_one_at_a_time(run for _, run in turns)
    start = min(asked for asked, _ in turns)
    # Waits that end after the time is up still count, or starving a waiter would pay.
    waits = [run.started - asked for asked, run in turns]
    in_time = sum(run.started < start + seconds for _, run in turns)
    return Outcome(in_time / seconds, quantiles(waits, n=100, method="inclusive")[-1])


def _contend(
    barrier: Barrier, side: str, url: str, port: int, seconds: float
) -> list[tuple[float, Run]]:
    new_lock = partial(_baton, BareSocket(port)) if side == FLOOR else lock_makers(url)[side]
    with new_lock(f"warm-up:{random.random()}"):
        pass
    barrier.wait()
    turns: list[tuple[float, Run]] = []
    deadline = time.monotonic() + seconds
    while (asked := time.monotonic()) < deadline or not turns:
        with new_lock("contended"):
            started = time.monotonic()
            time.sleep(HOLD)
            turns.append((asked, Run(len(turns), started, time.monotonic())))
        time.sleep(PAUSE)
    return turns


@contextmanager
def _baton(bare: BareSocket, name: str) -> Iterator[None]:
    """First in, first out, with no lease and no owner: Redis serves blocked clients in order."""
    bare.send(b"BLPOP baton 0\r\n")
    bare.read()
    yield
    bare.send(b"RPUSH baton 1\r\n")
    bare.read()
