"""The default serializer: MessagePack, with an extension for each type that it would change."""

import gc
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from kombu.utils import json as kombu_json
from msgspec import msgpack

from ..values.text import encode

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, list, dict})
_INTEGERS = range(-(2**63), 2**64)
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = msgpack.Encoder().encode
_kombu_form = kombu_json.JSONEncoder().default

#: By type: the extension's code, the value as simpler parts, and the way back.
_EXTENSIONS: dict[type, tuple[int, Callable[[Any], Any], Callable[[Any], Any]]] = {
    object: (0, _kombu_form, lambda f: kombu_json.object_hook(f) if type(f) is dict else f),
    tuple: (1, list, tuple),
    set: (2, list, set),
    frozenset: (3, list, frozenset),
    dict: (4, lambda value: list(map(list, value.items())), dict),
    int: (5, hex, lambda digits: int(digits, 16)),
    str: (6, encode, lambda data: data.decode("utf-8", "surrogatepass")),
    datetime: (7, datetime.isoformat, datetime.fromisoformat),
    date: (8, date.isoformat, date.fromisoformat),
    time: (9, time.isoformat, time.fromisoformat),
    timedelta: (10, lambda d: [d.days, d.seconds, d.microseconds], lambda d: timedelta(*d)),
    Decimal: (11, Decimal.__str__, Decimal),
    UUID: (12, lambda value: value.bytes, lambda data: UUID(bytes=data)),
}
_BUILDERS = {code: build for code, _, build in _EXTENSIONS.values()}


def dumps(value: Any) -> bytes:
    with suppress(TypeError, ValueError, OverflowError):
        data = _encode(value)  # First, because it refuses a value that contains itself.
        if _is_plain(value):
            return data
    return _encode(_marked(value))


def _is_plain(value: Any) -> bool:
    """Looks at one level of nesting at a time, so that no Python code runs per item."""
    level = [value]
    while level and _PLAIN.issuperset(map(type, level)):
        level = gc.get_referents(*level)
    return not level


def _marked(value: Any) -> Any:
    """The value in plain types and extensions. A subclass counts as its base."""
    if isinstance(value, str):
        if value.isascii() or not _SURROGATE.search(value):
            return str.__str__(value)
    elif value is None or type(value) is bool:
        return value
    elif isinstance(value, int):
        if (number := int.__int__(value)) in _INTEGERS:
            return number
    elif isinstance(value, float):
        return float(value)
    elif isinstance(value, bytes):
        return bytes(value)
    elif isinstance(value, list):
        return list(map(_marked, value))
    elif isinstance(value, dict) and all(type(key) is str and key.isascii() for key in value):
        return {key: _marked(item) for key, item in value.items()}
    code, parts_of, _ = next(filter(None, map(_EXTENSIONS.get, type(value).__mro__)))
    return msgpack.Ext(code, _encode(_marked(parts_of(value))))


def _build(code: int, data: memoryview) -> Any:
    return _BUILDERS[code](loads(data))


loads: Callable[[bytes | memoryview], Any] = msgpack.Decoder(ext_hook=_build).decode
