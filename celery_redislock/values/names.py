"""Lock names."""

from typing import Any
from uuid import UUID

from .errors import LockConfigError
from .stable import as_sent, digest
from .text import encode

Name = str | int | UUID

LONGEST_NAME = 1024
_SURELY_SHORT = LONGEST_NAME // 4


def clean_name(name: Any, subject: str = "lock") -> str:
    """The name as text. One over 1 KiB keeps its start, and the rest becomes a digest."""
    text = name if type(name) is str else _as_text(name, subject)
    if not text:
        raise LockConfigError(f"{subject}: the name is empty. Give it at least one character.")
    if len(text) > _SURELY_SHORT and len(data := encode(text)) > LONGEST_NAME:
        return f"{text[:64]}#{digest(data)}"
    return text


def _as_text(name: Any, subject: str) -> str:
    name = as_sent(name)
    if isinstance(name, bool) or not isinstance(name, Name):
        raise LockConfigError(
            f"{subject}: a name must be a str, an int or a UUID, not a {type(name).__name__}."
        )
    return str(name)


def striped(name: str, stripes: int | None) -> str:
    """The name of the lock that guards `name`."""
    if stripes is None:
        return name
    return f"stripe:{int(digest(encode(name)), 16) % stripes}/{stripes}"


def job_of(task: str, striped_key: str = "") -> str:
    """What duplicates have in common besides their lock: the task, and on a stripe their key."""
    return digest(encode(task), encode(striped_key))
