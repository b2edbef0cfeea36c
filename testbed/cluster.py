"""A Redis Cluster of three masters."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from testbed.redis_server import RedisServer
from testbed.resource import HOST, Resource
from testbed.waiting import wait_until

MASTERS = 3


class ClusterNode(RedisServer):
    def _role_config(self) -> list[str]:
        self.bus_port = self._reserve_port()
        return [
            *super()._role_config(),
            "cluster-enabled yes",
            f"cluster-port {self.bus_port}",
            "cluster-node-timeout 4000",  # Nodes hear from each other within half of it.
        ]

    def cluster(self, *arguments: str | int) -> Any:
        return self.client.execute_command("CLUSTER", *arguments)

    @property
    def id(self) -> str:
        return str(self.cluster("MYID").decode())

    def port_serving(self, slot: int) -> int | None:
        ranges = self.cluster("SLOTS")
        return next((master[1] for low, high, master, *_ in ranges if low <= slot <= high), None)


class Cluster(Resource):
    """`replicas` is per master. `url` is in the form that `redislock_url` takes."""

    def __init__(
        self, *, replicas: int = 0, password: str | None = None, binary: str | None = None
    ) -> None:
        count = MASTERS * (1 + replicas)
        self.nodes = [ClusterNode(password=password, binary=binary) for _ in range(count)]

    def _open(self) -> None:
        for epoch, node in enumerate(self.nodes, start=1):
            self._cleanup.enter_context(node).cluster("SET-CONFIG-EPOCH", epoch)
        for index, master in enumerate(self.nodes[:MASTERS]):
            low, high = (REDIS_CLUSTER_HASH_SLOTS * i // MASTERS for i in (index, index + 1))
            master.cluster("ADDSLOTSRANGE", low, high - 1)
        for node, other in combinations(self.nodes, 2):
            node.cluster("MEET", HOST, other.port, other.bus_port)
        self._wait_healthy()
        pairs = [(node, self.nodes[i % MASTERS]) for i, node in enumerate(self.nodes)][MASTERS:]
        for replica, master in pairs:
            replica.cluster("REPLICATE", master.id)
        for replica, master in pairs:
            replica.wait_in_sync(master)
        wait_until(
            lambda: all(n.cluster("NODES").count(b"slave") == len(pairs) for n in self.nodes),
            message="every node to know the replicas",
        )
        for node in self.nodes:  # From here on, no node is given up for being slow.
            node.client.config_set("cluster-node-timeout", 120_000)

    def _wait_healthy(self) -> None:
        wait_until(
            lambda: all(b"cluster_state:ok" in node.cluster("INFO") for node in self._live),
            message="the cluster to serve every slot",
        )

    def _wait_served(self, slot: int, master: ClusterNode) -> None:
        wait_until(
            lambda: all(node.port_serving(slot) == master.port for node in self._live),
            timeout=60,
            message=f"every node to know that slot {slot} has moved",
        )
        self._wait_healthy()

    @property
    def _live(self) -> list[ClusterNode]:
        return [node for node in self.nodes if node.running]

    @property
    def url(self) -> str:
        return self._live[0].url.replace("redis://", "redis+cluster://").removesuffix("/0")

    @property
    def masters(self) -> list[ClusterNode]:
        return [node for node in self._live if node.replication["role"] == "master"]

    def master_of(self, key: str) -> ClusterNode:
        port = self._live[0].port_serving(key_slot(key.encode()))
        return next(node for node in self.nodes if node.port == port)

    @contextmanager
    def migrating(self, key: str) -> Iterator[ClusterNode]:
        """Move the slot of `key` to another master, which is yielded.

        Inside the block its keys have moved and the slot has not, so clients are told to ASK.
        """
        slot, source = key_slot(key.encode()), self.master_of(key)
        target = next(node for node in self.masters if node is not source)
        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        while keys := source.cluster("GETKEYSINSLOT", slot, 1000):
            source.client.migrate(HOST, target.port, keys, 0, 5000, auth=target.password)
        yield target
        for node in (target, source):
            node.cluster("SETSLOT", slot, "NODE", target.id)
        self._wait_served(slot, target)

    def migrate(self, key: str) -> ClusterNode:
        """Move the slot of `key` to another master, and return that."""
        with self.migrating(key) as target:
            return target

    def failover(self, key: str, *, crash: bool = True) -> ClusterNode:
        """Promote a replica of the master of `key`, without waiting for a vote, and return it."""
        old = self.master_of(key)
        heirs = [node for node in self._live if node.replication.get("master_port") == old.port]
        if not heirs:
            raise RuntimeError(f"the master of {key!r} has no replica: use Cluster(replicas=1)")
        if crash:
            old.stop()
            heirs[0].cluster("FAILOVER", "TAKEOVER")
        else:
            heirs[0].cluster("FAILOVER")
        self._wait_served(key_slot(key.encode()), heirs[0])
        return heirs[0]
