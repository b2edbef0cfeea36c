"""What happens when a call is made: deduplication, and parking in order.

All of it only saves work or fixes an order. The worker's lock is the authority, so whenever
Redis cannot be asked, the message is published.
"""

from functools import cached_property, partial
from time import monotonic, time
from typing import Any

from celery.backends.rpc import RPCBackend

from ..locks.callers import current_caller
from ..process import logger
from ..storage.calls import Calls
from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import printable
from . import reports
from .call import running_calls
from .declaration import Declaration, Target
from .envelope import DivertingProducer, Envelope
from .hand_off import hand_off
from .headers import LOCK_HEADER
from .outgoing import Outgoing, Send
from .parking import park
from .policies import POLICIES
from .producer import BorrowingProducer, publishes_as_celery_does
from .shared_result import ShareableResult, SharedResult

_TIMEOUT = 1.0
#: After Redis has kept a caller waiting in vain, calls do not ask it for this long.
_COOL_OFF = 3.0


def with_overrides(declaration: Declaration, options: dict[str, Any], lock: Any) -> dict[str, Any]:
    """Puts `lock=` into its header."""
    clean = declaration.clean_overrides(lock)
    declaration.options_for(clean)
    return options | {"headers": {**(options.get("headers") or {}), LOCK_HEADER: clean}}


