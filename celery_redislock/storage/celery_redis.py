"""The Redis that a Celery app already uses, with all of its connection settings."""

from typing import Any

from redis.sentinel import SentinelConnectionPool

from ..values.errors import LockConfigError
from .dial import Dial
from .failover import FailoverLink
from .failover_list import FirstPrimary
from .sentinel import NO_MASTER_NAME


def broker_source(app: Any) -> tuple[Any, str] | None:
    """The app's broker and its `global_keyprefix`, if it is Redis."""
    first = app.connection_for_write()
    if first.transport.driver_type != "redis":
        return None
    prefix = first.transport_options.get("global_keyprefix", "")
    pool = _broker_pool(first)
    if isinstance(pool, SentinelConnectionPool) or len(first.alt) < 2:
        return pool, prefix
    listed = [app.connection_for_write(url) for url in first.alt]
    pools = [_broker_pool(each) for each in listed if each.transport.driver_type == "redis"]
    return FailoverLink(FirstPrimary([Dial.of(pool).server() for pool in pools])), prefix


def backend_source(app: Any) -> tuple[Any, str] | None:
    """The app's result backend and its `global_keyprefix`, if it is Redis."""
    from celery.backends.redis import RedisBackend

    if not isinstance(app.backend, RedisBackend):
        return None
    options = app.conf.result_backend_transport_options or {}
    return app.backend.client, options.get("global_keyprefix") or ""


def _broker_pool(connection: Any) -> Any:
    # A real channel pings the broker, with no timeout, before it tells how to reach it.
    transport = connection.transport
    channel = object.__new__(transport.Channel)
    channel.connection = transport
    for option, value in connection.transport_options.items():
        if option in channel.from_transport_options:
            setattr(channel, option, value)
    if "master_name" in channel.from_transport_options and not hasattr(channel, "master_name"):
        raise LockConfigError(NO_MASTER_NAME)
    return channel._get_pool()
