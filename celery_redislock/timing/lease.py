"""A lease: the holder's own view of one acquisition."""

import math
import os
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from ..forks import reset_now_and_after_fork
from ..process import logger
from ..signals import lock_lost
from ..storage.link import Keys
from ..storage.records import Bid, CallRef
from ..values.errors import LockLost
from ..values.options import LockOptions, milliseconds
from ..values.text import call_label, quoted

#: Renewal is due a little before a third of the lease has passed.
RENEW_AFTER = 0.3
#: The holder stops trusting the lock this share of a lease before Redis would free it. That
#: covers clock drift, and leaves an interrupted body time to unwind.
MARGIN = 0.1
_TRUSTED = 1 - MARGIN


class _Owners:
    """Random owners, made many at a time: one by one they cost a tenth of a round trip."""

    def reset(self) -> None:
        self._unused: list[bytes] = []

    def take(self) -> bytes:
        try:
            return self._unused.pop()
        except IndexError:
            owner, *self._unused = os.urandom(16 * 256).hex(" ", 16).encode().split()
            return owner


_owners = _Owners()
reset_now_and_after_fork(_owners)


class StandIn(Protocol):
    """Another process that renews a lease too."""

    def deadline(self, lease: "Lease") -> float:
        """The deadline that its renewals have earned."""

    def dismiss(self, lease: "Lease") -> None:
        """Tells it to stop renewing."""

    def erase(self, lease: "Lease") -> None:
        """Tells it that the lease has ended."""


class Lease(Bid):
    """Times are on the local monotonic clock, and are taken before the request that earns them."""

    __slots__ = (
        "backup",
        "deadline",
        "depth",
        "granted_at",
        "hold_until",
        "lost",
        "name",
        "on_lost",
        "options",
        "renew_at",
        "runner",
        "scoped",
        "task",
        "task_id",
        "unreported",
    )

    granted_at: float
    #: Until when the lock is certainly ours.
    deadline: float
    renew_at: float
    hold_until: float
    #: A weak reference to the thread, greenlet or asyncio task that holds it.
    runner: Callable[[], Any]
    unreported: list[str]

    def __init__(
        self,
        name: str,
        keys: Keys,
        options: LockOptions,
        about: bytes,
        call: CallRef | None = None,
        task: Any = None,
        task_id: str | None = None,
    ) -> None:
        self.name = name
        self.keys = keys
        self.options = options
        self.about = about
        self.call = call
        self.task = task
        self.task_id = task_id
        self.owner = _owners.take()
        self.ttl, self.limit = options.terms
        self.channel = b""
        self.token = self.arrival = 0
        #: How often its caller has entered it.
        self.depth = 1
        #: Taken by a `with` block or a task, so it cannot rightly outlive the running task.
        self.scoped = True
        self.lost: str | None = None
        self.ended = True
        #: Called from any thread, again and again, once the lease is lost. It must not block.
        self.on_lost: Callable[[], None] | None = None
        self.backup: StandIn | None = None

    def begin(self, now: float) -> None:
        """Sets the terms of a bid that is about to be sent."""
        options = self.options
        self.granted_at = now
        self.hold_until = math.inf if options.max_hold is None else now + options.max_hold
        self.deadline = self.ask_for(now)
        self.renew_at = now + options.lease * RENEW_AFTER if options.renew else math.inf
        self.ended = False

    def ask_for(self, now: float) -> float:
        """The deadline that a request sent now would earn. Near `max_hold` it cuts the `ttl`."""
        lease, max_hold = self.options.lease, self.options.max_hold
        deadline = now + lease * _TRUSTED
        if max_hold is not None and deadline > self.hold_until:
            last = self.hold_until - now + MARGIN * min(lease, max_hold)
            self.ttl = b"%d" % max(1, milliseconds(last))
            return self.hold_until
        return deadline

    def overdue(self, now: float) -> str | None:
        """Why the lease cannot be trusted any more, if its time is up."""
        if now >= self.deadline and self.backup is not None:
            self.deadline = max(self.deadline, self.backup.deadline(self))
        if now < self.deadline:
            return None
        if now >= self.hold_until:
            return f"it was held for max_hold={self.options.max_hold:g} s"
        if not self.options.renew:
            return f"its fixed lease of {self.options.lease:g} s ran out"
        return f"its lease of {self.options.lease:g} s could not be renewed in time"

    def is_live(self) -> bool:
        return not (self.ended or self.lost or self.overdue(monotonic()))

    def mark_lost(self, reason: str) -> None:
        if self.lost is None:
            self.unreported = [reason]
            self.lost = reason

    def loss(self) -> LockLost:
        who = call_label(self.task.name, self.task_id) if self.task else f"Process {os.getpid()}"
        return LockLost(f"{who} lost the lock {quoted(self.name)}: {self.lost}.")

    def report_loss(self) -> None:
        """The watchdog and the holder both call this; whichever comes first reports."""
        try:
            reason = self.unreported.pop()
        except IndexError:
            return
        logger.error("%s", self.loss())
        self.send(lock_lost, token=self.token, reason=reason)

    def send(self, signal: Any, **details: Any) -> None:
        signal.send(self.task, name=self.name, task_id=self.task_id, **details)
