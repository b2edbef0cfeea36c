"""Where things live in Redis. docs/format.md is the reference."""

from ..values.errors import LockConfigError
from ..values.text import encode, quoted

DEFAULT_PREFIX = "redislock"


class Layout:
    def __init__(self, prefix: str) -> None:
        if not isinstance(prefix, str) or not prefix or "{}" in prefix:
            raise LockConfigError(
                f"The prefix {quoted(prefix)} is not valid. Give some text without {{}} in it."
            )
        #: The start of every key and channel.
        self.root = encode(prefix) + b":"
        self._opening = self.root + b"{"

    def keys(self, name: str) -> tuple[bytes, bytes]:
        """The lock's key, and the start of the keys that it shares with others."""
        # An empty hash tag would scatter a lock's keys over a cluster.
        if name[0] in {"}", "\\"}:
            name = "\\" + name
        return self._opening + name.encode("utf-8", "surrogatepass") + b"}", self.root

    def lock_key(self, name: str) -> bytes:
        return self.keys(name)[0]

    def name_of(self, lock_key: bytes) -> str:
        return (
            lock_key[len(self._opening) : -1].removeprefix(b"\\").decode("utf-8", "surrogatepass")
        )
