"""A row of the table, and the arithmetic behind it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from statistics import median, quantiles
from typing import Literal, TypeVar

from benchmarks.harness import FLOOR, OURS

T = TypeVar("T")

#: Less is better in every unit but "/s". "" is a count.
Unit = Literal["s", "B", "/s", "%", ""]
#: For each side, its figure in each round.
Samples = Mapping[str, Sequence[float]]


def figures(results: Mapping[str, Sequence[T]], figure: Callable[[T], float]) -> Samples:
    return {side: [figure(turn) for turn in turns] for side, turns in results.items()}


@dataclass(frozen=True)
class Target:
    ratio: float | None = None
    #: A bound on our own figure.
    at_most: float | None = None
    round_trips: int | None = None


@dataclass(frozen=True)
class Ratio:
    """Above 1, we are ahead. The middle half of the rounds lie between `low` and `high`."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Row:
    name: str
    unit: Unit
    samples: Samples
    unpinned: Samples | None = None
    round_trips: float | None = None
    #: The peers that count. By default, all of them.
    against: Sequence[str] | None = None
    target: Target | None = None

    @property
    def peer(self) -> str | None:
        """The best of the peers."""
        peers = self.against or [side for side in self.samples if side not in (OURS, FLOOR)]
        best = max if self.unit == "/s" else min
        return best(peers, key=self.median, default=None)

    def median(self, side: str) -> float:
        return median(self.samples[side])

    @property
    def ratio(self) -> Ratio | None:
        """None without a peer, or where a figure of zero leaves nothing to divide."""
        if self.peer is None or min(self.median(OURS), self.median(self.peer)) <= 0:
            return None
        power = -1 if self.unit == "/s" else 1
        # A peer that is too slow to repeat has one round, which stands beside each of ours.
        pairs = zip(self.samples[OURS], cycle(self.samples[self.peer]))
        value = (self.median(self.peer) / self.median(OURS)) ** power
        rounds = [(peer / ours) ** power for ours, peer in pairs if min(ours, peer) > 0]
        low, _, high = quantiles(rounds, method="inclusive") if len(rounds) > 1 else [value] * 3
        return Ratio(value, min(low, value), max(high, value))

    @property
    def meets_target(self) -> bool:
        target, ratio = self.target or Target(), self.ratio
        trips = round(self.round_trips or 0, 1)
        return (
            (target.ratio is None or (ratio is not None and ratio.value >= target.ratio))
            and (target.at_most is None or self.median(OURS) <= target.at_most)
            and (target.round_trips is None or 0 < trips <= target.round_trips)
        )
