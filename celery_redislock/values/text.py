"""Users' text on its way to Redis, logs and terminals."""

import difflib
import json
from collections.abc import Iterable

compact_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def printable(text: object) -> str:
    """The text with its control characters escaped, so that it cannot forge a log line."""
    plain = str(text)
    if plain.isprintable():
        return plain
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in plain)


def quoted(text: object) -> str:
    return f'"{printable(text)}"'


def call_label(task: str, task_id: str | None) -> str:
    """As in Celery's own log lines."""
    return printable(f"{task}[{task_id or 'direct call'}]")


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), list(known), 1, cutoff)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known word is close."""
    match = closest(word, known, cutoff=0.3)
    return f" Did you mean {quoted(match)}?" if match else ""
