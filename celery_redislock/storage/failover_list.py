"""Finding the primary in a broker's failover list."""

from collections.abc import Sequence

from ..values.errors import LockUnavailable
from .failover import SHORT_TIMEOUT
from .server import DEFAULT_TIMEOUT, Server


class FirstPrimary:
    """Every process takes the first primary in the list, so that all agree."""

    independent = True

    def __init__(self, servers: Sequence[Server]) -> None:
        self.address = ";".join(server.address for server in servers)
        self._servers = servers

    def find(self, current: Server | None, failed: bool, timeout: float) -> Server:
        problems = []
        passed_over = current is not None and not failed
        for server in self._servers:
            if server is current and not failed:
                return server
            try:
                # Whatever the caller's hurry, a server that is merely slow must not be left.
                patience = SHORT_TIMEOUT if passed_over else DEFAULT_TIMEOUT
                if b"master" in server.command(b"", (b"HELLO", 2), patience):
                    return server
                problems.append(f"Redis at {server.address} is a replica")
            except LockUnavailable as error:
                problems.append(str(error))
        raise LockUnavailable("; ".join(problems))

    def known(self) -> Sequence[Server]:
        return self._servers

    def clone(self) -> "FirstPrimary":
        return FirstPrimary([server.clone() for server in self._servers])

    def close(self) -> None:
        for server in self._servers:
            server.close()
