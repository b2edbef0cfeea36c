"""What happens when a call is made: deduplication, and parking in order.

All of it only saves work or fixes an order. The worker's lock is the authority, so whenever
Redis cannot be asked, the message is published.
"""

from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from time import monotonic
from typing import Any
from uuid import uuid4

from celery.backends.rpc import RPCBackend

from ..locks.holds import holds_of, open_hold
from ..process import current_caller, logger
from ..storage.calls import Calls
from ..storage.link import Keys
from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import printable
from . import reports
from .call import running_calls
from .declaration import Declaration, Target
from .envelope import DivertingProducer, Envelope
from .headers import CALL_HEADER, LOCK_HEADER, CallHeader, new_message
from .parking import hand_off, milliseconds, park, settle
from .policies import POLICIES

#: Celery's own `apply_async`.
Send = Callable[..., Any]

_TIMEOUT = 1.0
#: After Redis has kept a caller waiting in vain, calls do not ask it for this long.
_COOL_OFF = 3.0
_NOT_PLAIN = ("task_id", "link", "link_error", "countdown", "eta", "chord", "group_id", "retries")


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
        self._can_share = self._declaration.options.dedupe and not isinstance(
            task.backend, RPCBackend
        )
        self._ask_again_at = 0.0

    def is_eager(self) -> bool:
        return bool(self._task.app.conf.task_always_eager)

    def publish(self, apply_async: Send, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
        declaration, send = self._declaration, partial(apply_async, args, kwargs)
        keeper, plain = declaration.keeper, not options or _is_plain(options)
        overrides = None if plain else (options.get("headers") or {}).get(LOCK_HEADER)
        lock_options = declaration.options_for(overrides)
        policy, latest = POLICIES[lock_options.on_locked], lock_options.on_locked == "latest"
        task_id = options["task_id"] = options.get("task_id") or str(uuid4())
        header: CallHeader = {"id": task_id, "message": task_id if plain else new_message()}

        holds = holds_of(current_caller())
        needs_key = holds or latest or (plain and (policy.claims or policy.parks))
        target = self._target(args, kwargs) if needs_key else None
        by_holder = bool(holds and target and open_hold(holds, keeper, target.name))
        follows = not plain and self._mark_continuation(header, options, target)
        if by_holder:
            header["protected"] = True

        calls = keeper.store.calls
        if calls is None or target is None or monotonic() < self._ask_again_at:
            return self._send(send, options, header)
        keys = keeper.store.keys(target.name)
        shares = plain and not by_holder and self._shares(options, latest)
        if policy.parks and by_holder and follows:
            return self._park(send, options, header, calls, keys, target, front=True)
        if policy.parks_at_publish and plain and (shares or by_holder or not latest):
            header["shareable"] = shares and latest
            return self._park(send, options, header, calls, keys, target)
        if policy.claims and shares and lock_options.limit == 1:
            return self._claim(send, options, header, calls, keys, target)
        if latest:
            started = monotonic()
            try:
                header["sent"] = calls.now(keys, _TIMEOUT)
            except LockUnavailable as error:
                self._not_asked(error, started)
        return self._send(send, options, header)

    def _target(self, args: Any, kwargs: Any) -> Target | None:
        try:
            return self._declaration.target_of(args, kwargs)
        except LockConfigError:
            raise
        except Exception as error:
            # Celery reports wrong arguments itself, and a key function may need the worker.
            logger.debug("%s is published unchecked: %r", self._task.name, error)
            return None

    def _shares(self, options: dict[str, Any], latest: bool) -> bool:
        task = self._task
        if "ignore_result" in options and bool(options["ignore_result"]) != bool(
            task.ignore_result
        ):
            return False
        # A follow-up that expired would take the newer calls' updates with it.
        return self._can_share and not (latest and options.get("expires", task.expires))

    def _mark_continuation(
        self, header: CallHeader, options: dict[str, Any], target: Target | None
    ) -> bool:
        """Whether the call is a running task's own retry or replacement."""
        call = next((call for call in running_calls() if call.id == header["id"]), None)
        if call is None:
            return False
        header["protected"] = True
        if target is not None and target.job == call.target.job:
            call.continued = True
            header["shareable"] = call.delivery.header.get("shareable", False)
            if overrides := call.delivery.overrides:  # retry(headers=...) replaces them all.
                options["headers"] = {LOCK_HEADER: overrides, **(options.get("headers") or {})}
        return True

    def _send(self, send: Send, options: dict[str, Any], header: CallHeader) -> Any:
        options["headers"] = {**(options.get("headers") or {}), CALL_HEADER: header}
        result = send(**options)
        result.deduplicated = False
        return result

    def _claim(
        self,
        send: Send,
        options: dict[str, Any],
        header: CallHeader,
        calls: Calls,
        keys: Keys,
        target: Target,
    ) -> Any:
        ttl, started = milliseconds(self._declaration.options.lease), monotonic()
        try:
            duplicate = calls.claim(
                keys, target.job, header["message"], header["id"], ttl, _TIMEOUT
            )
        except LockUnavailable as error:
            self._not_asked(error, started)
            duplicate = None
        if duplicate is not None:
            if duplicate.message is None:
                return self._shared_result(target, duplicate.task_id)
            header["message"] = duplicate.message
            header["id"] = options["task_id"] = duplicate.task_id
        header.update({"lock": target.name, "job": target.job, "shareable": True})
        try:
            result = self._send(send, options, header)
        except BaseException as error:
            self._unsent(keys, target, header, error)
            raise
        return result if duplicate is None else self._shared_result(target, duplicate.task_id)

    def _park(
        self,
        send: Send,
        options: dict[str, Any],
        header: CallHeader,
        calls: Calls,
        keys: Keys,
        target: Target,
        front: bool = False,
    ) -> Any:
        task, declaration = self._task, self._declaration
        lock_options = declaration.options_for((options.get("headers") or {}).get(LOCK_HEADER))
        merged_into: list[str] = []

        def divert(envelope: Envelope, how: dict[str, Any]) -> bool:
            eta, started = envelope.headers["eta"], monotonic()
            delay = (
                datetime.fromisoformat(eta).timestamp() - datetime.now().timestamp() if eta else 0
            )
            try:
                parked = park(
                    *(task, calls, keys, target, lock_options, envelope),
                    front=front,
                    delay=delay,
                    timeout=_TIMEOUT,
                )
            except LockUnavailable as error:
                self._not_asked(error, started)
                header["copied"] = True  # It may have been parked with the reply lost.
                envelope.publish(producer, **how)
                return True
            own = next((offer for offer in parked.offers if not offer.body), None)
            hand_off(task.app, declaration.keeper, [o for o in parked.offers if o.body], producer)
            if own is not None:
                envelope.address(own.ticket, own.delay)
                try:
                    envelope.publish(producer, **how)
                except BaseException as error:
                    self._unsent(keys, target, header, error)
                    raise
            elif parked.status == "merged" and parked.task_id:
                merged_into.append(parked.task_id)
            else:
                reports.contended(
                    task, header["id"], target.name, parked.holders, "park", "is parked"
                )
            return not merged_into

        with task.app.producer_or_acquire(options.get("producer")) as producer:
            options["producer"] = DivertingProducer(producer, divert)
            result = self._send(send, options, header)
        return self._shared_result(target, merged_into[0]) if merged_into else result

    def _unsent(self, keys: Keys, target: Target, header: CallHeader, error: BaseException) -> None:
        task, keeper = self._task, self._declaration.keeper
        status = settle(task.app, keeper, keys, target.job, header["message"], "unsent")
        if status == "shared" and not task.ignore_result:
            failure = error if isinstance(error, Exception) else LockUnavailable(repr(error))
            try:
                task.backend.mark_as_failure(header["id"], failure)
            except Exception:
                name = reports.call_name(task, header["id"])
                logger.exception("%s was not published, and its failure was not stored.", name)

    def _not_asked(self, error: LockUnavailable, started: float) -> None:
        now = monotonic()
        if now - started > _TIMEOUT / 4:
            self._ask_again_at = now + _COOL_OFF
        logger.warning("%s is published unchecked. %s", printable(self._task.name), error)

    def _shared_result(self, target: Target, task_id: str) -> Any:
        task = self._task
        why = f"has a duplicate queued or running, {task_id}, whose result this call gets"
        reports.skipped(task, None, target.name, "duplicate", task_id, why)
        result = self._shared_result_class(task_id, task.backend, None, task.app)
        result.ignored = task.ignore_result
        return result

    @cached_property
    def _shared_result_class(self) -> Any:
        # Celery's __del__ unsubscribes from the id, for which the first caller may still wait.
        members = {"deduplicated": True, "__del__": lambda result: None}
        return type("AsyncResult", (self._task.app.AsyncResult,), members)


def _is_plain(options: dict[str, Any]) -> bool:
    """Whether nothing depends on this very message being the one that runs."""
    return not (
        any(map(options.get, _NOT_PLAIN))
        or options.get("chain") is not None
        or LOCK_HEADER in (options.get("headers") or ())
    )
