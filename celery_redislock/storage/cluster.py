"""A link to a Redis Cluster. It routes by itself: redis-py's client costs too much per call."""

import itertools
import random
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from hiredis import ReplyError
from redis.crc import key_slot

from ..values.errors import LockUnavailable
from .link import Keys, ScriptCall
from .scripts import Script
from .server import DEFAULT_TIMEOUT, Server
from .slots import SlotMap, slot_tags
from .wire import Command

#: Refusals that end by themselves.
_PASSING = ("TRYAGAIN", "CLUSTERDOWN", "LOADING")
#: Those that a newer map would not spare the request.
_DESPITE_THE_MAP = ("ASK", *_PASSING)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.002, 0.1


class ClusterLink:
    def __init__(self, slots: SlotMap) -> None:
        self.address = slots.address
        self._slots = slots

    def run(self, script: Script, keys: Keys, args: Command, timeout: float | None = None) -> Any:
        node, started = self._slots.owner(keys[0], timeout), time.monotonic()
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
                answers = self._run_batch(node, script, [calls[i] for i in indexes], timeout)
                for index, answer in zip(indexes, answers, strict=True):
                    replies[index] = answer
                if not is_last and (lost := [i for i in indexes if _may_have_moved(replies[i])]):
                    self._slots.doubt(node, timeout)
                    moved += [
                        i for i in lost if self._slots.known_owner(calls[i][0][0]) is not node
                    ]
            pending = moved
        return replies

    def command(self, key: bytes, command: Command, timeout: float | None = None) -> Any:
        def send(node: Server, asking: bool, again: bool) -> Any:
            return (
                _asking(node, command, timeout) if asking else node.command(key, command, timeout)
            )

        node, started = self._slots.owner(key, timeout), time.monotonic()
        try:
            return node.command(key, command, timeout)
        except LockUnavailable as error:
            return self._pursue(send, key, node, error, started, timeout)

    def shard_of(self, key: bytes) -> bytes:
        return slot_tags()[key_slot(key)]

    def shards(self) -> Sequence[bytes]:
        return slot_tags()

    def server_of(self, key: bytes) -> Server:
        return self._slots.owner(key)

    def servers(self) -> Sequence[Server]:
        return self._slots.primaries()

    def broadcaster(self) -> Server:
        # Any will do, and chance leads a listener away from one that is down.
        return random.choice(self.servers())

    def clone(self) -> "ClusterLink":
        return ClusterLink(self._slots.clone())

    def close(self) -> None:
        self._slots.close()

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
            node = self._slots.known_owner(key)
            if node is None and failure is None:
                try:
                    node = self._slots.owner(key, timeout)
                except LockUnavailable as error:
                    failure = error
            if node is None:
                replies[index] = failure
            else:
                batches[node].append(index)
        return batches

    def _run_batch(
        self, node: Server, script: Script, calls: Sequence[ScriptCall], timeout: float | None
    ) -> list[Any]:
        started = time.monotonic()
        replies = node.run_many(script, calls, timeout)
        for index, reply in enumerate(replies):
            if isinstance(reply, LockUnavailable) and not _may_have_moved(reply):
                try:
                    replies[index] = self._rerun(
                        script, calls[index], node, reply, started, timeout
                    )
                except LockUnavailable as error:
                    replies[index] = error
        return replies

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
            marked = script.resent(args) if again else args
            if asking:
                return _asking(node, script.command(keys, marked, load=True), timeout)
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
                node = self._slots.redirect(node, verdict, *details)
            elif verdict in _PASSING:
                time.sleep(max(min(pause, give_up - time.monotonic()), 0))
                pause = min(pause * 2, _LONGEST_PAUSE)
                node = self._slots.owner(key, timeout)
            elif verdict:
                break
            else:  # No answer, so the request may have been carried out.
                failed, again = node, True
                self._slots.doubt(failed, timeout)
                if (node := self._slots.owner(key, timeout)) is failed:
                    break
            try:
                return send(node, verdict == "ASK", again)
            except LockUnavailable as latest:
                error = latest
        raise error


def _asking(node: Server, command: Command, timeout: float | None) -> Any:
    reply = node.pipeline([(b"ASKING",), command], timeout)[1]
    if type(reply) is ReplyError:
        raise node.refusal(reply)
    return reply


def _may_have_moved(reply: Any) -> bool:
    return isinstance(reply, LockUnavailable) and _verdict(reply)[0] not in _DESPITE_THE_MAP


def _verdict(error: LockUnavailable) -> list[str]:
    """The words of the node's refusal, or one empty word if it did not answer."""
    return str(error.__cause__).split() if isinstance(error.__cause__, ReplyError) else [""]
