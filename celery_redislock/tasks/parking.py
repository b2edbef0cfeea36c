"""Parking a call in Redis, and publishing the calls whose turn has come."""

import math
from collections.abc import Iterable
from typing import Any

from celery.app.task import Context

from ..process import logger
from ..storage.calls import LARGEST_PARKED, MOST_PARKED, Parked
from ..storage.link import Keys
from ..storage.records import Offer, first_task_id
from ..timing.keeper import Keeper
from ..timing.lease import Lease
from ..values.errors import LockConfigError, LockHeld, LockUnavailable
from ..values.text import printable, quoted
from .apps import is_ours
from .declaration import Target
from .envelope import FORMAT_VERSION, Envelope
from .headers import CALL_HEADER, LOCK_HEADER

#: Long enough for one reconnect. After that the sweep repeats the offer.
_PUBLISH = {"retry": True, "retry_policy": {"max_retries": 1, "interval_start": 0}}
_SETTLE_TIMEOUT = 1.0
_KEEP_TRYING = 600.0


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
    kind = options.on_locked if ordinary else "queue"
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
        "lease": milliseconds(options.lease),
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
        _settle_later(keeper, keys, target.job, header["message"], "copied")
        raise
    if parked.status == "full":
        raise LockHeld(
            f"{task.name}: the lock {quoted(target.name)} already has {MOST_PARKED:,} calls "
            "parked, which is the most. Make calls more slowly, or spread them over more keys.",
            target.name,
            first_task_id(parked.holders),
        )
    return parked


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def hand_off(app: Any, keeper: Keeper, offers: Iterable[Offer], producer: Any = None) -> None:
    """Never raises: an offer that is not published is made again after a lease."""
    pending = list(offers)
    for offer in pending:
        ticket = offer.ticket
        try:
            if ticket["v"] > FORMAT_VERSION or not is_ours(app, ticket):
                keeper.store.settle(offer.keys, ticket["job"], ticket["message"], "decline")
                continue
            envelope = Envelope.loads(offer.body)
            envelope.address(ticket, offer.delay)
            if (problem := _undeliverable(app, envelope, ticket)) is not None:
                pending += _fail(app, keeper, offer, envelope, problem)
                continue
            with app.producer_or_acquire(producer) as sender:
                envelope.publish(sender, **_PUBLISH)
        except Exception as error:
            logger.warning(
                "%s could not be handed on, and will be after its lease: %s",
                printable(f"{ticket['task']}[{ticket['id']}]"),
                printable(repr(error)),
            )
            return


def settle(
    app: Any, keeper: Keeper, keys: Keys, job: str, message: str, action: str, ttl: int = 0
) -> str:
    """For a change that can wait: if Redis does not answer, it is made in the background."""
    try:
        status, offers = keeper.store.settle(keys, job, message, action, ttl, b"", _SETTLE_TIMEOUT)
    except LockUnavailable:
        _settle_later(keeper, keys, job, message, action, ttl)
        return "unknown"
    hand_off(app, keeper, offers)
    return status


def _settle_later(
    keeper: Keeper, keys: Keys, job: str, message: str, action: str, ttl: int = 0
) -> None:
    keeper.watchdog.repeat(
        lambda store, timeout: store.settle(keys, job, message, action, ttl, b"", timeout),
        _KEEP_TRYING,
    )


class OutlivedLease(Lease):
    """Of a shared run that goes on without its lock. The sweep would take it for dead."""

    __slots__ = ()

    def mark_lost(self, reason: str) -> None:
        if self.lost is None and (call := self.call) is not None:
            keeper = self.task._declaration.keeper
            _settle_later(keeper, self.keys, call.job, call.message, "unwatch")
        super().mark_lost(reason)


def _undeliverable(app: Any, envelope: Envelope, ticket: dict[str, Any]) -> Exception | None:
    """A worker drops a message that it cannot read, which would block the line for ever.

    Only a worker knows what workers accept, and only a repeated offer is worth opening.
    """
    is_worker = getattr(app, "use_fast_trace_task", False)
    if is_worker and (ticket.get("repeats") or not envelope.is_accepted_by(app)):
        try:
            envelope.open(app)
        except Exception as problem:
            return problem
    return None


def _fail(
    app: Any, keeper: Keeper, offer: Offer, envelope: Envelope, problem: Exception
) -> list[Offer]:
    ticket = offer.ticket
    name = printable(f"{ticket['task']}[{ticket['id']}]")
    logger.error("%s was parked, and fails because it cannot be read: %r", name, problem)
    request = Context(envelope.headers, reply_to=envelope.options.get("reply_to"))
    request.correlation_id = ticket["id"]
    app.backend.mark_as_failure(ticket["id"], problem, request=request)
    return keeper.store.settle(offer.keys, ticket["job"], ticket["message"], "withdraw")[1]
