"""Calls that must all run, one at a time, on one key."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import NamedTuple
from uuid import uuid4

from benchmarks.floor import record, send_copies
from benchmarks.harness import FLOOR, OURS, PATIENCE, Bench, require
from benchmarks.journal import require_one_at_a_time
from benchmarks.peers import REDIS_LOCK
from benchmarks.rows import Row, Target, figures
from benchmarks.tasks import PLAIN, RETRY_RECIPE, Tasks, open_tasks
from celery_redislock import Locks
from celery_redislock.storage.calls import MOST_PARKED

BODY_SECONDS = 0.02
UNRELATED = -1


class Outcome(NamedTuple):
    drain: float
    unrelated_wait: float


def backlog(bench: Bench) -> Iterator[Row]:
    count = bench.size(200, quick=3)
    with open_tasks(bench) as tasks, tasks.worker():
        for side in (OURS, REDIS_LOCK):
            _drain(tasks, side, min(count, 8))
        sides = {side: partial(_drain, tasks, side, count) for side in (OURS, REDIS_LOCK)}
        results = bench.take_turns(sides, rounds=2)
        results[RETRY_RECIPE] = [_drain(tasks, RETRY_RECIPE, count)]  # Too slow to repeat.
    waits = figures(results, lambda outcome: outcome.unrelated_wait)
    drains = {**figures(results, lambda outcome: outcome.drain), FLOOR: [count * BODY_SECONDS]}
    name = f"Backlog of {count}"
    row = partial(Row, unit="s", against=[REDIS_LOCK])
    yield row(f"{name}: an unrelated task's wait", samples=waits, target=Target(ratio=10))
    yield row(f"{name}: draining", samples=drains, target=Target(ratio=0.8))
    name += ": draining, against retries"
    yield Row(name, "s", drains, against=[RETRY_RECIPE], target=Target(ratio=5))


def _drain(tasks: Tasks, side: str, count: int) -> Outcome:
    started = time.monotonic()
    for number in range(count):
        tasks.by_key[side].delay("backlog", number, BODY_SECONDS)
    unrelated_sent = time.monotonic()
    tasks.by_arguments[PLAIN].delay("unrelated", UNRELATED)
    runs = tasks.journal.take_exactly([UNRELATED, *range(count)])
    unrelated = next(run for run in runs if run.number == UNRELATED)
    runs.remove(unrelated)
    require_one_at_a_time(runs)
    if side == OURS:
        require([run.number for run in runs] == list(range(count)), "calls ran out of order")
    return Outcome(runs[-1].ended - started, unrelated.started - unrelated_sent)


def hand_off(bench: Bench) -> Iterator[Row]:
    deep, shallow = bench.size((MOST_PARKED, 100), quick=(200, 10))
    with open_tasks(bench) as tasks, tasks.worker():
        lines = {OURS: _Line(bench, tasks, deep)}
        lines[f"ours, {shallow} parked"] = _Line(bench, tasks, shallow)
        sides = {side: partial(line.hand_off, shallow // 2) for side, line in lines.items()}
        bench.take_turns(sides, rounds=1)
        samples = bench.take_turns(sides, rounds=15)
        for line in lines.values():
            line.lock.release()
    # The aim is the same cost, to within the noise.
    yield Row(f"Hand-off with {deep:,} parked", "s", samples, target=Target(ratio=0.9))


class _Line:
    """Parked calls, which stand still while we hold their lock."""

    def __init__(self, bench: Bench, tasks: Tasks, depth: int) -> None:
        self._bench, self._tasks, self._depth = bench, tasks, depth
        self.lock = Locks.for_app(tasks.app).lock(f"line:{depth}")
        self.lock.acquire()
        self._park()
        ids: list[str] = []
        self._one_call = record(lambda: ids.append(self._park()), [bench.redis.port])
        self._its_id = ids[0]

    def hand_off(self, count: int) -> float:
        """The median time from the end of one body to the start of the next."""
        missing = self._depth - 1 - self._parked()
        send_copies(self._one_call, self._its_id, (str(uuid4()) for _ in range(missing)))
        require(self._parked() == self._depth - 1, "the line is not as long as it should be")
        self.lock.release()
        self._park()  # Starts the line without waiting for a sweep.
        runs = self._tasks.journal.take(count + 1)
        require(self.lock.acquire(timeout=PATIENCE), "the line did not stop")
        require_one_at_a_time(runs + self._tasks.journal.take())
        return median(runs[index + 1].started - runs[index].ended for index in range(count))

    def _park(self) -> str:
        return str(self._tasks.by_key[OURS].delay(self.lock.name, 0).id)

    def _parked(self) -> int:
        return int(self._bench.redis.client.zcard(f"redislock:{{{self.lock.name}}}:parked"))
