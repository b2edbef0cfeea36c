"""How a holder's result travels to the calls that joined it."""

from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils.encoding import ensure_bytes


def encode_outcome(task: Any, value: Any, error: BaseException | None) -> bytes:
    """In the result backend's format, so that a joiner gets what `get()` would."""
    backend = task.backend
    try:
        if error is None:
            return bytes(ensure_bytes(backend.encode({"value": value})))
    except EncodeError as problem:
        error = problem
    return bytes(ensure_bytes(backend.encode({"error": backend.prepare_exception(error)})))


def replay_outcome(task: Any, outcome: bytes) -> Any:
    """Returns the holder's value, or raises its exception."""
    decoded = task.backend.decode(outcome)
    if "error" in decoded:
        raise task.backend.exception_to_python(decoded["error"])
    return decoded["value"]
