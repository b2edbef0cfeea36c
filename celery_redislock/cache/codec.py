"""Values as bytes."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

from kombu import serialization
from kombu.utils import json as kombu_json
from kombu.utils.encoding import str_to_bytes

from ..values.text import encode, quoted


class Serializer(Protocol):
    def dumps(self, value: Any, /) -> bytes | str: ...

    def loads(self, data: bytes, /) -> Any: ...


class Codec(NamedTuple):
    #: Stands in each entry, so that no codec is given another's bytes.
    name: str
    dumps: Callable[[Any], bytes]
    loads: Callable[[bytes], Any]


def codec_of(serializer: Any) -> Codec:
    """From the name of one of Celery's serializers, or from an object with dumps and loads."""
    if hasattr(serializer, "dumps") and hasattr(serializer, "loads"):
        name = getattr(serializer, "__name__", type(serializer).__name__)
        return Codec(f"py:{name}", lambda v: str_to_bytes(serializer.dumps(v)), serializer.loads)
    known = {name.lower(): name for name in serialization.registry.name_to_type}
    if (name := known.get(str(serializer).strip().lower())) is None:
        listed = ", ".join(map(quoted, known))
        raise ValueError(f"Give one of {listed}, or an object with dumps and loads.")
    if name == "json":
        return JSON
    kind, encoding, dumps = serialization.registry._encoders[name]
    return Codec(
        name,
        lambda value: str_to_bytes(dumps(value)),
        lambda data: serialization.loads(data, kind, encoding, accept={kind}),
    )


_SCALARS = frozenset({str, int, float, bool, type(None)})
_TAGS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "timedelta": lambda parts: timedelta(*parts),
}


def _tagged(value: Any) -> Any:
    """Marks what JSON would silently change, in the way that kombu marks a datetime."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, dict):
        if "__type__" not in value and all(isinstance(key, str) for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return _tag("dict", [list(pair) for pair in value.items()])
    if isinstance(value, timedelta):
        return _tag("timedelta", [value.days, value.seconds, value.microseconds])
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return _tag(kind.__name__, list(value))
    return value


def _tag(name: str, parts: list[Any]) -> dict[str, Any]:
    return {"__type__": name, "__value__": _tagged(parts)}


def _untagged(members: dict[str, Any]) -> Any:
    if "__type__" not in members:
        return members
    build = _TAGS.get(members["__type__"])
    return build(members["__value__"]) if build else kombu_json.object_hook(members)


_encode = kombu_json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
_decode_plain = json.JSONDecoder().raw_decode
_decode_tagged = json.JSONDecoder(object_hook=_untagged).raw_decode


def _dump_json(value: Any) -> bytes:
    # Large values are mostly pages and images, and JSON's escapes would only slow those down.
    if type(value) is str:
        return b"'" + encode(value)
    if type(value) is bytes:
        return b"b" + value
    text: str = _encode(_tagged(value))
    # A leading space asks for the slower decoder, which looks at every object.
    return encode(" " + text if '{"__type__":' in text else text)


def _load_json(data: bytes) -> Any:
    mark = data[:1]
    if mark == b"b":
        return data[1:]
    if mark == b"'":
        return str(memoryview(data)[1:], "utf-8", "surrogatepass")
    text = data.decode("utf-8", "surrogatepass")
    value, end = _decode_tagged(text, 1) if mark == b" " else _decode_plain(text)
    if end != len(text):
        raise ValueError("there is more after the value")
    return value


def is_plain_json(data: bytes) -> bool:
    return data[:1] in (b"[", b"{")


JSON = Codec("json", _dump_json, _load_json)
