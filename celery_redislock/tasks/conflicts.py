"""Carrying out what a policy decides for a call that did not get its lock."""

import math
from typing import Any, NamedTuple, NoReturn

from celery.exceptions import Ignore

from ..locks.lock import describe_holders, held_error
from ..process import logger
from ..storage.records import Answer, Holder, first_task_id
from ..timing.lease import Lease
from ..values.errors import LockError, LockUnavailable
from ..values.text import quoted
from . import reports
from .call import Call
from .deferral import next_backoff, park_delivered, send_back, store_retry_state
from .delivery import Deferred
from .hand_off import hand_off
from .headers import new_message
from .outcomes import replay_outcome
from .policies import Conflict, decide, max_wait
from .settling import stamp_later
from .skips import was_skipped


class Step(NamedTuple):
    """How a call ends without the lock. Where None is returned in its place, it asks again."""

    value: Any = None
    run_unlocked: bool = False


class _AnotherDelivery(Exception):
    """Redis says that a copy of this message is running, or has finished."""

    def __init__(self, status: str) -> None:
        self.status = status


class Conflicts:
    def __init__(self, call: Call, block: bool = False) -> None:
        self._call = call
        self._header = call.delivery.header
        self._max_wait = max_wait(call.options, call.delivery.inline)
        self._blocks = block

    @property
    def wait(self) -> float:
        """How long the next bid stands in line."""
        return self._max_wait if self._blocks else 0.0

    def on_wait(self, lease: Lease, answer: Answer) -> None:
        self._report(answer.holders, "wait", "waits")

    def refused(self, answer: Answer) -> Step | None:
        call = self._call
        hand_off(call.task.app, call.keeper, answer.offers)
        if answer.copied:
            self._header["copied"] = True
        try:
            if answer.status == "held":
                if answer.body is not None:
                    call.take_newest_arguments(answer.body)
                return self._held(answer)
            if answer.status == "resolved":
                return self._resolved(answer)
            if answer.status == "parked":
                self._report(answer.holders, "park", "stays parked")
                self._leave(Deferred("parked"))
            raise _AnotherDelivery(answer.status)
        except _AnotherDelivery as other:
            status = other.status
        return self._copy(status)

    def unavailable(self, error: LockUnavailable) -> Step | None:
        call = self._call
        choice, name = call.options.on_unavailable, reports.call_name(call.task, call.id)
        about = f"{name} could not ask for the lock {quoted(call.target.name)}"
        if choice == "run":
            logger.warning("%s, and runs without it. %s", about, error)
            return Step(run_unlocked=True)
        if choice == "raise" or call.delivery.inline:
            raise LockUnavailable(f"{about}. {error}") from error
        delay = next_backoff(call)
        logger.warning("%s, and will try again in %.3g s. %s", about, delay, error)
        if self._header.get("ticket"):
            self._header["copied"] = True  # The sweep will offer it again as well.
        if "sent" in self._header:  # A grant whose reply was lost has used up its ticket.
            stamp_later(call.keeper, call.keys, call.target.job)
        reports.contended(call.task, call.id, call.target.name, [], "unavailable")
        return self._send_back(delay, Deferred("Redis is unavailable"))

    def _held(self, answer: Answer) -> Step | None:
        call, delivery = self._call, self._call.delivery
        duplicates = [h for h in answer.holders if self._is_duplicate(h)]
        holders = duplicates or answer.holders
        if self._comes_from(answer.holders):
            self._header["protected"] = True
        conflict = Conflict(
            duplicate=bool(duplicates),
            stripe_mate=bool(call.options.stripes)
            and all(h.about.get("key") != call.key_digest() for h in holders),
            has_dependents=delivery.has_dependents,
            protected=delivery.is_protected,
            inline=delivery.inline,
            waited=self._blocks,
        )
        action = decide(call.policy, conflict)
        if action == "wait":
            self._blocks = True
            return None
        if action == "park":
            return self._park(holders)
        if action == "retry":
            return self._retry(holders, answer.now)
        if action == "raise":
            self._fail(holders, self.wait)
        self._end()
        self._report(holders, "skip")
        reason = "duplicate" if duplicates else "locked"
        return Step(call.skip(reason, first_task_id(holders), describe_holders(holders)))

    def _is_duplicate(self, holder: Holder) -> bool:
        return holder.about.get("job") == self._call.target.job and not holder.stopped

    def _comes_from(self, holders: list[Holder]) -> bool:
        """Whether a holder sent this call, or has its id. `send_task` cannot mark that."""
        request = self._call.delivery.request
        return request is not None and any(
            holder.task_id in (request.id, request.parent_id)
            for holder in holders
            if holder.task_id
        )

    def _retry(self, holders: list[Holder], now: float) -> Step | None:
        call = self._call
        blocked = now - self._header.setdefault("blocked_since", now)
        left = math.inf if call.delivery.is_protected else self._max_wait - blocked
        if left <= 0:
            self._fail(holders, blocked)
        delay = min(next_backoff(call), left)
        self._report(holders, "retry", f"will retry in {delay:.3g} s")
        held = held_error(call.target.name, holders, 0, call.task.name)
        store_retry_state(call, held)
        return self._send_back(delay, Deferred(str(held)))

    def _park(self, holders: list[Holder]) -> Step | None:
        try:
            parked = park_delivered(self._call)
        except LockUnavailable:
            raise
        except LockError:
            self._end()
            raise
        if parked.status == "superseded":
            return self._superseded(parked.task_id)
        if parked.status in ("finished", "copy"):
            raise _AnotherDelivery(parked.status)
        self._report(holders, "park", "is parked")
        self._leave(Deferred("parked"))

    def _resolved(self, answer: Answer) -> Step:
        """A parked call that will not run: it was replaced, waited too long, or joined a run."""
        call = self._call
        if answer.outcome == b"superseded":
            return self._superseded(None)
        if answer.outcome == b"overdue":
            self._fail(answer.holders, self._max_wait)
        self._end()
        reports.log(call.task, call.id, "joined", call.target.name, "had its duplicate's result")
        value = replay_outcome(call.task, answer.outcome or b"")
        if was_skipped(value):
            value = call.skip(value["reason"], value["holder"], "had a duplicate that was skipped")
        return Step(value)

    def _superseded(self, newer: str | None) -> Step:
        self._end()
        return Step(self._call.skip("superseded", newer, "has a newer call of this task"))

    def _copy(self, status: str) -> Step | None:
        call = self._call
        if call.delivery.unmarked:
            # The broker says this is a first delivery, so its id was sent again on purpose.
            self._header["message"], call.delivery.unmarked = new_message(), False
            return None
        name = call.target.name
        if status == "finished":
            reports.log(call.task, call.id, "is a copy, dropped", name, "saw the original finish")
            reports.contended(call.task, call.id, name, [], "drop_copy")
            self._leave(Ignore("a copy of a finished message"))
        reports.log(call.task, call.id, "is a copy, held over", name, "has the original running")
        reports.contended(call.task, call.id, name, [], "hold_copy")
        self._header["copied"] = True
        delay = min(next_backoff(call), call.options.lease)
        return self._send_back(delay, Ignore("a copy of a running message"), keep_expiry=False)

    def _fail(self, holders: list[Holder], waited: float) -> NoReturn:
        self._end()
        self._report(holders, "raise")
        raise held_error(self._call.target.name, holders, waited, self._call.task.name)

    def _end(self) -> None:
        """Takes the right to give the message a final state, which one delivery alone may have."""
        call = self._call
        # A parked call is published at least once.
        has_copies = call.delivery.may_have_copies() or self._header.get("ticket")
        if has_copies or "lock" in self._header:
            assert call.lease is not None
            status, offers = call.keeper.store.settle(
                call.keys,
                call.target.job,
                call.message,
                "end-copy" if has_copies else "end",
                call.options.lease_ms,
                call.lease.owner,
            )
            hand_off(call.task.app, call.keeper, offers)
            if status in ("finished", "copy"):
                raise _AnotherDelivery(status)
            call.ending = status == "ending"
        call.accounted = True

    def _send_back(self, delay: float, signal: Exception, keep_expiry: bool = True) -> Step | None:
        if send_back(self._call, delay, keep_expiry):
            self._leave(signal)
        return None

    def _leave(self, signal: Exception) -> NoReturn:
        self._call.accounted = True
        raise signal

    def _report(self, holders: list[Holder], outcome: str, what: str = "") -> None:
        call = self._call
        reports.contended(call.task, call.id, call.target.name, holders, outcome, what)
