"""Lua scripts, read from a package. `--#include name` stands for the file `name.lua`."""

import hashlib
import re
from importlib import resources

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
