"""A store over independent servers (Redlock): the same scripts, and a majority decides.

Any two majorities share a server. So there is one holder, each token passes the last one's floor,
and what a majority has recorded is found by asking any majority.
"""

import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..values.errors import LockUnavailable
from ..values.periods import LastRun
from ..values.text import compact_json
from .fanout import Fanout, Replies
from .layout import Layout
from .link import Keys, ScriptCall
from .records import Answer, Bid, Closing, Holder, Offer, Released, Snapshot
from .scripts import Script
from .server import Server
from .store import (
    ACQUIRE,
    GONE,
    INSPECT,
    RELEASE,
    RENEW,
    RENEWED,
    SETTLE,
    START,
    STOP,
    STOPPED,
    bid_terms,
    parse_release,
    release_request,
    renewal,
)
from .wire import Command

CONFIRM = Script("quorum_confirm")
UNDO = Script("quorum_undo")

#: Small enough for a socket's buffer, so that sending to a hung server does not block.
_BATCH_SIZE = 200
#: The longest random pauses, in seconds, between the tries of a bid that split the vote.
_SPLIT_PAUSES = (0.002, 0.005, 0.02, 0.05, 0.1)
_CLEANUP_TIMEOUT = 0.25
#: See _sequence.lua.
_sequence = itertools.count(1)


