"""How to open a connection to one server: redis-py's connection class and its settings."""

from dataclasses import dataclass, replace
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from .server import Server

# These tie a connection to the pool, cache or cluster client that it was configured for.
_POOL_BOUND = ("connection_pool", "cache", "maint", "oss_cluster", "orig_", "himport")


@dataclass(frozen=True, repr=False)
class Dial:
    kind: Any
    settings: dict[str, Any]

    @classmethod
    def of(cls, pool: redis.ConnectionPool) -> "Dial":
        given = pool.connection_kwargs.items()
        settings = {name: value for name, value in given if not name.startswith(_POOL_BOUND)}
        return cls(pool.connection_class, settings)

    @property
    def place(self) -> str:
        get = self.settings.get
        return str(get("path") or f"{get('host', 'localhost')}:{get('port', 6379)}")

    def but(self, **settings: Any) -> "Dial":
        return replace(self, settings=self.settings | settings)

    def server(self) -> Server:
        return Server(f"{self.place}/{self.settings.get('db', 0)}", lambda: self.connect)

    def unconnected(self, timeout: float) -> Any:
        ours = {
            # RESP2 has no push messages, which could be taken for replies.
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "health_check_interval": 0,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
        }
        return self.kind(**self.settings | ours)

    def connect(self, timeout: float) -> Any:
        connection = self.unconnected(timeout)
        connection.connect()
        return connection
