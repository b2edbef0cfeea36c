"""The form of a value that is the same before and after the broker, in every process.

Digests are part of the stored format: tests pin them, and they must never change.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from enum import Enum
from hashlib import sha256
from pathlib import PurePath
from typing import Any

from kombu.utils.json import JSONEncoder

from .text import encode


class Unstable(TypeError):
    """The value would look different in another process."""


def as_sent(value: Any) -> Any:
    """What a worker receives in place of a model, an enum or an object with `__json__`."""
    if isinstance(value, Enum):
        return value.value
    if hasattr(value, "__json__"):
        return value.__json__()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return value


_kombu_form = JSONEncoder().default


def _json_form(value: Any) -> Any:
    if (sent := as_sent(value)) is not value:
        return sent
    try:
        return _kombu_form(value)
    except TypeError:
        return _pickled_form(value)


def _pickled_form(value: Any) -> Any:
    """Values that only pickle carries. Their state is used: a repr may leave some of it out."""
    kind: Any = type(value)
    if isinstance(value, set | frozenset):
        return {"__set__": sorted(map(stable_json, value))}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PurePath):  # Its pickled state differs between Pythons.
        return {"__path__": str(value)}
    if isinstance(value, type):
        return {"__class__": f"{value.__module__}.{value.__qualname__}"}
    if dataclasses.is_dataclass(value):
        return [kind, {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}]
    if kind.__repr__ is object.__repr__ or callable(value) or isinstance(value, Iterator):
        raise Unstable(f"a {kind.__qualname__} has no stable form")
    state = value.__reduce_ex__(2)[1:]
    return [kind, *(list(part) if isinstance(part, Iterator) else part for part in state)]


_dumps = json.JSONEncoder(separators=(",", ":"), default=_json_form).encode
_dumps_sorted = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def stable_json(value: Any) -> str:
    try:
        text = _dumps(value)
    except (TypeError, ValueError, RecursionError) as problem:
        raise Unstable(str(problem)) from None
    # Sort a dict's keys only once they are strings, as they are after the broker.
    return _dumps_sorted(json.loads(text)) if "{" in text else text


def stable_bytes(value: Any) -> bytes:
    kind = type(value)
    if kind is str:
        return b"'" + encode(value)
    if kind is int:
        return b"%d" % value
    text = stable_json(value)
    return stable_bytes(json.loads(text)) if text[0] == '"' else text.encode()


_EMPTY_SHA256 = sha256()  # A copy spares OpenSSL its search for the algorithm.


def digest(*parts: bytes) -> str:
    """128 bits of SHA-256 over the parts, each behind its length."""
    state = _EMPTY_SHA256.copy()
    for part in parts:
        state.update(b"%d:" % len(part))
        state.update(part)  # Not joined first: a part may be megabytes long.
    return state.hexdigest()[:32]
