"""What the answers of a quorum's servers add up to. It touches no socket."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..values.periods import LastRun
from .fanout import Replies
from .records import Answer, Snapshot
from .store import GONE, RENEWED, STOPPED


@dataclass(frozen=True)
class Tally:
    size: int
    majority: int

    @property
    def veto(self) -> int:
        """So many servers leave the others no majority."""
        return self.size - self.majority + 1

    def is_bid_decided(self, replies: Replies) -> bool:
        grants = [type(r[0]) is int or r[0][0] == b"granted" for r in replies if r is not None]
        return grants.count(True) >= self.majority or grants.count(False) >= self.veto

    def is_confirmed(self, replies: Replies) -> bool:
        return replies.count([1]) >= self.majority

    def refusal(self, answers: Collection[Answer]) -> tuple[Answer, bool]:
        """The most common refusal, and whether it lacks a majority."""
        refusals = [answer for answer in answers if answer.status != "granted"]
        rival, votes = Counter(map(_rival, refusals)).most_common(1)[0]
        chosen = next(answer for answer in refusals if _rival(answer) == rival)
        if chosen.status == "held":
            chosen.number = min(answer.number for answer in refusals if answer.status == "held")
        return with_records(chosen, answers), votes < self.majority

    def renewal(self, votes: tuple[int, ...]) -> int | None:
        """None while it is undecided."""
        if STOPPED in votes:
            return STOPPED
        if votes.count(RENEWED) >= self.majority:
            return RENEWED
        return GONE if votes.count(GONE) >= self.veto else None

    def snapshot(self, replies: Iterable[Any]) -> Snapshot:
        views = list(map(Snapshot.parse, replies))
        seen = [holder for view in views for holder in view.holders]
        votes = Counter(holder.owner for holder in seen)
        # A server that missed the confirmation has a token of its own, which nobody was given.
        tokens = Counter((holder.owner, holder.token) for holder in seen)
        holders = {
            holder.owner: holder
            for holder in sorted(seen, key=lambda holder: tokens[holder.owner, holder.token])
            if len(views) - votes[holder.owner] < self.veto
        }
        return replace(
            views[0],
            holders=list(holders.values()),
            waiters=sorted(view.waiters for view in views)[-self.majority],
            last_run=_latest(view.last_run for view in views),
        )


def with_records(answer: Answer, answers: Collection[Answer]) -> Answer:
    """Adds what any one of the servers remembers."""
    answer.now = next((each.now for each in answers if each.now), 0.0)
    answer.last_run = _latest(each.last_run for each in answers)
    answer.copied = any(each.copied for each in answers)
    return answer


def _rival(refusal: Answer) -> tuple[str | None, ...]:
    return refusal.status, *(holder.owner for holder in refusal.holders)


def _latest(runs: Iterable[LastRun | None]) -> LastRun | None:
    return max(filter(None, runs), key=lambda run: run.ended, default=None)