class QuorumStore:
    calls = None

    def __init__(
        self, servers: Sequence[Server], layout: Layout, arrivals: dict[bytes, int] | None = None
    ) -> None:
        self.layout = layout
        self.links = tuple(servers)
        self._fanout = Fanout(servers)
        self._majority = self._fanout.majority
        #: So many servers leave the others no majority.
        self._veto = len(servers) - self._majority + 1
        #: By owner, a waiter's rank in the line of every server.
        self._arrivals = {} if arrivals is None else arrivals

    def keys(self, name: str) -> Keys:
        return self.layout.lock_key(name), self.layout.root

    def acquire(self, bid: Bid) -> int | Answer:
        is_first = bid.owner not in self._arrivals and _token_of(bid) is None
        if bid.channel:  # The line settles a split vote.
            arrival = self._arrivals.setdefault(bid.owner, time.time_ns() // 1000)
            return self._vote(bid, bid_terms(bid, arrival), is_first)[0]
        # Rivals that split the vote each see the other as the holder, and would all give up.
        for pause in _SPLIT_PAUSES:
            answer, is_final = self._vote(bid, bid_terms(bid, b""), is_first)
            if is_final:
                return answer
            is_first = False
            time.sleep(random.uniform(0, pause))
        return self._vote(bid, bid_terms(bid, b""), is_first)[0]

    def renew(self, bids: Sequence[Bid], timeout: float) -> list[int | LockUnavailable]:
        results: list[int | LockUnavailable] = []
        end = time.monotonic() + timeout
        for start in range(0, len(bids), _BATCH_SIZE):
            left = max(end - time.monotonic(), timeout / 10)
            results += self._renew_batch(bids[start : start + _BATCH_SIZE], left)
        return results

    def release(
        self,
        bid: Bid,
        closing: Closing | None = None,
        timeout: float | None = None,
        again: bool = False,
    ) -> Released:
        self._arrivals.pop(bid.owner, None)
        script, args = release_request(bid, closing, again)
        replies = self._ask_one(script, bid.keys, args, timeout).values()
        denials = sum(not parse_release(bid.keys, reply).was_held for reply in replies)
        return Released(denials < self._veto)

    def settle(
        self,
        keys: Keys,
        job: str,
        message: str,
        action: str,
        ttl: int = 0,
        actor: bytes = b"",
        timeout: float | None = None,
    ) -> tuple[str, list[Offer]]:
        replies = self._ask_one(SETTLE, keys, (job, message, action, ttl, actor), timeout)
        statuses = Counter(reply[0].decode() for reply in replies.values())
        if statuses["finished"]:
            return "finished", []
        if statuses["copy"] and len(replies) - statuses["copy"] < self._majority:
            if claimed := [index for index, reply in replies.items() if reply[0] == b"ending"]:
                reopen = (keys, (job, message, "reopen", 0, actor))
                self._fanout.ask(SETTLE, [reopen], timeout, only=claimed)
            return "copy", []
        return "ending" if statuses["ending"] else "ok", []

    def inspect(self, keys: Keys, job: str = "", tickets: int = 0) -> Snapshot:
        return self._merged(self._ask_one(INSPECT, keys, (job, tickets)).values())

    def inspect_many(self, locks: Sequence[Keys], tickets: int = 0) -> list[Snapshot]:
        snapshots: list[Snapshot] = []
        for start in range(0, len(locks), _BATCH_SIZE):
            calls = [(keys, ("", tickets)) for keys in locks[start : start + _BATCH_SIZE]]
            snapshots += map(self._merged, zip(*self._ask(INSPECT, calls).values(), strict=True))
        return snapshots

    def stop(self, keys: Keys, owners: Sequence[str], force: bool = False) -> list[Holder]:
        replies = self._ask_one(STOP, keys, ("force" if force else "", *owners)).values()
        holders = (Holder.parse(record) for records in replies for record in records)
        return list({holder.owner: holder for holder in holders}.values())

    def broadcasters(self) -> Sequence[Callable[[], Server]]:
        return [server.broadcaster for server in self.links]

    def clone(self) -> "QuorumStore":
        return QuorumStore([server.clone() for server in self.links], self.layout, self._arrivals)

    def close(self) -> None:
        self._fanout.close()
        for server in self.links:
            server.close()

    def _vote(self, bid: Bid, terms: Command, is_first: bool) -> tuple[int | Answer, bool]:
        """The merged answer, and whether asking again at once would get the same."""
        script, args = (ACQUIRE, terms) if bid.call is None else (START, terms + bid.call)
        replies, problem = self._fanout.ask(script, [(bid.keys, args)], None, self._is_decided)
        answers = [
            Answer("granted", r[0]) if type(r[0]) is int else Answer.parse(bid.keys, r[0])
            for r in replies
            if r is not None
        ]
        tokens = [answer.number for answer in answers if answer.status == "granted"]
        finished = next((answer for answer in answers if answer.status == "finished"), None)
        if len(tokens) >= self._majority and finished is None:
            token = max(tokens)
            # An earlier vote's undo may still be on its way, and only a confirmation stops it.
            if not is_first or tokens.count(token) < len(answers):
                self._confirm(bid, token)
            for index, reply in enumerate(replies):
                if reply is not None and not _is_grant(reply[0]):
                    self._take(index, [(bid, token)], _CLEANUP_TIMEOUT)
            self._arrivals.pop(bid.owner, None)
            if not any(answer.now for answer in answers):
                return token, True
            return _with_records(Answer("granted", token), answers), True

        if tokens or len(answers) < len(replies):
            # A server that has not answered may still grant.
            undo = bid.keys, (*terms, next(_sequence))
            self._fanout.ask(UNDO, [undo], _CLEANUP_TIMEOUT if problem else None)
        if problem:
            raise self._no_majority(problem)
        if finished is not None:
            return finished, True
        refusals = [answer for answer in answers if answer.status != "granted"]
        rival, votes = Counter(map(_rival, refusals)).most_common(1)[0]
        chosen = next(answer for answer in refusals if _rival(answer) == rival)
        if chosen.status == "held":
            chosen.number = min(a.number for a in refusals if a.status == "held")
        return _with_records(chosen, answers), votes >= self._majority

    def _is_decided(self, replies: Replies) -> bool:
        grants = [_is_grant(reply[0]) for reply in replies if reply is not None]
        return grants.count(True) >= self._majority or grants.count(False) >= self._veto

    def _confirm(self, bid: Bid, token: int) -> None:
        """A token is only handed out once it is the floor on a majority."""
        replies, problem = self._fanout.ask(
            CONFIRM, [_confirmation(bid, token)], None, lambda r: r.count([1]) >= self._majority
        )
        if replies.count([1]) < self._majority:
            raise self._no_majority(problem or "a server took its grant back or fell silent")

    def _take(self, server: int, held: Sequence[tuple[Bid, int]], timeout: float) -> None:
        """Taking a server that lacks a held lock lets it outlive another server's failure."""
        calls = [_confirmation(bid, token, b"take") for bid, token in held]
        self._fanout.ask(CONFIRM, calls, timeout, only=[server])
        # The holder's release may have come first.
        if ended := [bid for bid, _ in held if getattr(bid, "ended", False)]:
            calls = [(bid.keys, release_request(bid, None, False)[1]) for bid in ended]
            self._fanout.ask(RELEASE, calls, timeout, only=[server])

    def _renew_batch(self, bids: Sequence[Bid], timeout: float) -> list[int | LockUnavailable]:
        def ballots(replies: Replies) -> list[tuple[int, ...]]:
            answered = [reply for reply in replies if reply is not None]
            return list(zip(*answered, strict=True)) or [()] * len(bids)

        def decided(replies: Replies) -> bool:
            return None not in map(self._renewal_verdict, ballots(replies))

        replies, problem = self._fanout.ask(RENEW, list(map(renewal, bids)), timeout, decided)
        undecided = self._no_majority(problem or "too few of those that answer have the lock")
        votes = ballots(replies)
        verdicts = list(map(self._renewal_verdict, votes))
        for server, answers in enumerate(replies):
            lacking = [
                (bids[i], token)
                for i, answer in enumerate(answers or ())
                if answer == GONE and RENEWED in votes[i] and verdicts[i] in (RENEWED, None)
                if (token := _token_of(bids[i])) is not None
            ]
            if lacking:
                self._take(server, lacking, timeout / 2)
        return [undecided if verdict is None else verdict for verdict in verdicts]

    def _renewal_verdict(self, votes: tuple[int, ...]) -> int | None:
        if STOPPED in votes:
            return STOPPED
        if votes.count(RENEWED) >= self._majority:
            return RENEWED
        return GONE if votes.count(GONE) >= self._veto else None

    def _merged(self, replies: Iterable[Any]) -> Snapshot:
        views = list(map(Snapshot.parse, replies))
        votes = Counter(holder.owner for view in views for holder in view.holders)
        holders = {
            holder.owner: holder
            for view in views
            for holder in view.holders
            if len(views) - votes[holder.owner] < self._veto
        }
        return replace(
            views[0],
            holders=list(holders.values()),
            waiters=sorted(view.waiters for view in views)[-self._majority],
            last_run=_latest(view.last_run for view in views),
        )

    def _ask(
        self, script: Script, calls: Sequence[ScriptCall], timeout: float | None = None
    ) -> dict[int, list[Any]]:
        """By server, the replies of at least a majority."""
        replies, problem = self._fanout.ask(script, calls, timeout)
        if problem:
            raise self._no_majority(problem)
        return {index: reply for index, reply in enumerate(replies) if reply is not None}

    def _ask_one(
        self, script: Script, keys: Keys, args: Command, timeout: float | None = None
    ) -> dict[int, Any]:
        return {i: reply[0] for i, reply in self._ask(script, [(keys, args)], timeout).items()}

    def _no_majority(self, problem: str) -> LockUnavailable:
        return LockUnavailable(
            f"The quorum has no majority ({self._majority} of {len(self.links)}): {problem}"
        )


def _is_grant(reply: Any) -> bool:
    return type(reply) is int or reply[0] == b"granted"


def _token_of(bid: Bid) -> int | None:
    """None before the grant, and in the parent that stands in for the holder."""
    return getattr(bid, "token", None)


def _confirmation(bid: Bid, token: int, take: bytes = b"") -> ScriptCall:
    sequence = next(_sequence)
    about = compact_json(json.loads(bid.about) | {"sequence": sequence})
    return bid.keys, (bid.owner, bid.ttl, token, about, sequence, take)


def _rival(refusal: Answer) -> tuple[str | None, ...]:
    return refusal.status, *(holder.owner for holder in refusal.holders)


def _with_records(answer: Answer, answers: list[Answer]) -> Answer:
    """Adds what any one of the servers remembers."""
    answer.now = next((each.now for each in answers if each.now), 0.0)
    answer.last_run = _latest(each.last_run for each in answers)
    answer.copied = any(each.copied for each in answers)
    return answer


def _latest(runs: Iterable[LastRun | None]) -> LastRun | None:
    return max(filter(None, runs), key=lambda run: run.ended, default=None)
