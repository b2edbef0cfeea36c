"""A link to a Redis Cluster. It routes by itself: redis-py's client costs too much per call."""

import functools
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hiredis import ReplyError
from redis.crc import REDIS_CLUSTER_HASH_SLOTS as SLOTS
from redis.crc import key_slot

from ..values.errors import LockUnavailable
from ..values.text import decode
from .dial import Dial
from .link import Keys, ScriptCall
from .scripts import Script
from .server import DEFAULT_TIMEOUT, RESEND_MARK, Server
from .wire import Command

Place = tuple[str, int]

_PASSING = ("TRYAGAIN", "CLUSTERDOWN", "LOADING")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1
#: For each node but the last that is asked for the map of the slots.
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


class ClusterLink:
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

    def run(self, script: Script, keys: Keys, args: Command, timeout: float | None = None) -> Any:
        node, started = self.server_of(keys[0], timeout), time.monotonic()
        try:
            return node.run(script, keys, args, timeout)
        except LockUnavailable as error:
            return self._rerun(script, (keys, args), node, error, started, timeout)

    def run_many(
        self, script: Script, calls: Sequence[ScriptCall], timeout: float | None = None
    ) -> list[Any]:
        replies: list[Any] = [None] * len(calls)
        pending: Sequence[int] = range(len(calls))
        # A second batch for what a changed map sends elsewhere, so that no node is probed per call.
        for is_last in (False, True):
            moved = []
            for node, indexes in self._by_owner(calls, pending, replies, timeout).items():
                started = time.monotonic()
                answers = node.run_many(script, [calls[index] for index in indexes], timeout)
                lost = []
                for index, reply in zip(indexes, answers, strict=True):
                    if isinstance(reply, LockUnavailable):
                        if _verdict(reply)[0] in ("ASK", *_PASSING):
                            try:
                                reply = self._rerun(
                                    script, calls[index], node, reply, started, timeout
                                )
                            except LockUnavailable as error:
                                reply = error
                        else:
                            lost.append(index)
                    replies[index] = reply
                if lost and not is_last:
                    self._map_without(node, timeout)
                    moved += [i for i in lost if self._owners[key_slot(calls[i][0][0])] is not node]
            pending = moved
        return replies

    def command(self, key: bytes, command: Command, timeout: float | None = None) -> Any:
        def send(node: Server, asking: bool, again: bool) -> Any:
            return (
                _asking(node, command, timeout) if asking else node.command(key, command, timeout)
            )

        node, started = self.server_of(key, timeout), time.monotonic()
        try:
            return node.command(key, command, timeout)
        except LockUnavailable as error:
            return self._pursue(send, key, node, error, started, timeout)

    def shard_of(self, key: bytes) -> bytes:
        return slot_tags()[key_slot(key)]

    def shards(self) -> Sequence[bytes]:
        return slot_tags()

    def server_of(self, key: bytes, timeout: float | None = None) -> Server:
        slot = key_slot(key)
        if self._owners[slot] is None:
            self._read_map(timeout)
        if (node := self._owners[slot]) is None:
            raise LockUnavailable(f"No node of the {self.address} serves slot {slot}.")
        return node

    def servers(self) -> Sequence[Server]:
        self._read_map(None)
        return [node for node in dict.fromkeys(self._owners) if node is not None]

    def broadcaster(self) -> Server:
        # Any will do, and chance leads a listener away from one that is down.
        return random.choice(self.servers())

    def clone(self) -> "ClusterLink":
        clone = ClusterLink(self._dial, self._seeds, self._remap)
        clone._informants = [clone._node(place) for place in list(self._nodes)]
        return clone

    def close(self) -> None:
        for node in list(self._nodes.values()):
            node.close()

    def _by_owner(
        self,
        calls: Sequence[ScriptCall],
        indexes: Sequence[int],
        replies: list[Any],
        timeout: float | None,
    ) -> dict[Server, list[int]]:
        """A call whose slot has no known owner gets its error in `replies`."""
        batches: dict[Server, list[int]] = defaultdict(list)
        failure = None
        for index in indexes:
            key = calls[index][0][0]
            node = self._owners[key_slot(key)]
            if node is None and failure is None:
                try:
                    node = self.server_of(key, timeout)
                except LockUnavailable as error:
                    failure = error
            if node is None:
                replies[index] = failure
            else:
                batches[node].append(index)
        return batches

    def _rerun(
        self,
        script: Script,
        call: ScriptCall,
        node: Server,
        error: LockUnavailable,
        started: float,
        timeout: float | None,
    ) -> Any:
        keys, args = call

        def send(node: Server, asking: bool, again: bool) -> Any:
            marked = (*args, RESEND_MARK) if again and script.resend_mark else args
            if asking:
                return _asking(node, (b"EVAL", script.source, len(keys), *keys, *marked), timeout)
            return node.run(script, keys, marked, timeout)

        return self._pursue(send, keys[0], node, error, started, timeout)

    def _pursue(
        self,
        send: Callable[[Server, bool, bool], Any],
        key: bytes,
        node: Server,
        error: LockUnavailable,
        started: float,
        timeout: float | None,
    ) -> Any:
        """Follows a request that has failed to wherever the cluster now serves it."""
        give_up, pause, again = started + (timeout or DEFAULT_TIMEOUT), _FIRST_PAUSE, False
        for attempt in itertools.count():
            verdict, *details = _verdict(error)
            if attempt > 1 and time.monotonic() >= give_up:
                break
            if verdict in ("MOVED", "ASK"):
                host, _, port = details[1].rpartition(":")
                node = self._announced(host, int(port), node)
                if verdict == "MOVED":
                    self._owners[int(details[0])] = node
            elif verdict in _PASSING:
                time.sleep(max(min(pause, give_up - time.monotonic()), 0))
                pause = min(pause * 2, _LONGEST_PAUSE)
                node = self.server_of(key, timeout)
            elif verdict:
                break
            else:  # No answer, so the request may have been carried out.
                failed, again = node, True
                self._map_without(failed, timeout)
                if (node := self.server_of(key, timeout)) is failed:
                    break
            try:
                return send(node, verdict == "ASK", again)
            except LockUnavailable as latest:
                error = latest
        raise error

    def _map_without(self, failed: Server, timeout: float | None) -> None:
        self._informants = [*(node for node in self._informants if node is not failed), failed]
        with suppress(LockUnavailable):
            self._read_map(timeout)

    def _read_map(self, timeout: float | None) -> None:
        *others, last = self._informants
        for node in others:
            try:
                return self._read_map_from(node, min(timeout or _MAP_TIMEOUT, _MAP_TIMEOUT))
            except LockUnavailable:
                self._informants = [*(n for n in self._informants if n is not node), node]
        self._read_map_from(last, timeout)

    def _read_map_from(self, informant: Server, timeout: float | None) -> None:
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


def _asking(node: Server, command: Command, timeout: float | None) -> Any:
    reply = node.pipeline([(b"ASKING",), command], timeout)[1]
    if type(reply) is ReplyError:
        raise node.refusal(reply)
    return reply


def _verdict(error: LockUnavailable) -> list[str]:
    """The words of the node's refusal, or one empty word if it did not answer."""
    return str(error.__cause__).split() if isinstance(error.__cause__, ReplyError) else [""]
