"""Celery's own publish, given options that spare it work. The message is the same.

That saves about as much time as a claim takes.
"""

from collections.abc import Callable, Iterable
from typing import Any

from celery import Task
from celery.app.amqp import AMQP
from kombu import Exchange, Producer

#: Celery's own `apply_async`.
Send = Callable[..., Any]

_SCALARS = frozenset({str, int, float, bool, type(None)})


def publishes_as_celery_does(task: Any) -> bool:
    """If not, leave it all to the app, which may hide arguments or keep a producer for later."""
    app = task.app
    overrides = [base for base in type(task).__mro__ if "apply_async" in vars(base)]
    return (
        overrides[1:] == [Task]  # The first is ours.
        and type(app.amqp) is AMQP
        # It is for Celery's pool of producers, and would not count a connection that we borrow.
        and app.conf.get("broker_pool_acquire_timeout") is None
    )


def send_quickly(app: Any, send: Send, args: Any, kwargs: Any, options: dict[str, Any]) -> Any:
    with BorrowingProducer(app) as producer:
        options = {**_reprs(app.amqp, args or (), kwargs or {}), **options, "producer": producer}
        return send(args, kwargs, **options)


class _DefaultExchange(Exchange):  # type: ignore[misc]
    """It is never declared, so it needs no copy for each channel."""

    def bind(self, channel: Any) -> "_DefaultExchange":
        return self


_DEFAULT_EXCHANGE = _DefaultExchange("")


class BorrowingProducer(Producer):  # type: ignore[misc]
    """On one of the app's connections, which goes back at the end of a `with` block."""

    def __init__(self, app: Any) -> None:
        connection = app.producer_pool.connections.acquire(block=True)
        super().__init__(connection, _DEFAULT_EXCHANGE, auto_declare=False)

    def publish(self, body: Any, argsrepr: Any = None, kwargsrepr: Any = None, **how: Any) -> Any:
        """The reprs are in the headers. Celery would also send them as properties."""
        return super().publish(body, **how)

    def maybe_declare(self, entity: Any, *args: Any, **kwargs: Any) -> None:
        """kombu makes this check too, but only after copying the queue. A reconnect clears it."""
        is_open = self.channel.connection is not None
        if not (is_open and hash(entity) in self.connection.declared_entities):
            super().maybe_declare(entity, *args, **kwargs)

    def release(self) -> None:
        self.connection.release()


def _reprs(amqp: Any, args: Any, kwargs: Any) -> dict[str, str | None]:
    """The arguments for logs, where `repr` gives the text of Celery's much slower `saferepr`."""
    if type(args) not in (tuple, list) or type(kwargs) is not dict:
        return {}
    return {
        "argsrepr": _short_repr(args, args, amqp.argsrepr_maxsize or 0),
        "kwargsrepr": _short_repr(kwargs, kwargs.values(), amqp.kwargsrepr_maxsize or 0),
    }


def _short_repr(container: object, values: Iterable[Any], room: int) -> str | None:
    left = room
    for value in values:
        left -= len(value) + 1 if type(value) is str else 1
        if left < 0 or type(value) not in _SCALARS:
            return None
    text = repr(container)
    return None if len(text) > room or "\\" in text or '"' in text else text
