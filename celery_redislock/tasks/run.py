"""Running a call's body under its lock."""

import os
from collections.abc import Callable
from typing import Any

from celery import states
from celery.exceptions import Ignore, TaskPredicate

from ..locks.callers import Caller, current_caller
from ..locks.lock import notice_expiry, reenter
from ..storage.records import ASK_FOR_JOINERS, GRANTED, Answer, Closing
from ..timing.interrupts import Interruptible
from ..timing.lease import Lease
from ..values.errors import LockUnavailable
from .call import Call, delivered_call, running_call
from .conflicts import Conflicts, Step
from .hand_off import hand_off
from .outcomes import encode_outcome
from .period import PeriodAtGrant
from .skips import was_skipped

#: A parked call with no known copy still leaves a record, for as long as a publisher whose reply
#: was lost may need to tell Redis that it has sent one.
_TICKET_RECORD_TTL = 30_000
_WITH_OUTCOME = Closing(outcome=ASK_FOR_JOINERS)


def run_locked(
    task: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    call = Call(task, body, args, kwargs)
    if not call.delivery.inline:
        delivered_call.set(call)
    caller = current_caller()
    holds, slot = caller.holds, (call.keeper, call.target.name)
    if holds and (held := caller.open_hold(*slot)) is not None:
        return _run_again_inside(call, held)
    try:
        try:
            admission = _admit(call, caller)
            if isinstance(admission, Step):
                return _Run(call, GRANTED).unlocked() if admission.run_unlocked else admission.value
            assert call.lease is not None
            holds[slot] = call.lease
            return _Run(call, admission).locked(call.lease)
        finally:
            _let_go(call, holds, slot)
    except BaseException:
        # A soft time limit can land anywhere, the line above included, but it lands only once.
        _let_go(call, holds, slot)
        raise


def _admit(call: Call, caller: Caller) -> Answer | Step:
    """Returns the grant, or what the call does without one. A deferral is raised."""
    conflicts: Conflicts | None = None
    if call.policy.blocks:
        conflicts = Conflicts(call, block=True)
    while True:
        try:
            wait, on_wait = (conflicts.wait, conflicts.on_wait) if conflicts else (0.0, None)
            answer = call.keeper.acquire(call.new_lease(), caller.runner, wait, on_wait)
            if answer.status == "granted":
                call.accounted = True
                return answer
            conflicts = conflicts or Conflicts(call)
            step = conflicts.refused(answer)
        except LockUnavailable as error:
            conflicts = conflicts or Conflicts(call)
            if call.accounted:  # It is a holder's failure, replayed to a joiner.
                raise
            step = conflicts.unavailable(error)
        if step is not None:
            return step


def _let_go(call: Call, holds: dict[Any, Lease], slot: Any) -> None:
    running_call.set(call.outer)
    if (lease := call.lease) is not None:
        if not lease.ended:
            call.keeper.release(lease)
        holds.pop(slot, None)


def _run_again_inside(call: Call, held: Lease) -> Any:
    """The caller already holds the lock. It is not released, but the period still counts."""
    store, answer = call.keeper.store, GRANTED
    if call.period:
        snapshot = store.inspect(call.keys, call.target.job)
        answer = Answer("granted", now=snapshot.now, last_run=snapshot.last_run)
    recorder = call.new_lease()
    call.lease = reenter(call.keeper, held, call.options)
    run = _Run(call, answer)
    try:
        value = run.interruptibly(call.lease)
    finally:
        held.depth -= 1
        running_call.set(call.outer)
    closing = run.with_period(Closing())
    if closing.period:
        store.release(recorder, closing, again=True)
    return value


class _Run:
    def __init__(self, call: Call, grant: Answer) -> None:
        self._call = call
        self._grant = grant
        self._period = PeriodAtGrant(call, call.period, grant) if call.period else None
        self._succeeded = False

    def unlocked(self) -> Any:
        self._call.lease = None
        return self._body()

    def locked(self, lease: Lease) -> Any:
        call = self._call
        try:
            value = self.interruptibly(lease)
        except BaseException as error:
            if isinstance(error, SystemExit) and lease.backup and not call.delivery.inline:
                # The child is being terminated, but threads that the body started still run.
                # The parent releases the lock once the process is dead.
                call.keeper.watchdog.abandon(lease)
                raise
            # A replacement stands for this run. One of the same job closes the period itself.
            self._succeeded = call.replaced and not call.continued and isinstance(error, Ignore)
            is_final = isinstance(error, Exception) and not isinstance(error, TaskPredicate)
            self._release(lease, is_final, None, error)
            raise
        self._release(lease, True, value, None)
        if lease.lost and call.options.on_lost == "interrupt":
            raise lease.loss()
        return value

    def interruptibly(self, lease: Lease) -> Any:
        call = self._call
        try:
            # With `on_lost` set, a task further out has this lease, and is interrupted for both.
            if call.options.on_lost != "interrupt" or lease.on_lost is not None:
                return self._body()
            value = Interruptible(lease).run(self._body)
        finally:
            running_call.set(call.outer)
        notice_expiry(call.keeper, lease)
        if lease.lost:
            raise lease.loss()
        return value

    def with_period(self, closing: Closing) -> Closing:
        return self._period.closed(closing) if self._period and self._succeeded else closing

    def _body(self) -> Any:
        """The caller restores `running_call`: an interrupt in here could hide an exception."""
        call, grant = self._call, self._grant
        running_call.set(call)
        if grant.body is not None:
            call.take_newest_arguments(grant.body)
        if self._period and (why := self._period.why_not_due()):
            return call.skip("period", None, why)
        if grant.copied and not call.task.acks_late:
            # The copy is our own doing, and must not turn an early ack into a late one.
            call.settle("done")
        only_if = call.declaration.only_if
        if only_if is not None and not only_if(call.arguments):
            return call.skip("only_if", None, "was free, but only_if said no")
        if call.task._tracks_started and call.delivery.stores_result:
            self._store_started()
        value = call.body(*call.args, **call.kwargs)
        self._succeeded = not was_skipped(value) if type(value) is dict else True
        return value

    def _store_started(self) -> None:
        request = self._call.delivery.request
        details = {"pid": os.getpid(), "hostname": request.hostname}
        self._call.task.backend.store_result(request.id, details, states.STARTED, request=request)

    def _release(
        self, lease: Lease, is_final: bool, value: Any, error: BaseException | None
    ) -> None:
        call = self._call
        if lease.ended:  # This is a process that the body forked.
            return
        closing = _WITH_OUTCOME if is_final and not lease.lost else Closing()
        if self._grant.copied or call.delivery.may_have_copies():
            call.ending = True
            closing = closing._replace(message_state="ending", message_ttl=call.options.lease_ms)
        elif call.delivery.header.get("ticket"):
            closing = closing._replace(message_state="done", message_ttl=_TICKET_RECORD_TTL)
        if not lease.lost or call.options.on_lost == "continue":
            closing = self.with_period(closing)
        released = call.keeper.release(lease, closing)
        if released.wants_outcome:
            outcome = encode_outcome(call.task, value, error)
            released = call.keeper.release(lease, closing._replace(outcome=outcome))
        call.awaited = released.awaited
        if released.offers:
            hand_off(call.task.app, call.keeper, released.offers)