class Publisher:
    """One for each task."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._declaration: Declaration = task._declaration
        options = self._declaration.options
        self._can_share = options.dedupe and not isinstance(task.backend, RPCBackend)
        self._borrows = publishes_as_celery_does(task)
        self._lease_ms = options.lease_ms
        self._ask_again_at = 0.0

    def is_eager(self) -> bool:
        return bool(self._task.app.conf["task_always_eager"])

    def publish(self, apply_async: Send, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        call = Outgoing(self._task, apply_async, args, kwargs, options, self._borrows)
        try:
            keeper, plain, header = self._declaration.keeper, call.plain, call.header
        except LockUnavailable as error:  # A callable could not connect to a quorum's member.
            self._not_asked(error, monotonic())
            return call.send()
        lock_options = self._declaration.options_for(call.overrides)
        policy = POLICIES[lock_options.on_locked]
        latest = policy.parks_as == "latest"

        caller = current_caller()
        needs_key = caller.holds or latest or (plain and (policy.claims or policy.parks_as))
        target = self._target(call) if needs_key else None
        by_holder = bool(caller.holds and target and caller.open_hold(keeper, target.name))
        continues = not plain and _mark_continuation(call, target)
        if by_holder:
            header["protected"] = True
        if latest:
            header["sent"] = time() * 1000  # Unless Redis's own clock can be had.

        calls = keeper.store.calls
        if calls is None or target is None or monotonic() < self._ask_again_at:
            return call.send()
        call.target, call.keys = target, keeper.store.keys(target.name)
        shares = plain and not by_holder and self._shares(options, latest)
        if policy.parks_as and by_holder and continues:
            return self._park(call, front=True)
        if policy.parks_at_publish and plain and (shares or by_holder or not latest):
            header["shareable"] = shares and latest
            return self._park(call)
        if policy.claims and shares and lock_options.limit == 1:
            return self._claim(call, calls)
        if latest:
            self._stamp(call, calls)
        return call.send()

    def _target(self, call: Outgoing) -> Target | None:
        try:
            return self._declaration.target_of(call.args, call.kwargs)
        except LockConfigError:
            raise
        except Exception as error:
            # Celery reports wrong arguments itself, and a key function may need the worker.
            logger.debug("%s is published unchecked: %r", self._task.name, error)
            return None

    def _shares(self, options: dict[str, Any], latest: bool) -> bool:
        task = self._task
        if bool(options.get("ignore_result", task.ignore_result)) != bool(task.ignore_result):
            return False
        # A follow-up that expired would take the newer calls' updates with it.
        return self._can_share and not (latest and options.get("expires", task.expires))

    def _claim(self, call: Outgoing, calls: Calls) -> Any:
        job, started = call.target.job, monotonic()
        try:
            duplicate = calls.claim(call.keys, job, call.header["id"], self._lease_ms, _TIMEOUT)
        except LockUnavailable as error:
            self._not_asked(error, started)
            # The claim may arrive after the run, which must leave a record that turns it away.
            call.header["copied"], duplicate = True, None
        if duplicate is None:
            return self._shareable(_send_claimed(call))
        if duplicate.may_be_lost:
            _send_again(call, duplicate.task_id)
        result = self._shared_result(call, duplicate.task_id)
        result.watch(partial(self._revive, call, calls), self._lease_ms / 3000)
        return result

    def _revive(self, call: Outgoing, calls: Calls, task_id: str) -> bool:
        if self._target(call) != call.target:  # The caller has changed its arguments since.
            return False
        job = call.target.job
        queued = calls.claim(call.keys, job, task_id, self._lease_ms, _TIMEOUT, only_ask=True)
        if queued is not None and queued.may_be_lost:
            _send_again(call, task_id, producer=None, connection=None, add_to_parent=False)
        return queued is not None

    def _park(self, call: Outgoing, front: bool = False) -> Any:
        task, keeper, header = self._task, self._declaration.keeper, call.header
        merged_into: list[str] = []

        def divert(envelope: Envelope, how: dict[str, Any]) -> bool:
            started = monotonic()
            try:
                parked = park(task, call.target, envelope, new=True, front=front, timeout=_TIMEOUT)
            except LockUnavailable as error:
                self._not_asked(error, started)
                envelope.publish(producer, **how)
                return True
            hand_off(task.app, keeper, [offer for offer in parked.offers if offer.body], producer)
            if own := next((offer for offer in parked.offers if not offer.body), None):
                envelope.address(own.ticket, own.delay)
                try:
                    envelope.publish(producer, **how)
                except BaseException as error:
                    call.give_up(error)
                    raise
            elif parked.status == "merged" and parked.task_id:
                merged_into.append(parked.task_id)
            else:
                name = call.target.name
                reports.contended(task, header["id"], name, parked.holders, "park", "is parked")
            return not merged_into

        app, given = task.app, call.options.get("producer")
        with BorrowingProducer(app) if call.borrows else app.producer_or_acquire(given) as producer:
            if connection := call.options.get("connection"):  # Celery prefers it to a producer.
                producer = app.amqp.Producer(connection, auto_declare=False)
            result = call.send(producer=DivertingProducer(producer, divert), connection=None)
        if merged_into:
            return self._shared_result(call, merged_into[0])
        return self._shareable(result) if header.get("shareable") else result

    def _stamp(self, call: Outgoing, calls: Calls) -> None:
        started = monotonic()
        try:
            call.header["sent"] = calls.stamp(call.keys, call.target.job, _TIMEOUT)
        except LockUnavailable as error:
            self._not_asked(error, started)

    def _not_asked(self, error: LockUnavailable, started: float) -> None:
        now = monotonic()
        if now - started > _TIMEOUT / 4:
            self._ask_again_at = now + _COOL_OFF
        logger.warning("%s is published unchecked. %s", printable(self._task.name), error)

    def _shared_result(self, call: Outgoing, task_id: str) -> SharedResult:
        task = self._task
        why = f"has a duplicate queued or running, {task_id}, whose result this call gets"
        reports.skipped(task, None, call.target.name, "duplicate", task_id, why)
        return self._shared_result_class.of(task, task_id)

    def _shareable(self, result: Any) -> Any:
        if type(result) is self._task.app.AsyncResult:
            result.__class__ = self._shareable_result_class
        return result

    @cached_property
    def _shareable_result_class(self) -> type[ShareableResult]:
        return type("AsyncResult", (ShareableResult, self._task.app.AsyncResult), {})

    @cached_property
    def _shared_result_class(self) -> type[SharedResult]:
        return type("AsyncResult", (SharedResult, self._task.app.AsyncResult), {})


def _mark_continuation(call: Outgoing, target: Target | None) -> bool:
    """Whether the call is a running task's own retry or replacement."""
    earlier = next((run for run in running_calls() if run.id == call.header["id"]), None)
    if earlier is None:
        return False
    call.header["protected"] = True
    if target == earlier.target:
        earlier.continued = True
        call.header["shareable"] = earlier.delivery.header.get("shareable", False)
        if overrides := earlier.delivery.overrides:  # retry(headers=...) replaces them all.
            headers = call.options.get("headers") or {}
            call.options["headers"] = {LOCK_HEADER: overrides, **headers}
    return True


def _send_claimed(call: Outgoing, **extra: Any) -> Any:
    call.header.update({"lock": call.target.name, "job": call.target.job, "shareable": True})
    try:
        return call.send(**extra)
    except BaseException as error:
        call.give_up(error)
        raise


def _send_again(call: Outgoing, task_id: str, **extra: Any) -> None:
    """Publishes the call as the queued duplicate. If both arrive, the worker drops the later."""
    call.header = {"id": task_id, "message": task_id}
    why = "has had it queued for a lease without a start"
    reports.log(call.task, task_id, "is published again", call.target.name, why)
    # Without a backend, the discarded result cannot unsubscribe those who wait for its id.
    _send_claimed(call, **extra).backend = None
