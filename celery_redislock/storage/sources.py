"""From a URL, a client, a callable or a list of these to a store."""

from typing import Any

import redis
from redis.exceptions import RedisClusterException
from redis.sentinel import SentinelConnectionPool

from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import quoted
from .cluster import ClusterLink
from .dial import Dial
from .failover import FailoverLink
from .late import LateLink
from .layout import Layout
from .link import Link
from .quorum import QuorumStore
from .replicated import ReplicatedStore
from .sentinel import Sentinels
from .server import Server
from .slots import SlotMap
from .store import RedisStore, Store
from .urls import link_to, quorum_members, scheme_of


def open_store(source: Any, prefix: str, min_replicas: int = 0) -> Store:
    """Opens no connection."""
    layout, members = Layout(prefix), _members(source)
    if len(members) > 1:
        if min_replicas:
            raise LockConfigError(
                "A quorum's servers are independent and need no replicas. Remove min_replicas."
            )
        return QuorumStore(_independent_servers(members), layout)
    link = open_link(source, prefix)
    return ReplicatedStore(link, layout, min_replicas) if min_replicas else RedisStore(link, layout)


def is_quorum(source: Any) -> bool:
    return len(_members(source)) > 1


def open_link(source: Any, prefix: str = "") -> Link:
    members = _members(source)
    if len(members) != 1:
        raise LockConfigError(f"Give one Redis here, not a list of {len(members)}.")

    def open_now() -> Link:
        link = _link_of(members[0])
        if isinstance(link, ClusterLink) and "{" in prefix and "}" not in prefix.partition("{")[2]:
            raise LockConfigError(
                f"On a cluster, the prefix {quoted(prefix)} must close the {{ that it opens."
            )
        return link

    try:
        return open_now()
    except LockUnavailable:
        return LateLink(open_now)


def with_app_options(source: Any, app: Any) -> Any:
    """A `sentinel://` URL in an app's settings also reads the broker's transport options."""
    if isinstance(source, str) and scheme_of(source) == "sentinel":
        return link_to(source, app.conf.broker_transport_options)
    return source


def _members(source: Any) -> list[Any]:
    if isinstance(source, str):
        return quorum_members(source)
    return list(source) if isinstance(source, list | tuple) else [source]


def _independent_servers(members: list[Any]) -> list[Server]:
    servers: dict[str, Server] = {}
    for link in map(_link_of, members):
        if not isinstance(link, Server) or link.address.startswith("memory:"):
            raise LockConfigError(
                "A quorum is a list of single Redis servers: no Sentinel, cluster or memory://."
            )
        place = link.address.rpartition("/")[0]
        if servers.setdefault(place, link) is not link:
            raise LockConfigError(f"A quorum needs independent servers, but lists {place} twice.")
    return list(servers.values())


def _link_of(source: Any) -> Link:
    if callable(source):
        try:
            source = source()
        except (redis.ConnectionError, redis.TimeoutError, RedisClusterException) as error:
            raise LockUnavailable(f"The Redis client could not be made: {error}") from error
    if isinstance(source, str):
        return link_to(source)
    if isinstance(source, FailoverLink):  # Made from an app's settings.
        return source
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


def _cluster_of(client: Any) -> ClusterLink:
    nodes = client.get_nodes()
    dial = Dial.of(client.get_redis_connection(nodes[0]).connection_pool)
    seeds = [(node.host, int(node.port)) for node in nodes]
    dial = dial.but(redis_connect_func=client.user_on_connect_func)
    return ClusterLink(SlotMap(dial, seeds, client.nodes_manager.address_remap))
