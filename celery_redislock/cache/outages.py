"""Keeps readers from waiting, one after another, for a server that has stopped answering."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from ..process import logger
from ..storage.cluster import ClusterLink
from ..storage.late import LateLink
from ..storage.link import Link
from ..values.errors import LockUnavailable

#: After a server has kept a reader waiting in vain, readers do not ask it for `_COOL_OFF` seconds.
_IN_VAIN = 1.0
_COOL_OFF = 3.0
_WARN_EVERY = 30.0


class Outages:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._node_of = link.server_of if isinstance(link, ClusterLink | LateLink) else None
        self._ask_again_at: dict[Link, float] = {}
        self._warn_again_at = 0.0

    def ask(self, key: bytes, request: Callable[..., Any], *args: Any) -> Any:
        """Makes a request about `key`, unless the server that has the key is being left alone."""
        try:
            server = self._link
            if self._node_of is not None:
                server = self._ask(server, self._node_of, (key,))
            return self._ask(server, request, args)
        except LockUnavailable as error:
            if (now := monotonic()) >= self._warn_again_at:
                self._warn_again_at = now + _WARN_EVERY
                logger.warning("Each process loads its cached values for itself. %s", error)
            raise

    def _ask(self, server: Link, request: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        started, resting = monotonic(), self._ask_again_at
        if ask_again_at := resting.get(server):
            if started < ask_again_at:
                raise LockUnavailable(f"Redis at {server.address} has just failed to answer.")
            resting[server] = started + _COOL_OFF  # One reader finds out for all.
        try:
            reply = request(*args)
        except LockUnavailable:
            now = monotonic()
            resting[server] = now + _COOL_OFF if now - started > _IN_VAIN else 0.0
            raise
        if ask_again_at:
            resting[server] = 0.0
        return reply
