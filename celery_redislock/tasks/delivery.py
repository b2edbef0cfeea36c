"""How a call reached the task, and how to send it back to the broker unchanged."""

from time import monotonic
from typing import Any

from celery.exceptions import Ignore
from kombu.serialization import registry

from ..values.stable import digest
from ..values.text import encode
from .headers import CALL_HEADER, LOCK_HEADER, CallHeader, call_header, new_message

#: Where the worker's main process notes a message's content type and time of arrival.
ARRIVAL = "redislock_arrival"

# SQS's default, the shorter of kombu's two.
_VISIBILITY_TIMEOUT = 1800.0
_KEPT_HEADERS = ("argsrepr", "kwargsrepr", "parent_id", "origin", "expires", "ignore_result")
_ROUTE = ("queue", "exchange", "routing_key", "priority", "serializer")


class Deferred(Ignore):  # type: ignore[misc]
    """The call will run later. Unlike `Retry`, this writes no state after it is sent."""


def visibility_timeout(app: Any) -> float:
    options = app.conf.broker_transport_options or {}
    return float(options.get("visibility_timeout", _VISIBILITY_TIMEOUT))


def finished_record_ttl(app: Any) -> int:
    """Milliseconds. A dead worker's message comes back after the visibility timeout."""
    return int(max(7200.0, 2 * visibility_timeout(app)) * 1000)


class Delivery:
    """A message in a worker, an eager call, or a direct one, which has no request of its own."""

    __slots__ = ("header", "id", "inline", "overrides", "request", "task", "unmarked")

    def __init__(self, task: Any, request: Any) -> None:
        self.task, self.request = task, request
        self.id: str | None = request and request.id
        self.inline: bool = request is None or request.is_eager
        headers = request and request.headers
        self.overrides = headers.get(LOCK_HEADER) if headers else None
        self.header: CallHeader = {} if self.inline else call_header(headers, self.id)
        #: The message has nothing to tell it from an earlier one with its task id, but it is new.
        self.unmarked = False
        if "message" not in self.header:
            self.header["message"] = new_message() if self.inline else self._derive_message()

    @property
    def has_dependents(self) -> bool:
        request = self.request
        return request is not None and bool(
            request.callbacks
            or request.errbacks
            or request.chord
            or request.group
            or request.chain is not None
        )

    @property
    def is_protected(self) -> bool:
        return self.request is not None and bool(
            self.request.retries or self.header.get("protected")
        )

    @property
    def stores_result(self) -> bool:
        return not (self.inline or self.request.ignore_result)

    def may_have_copies(self) -> bool:
        if self.inline:
            return False
        request = self.request
        if self.task.acks_late or self.header.get("copied") or self._redelivered():
            return True
        properties = request.properties or {}
        if "delivery_tag" not in properties:  # AMQP: a reconnect returns what was waiting.
            return bool(request.eta)
        waited = monotonic() - properties[ARRIVAL][1] if ARRIVAL in properties else 0.0
        return waited > 0.25 and waited > visibility_timeout(self.task.app) / 2

    def route(self) -> dict[str, Any]:
        """Options that send another task the way this one came."""
        return {name: value for name, value in self._options().items() if name in _ROUTE}

    def resend(self, *, keep_expiry: bool = True, **extra: Any) -> None:
        request, options = self.request, self._options()
        # Expiry goes as a header only. A broker that knew of it would drop the message unseen.
        headers = {name: request.get(name) for name in _KEPT_HEADERS}
        if not keep_expiry:
            headers["expires"] = None
        header = self.header | {"id": request.id, "copied": self.may_have_copies()}
        options["headers"] = {**(options["headers"] or {}), **headers, CALL_HEADER: header}
        options["ignore_result"] = request.ignore_result
        for name in ("expires", "redelivered"):
            options.pop(name, None)
        self.task.app.send_task(
            self.task.name,
            request.args,
            request.kwargs,
            task_type=self.task,
            add_to_parent=False,
            **options | extra,
        )

    def update_requests(self, **fields: Any) -> None:
        """Celery's tracer may hold an earlier copy of the request than the body's."""
        for request in self.task.request_stack.stack:
            if request.id == self.id:
                request.update(fields)

    def _options(self) -> dict[str, Any]:
        request = self.request
        options = dict(self.task.signature_from_request(request).options)
        content_type = (request.properties or {}).get(ARRIVAL, (None,))[0]
        options["serializer"] = registry.type_to_name.get(content_type, self.task.serializer)
        options["compression"] = request.get("compression")
        return options

    def _redelivered(self) -> bool:
        return bool((self.request.delivery_info or {}).get("redelivered"))

    def _derive_message(self) -> str:
        """For a message from `send_task`. kombu's own transports tag each publish."""
        request = self.request
        if tag := (request.properties or {}).get("delivery_tag"):
            return digest(encode(f"{request.id} {tag}"))
        self.unmarked = not self._redelivered()
        return digest(encode(f"{request.id} {request.retries} {request.eta}"))
