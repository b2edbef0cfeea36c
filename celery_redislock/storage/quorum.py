"""A store over independent servers (Redlock): the same scripts, and a majority decides.

Any two majorities share a server. So there is one holder, each token passes the last one's floor,
and what a majority has recorded is found by asking any majority.
"""

import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..values.errors import LockUnavailable
from ..values.text import compact_json
from .fanout import Fanout, Replies
from .layout import Layout
from .link import Keys, ScriptCall
from .records import Answer, Bid, Closing, Holder, Offer, Released, Snapshot
from .scripts import Script
from .server import Server
from .store import (
    GONE,
    INSPECT,
    RELEASE,
    RENEW,
    RENEWED,
    SETTLE,
    STOP,
    bid_request,
    parse_release,
    release_request,
    renewal,
)
from .tally import Tally, with_records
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

    def __init__(self, servers: Sequence[Server], layout: Layout) -> None:
        self.layout, self.keys = layout, layout.keys
        self.links = tuple(servers)
        self._fanout = Fanout(servers)
        self._tally = Tally(len(servers), self._fanout.majority)

    def acquire(self, bid: Bid) -> int | Answer:
        is_first = not (bid.arrival or bid.token)
        if bid.channel:
            bid.arrival = bid.arrival or time.time_ns() // 1000
        # Rivals that split the vote each see the other as the holder, and would all give up.
        # For those that wait, the line settles it.
        for pause in () if bid.channel else _SPLIT_PAUSES:
            answer, is_split = self._vote(bid, is_first)
            if not is_split:
                return answer
            is_first = False
            time.sleep(random.uniform(0, pause))
        return self._vote(bid, is_first)[0]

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
        script, args = release_request(bid, closing, again)
        replies = self._ask_one(script, bid.keys, args, timeout).values()
        denials = sum(not parse_release(bid.keys, reply).was_held for reply in replies)
        return Released(denials < self._tally.veto)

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
        if statuses["copy"] and len(replies) - statuses["copy"] < self._tally.majority:
            if claimed := [index for index, reply in replies.items() if reply[0] == b"ending"]:
                reopen = (keys, (job, message, "reopen", 0, actor))
                self._fanout.ask(SETTLE, [reopen], timeout, only=claimed)
            return "copy", []
        return "ending" if statuses["ending"] else "ok", []

    def inspect(self, keys: Keys, job: str = "", tickets: int = 0) -> Snapshot:
        return self._tally.snapshot(self._ask_one(INSPECT, keys, (job, tickets)).values())

    def inspect_many(self, locks: Sequence[Keys], tickets: int = 0) -> list[Snapshot]:
        snapshots: list[Snapshot] = []
        for start in range(0, len(locks), _BATCH_SIZE):
            calls = [(keys, ("", tickets)) for keys in locks[start : start + _BATCH_SIZE]]
            views = zip(*self._ask(INSPECT, calls).values(), strict=True)
            snapshots += map(self._tally.snapshot, views)
        return snapshots

    def stop(self, keys: Keys, owners: Sequence[str], force: bool = False) -> list[Holder]:
        replies = self._ask_one(STOP, keys, ("force" if force else "", *owners)).values()
        holders = (Holder.parse(record) for records in replies for record in records)
        return list({holder.owner: holder for holder in holders}.values())

    def broadcasters(self) -> Sequence[Callable[[], Server]]:
        return [server.broadcaster for server in self.links]

    def clone(self) -> "QuorumStore":
        return QuorumStore([server.clone() for server in self.links], self.layout)

    def close(self) -> None:
        self._fanout.close()
        for server in self.links:
            server.close()

    def _vote(self, bid: Bid, is_first: bool, last_try: bool = False) -> tuple[int | Answer, bool]:
        """The merged answer, and whether it is a refusal that no majority agrees on."""
        script, args = bid_request(bid)
        rank: Command = (bid.arrival,) if bid.channel else ()
        replies, problem = self._fanout.ask(
            script, [(bid.keys, args + rank)], None, self._tally.is_bid_decided
        )
        answers = {i: Answer.parse(bid.keys, r[0]) for i, r in enumerate(replies) if r is not None}
        tokens = [answer.number for answer in answers.values() if answer.status == "granted"]
        finished = next((each for each in answers.values() if each.status == "finished"), None)
        if len(tokens) >= self._tally.majority and finished is None:
            if (grant := self._win(bid, max(tokens), answers, is_first)) is not None:
                return grant, False
            # Too few grants are left, so a refusal decides. It may have come too late to be heard.
            if len(tokens) == len(answers):
                if last_try:
                    raise self._no_majority("a server took its grant back or fell silent")
                return self._vote(bid, is_first=False, last_try=True)

        if tokens or len(answers) < len(replies):  # A server that has not answered may still grant.
            undo = bid.keys, (bid.owner, bid.ttl, bid.channel, next(_sequence), *rank)
            self._fanout.ask(UNDO, [undo], _CLEANUP_TIMEOUT if problem else None)
        if problem:
            raise self._no_majority(problem)
        return (finished, False) if finished else self._tally.refusal(answers.values())

    def _win(
        self, bid: Bid, token: int, answers: dict[int, Answer], is_first: bool
    ) -> int | Answer | None:
        """The grant, or None if a majority answers and too few of them confirm it."""
        all_agree = all((a.status, a.number) == ("granted", token) for a in answers.values())
        # An earlier vote's undo may still be on its way, and only a confirmation stops it.
        if not (is_first and all_agree) and not self._confirm(bid, token):
            return None
        for server, answer in answers.items():
            if answer.status != "granted":
                self._take(server, [(bid, token)], _CLEANUP_TIMEOUT)
        grant = with_records(Answer("granted", token), answers.values())
        return grant if grant.now else token

    def _confirm(self, bid: Bid, token: int) -> bool:
        """A token is only handed out once it is the floor on a majority."""
        replies, problem = self._fanout.ask(
            CONFIRM, [_confirmation(bid, token)], None, self._tally.is_confirmed
        )
        if problem:
            raise self._no_majority(problem)
        return self._tally.is_confirmed(replies)

    def _take(self, server: int, held: Sequence[tuple[Bid, int]], timeout: float) -> None:
        """Taking a server that lacks a held lock lets it outlive another server's failure."""
        calls = [_confirmation(bid, token, b"take") for bid, token in held]
        self._fanout.ask(CONFIRM, calls, timeout, only=[server])
        # The holder's release may have come first.
        if ended := [bid for bid, _ in held if bid.ended]:
            calls = [(bid.keys, release_request(bid, None, False)[1]) for bid in ended]
            self._fanout.ask(RELEASE, calls, timeout, only=[server])

    def _renew_batch(self, bids: Sequence[Bid], timeout: float) -> list[int | LockUnavailable]:
        def ballots(replies: Replies) -> list[tuple[int, ...]]:
            answered = [reply for reply in replies if reply is not None]
            return list(zip(*answered, strict=True)) or [()] * len(bids)

        def decided(replies: Replies) -> bool:
            return None not in map(self._tally.renewal, ballots(replies))

        replies, problem = self._fanout.ask(RENEW, list(map(renewal, bids)), timeout, decided)
        undecided = self._no_majority(problem or "too few of those that answer have the lock")
        votes = ballots(replies)
        verdicts = list(map(self._tally.renewal, votes))
        for server, answers in enumerate(replies):
            lacking = [
                (bids[i], bids[i].token)
                for i, answer in enumerate(answers or ())
                if answer == GONE and RENEWED in votes[i] and verdicts[i] in (RENEWED, None)
                if bids[i].token
            ]
            if lacking:
                self._take(server, lacking, timeout / 2)
        return [undecided if verdict is None else verdict for verdict in verdicts]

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
            f"The quorum has no majority ({self._tally.majority} of {len(self.links)}): {problem}"
        )


def _confirmation(bid: Bid, token: int, take: bytes = b"") -> ScriptCall:
    sequence = next(_sequence)  # _sequence.lua looks for it at the end of the record.
    about = compact_json(json.loads(bid.about) | {"sequence": sequence})
    return bid.keys, (bid.owner, bid.ttl, token, about, sequence, take)
