"""A master and its replicas, watched by Sentinels."""

from testbed.redis_server import RedisServer
from testbed.resource import HOST, Resource
from testbed.waiting import wait_until

#: Milliseconds of silence after which a master is down. A busy machine never takes this long.
_PATIENCE = 120_000


class SentinelServer(RedisServer):
    def _role_config(self) -> list[str]:
        self.command.append("--sentinel")
        return []


class SentinelSet(Resource):
    """`url` and `transport_options` are in the form that Celery takes.

    The master changes only in `failover()`, however slow it is.
    """

    master_name = "testbed"

    def __init__(
        self,
        *,
        replicas: int = 1,
        sentinels: int = 1,
        password: str | None = None,
        binary: str | None = None,
    ) -> None:
        self.servers = [RedisServer(password=password, binary=binary) for _ in range(1 + replicas)]
        self._sentinel_count = sentinels
        self._password = password
        self._binary = binary

    def _open(self) -> None:
        master, *replicas = map(self._cleanup.enter_context, self.servers)
        for replica in replicas:
            replica.follow(master)
        name = self.master_name
        config = [
            f"sentinel monitor {name} {HOST} {master.port} 1",
            f"sentinel down-after-milliseconds {name} {_PATIENCE}",
        ]
        if self._password:
            config.append(f'sentinel auth-pass {name} "{self._password}"')
        self.sentinels = [
            self._cleanup.enter_context(SentinelServer(*config, binary=self._binary))
            for _ in range(self._sentinel_count)
        ]
        for sentinel in self.sentinels:
            self._wait_informed(sentinel)

    def _wait_informed(self, sentinel: RedisServer) -> None:
        def informed() -> bool:
            others = sentinel.client.sentinel_master(self.master_name)["num-other-sentinels"]
            replicas = sentinel.client.sentinel_slaves(self.master_name)
            linked = sum(replica["master-link-status"] == "ok" for replica in replicas)
            return (others + 1, linked + 1) == (len(self.sentinels), len(self.servers))

        wait_until(informed, message="a Sentinel to discover the replicas and its peers")

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [(HOST, sentinel.port) for sentinel in self.sentinels]

    @property
    def url(self) -> str:
        urls = (self.servers[0].url_for(port=port) for _, port in self.addresses)
        return ";".join(url.replace("redis://", "sentinel://") for url in urls)

    @property
    def transport_options(self) -> dict[str, str]:
        return {"master_name": self.master_name}

    @property
    def master(self) -> RedisServer:
        return self._master_according_to(self.sentinels[0])

    @property
    def replicas(self) -> list[RedisServer]:
        master = self.master
        return [server for server in self.servers if server is not master and server.running]

    def _master_according_to(self, sentinel: RedisServer) -> RedisServer:
        _, port = sentinel.client.sentinel_get_master_addr_by_name(self.master_name)
        return next(server for server in self.servers if server.port == int(port))

    def failover(self, *, crash: bool = True) -> RedisServer:
        """Have a replica promoted, and return it.

        Without `crash` the old master lives on, and takes writes until Sentinel demotes it some
        seconds later. `old.follow(new)` does that at once.
        """
        old = self.master
        if crash:
            old.stop()
            self._set_patience(1000)
        else:
            self.sentinels[0].client.execute_command("SENTINEL", "FAILOVER", self.master_name)
        wait_until(
            lambda: old not in map(self._master_according_to, self.sentinels),
            timeout=60,
            message="the Sentinels to name a new master",
        )
        self._set_patience(_PATIENCE)
        return self.master

    def _set_patience(self, milliseconds: int) -> None:
        # One Sentinel alone stands for election, so that no vote is split.
        leader = self.sentinels[0].client
        leader.sentinel_set(self.master_name, "down-after-milliseconds", milliseconds)
