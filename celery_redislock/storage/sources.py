"""From a URL, a client or Celery's own settings to a store."""

from dataclasses import dataclass
from typing import Any

import redis
from redis.exceptions import RedisClusterException
from redis.sentinel import SentinelConnectionPool

from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import quoted
from .cluster import ClusterLink
from .dial import Dial
from .failover import FailoverLink, FirstPrimary
from .layout import Layout
from .link import Link
from .quorum import QuorumStore
from .replicated import ReplicatedStore
from .sentinel import NO_MASTER_NAME, Sentinels
from .server import Server
from .store import RedisStore, Store
from .urls import link_to, quorum_members, scheme_of


@dataclass(frozen=True, repr=False)
class _Alternatives:
    """A broker's failover list."""

    pools: list[redis.ConnectionPool]


@dataclass(frozen=True, repr=False)
class _SentinelUrl:
    url: str
    transport_options: dict[str, Any]


def open_store(source: Any, prefix: str, min_replicas: int = 0) -> Store:
    """Opens no connection."""
    layout, members = Layout(prefix), _members(source)
    if len(members) > 1:
        if min_replicas:
            raise LockConfigError(
                "A quorum's servers are independent and need no replicas. Remove min_replicas."
            )
        return QuorumStore(_independent_servers(members), layout)
    link = open_link(source)
    if isinstance(link, ClusterLink) and "{" in prefix and "}" not in prefix.partition("{")[2]:
        raise LockConfigError(
            f"On a cluster, the prefix {quoted(prefix)} must close the {{ that it opens."
        )
    return ReplicatedStore(link, layout, min_replicas) if min_replicas else RedisStore(link, layout)


def is_quorum(source: Any) -> bool:
    return len(_members(source)) > 1


def open_link(source: Any) -> Link:
    members = _members(source)
    if len(members) != 1:
        raise LockConfigError(f"Give one Redis here, not a list of {len(members)}.")
    source = members[0]
    if callable(source):
        try:
            source = source()
        except (redis.ConnectionError, redis.TimeoutError, RedisClusterException) as error:
            raise LockUnavailable(f"The Redis client could not be made: {error}") from error
    if isinstance(source, str):
        return link_to(source)
    if isinstance(source, _SentinelUrl):
        return link_to(source.url, source.transport_options)
    if isinstance(source, _Alternatives):
        return FailoverLink(FirstPrimary([Dial.of(pool).server() for pool in source.pools]))
    if isinstance(source, redis.RedisCluster):
        return _cluster_of(source)
    pool = getattr(source, "connection_pool", source)
    if isinstance(pool, SentinelConnectionPool):
        return FailoverLink(Sentinels.of(pool))
    if isinstance(pool, redis.ConnectionPool):
        return Dial.of(pool).server()
    if isinstance(source, redis.Sentinel):
        raise LockConfigError('Give sentinel.master_for("NAME"), not the Sentinel itself.')
    kind = type(source)
    raise LockConfigError(
        f"A {kind.__module__}.{kind.__name__} is not a Redis URL or a blocking redis-py client."
    )


def with_app_options(source: Any, app: Any) -> Any:
    """A `sentinel://` URL in an app's settings also reads the broker's transport options."""
    if isinstance(source, str) and scheme_of(source) == "sentinel":
        return _SentinelUrl(source, app.conf.broker_transport_options or {})
    return source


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
    return _Alternatives(pools), prefix


def backend_source(app: Any) -> tuple[Any, str] | None:
    """The app's result backend and its `global_keyprefix`, if it is Redis."""
    from celery.backends.redis import RedisBackend

    if not isinstance(app.backend, RedisBackend):
        return None
    options = app.conf.result_backend_transport_options or {}
    return app.backend.client, options.get("global_keyprefix") or ""


def _members(source: Any) -> list[Any]:
    if isinstance(source, str):
        return quorum_members(source)
    return list(source) if isinstance(source, list | tuple) else [source]


def _independent_servers(members: list[Any]) -> list[Server]:
    servers: dict[str, Server] = {}
    for link in map(open_link, members):
        if not isinstance(link, Server) or link.address.startswith("memory:"):
            raise LockConfigError(
                "A quorum is a list of single Redis servers: no Sentinel, cluster or memory://."
            )
        place = link.address.rpartition("/")[0]
        if servers.setdefault(place, link) is not link:
            raise LockConfigError(f"A quorum needs independent servers, but lists {place} twice.")
    return list(servers.values())


def _cluster_of(client: Any) -> ClusterLink:
    nodes = client.get_nodes()
    dial = Dial.of(client.get_redis_connection(nodes[0]).connection_pool)
    seeds = [(node.host, int(node.port)) for node in nodes]
    dial = dial.but(redis_connect_func=client.user_on_connect_func)
    return ClusterLink(dial, seeds, client.nodes_manager.address_remap)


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
