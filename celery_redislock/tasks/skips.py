"""The value of a skipped run, and what becomes of the steps that follow it."""

from typing import Any, TypedDict

from celery import shared_task, states
from celery.result import AsyncResult

_STAND_IN = "celery_redislock.skipped"
_KEPT_OPTIONS = (
    "task_id",
    "group_id",
    "group_index",
    "root_id",
    "parent_id",
    "reply_to",
    "ignore_result",
)


class SkipMarker(TypedDict):
    redislock: str
    #: "duplicate", "locked", "period", "only_if" or "superseded".
    reason: str
    lock: str
    #: The task id of the call that stood in the way.
    holder: str | None


def skip_marker(reason: str, lock: str, holder: str | None) -> SkipMarker:
    return {"redislock": "skipped", "reason": reason, "lock": lock, "holder": holder}


def was_skipped(value: object) -> bool:
    """Whether a task's value, or the value of a finished `AsyncResult`, says it was skipped."""
    if isinstance(value, AsyncResult):
        value = value.result if value.state == states.SUCCESS else None
    return isinstance(value, dict) and value.get("redislock") == "skipped"


@shared_task(name=_STAND_IN, ignore_result=False, acks_late=False)  # type: ignore[untyped-decorator]
def _stand_in(marker: SkipMarker) -> SkipMarker:
    """Ends a step that follows a skipped run."""
    return marker


def skipping(
    signatures: Any, marker: SkipMarker, route: dict[str, Any], in_chord: bool = False
) -> Any:
    """The same canvas with the same ids, in which every task just returns the marker.

    Celery then stores each result and counts each chord member as it always does.
    """
    if not signatures:
        return signatures
    if not isinstance(signatures, dict):
        return [skipping(signature, marker, route, in_chord) for signature in signatures]

    given = signatures.get("options") or {}
    options = {name: given[name] for name in _KEPT_OPTIONS if name in given}
    # A chord that began earlier still runs its body. One that lies ahead is replaced whole.
    if given.get("chord") and not in_chord:
        options["chord"] = given["chord"]
    if given.get("link"):
        options["link"] = skipping(given["link"], marker, route)

    kind, parts = signatures.get("subtask_type"), dict(signatures.get("kwargs") or {})
    if kind in ("chain", "group"):
        parts["tasks"] = skipping(parts["tasks"], marker, route, in_chord)
    elif kind == "chord":
        parts["header"] = skipping(parts["header"], marker, route, in_chord=True)
        parts["body"] = skipping(parts.get("body"), marker, route, in_chord)
    else:
        options |= route | {"shadow": signatures["task"]}
        return {
            "task": _STAND_IN,
            "args": [marker],
            "kwargs": {},
            "options": options,
            "subtask_type": None,
            "immutable": True,
        }
    return {**signatures, "kwargs": parts, "options": options}
