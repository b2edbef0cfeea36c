"""A parked call: the whole message, ready to publish without being deserialized."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from time import time
from typing import Any

from kombu import compression, serialization
from kombu.utils import json
from kombu.utils.encoding import ensure_bytes

from .headers import CALL_HEADER

FORMAT_VERSION = 1

# How to publish, not what.
_HOW = ("declare", "retry", "retry_policy")
# Without "expiration", a worker sees an expired call and ends it.
_NOT_KEPT = (*_HOW, "timeout", "confirm_timeout", "expiration")


@dataclass(slots=True)
class Envelope:
    #: For kombu's `Producer.publish`: route, headers, content type and properties.
    options: dict[str, Any]
    payload: bytes

    @classmethod
    def capture(cls, body: Any, publish_options: dict[str, Any]) -> "Envelope":
        options = {
            name: value
            for name, value in publish_options.items()
            if value is not None and name not in _NOT_KEPT
        }
        content_type, encoding, payload = serialization.dumps(body, options.pop("serializer", None))
        payload = ensure_bytes(payload)
        if method := options.pop("compression", None):
            payload, compressed_as = compression.compress(payload, method)
            options["headers"] = options["headers"] | {"compression": compressed_as}
        if "exchange" in options:
            options["exchange"] = getattr(options["exchange"], "name", options["exchange"])
        return cls(options | {"content_type": content_type, "content_encoding": encoding}, payload)

    def dumps(self) -> bytes:
        head: str = json.dumps({"v": FORMAT_VERSION, "options": self.options})
        return b"\n".join((head.encode(), self.payload))

    @classmethod
    def loads(cls, data: bytes) -> "Envelope":
        head, _, payload = data.partition(b"\n")
        return cls(json.loads(head)["options"], payload)

    @property
    def headers(self) -> dict[str, Any]:
        headers: dict[str, Any] = self.options["headers"]
        return headers

    def delay(self) -> float:
        """Seconds until its `eta`."""
        eta = self.headers["eta"]
        return max(datetime.fromisoformat(eta).timestamp() - time(), 0.0) if eta else 0.0

    def address(self, ticket: dict[str, Any], delay: float) -> None:
        """Under "latest", the newest call's message goes out under the first one's id."""
        headers, task_id = self.headers, ticket["id"]
        if headers["root_id"] == headers["id"]:
            headers["root_id"] = task_id
        headers["id"] = self.options["correlation_id"] = task_id
        headers[CALL_HEADER] |= {"id": task_id, "message": ticket["message"], "ticket": True}
        if ticket["kind"] == "latest":
            headers[CALL_HEADER]["sent"] = ticket["sent"]
        start = datetime.now(timezone.utc) + timedelta(seconds=delay)
        headers["eta"] = start.isoformat() if delay > 0 else None

    def is_accepted_by(self, app: Any) -> bool:
        accepted = serialization.prepare_accept_content(app.conf.accept_content)
        return accepted is None or self.options["content_type"] in accepted

    def open(self, app: Any) -> tuple[Any, Any, Any]:
        """The arguments, keyword arguments and canvas, if the app accepts their format."""
        payload = self.payload
        if method := self.headers.get("compression"):
            payload = compression.decompress(payload, method)
        args, kwargs, canvas = serialization.loads(
            payload,
            self.options["content_type"],
            self.options["content_encoding"],
            accept=serialization.prepare_accept_content(app.conf.accept_content),
        )
        return args, kwargs, canvas

    def publish(self, producer: Any, **how: Any) -> None:
        producer.publish(self.payload, **self.options, **how)


Divert = Callable[[Envelope, dict[str, Any]], bool]


class DivertingProducer:
    """Stands in for a producer, so that Celery builds and routes a message that we then park."""

    def __init__(self, producer: Any, divert: Divert, declare: bool = True) -> None:
        """`divert` gets the message and how to publish it. It returns whether the id lives on."""
        self._producer = producer
        self._divert = divert
        self._declare = declare
        self._id_lives: bool | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: Any, **options: Any) -> None:
        if self._id_lives is None:
            # Whoever publishes it later may not know the queue's arguments.
            for entity in (self._declare and options.get("declare")) or ():
                self._producer.maybe_declare(
                    entity, options.get("retry", False), **(options.get("retry_policy") or {})
                )
            how = {name: options[name] for name in _HOW if name in options}
            self._id_lives = self._divert(Envelope.capture(body, options), how)
        elif self._id_lives:  # The task-sent event.
            self._producer.publish(body, **options)
