"""Which node of a Redis Cluster serves which slot."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress

from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from ..values.errors import LockUnavailable
from ..values.text import decode
from .dial import Dial
from .server import Server

Place = tuple[str, int]

#: For each node but the last that is asked for the map.
_MAP_TIMEOUT = 0.5


@functools.cache
def slot_tags() -> Sequence[bytes]:
    """For each slot, `{n}:` with the smallest number n that hashes to it."""
    tags: dict[int, bytes] = {}
    numbers = itertools.count()
    while len(tags) < SLOTS:
        tag = b"%d" % next(numbers)
        tags.setdefault(key_slot(tag), tag)
    return [b"{%b}:" % tags[slot] for slot in range(SLOTS)]


class SlotMap:
    def __init__(
        self, dial: Dial, seeds: Sequence[Place], remap: Callable[[Place], Place] | None = None
    ) -> None:
        self.address = "cluster " + ",".join(f"{host}:{port}" for host, port in seeds)
        self._dial = dial
        self._seeds = seeds
        self._remap = remap
        self._nodes: dict[Place, Server] = {}
        #: Whom to ask for the map. A node that has failed goes last.
        self._informants = [self._node(seed) for seed in seeds]
        self._owners: list[Server | None] = [None] * SLOTS

    def known_owner(self, key: bytes) -> Server | None:
        return self._owners[key_slot(key)]

    def owner(self, key: bytes, timeout: float | None = None) -> Server:
        slot = key_slot(key)
        if self._owners[slot] is None:
            self._read(timeout)
        if (node := self._owners[slot]) is None:
            raise LockUnavailable(f"No node of the {self.address} serves slot {slot}.")
        return node

    def primaries(self) -> Sequence[Server]:
        self._read(None)
        return [node for node in dict.fromkeys(self._owners) if node is not None]

    def redirect(self, informant: Server, verdict: str, slot: str, place: str) -> Server:
        """The node that a MOVED or an ASK names. Only MOVED changes the map."""
        host, _, port = place.rpartition(":")
        node = self._announced(host, int(port), informant)
        if verdict == "MOVED":
            self._owners[int(slot)] = node
        return node

    def doubt(self, failed: Server, timeout: float | None) -> None:
        """Reads the map again, from another node if one answers."""
        self._ask_last(failed)
        with suppress(LockUnavailable):
            self._read(timeout)

    def clone(self) -> "SlotMap":
        clone = SlotMap(self._dial, self._seeds, self._remap)
        clone._informants = [clone._node(place) for place in list(self._nodes)]
        return clone

    def close(self) -> None:
        for node in list(self._nodes.values()):
            node.close()

    def _ask_last(self, failed: Server) -> None:
        self._informants = [*(node for node in self._informants if node is not failed), failed]

    def _read(self, timeout: float | None) -> None:
        *others, last = self._informants
        for node in others:
            try:
                return self._read_from(node, min(timeout or _MAP_TIMEOUT, _MAP_TIMEOUT))
            except LockUnavailable:
                self._ask_last(node)
        self._read_from(last, timeout)

    def _read_from(self, informant: Server, timeout: float | None) -> None:
        owners: list[Server | None] = [None] * SLOTS
        known = [informant]
        for low, high, *members in informant.command(b"", (b"CLUSTER", b"SLOTS"), timeout):
            nodes = [self._announced(decode(m[0] or b""), m[1], informant) for m in members]
            owners[low : high + 1] = [nodes[0]] * (high + 1 - low)
            known += nodes
        self._owners = owners
        known += map(self._node, self._seeds)
        kept = [node for node in self._informants if node in known]
        self._informants = list(dict.fromkeys([informant, *kept, *known]))

    def _announced(self, host: str, port: int, informant: Server) -> Server:
        """A node that has no host of its own is on the host of the one that tells of it."""
        if host in ("", "?"):
            host = next(place[0] for place, node in list(self._nodes.items()) if node is informant)
        return self._node(self._remap((host, port)) if self._remap else (host, port))

    def _node(self, place: Place) -> Server:
        if place not in self._nodes:
            host, port = place
            self._nodes.setdefault(place, self._dial.but(host=host, port=port).server())
        return self._nodes[place]
