"""Lock names."""

from typing import Any
from uuid import UUID

from .errors import LockConfigError
from .stable import as_sent, digest
from .text import encode

Name = str | int | UUID

LONGEST_NAME = 1024


def clean_name(name: Any, subject: str = "lock") -> str:
    """The name as text. One over 1 KiB keeps its start, and the rest becomes a digest."""
    if type(name) is not str:
        name = as_sent(name)
        if isinstance(name, bool) or not isinstance(name, Name):
            raise LockConfigError(
                f"{subject}: a name must be a str, an int or a UUID, not a {type(name).__name__}."
            )
        name = str(name)
    if not name:
        raise LockConfigError(f"{subject}: the name is empty. Give it at least one character.")
    if len(name) > LONGEST_NAME // 4 and len(data := encode(name)) > LONGEST_NAME:
        return f"{name[:64]}#{digest(data)}"
    return str(name)


def striped(name: str, stripes: int | None) -> str:
    """The name of the lock that guards `name`."""
    if stripes is None:
        return name
    return f"stripe:{int(digest(encode(name)), 16) % stripes}/{stripes}"


def job_of(task: str, key: str) -> str:
    """What duplicates have in common: the task, and the key before striping."""
    return digest(encode(task), encode(key))
