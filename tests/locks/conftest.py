"""The contract: every test that uses `locks` runs on each way to deploy Redis."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import pytest
import redis

from celery_redislock import Locks
from celery_redislock.storage.memory import memory_client
from testbed import Cluster, RedisServer, SentinelSet, wait_until
from tests.locks.helpers import hear_every_replica, hear_every_server


@dataclass
class Deployment:
    kind: str
    url: str
    #: Another program's way in: a client for each server that has a say.
    clients: list[Any]
    servers: list[RedisServer] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    def wait_for_key(self, key):
        """A quorum's slowest server may get a lock after it was granted."""
        wait_until(lambda: all(client.exists(key) for client in self.clients))


def deploy(kind, enter):
    if kind == "memory":
        return Deployment(kind, "memory://", [memory_client()])
    if kind == "cluster":
        cluster = enter(Cluster())
        client = enter(redis.RedisCluster("127.0.0.1", cluster.nodes[0].port))
        return Deployment(kind, cluster.url, [client], cluster.nodes)
    if kind in ("sentinel", "replicated"):
        group = enter(SentinelSet())
        url = f"{group.url}?master_name={group.master_name}"
        options = {"min_replicas": 1} if kind == "replicated" else {}
        return Deployment(kind, url, [group.master.client], [group.master], options)
    count = 3 if "quorum" in kind else 1
    servers = [enter(RedisServer(tls=kind == "tls", unix_socket=True)) for _ in range(count)]
    urls = [f"unix://{s.socket_path}" if kind == "socket" else s.url for s in servers]
    if kind == "degraded-quorum":
        servers.pop(0).freeze()
    return Deployment(kind, ",".join(urls), [server.client for server in servers], servers)


QUICK = ["server", "cluster", "quorum"]
SLOW = ["sentinel", "replicated", "degraded-quorum", "tls", "socket", "memory"]


@pytest.fixture(
    scope="package",
    params=[
        *(pytest.param(kind, marks=pytest.mark.shared_redis) for kind in QUICK),
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW),
    ],
)
def deployment(request):
    with ExitStack() as cleanup:
        yield deploy(request.param, cleanup.enter_context)


@pytest.fixture
def new_locks(deployment, label, monkeypatch):
    hear_every_replica(monkeypatch)
    if deployment.kind == "quorum":
        hear_every_server(monkeypatch)
        # A server that is slow to connect would miss the bid, and get the lock only at a renewal.
        monkeypatch.setattr("celery_redislock.storage.fanout._DIAL_COURTESY", 30)
    with ExitStack() as cleanup:

        def new():
            locks = Locks(deployment.url, prefix=label, **deployment.options)
            cleanup.callback(locks.close)
            return locks

        yield new


@pytest.fixture
def locks(new_locks):
    return new_locks()


@pytest.fixture
def rival(new_locks):
    """The same locks as another process has them: nothing is reentrant between the two."""
    return new_locks()
