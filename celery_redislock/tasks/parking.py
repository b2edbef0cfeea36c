"""Parking a call in Redis."""

import math
from typing import Any

from ..storage.calls import LARGEST_PARKED, MOST_PARKED, Parked
from ..storage.records import first_task_id
from ..values.errors import LockConfigError, LockHeld, LockUnavailable
from ..values.options import milliseconds
from ..values.text import quoted
from .declaration import Target
from .envelope import FORMAT_VERSION, Envelope
from .headers import CALL_HEADER, LOCK_HEADER
from .policies import POLICIES
from .settling import settle_later


def park(
    task: Any,
    target: Target,
    envelope: Envelope,
    *,
    new: bool = False,
    front: bool = False,
    timeout: float | None = None,
) -> Parked:
    """`new` says that the call is being made now, and has not been through the broker."""
    keeper, header = task._declaration.keeper, envelope.headers[CALL_HEADER]
    options = task._declaration.options_for(envelope.headers.get(LOCK_HEADER))
    header.update(lock=target.name, job=target.job)
    body = envelope.dumps()
    if len(body) > LARGEST_PARKED:
        raise LockConfigError(
            f"{task.name}: this call takes {len(body) / 2**20:.1f} MiB, and a parked call may take "
            f"{LARGEST_PARKED // 2**20}. Store the data elsewhere and pass a reference."
        )
    # A call that must run is never replaced, joined or given up.
    ordinary = not header.get("protected")
    kind = POLICIES[options.on_locked].parks_as if ordinary else "queue"
    gives_up = ordinary and options.max_wait not in (None, math.inf)
    ticket = {
        "v": FORMAT_VERSION,
        "message": header["message"],
        "id": header["id"],
        "task": task.name,
        "app": task._declaration.app_identity,
        "job": target.job,
        "kind": kind,
        "limit": options.limit,
        "lease": options.lease_ms,
        "front": front or None,
        "delay": milliseconds(envelope.delay()) or None,
        "max_wait": milliseconds(options.max_wait or 0) if gives_up else None,
        "debounce": milliseconds(options.debounce or 0) or None if kind == "latest" else None,
        # Only a new call is certain to be the newest, and has given its id to nobody yet.
        "sent": None if new else header.get("sent"),
        "shareable": (new and kind == "latest" and header.get("shareable")) or None,
    }
    ticket = {name: value for name, value in ticket.items() if value is not None}
    keys = keeper.store.keys(target.name)
    try:
        parked: Parked = keeper.store.calls.park(keys, ticket, body, timeout)
    except LockUnavailable:
        # It may be parked with the reply lost, and its caller will now publish it as well.
        header["copied"] = True
        settle_later(keeper, keys, target.job, header["message"], "copied")
        raise
    if parked.status == "full":
        raise LockHeld(
            f"{task.name}: the lock {quoted(target.name)} already has {MOST_PARKED:,} calls "
            "parked, which is the most. Make calls more slowly, or spread them over more keys.",
            target.name,
            first_task_id(parked.holders),
        )
    return parked
