"""From a URL, a client or Celery's own settings to a store."""

from collections.abc import Callable
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ..values.errors import LockConfigError
from .layout import Layout
from .link import Link
from .server import Server
from .store import RedisStore, Store
from .wire import Connector


def open_store(source: Any, prefix: str, min_replicas: int = 0) -> Store:
    """Opens no connection."""
    return RedisStore(open_link(source), Layout(prefix))


def is_quorum(source: Any) -> bool:
    return isinstance(source, list | tuple) and len(source) > 1


def open_link(source: Any) -> Link:
    if isinstance(source, str):
        try:
            source = redis.ConnectionPool.from_url(source.strip())
        except ValueError as problem:
            raise LockConfigError(f"The Redis URL is not valid: {problem}") from None
    elif callable(source) and not isinstance(source, redis.Redis):
        source = source()
    pool = getattr(source, "connection_pool", source)
    if not isinstance(pool, redis.ConnectionPool):
        raise LockConfigError(f"A {type(source).__name__} is neither a Redis URL nor a client.")
    return Server(_address(pool.connection_kwargs), _connector(pool))


def broker_source(app: Any) -> tuple[Any, str] | None:
    """The app's broker and its `global_keyprefix`, if it is Redis."""
    transport = app.connection_for_write().transport
    if transport.driver_type != "redis":
        return None
    # A real channel pings the broker, with no timeout, before it tells how to reach it.
    channel = object.__new__(transport.Channel)
    channel.connection = transport
    for option, value in transport.client.transport_options.items():
        if option in channel.from_transport_options:
            setattr(channel, option, value)
    return channel._get_pool(), channel.global_keyprefix


def backend_source(app: Any) -> tuple[Any, str] | None:
    """The app's result backend and its `global_keyprefix`, if it is Redis."""
    from celery.backends.redis import RedisBackend

    return (app.backend.client, "") if isinstance(app.backend, RedisBackend) else None


def _address(settings: dict[str, Any]) -> str:
    place = settings.get("path") or f"{settings.get('host')}:{settings.get('port', 6379)}"
    return f"{place}/{settings.get('db', 0)}"


def _connector(pool: redis.ConnectionPool) -> Callable[[], Connector]:
    # RESP2 has no push messages, which could be taken for replies.
    settings = {
        name: value for name, value in pool.connection_kwargs.items() if "maint" not in name
    } | {"protocol": 2, "retry": Retry(NoBackoff(), 0), "health_check_interval": 0}

    def connect(timeout: float) -> Any:
        timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        connection = pool.connection_class(**settings | timeouts)
        connection.connect()
        return connection

    return lambda: connect
