"""The cost of one call, in time and in memory."""

import gc
import tracemalloc
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from benchmarks.floor import Replay, record
from benchmarks.harness import FLOOR, OURS, Bench, one_core
from benchmarks.rows import Row, Target

ROUNDS, ROUNDS_FOR_A_TARGET, UNPINNED_ROUNDS = 9, 27, 3
TURN_SECONDS = 0.06


@dataclass(frozen=True)
class Side:
    """Only `call` is timed."""

    #: Gets the number of the call within its turn.
    call: Callable[[int], object]
    #: Gets the number of calls that were made, and fails unless they did their work.
    check: Callable[[int], object]
    reset: Callable[[], object] = lambda: None

    def run(self, count: int) -> None:
        call = self.call
        for index in range(count):
            call(index)

    def turn(self, count: int, work: Callable[[], object] | None = None) -> float:
        """Seconds per call. `work` stands in for the calls, under the same check."""
        self.reset()
        started = perf_counter()
        (work or partial(self.run, count))()
        elapsed = perf_counter() - started
        self.check(count)
        return elapsed / count

    def count_for(self, seconds: float) -> int:
        """How many calls take that long. Finding out also warms the side up."""
        self.turn(1)
        count = 1
        while (each := self.turn(count)) * count < seconds / 5:
            count *= 4
        return max(1, round(seconds / each))


def call_cost(
    bench: Bench,
    name: str,
    sides: Mapping[str, Side],
    target: Target | None = None,
    ports: Collection[int] = (),
) -> Row:
    """`ports` are where our side sends its requests, if not to the scenario's Redis."""
    gc.collect()
    seconds = bench.size(TURN_SECONDS, quick=0.002)
    counts = {label: side.count_for(seconds) for label, side in sides.items()}
    turns = {label: partial(side.turn, counts[label]) for label, side in sides.items()}
    ours, count = sides[OURS], counts[OURS]
    ours.reset()
    trips = record(partial(ours.run, count), ports or [bench.redis.port])
    with closing(Replay(trips)) as replay:
        if trips:
            turns[FLOOR] = partial(ours.turn, count, replay)
            turns[FLOOR]()
        with one_core():
            pinned = bench.take_turns(turns, ROUNDS_FOR_A_TARGET if target else ROUNDS)
        turns.pop(FLOOR, None)
        unpinned = bench.take_turns(turns, UNPINNED_ROUNDS)
    return Row(name, "s", pinned, unpinned, len(trips) / count, target=target)


def peak_memory(bench: Bench, name: str, sides: Mapping[str, Side]) -> Row:
    """The most that Python allocates during one call."""

    def turn(side: Side) -> float:
        side.reset()
        tracemalloc.start()
        side.call(0)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        side.check(1)
        return peak

    turns = {label: partial(turn, side) for label, side in sides.items()}
    return Row(name, "B", bench.take_turns(turns, rounds=2))
