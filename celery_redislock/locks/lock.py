"""A handle on one named lock."""

import logging
import math
from time import monotonic
from types import TracebackType
from typing import Any, Literal

from ..forks import notice_fork
from ..process import logger, thread_id
from ..signals import lock_contended
from ..storage.records import Answer, Holder, first_task_id
from ..timing.keeper import Keeper, other_limit
from ..timing.lease import Lease
from ..values.errors import LockError, LockHeld, LockLost
from ..values.options import DEFAULT_WAIT, LOCK_PARSERS, Duration, LockOptions, parse
from ..values.text import quoted
from .callers import Caller, current_caller


class Lock:
    """Made by `Locks.lock`. It may be used again, and by several threads.

    It is reentrant by name, for the innermost of asyncio task, greenlet and thread.
    """

    __slots__ = ("_keeper", "_latest", "_only_caller", "_options", "name")

    def __init__(
        self, keeper: Keeper, name: str, options: LockOptions, lease: Lease | None = None
    ) -> None:
        self._keeper = keeper
        self._options = options
        self._latest = lease
        #: Spares the end of a block the search for its caller. False once there have been two.
        self._only_caller: Caller | Literal[False] | None = None
        #: With `stripes`, the name of the stripe.
        self.name = name

    def acquire(self, blocking: bool = True, timeout: Duration | None = None) -> bool:
        """Waits for `timeout`, else for the lock's `max_wait` if it has one, else without end."""
        wait = self._options.max_wait if blocking else 0.0
        if blocking and timeout is not None:
            wait = parse(f"lock {quoted(self.name)}", {"timeout": timeout}, _TIMEOUT)["timeout"]
        return self._enter(math.inf if wait is None else wait, scoped=False)

    def release(self) -> None:
        """Raises `LockLost` if the lock was lost while it was held."""
        self._leave(current_caller())

    @property
    def held(self) -> bool:
        """Whether this caller holds the lock now."""
        lease = self._own_lease()
        return lease is not None and lease.is_live()

    @property
    def token(self) -> int:
        """The fencing token: it rises with each new holder of this name."""
        if (lease := self._lease()) is None:
            raise LockError(f"The lock {quoted(self.name)} has no token: it was not acquired.")
        return lease.token

    def check(self) -> None:
        """Raises `LockLost` unless the lock is still good. It costs no round trip."""
        lease = self._lease()
        if lease is not None:
            notice_expiry(self._keeper, lease)
            if lease.lost:
                raise lease.loss()
        if lease is None or lease.ended:
            raise LockLost(f"The lock {quoted(self.name)} is not held.")

    def __enter__(self) -> "Lock":
        wait = self._options.max_wait
        self._enter(DEFAULT_WAIT if wait is None else wait, True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        notice_fork()
        caller = self._only_caller
        try:
            self._leave(caller if caller and caller.thread == thread_id() else current_caller())
        except LockLost:
            if error is None:  # A loss never hides the block's own exception.
                raise

    def __repr__(self) -> str:
        return f"<Lock {quoted(self.name)}>"

    def enter_within(self, wait: float) -> None:
        self._enter(wait, scoped=True)

    def _enter(self, wait: float, scoped: bool) -> bool:
        """`scoped` is for a `with` block, which raises where `acquire` returns False."""
        caller, keeper, name = current_caller(), self._keeper, self.name
        self._only_caller = caller if self._only_caller in (None, caller) else False
        if caller.holds and (lease := caller.open_hold(keeper, name)) is not None:
            self._latest = reenter(keeper, lease, self._options)
            return True
        lease = Lease(name, keeper.store.keys(name), self._options, keeper.about)
        lease.scoped = scoped
        try:
            answer = keeper.acquire(lease, caller.runner, wait, _report_waiting)
            if answer.status == "granted":
                self._latest = caller.holds[keeper, name] = lease
                return True
        except BaseException:
            keeper.release(lease)
            raise
        if wait == 0:
            _report(lease, answer, "raise" if scoped else "skip")
        if scoped:
            raise held_error(name, answer.holders, waited=wait)
        return False

    def _leave(self, caller: Caller) -> None:
        holds, keeper = caller.holds, self._keeper
        slot = keeper, self.name
        if (lease := holds.get(slot)) is None:
            raise LockError(f"The lock {quoted(self.name)} is not held by this caller.")
        if lease.depth > 1:
            lease.depth -= 1
            notice_expiry(keeper, lease)
        else:
            keeper.release(lease)
            del holds[slot]
        if lease.lost:
            raise lease.loss()

    def _lease(self) -> Lease | None:
        """This caller's lease; for a thread that the holder spawned, the holder's."""
        return self._own_lease() or self._latest

    def _own_lease(self) -> Lease | None:
        return current_caller().open_hold(self._keeper, self.name)


def notice_expiry(keeper: Keeper, lease: Lease) -> None:
    if reason := lease.overdue(monotonic()):
        keeper.watchdog.lose(lease, reason)


def reenter(keeper: Keeper, lease: Lease, options: LockOptions) -> Lease:
    if options.limit != lease.options.limit:
        raise other_limit(lease.name, lease.options.limit, options.limit)
    notice_expiry(keeper, lease)
    if lease.lost:
        raise lease.loss()
    lease.depth += 1
    return lease


def describe_holders(holders: list[Holder]) -> str:
    if not holders:
        return "is promised to a caller that came earlier"
    others = f" and {len(holders) - 1} more" if len(holders) > 1 else ""
    return f"is held by {holders[0]}{others}"


def held_error(name: str, holders: list[Holder], waited: float, subject: str = "") -> LockHeld:
    gave_up = f" Gave up after {waited:.3g} s; see max_wait." if waited else ""
    start = f"{subject}: the" if subject else "The"
    message = f"{start} lock {quoted(name)} {describe_holders(holders)}.{gave_up}"
    return LockHeld(message, name, first_task_id(holders))


def _report_waiting(lease: Lease, answer: Answer) -> None:
    _report(lease, answer, "wait")


def _report(lease: Lease, answer: Answer, outcome: str) -> None:
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug("The lock %s %s.", quoted(lease.name), describe_holders(answer.holders))
    if lock_contended.receivers:
        lease.send(lock_contended, holder=first_task_id(answer.holders), outcome=outcome)


_TIMEOUT: dict[str, Any] = {"timeout": LOCK_PARSERS["max_wait"]}
