"""The way to one Redis deployment: a single server, or a cluster of them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from .scripts import Script
from .wire import Command

if TYPE_CHECKING:
    from .server import Server

Keys = tuple[bytes, ...]
ScriptCall = tuple[Keys, Command]


class Link(Protocol):
    """Every failure is a `LockUnavailable`. Without a `timeout`, the link's own applies."""

    #: Where it leads, without credentials.
    address: str

    def run(self, script: Script, keys: Keys, args: Command, timeout: float | None = None) -> Any:
        """The script's reply."""

    def run_many(
        self, script: Script, calls: Sequence[ScriptCall], timeout: float | None = None
    ) -> list[Any]:
        """The replies, sent for in one batch. A call that failed has its error in its place."""

    def command(self, key: bytes, command: Command, timeout: float | None = None) -> Any:
        """The reply to a command on `key`."""

    def shard_of(self, key: bytes) -> bytes:
        """What to put in another key's name so that scripts may use the two together."""

    def shards(self) -> Sequence[bytes]:
        """Everything that `shard_of` can return."""

    def server_of(self, key: bytes) -> "Server":
        """The primary that has `key`."""

    def servers(self) -> "Sequence[Server]":
        """The primaries."""

    def broadcaster(self) -> "Server":
        """A server that hears every PUBLISH."""

    def clone(self) -> "Link":
        """The same deployment on connections of its own, for a thread that cannot share any."""

    def close(self) -> None:
        """Closes idle connections. The link opens new ones if it is used again."""
