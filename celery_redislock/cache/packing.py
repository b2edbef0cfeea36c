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
from msgspec import msgpack, to_builtins

from ..values.text import encode

#: Types that MessagePack keeps whatever their value; and with those that it keeps nearly always.
_SURE_SCALARS = frozenset({type(None), bool, float, bytes})
_SCALARS = _SURE_SCALARS | {int, str}
_PLAIN = _SCALARS | {list, dict}
_INTEGERS = range(-(2**63), 2**64)
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = msgpack.Encoder().encode
_kombu_form = kombu_json.JSONEncoder().default

#: Its code, the value as simpler parts, and the way back.
_Extension = tuple[int, Callable[[Any], Any], Callable[[Any], Any]]
_EXTENSIONS: dict[type, _Extension] = {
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


def dumps_and_copy(value: Any) -> tuple[bytes, Any]:
    """A plain value is copied and not decoded: its texts and numbers can be shared."""
    with suppress(TypeError, ValueError, OverflowError):
        data = _encode(value)  # First, because it refuses a value that contains itself.
        if levels := _plain_levels(value):
            if levels[:2] == [{list}, {dict}] and len(levels) == 3:  # A query's rows.
                return data, list(map(dict.copy, value))
            return data, to_builtins(value, builtin_types=(bytes,))
    try:
        data = _encode(_marked(value, _SCALARS))
    except (UnicodeEncodeError, OverflowError):
        data = _encode(_marked(value, _SURE_SCALARS))
    return data, loads(data)


def _plain_levels(value: Any) -> list[set[type]] | None:
    """The types at each depth, down to one of scalars alone. No Python code runs per item."""
    items, levels = [value], []
    while (types := set(map(type, items))) <= _PLAIN:
        levels.append(types)
        if types <= _SCALARS:
            return levels
        items = gc.get_referents(*items)
    return None


def _marked(value: Any, trusted: frozenset[type]) -> Any:
    """The value in plain types and extensions. A subclass counts as its base."""
    if type(value) in trusted:
        return value
    if isinstance(value, list):
        return [_marked(item, trusted) for item in value]
    if isinstance(value, dict):
        if trusted.issuperset(map(type, value)):
            return {k: v if type(v) in trusted else _marked(v, trusted) for k, v in value.items()}
    elif isinstance(value, str):
        if not _SURROGATE.search(value):
            return str.__str__(value)
    elif isinstance(value, int):
        if (number := int.__int__(value)) in _INTEGERS:
            return number
    elif isinstance(value, float):
        return float(value)
    elif isinstance(value, bytes):
        return bytes(value)
    code, parts_of, _ = _extension_of(type(value))
    return msgpack.Ext(code, _encode(_marked(parts_of(value), trusted)))


def _extension_of(kind: type) -> _Extension:
    return _EXTENSIONS.get(kind) or next(filter(None, map(_EXTENSIONS.get, kind.__mro__)))


def _build(code: int, data: memoryview) -> Any:
    return _BUILDERS[code](loads(data))


loads: Callable[[bytes | memoryview], Any] = msgpack.Decoder(ext_hook=_build).decode
