"""What goes into the store, and what comes back."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..values.periods import LastRun
from ..values.text import call_label, printable
from .link import Keys

_RECORD = re.compile(rb"([0-9a-f]{32})([ !])(\d+) (\d+) (\{.*)", re.DOTALL)


class CallRef(NamedTuple):
    """The task call behind a bid, as start.lua names it."""

    job: str
    message: str
    flags: str = ""


class Bid:
    """One attempt to hold a lock, and the lock if it is granted."""

    __slots__ = (
        "about",
        "arrival",
        "call",
        "channel",
        "ended",
        "keys",
        "limit",
        "owner",
        "token",
        "ttl",
    )

    keys: Keys
    #: 32 random hex digits.
    owner: bytes
    #: In digits: milliseconds, and how many may hold the lock.
    ttl: bytes
    limit: bytes
    #: JSON that tells others who the holder is.
    about: bytes
    #: Where to wake this bid. Empty for one that does not wait in line.
    channel: bytes
    #: On a quorum, its rank in the line of every server, once it has one.
    arrival: int
    call: CallRef | None
    #: 0 before the grant, and in the parent that stands in for the holder.
    token: int
    #: Its release has begun, or it has not been sent yet.
    ended: bool


@dataclass(frozen=True, slots=True)
class Holder:
    """A holder as others see it. One that is another client's key has no details."""

    owner: str | None = None
    token: int | None = None
    #: Seconds on Redis's clock.
    since: float | None = None
    expires: float | None = None
    stopped: bool = False
    about: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, record: bytes, expires: float | None = None) -> "Holder":
        if not (match := _RECORD.fullmatch(record)):
            return cls(expires=expires)
        owner, mark, token, since, about = match.groups()
        return cls(
            owner.decode(), int(token), int(since) / 1000, expires, mark == b"!", json.loads(about)
        )

    @property
    def task_id(self) -> str | None:
        return self.about.get("id")

    @property
    def task(self) -> str | None:
        return self.about.get("task")

    @property
    def worker(self) -> str | None:
        return self.about.get("worker")

    def __str__(self) -> str:
        if self.task:
            return f"{call_label(self.task, self.task_id)} on {printable(self.worker)}"
        return printable(f"process {self.worker}") if self.worker else "another client"


def first_task_id(holders: list[Holder]) -> str | None:
    return holders[0].task_id if holders else None


class Offer(NamedTuple):
    """A parked call whose turn has come. Its receiver must publish it."""

    #: The lock's keys.
    keys: Keys
    ticket: dict[str, Any]
    #: Seconds until it may start.
    delay: float
    body: bytes

    @classmethod
    def parse_all(cls, keys: Keys, offers: list[list[Any]]) -> "list[Offer]":
        return [cls(keys, json.loads(ticket), delay / 1000, body) for ticket, delay, body in offers]


@dataclass(slots=True)
class Answer:
    """The reply to a bid, when there is more to say than a token. start.lua explains it."""

    status: str
    number: int = 0
    holders: list[Holder] = field(default_factory=list)
    now: float = 0.0
    last_run: LastRun | None = None
    copied: bool = False
    body: bytes | None = None
    outcome: bytes | None = None
    offers: list[Offer] = field(default_factory=list)

    @classmethod
    def parse(cls, keys: Keys, reply: int | list[Any]) -> "Answer":
        if isinstance(reply, int):
            return cls("granted", reply)
        status, number, holders, now, period, copied, body, outcome, offers = reply + [None] * (
            9 - len(reply)
        )
        return cls(
            status.decode(),
            number,
            [Holder.parse(record) for record in holders],
            (now or 0) / 1000,
            LastRun.loads(period) if period else None,
            bool(copied),
            body,
            outcome,
            Offer.parse_all(keys, offers) if offers else [],
        )


#: A grant about which there is nothing to say but its token.
GRANTED = Answer("granted")
#: As an outcome: release nothing yet if calls have joined this run, and say so.
ASK_FOR_JOINERS = b"?"


class Closing(NamedTuple):
    """What a task's release also writes. end.lua explains it."""

    outcome: bytes = b""
    message_state: str = ""
    message_ttl: int = 0
    period: bytes = b""
    period_ttl: int = 0


@dataclass(frozen=True, slots=True)
class Released:
    #: Whether the permit was still the owner's. A release that was sent twice cannot tell.
    was_held: bool
    offers: tuple[Offer, ...] | list[Offer] = ()
    #: Nothing was released: joiners wait, so release again with the outcome.
    wants_outcome: bool = False
    #: Other callers share the result, so Redis has to hear when it is stored.
    awaited: bool = False


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A lock and one job on it. Times are seconds on Redis's clock."""

    now: float
    limit: int
    holders: list[Holder]
    waiters: int
    parked: int
    #: The tickets at the head of the parked calls.
    tickets: list[dict[str, Any]]
    #: The task id of the job's queued call, and since when it has been queued.
    queued: tuple[str, float] | None
    last_run: LastRun | None

    @classmethod
    def parse(cls, reply: list[Any]) -> "Snapshot":
        now, limit, records, expiries, waiters, parked, tickets, claim, pending, period = reply
        queued = None
        if pending:
            ticket = json.loads(pending)
            queued = ticket["id"], ticket["since"] / 1000
        elif claim[0]:
            queued = claim[0].decode(), int(claim[1]) / 1000
        holders = [
            Holder.parse(record, expires / 1000 if expires >= now else None)
            for record, expires in zip(records, expiries, strict=True)
        ]
        last_run = LastRun.loads(period) if period else None
        first = [json.loads(ticket) for ticket in tickets]
        return cls(now / 1000, limit, holders, waiters, parked, first, queued, last_run)
