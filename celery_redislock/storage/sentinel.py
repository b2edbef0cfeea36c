"""Asking Sentinels for the primary.

redis-py's own discovery shares sockets between threads, and waits as long as its user let it.
"""

from collections.abc import Sequence
from typing import Any

import redis
from hiredis import ReplyError
from redis.sentinel import SentinelConnectionPool

from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import decode, quoted
from .dial import Dial
from .failover import SHORT_TIMEOUT
from .server import Server

NO_MASTER_NAME = (
    "Sentinel needs the primary's name: add ?master_name=NAME to the URL, "
    "or master_name to the transport options."
)


class Sentinels:
    independent = False

    def __init__(
        self,
        name: str | None,
        sentinels: Sequence[Server],
        dial: Dial,
        min_others: int = 0,
        forced_host: str | None = None,
    ) -> None:
        if not name:
            raise LockConfigError(NO_MASTER_NAME)
        places = ", ".join(sentinel.address.removesuffix("/0") for sentinel in sentinels)
        self.address = f"{quoted(name)} (Sentinel at {places})"
        self._name: str = name
        self._sentinels = sentinels
        self._dial = dial
        self._min_others = min_others
        self._forced_host = forced_host
        self._primaries: dict[tuple[str, int], Server] = {}

    @classmethod
    def of(cls, pool: SentinelConnectionPool) -> "Sentinels":
        if not pool.is_master:
            raise LockConfigError("Locks need the primary: use master_for, not slave_for.")
        manager = pool.sentinel_manager
        has_tls = issubclass(pool.connection_class, redis.SSLConnection)
        return cls(
            pool.service_name,
            [Dial.of(client.connection_pool).server() for client in manager.sentinels],
            Dial(redis.SSLConnection if has_tls else redis.Connection, Dial.of(pool).settings),
            int(manager.min_other_sentinels or 0),
            getattr(manager, "_force_master_ip", None),
        )

    def find(self, current: Server | None, failed: bool, timeout: float) -> Server:
        rounds = [min(timeout, SHORT_TIMEOUT)]
        if current is None or failed:
            rounds.append(timeout / len(self._sentinels))
        for patience in rounds:
            problems, doubted = [], None
            for sentinel in self._sentinels:
                try:
                    primary, is_down = self._ask(sentinel, patience)
                except LockUnavailable as error:
                    problems.append(str(error))
                    continue
                if not is_down:
                    others = [other for other in self._sentinels if other is not sentinel]
                    self._sentinels = [sentinel, *others]
                    return primary
                doubted = doubted or primary
            if doubted is not None:
                return doubted
        raise LockUnavailable(f"No primary found for {quoted(self._name)}: {'; '.join(problems)}")

    def known(self) -> Sequence[Server]:
        return list(self._primaries.values())

    def clone(self) -> "Sentinels":
        sentinels = [sentinel.clone() for sentinel in self._sentinels]
        clone = Sentinels(self._name, sentinels, self._dial, self._min_others, self._forced_host)
        clone._primaries = {at: server.clone() for at, server in self._primaries.copy().items()}
        return clone

    def close(self) -> None:
        for server in (*self._sentinels, *self.known()):
            server.close()

    def _ask(self, sentinel: Server, timeout: float) -> tuple[Server, bool]:
        """The primary, and whether this Sentinel takes it to be down."""
        # The second names a promoted replica at once; the first only when the failover has ended.
        questions = [(b"SENTINEL", q, self._name) for q in (b"MASTER", b"GET-MASTER-ADDR-BY-NAME")]
        fields, place = sentinel.pipeline(questions, timeout)
        for reply in (fields, place):
            if isinstance(reply, ReplyError):
                raise LockUnavailable(f"the Sentinel at {sentinel.address} said {reply}")
        state: dict[bytes, Any] = dict(zip(fields[::2], fields[1::2], strict=True))
        if int(state[b"num-other-sentinels"]) < self._min_others:
            raise LockUnavailable(
                f"the Sentinel at {sentinel.address} knows fewer than min_other_sentinels"
            )
        host, port = self._forced_host or decode(place[0]), int(place[1])
        if (host, port) not in self._primaries:
            self._primaries.setdefault((host, port), self._dial.but(host=host, port=port).server())
        is_down = b"_down" in state[b"flags"] and place == [state[b"ip"], state[b"port"]]
        return self._primaries[host, port], is_down
