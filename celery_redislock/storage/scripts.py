"""Lua scripts, read from a package. `--#include name` stands for the file `name.lua`."""

import hashlib
import re
from importlib import resources

from .wire import Command

_RESEND_MARK = b"again"
_INCLUDE = re.compile(r"^--#include (\w+)$", re.MULTILINE)


def _read(package: str, name: str) -> str:
    source = (resources.files(package) / "lua" / f"{name}.lua").read_text("utf-8")
    return _INCLUDE.sub(lambda match: _read(package, match[1]), source)


class Script:
    def __init__(
        self, name: str, *, resend_mark: bool = False, package: str = "celery_redislock.storage"
    ) -> None:
        """With `resend_mark`, a request that is sent again ends in one more argument."""
        self.name = name
        self.resend_mark = resend_mark
        self.source = _read(package, name).encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()

    def command(self, keys: tuple[bytes, ...], args: Command, load: bool = False) -> Command:
        """`load` sends the source. EVAL is allowed where SCRIPT LOAD may not be."""
        head = (b"EVAL", self.source) if load else (b"EVALSHA", self.sha)
        return (*head, len(keys), *keys, *args)

    def resent(self, args: Command) -> Command:
        """The arguments, or a whole command, for when an earlier try may have been carried out."""
        return (*args, _RESEND_MARK) if self.resend_mark and args[-1] != _RESEND_MARK else args
