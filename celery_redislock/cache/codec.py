"""Values as bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from kombu import serialization
from kombu.utils.encoding import str_to_bytes

from ..values.text import quoted
from . import packing


class Serializer(Protocol):
    def dumps(self, value: Any, /) -> bytes | str: ...

    def loads(self, data: bytes, /) -> Any: ...


class Codec(NamedTuple):
    #: Stands in each entry, so that no codec is given another's bytes.
    name: str
    #: The value's bytes, and what `loads` makes of them.
    dumps_and_copy: Callable[[Any], tuple[bytes, Any]]
    loads: Callable[[bytes], Any]


DEFAULT = Codec("default", packing.dumps_and_copy, packing.loads)


def codec_of(serializer: Any) -> Codec:
    """From the name of one of Celery's serializers, or from an object with dumps and loads."""
    if hasattr(serializer, "dumps") and hasattr(serializer, "loads"):
        name = getattr(serializer, "__name__", type(serializer).__name__)
        return _codec(f"py:{name}", serializer.dumps, serializer.loads)
    known = {name.lower(): name for name in serialization.registry.name_to_type}
    if (name := known.get(str(serializer).strip().lower())) is None:
        listed = ", ".join(map(quoted, known))
        raise ValueError(f"Give one of {listed}, or an object with dumps and loads.")
    kind, encoding, dumps = serialization.registry._encoders[name]
    return _codec(
        name, dumps, lambda data: serialization.loads(data, kind, encoding, accept={kind})
    )


def _codec(name: str, dumps: Callable[[Any], bytes | str], loads: Callable[[bytes], Any]) -> Codec:
    return Codec(name, lambda value: (data := str_to_bytes(dumps(value)), loads(data)), loads)
