"""A producer that costs less than the app's own. That wins back much of a claim's time."""

from typing import Any

from celery import Celery, Task
from celery.app.amqp import AMQP
from kombu import Exchange, Producer


def publishes_as_celery_does(task: Any) -> bool:
    """If not, the app may choose its own producer, or keep ours for later."""
    app = task.app
    overrides = [base for base in type(task).__mro__ if "apply_async" in vars(base)]
    return (
        overrides[1:] == [Task]  # The first is ours.
        and type(app).send_task is Celery.send_task
        and type(app.amqp) is AMQP
        # It is for Celery's pool of producers, and would not count a connection that we borrow.
        and app.conf.get("broker_pool_acquire_timeout") is None
    )


class _DefaultExchange(Exchange):  # type: ignore[misc]
    """It is never declared, so it needs no copy for each channel."""

    def bind(self, channel: Any) -> "_DefaultExchange":
        return self


_DEFAULT_EXCHANGE = _DefaultExchange("")


class BorrowingProducer(Producer):  # type: ignore[misc]
    """On one of the app's connections, which goes back at the end of a `with` block."""

    def __init__(self, app: Any) -> None:
        self._pool = app.producer_pool.connections
        super().__init__(None, _DEFAULT_EXCHANGE, auto_declare=False)

    @property
    def connection(self) -> Any:
        """Borrowed as late as Celery would: a router may need the pool too."""
        if self.__connection__ is None:
            self.revive(self._pool.acquire(block=True))
        return self.__connection__

    def maybe_declare(self, entity: Any, *args: Any, **kwargs: Any) -> None:
        """kombu makes this check too, but only after copying the queue. A reconnect clears it."""
        is_open = self.channel.connection is not None
        if not (is_open and hash(entity) in self.connection.declared_entities):
            super().maybe_declare(entity, *args, **kwargs)

    def release(self) -> None:
        if self.__connection__ is not None:
            self.__connection__.release()
