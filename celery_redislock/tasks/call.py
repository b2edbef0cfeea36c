"""One call of a singleton task, from its arrival to its stored result."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from celery import states
from msgspec import json

from ..locks.lock import Lock
from ..storage.records import CallRef
from ..timing.lease import Lease
from ..values.errors import LockError
from ..values.stable import digest
from ..values.text import encode
from . import reports
from .declaration import Declaration
from .delivery import ARRIVAL, Delivery, finished_record_ttl
from .envelope import Envelope
from .policies import POLICIES
from .settling import OutlivedLease, settle
from .skips import SkipMarker, skip_marker, skipping

#: The innermost call whose body is running.
running_call: "ContextVar[Call | None]" = ContextVar("redislock_running_call", default=None)
#: The message that this worker slot is handling, until its result is stored.
delivered_call: "ContextVar[Call | None]" = ContextVar("redislock_delivered_call", default=None)


def current_lock() -> Lock:
    """The running task's lock, for its `token` and `check()`."""
    call = running_call.get()
    if call is None:
        raise LockError("current_lock() works only inside a singleton task, on the task's thread.")
    return Lock(call.keeper, call.target.name, call.options, call.lease)


def running_calls() -> "Iterator[Call]":
    call = running_call.get()
    while call is not None:
        yield call
        call = call.outer


class Call:
    #: The task id. A direct call has none.
    id: str | None

    def __init__(
        self, task: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        declaration: Declaration = task._declaration
        self.task, self.declaration = task, declaration
        self.body, self.args, self.kwargs = body, args, kwargs
        self.outer = running_call.get()

        request = task.request
        # A task that calls itself directly sees its own request again.
        if request.called_directly or (
            self.outer and any(c.task is task and c.id == request.id for c in running_calls())
        ):
            request = None
        self.delivery = Delivery(task, request)
        self.id = self.delivery.id
        self.options = declaration.options_for(self.delivery.overrides)
        self.policy = POLICIES[self.options.on_locked]
        self.period = None if self.options.ignore_period else self.options.once_per
        self.arguments = declaration.parameters.bind(args, kwargs)
        self.target = declaration.target(self.arguments)
        self.keeper = declaration.keeper
        self.keys = self.keeper.store.keys(self.target.name)

        self.lease: Lease | None = None
        #: Its claim or ticket has been used up, or has gone on with its deferred message.
        self.accounted = False
        #: Redis says that it is storing its result, and has to hear when it has.
        self.ending = False
        #: The same, because other callers share that result.
        self.awaited = False
        #: The body called `replace()`; and it sent a retry or replacement for the same job.
        self.replaced = self.continued = False

    @property
    def message(self) -> str:
        return self.delivery.header["message"]

    def new_lease(self) -> Lease:
        options, header = self.options, self.delivery.header
        outlives = options.on_lost == "continue" and header.get("shareable")
        reference = CallRef(self.target.job, header["message"], self._start_flags())
        self.lease = (OutlivedLease if outlives else Lease)(
            self.target.name, self.keys, options, self._about(), reference, self.task, self.id
        )
        return self.lease

    def was_published_for_another_key(self) -> bool:
        header, target = self.delivery.header, self.target
        return "lock" in header and (header["lock"], header["job"]) != (target.name, target.job)

    def key_digest(self) -> str:
        return digest(encode(self.target.key))

    def take_newest_arguments(self, body: bytes) -> None:
        """Under "latest", later calls replaced this one while its message was on its way."""
        envelope = Envelope.loads(body)
        self.args, self.kwargs, _ = envelope.open(self.task.app)
        self.arguments = self.declaration.parameters.bind(self.args, self.kwargs)
        reprs = {name: envelope.headers[name] for name in ("argsrepr", "kwargsrepr")}
        self.delivery.update_requests(args=self.args, kwargs=self.kwargs, **reprs)
        properties = self.delivery.request.properties
        properties[ARRIVAL] = (envelope.options["content_type"], properties[ARRIVAL][1])

    def skip(self, reason: str, holder: str | None, why: str) -> SkipMarker:
        marker = skip_marker(reason, self.target.name, holder)
        reports.skipped(self.task, self.id, self.target.name, reason, holder, why)
        request = self.delivery.request
        if request is not None and (request.chain or request.callbacks):
            route = {} if self.delivery.inline else self.delivery.route()
            self.delivery.update_requests(
                chain=skipping(request.chain, marker, route),
                callbacks=skipping(request.callbacks, marker, route),
            )
        return marker

    def settle(self, action: str) -> None:
        app = self.task.app
        ttl = finished_record_ttl(app)
        settle(app, self.keeper, self.keys, self.target.job, self.message, action, ttl)

    def after_result(self, state: str | None) -> None:
        if self.ending:
            self.settle("reopen" if self._may_return(state) else "done")
        if self.awaited:
            self.settle("unwatch")

    def _about(self) -> bytes:
        """The holder's record, as docs/format.md lists it."""
        task, delivery, header = self.task, self.delivery, self.delivery.header
        about: dict[str, Any] = {
            "task": task.name,
            "id": self.id,
            "worker": self.keeper.worker if delivery.inline else delivery.request.hostname,
            "job": self.target.job,
            "message": header["message"],
        }
        if self.options.stripes:
            about["key"] = self.key_digest()
        if "sent" in header:
            about["sent"] = header["sent"]
        if header.get("shareable"):
            about["shareable"], about["app"] = True, self.declaration.app_identity
            if task.acks_late or getattr(task, "retry_on_worker_lost", False):
                about["returns"] = True
        return json.encode(about)

    def _start_flags(self) -> str:
        """start.lua explains them."""
        delivery, header = self.delivery, self.delivery.header
        flags = "p" if self.period else ""
        if delivery.unmarked:
            flags += "n"
        if header.get("shareable") and delivery.is_protected:
            flags += "w"  # It is a retry, and others may have shared an earlier attempt.
        if self.policy.parks_as and not delivery.inline:
            flags += "od" if self._needs_debounce() else "o"
            if "sent" in header and not delivery.is_protected:
                flags += "lr" if delivery.may_have_copies() else "l"
        return flags

    def _may_return(self, state: str | None) -> bool:
        """Whether the worker leaves the message unacknowledged, for the broker to send again."""
        if state == states.FAILURE and self.task.acks_late:
            # Celery 5.7 split this option in two.
            return not getattr(self.task, "acks_on_failure", self.task.acks_on_failure_or_timeout)
        return state is None or state == states.REJECTED

    def _needs_debounce(self) -> bool:
        delivery = self.delivery
        return bool(
            self.options.debounce
            and self.policy.parks_as == "latest"
            and not (delivery.is_protected or delivery.header.get("ticket"))
        )
