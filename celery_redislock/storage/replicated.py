"""A store that grants a lock only once enough replicas have it."""

from contextlib import suppress

from hiredis import ReplyError

from ..values.errors import LockUnavailable
from .layout import Layout
from .link import Link
from .records import Answer, Bid
from .server import DEFAULT_TIMEOUT
from .store import RENEW, RENEWED, RedisStore, renewal

_LONGEST_WAIT_MS = 1000


class ReplicatedStore(RedisStore):
    def __init__(self, link: Link, layout: Layout, min_replicas: int) -> None:
        super().__init__(link, layout)
        self._min_replicas = min_replicas

    def acquire(self, bid: Bid) -> int | Answer:
        reply = super().acquire(bid)
        if isinstance(reply, int) or reply.status == "granted":
            try:
                self._await_replicas(bid)
            except LockUnavailable:
                # A waiter bids again as the same owner, and a late release would end that grant.
                if not bid.channel:
                    with suppress(LockUnavailable):
                        self.release(bid)
                raise
        return reply

    def clone(self) -> "ReplicatedStore":
        return ReplicatedStore(self.link.clone(), self.layout, self._min_replicas)

    def _await_replicas(self, bid: Bid) -> None:
        server, needed = self.link.server_of(bid.keys[0]), self._min_replicas
        wait = max(min(int(bid.ttl) // 3, _LONGEST_WAIT_MS), 1)
        # WAIT covers what its own connection has written, so a renewal goes first.
        commands = [RENEW.command(*renewal(bid), load=True), (b"WAIT", needed, wait)]
        renewed, confirmed = server.pipeline(commands, DEFAULT_TIMEOUT + wait / 1000)
        for reply in (renewed, confirmed):
            if type(reply) is ReplyError:
                raise server.refusal(reply)
        if renewed != RENEWED:
            raise LockUnavailable(f"Redis at {server.address} lost the lock as it granted it.")
        if confirmed < needed:
            raise LockUnavailable(
                f"Only {confirmed} replicas of Redis at {server.address} confirmed the lock "
                f"within {wait} ms, and min_replicas is {needed}."
            )
