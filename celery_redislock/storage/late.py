"""A link whose client could not be made yet. Until it can, it is a Redis that does not answer."""

from collections.abc import Callable, Sequence
from typing import Any

from ..values.errors import LockUnavailable
from .link import Keys, Link, ScriptCall
from .scripts import Script
from .server import Server
from .wire import Command

#: Stands for a shard in the keys that are named before anyone knows whether this is a cluster.
_UNKNOWN_SHARD = b"?"


class LateLink:
    def __init__(self, open_link: Callable[[], Link]) -> None:
        """`open_link` is called for each request, until it no longer raises `LockUnavailable`."""
        self.address = "the client's address"
        self._open_link = open_link
        self._opened: Link | None = None

    def run(self, script: Script, keys: Keys, args: Command, timeout: float | None = None) -> Any:
        return self._link().run(script, self._placed(keys), args, timeout)

    def run_many(
        self, script: Script, calls: Sequence[ScriptCall], timeout: float | None = None
    ) -> list[Any]:
        try:
            link = self._link()
        except LockUnavailable as error:
            return [error] * len(calls)
        return link.run_many(script, [(self._placed(keys), args) for keys, args in calls], timeout)

    def command(self, key: bytes, command: Command, timeout: float | None = None) -> Any:
        return self._link().command(key, command, timeout)

    def shard_of(self, key: bytes) -> bytes:
        return _UNKNOWN_SHARD if self._opened is None else self._opened.shard_of(key)

    def shards(self) -> Sequence[bytes]:
        return self._link().shards()

    def server_of(self, key: bytes) -> Server:
        return self._link().server_of(key)

    def servers(self) -> Sequence[Server]:
        return self._link().servers()

    def broadcaster(self) -> Server:
        return self._link().broadcaster()

    def clone(self) -> "LateLink":
        return LateLink(lambda: self._link().clone())

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()

    def _link(self) -> Link:
        if self._opened is None:
            link = self._open_link()
            self._opened, self.address = self._opened or link, link.address
        return self._opened

    def _placed(self, keys: Keys) -> Keys:
        if not keys[-1].endswith(_UNKNOWN_SHARD):
            return keys
        return *keys[:-1], keys[-1].removesuffix(_UNKNOWN_SHARD) + self.shard_of(keys[0])
