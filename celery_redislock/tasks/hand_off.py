"""Publishing the parked calls whose turn has come."""

from collections.abc import Iterable
from typing import Any

from celery.app.task import Context

from ..process import logger
from ..storage.records import Offer
from ..timing.keeper import Keeper
from ..values.text import call_label, printable
from .apps import is_ours
from .envelope import FORMAT_VERSION, Envelope

#: Long enough for one reconnect. After that the sweep repeats the offer.
_PUBLISH = {"retry": True, "retry_policy": {"max_retries": 1, "interval_start": 0}}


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
                call_label(ticket["task"], ticket["id"]),
                printable(repr(error)),
            )
            return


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
    name = call_label(ticket["task"], ticket["id"])
    logger.error("%s was parked, and fails because it cannot be read: %r", name, problem)
    request = Context(envelope.headers, reply_to=envelope.options.get("reply_to"))
    request.correlation_id = ticket["id"]
    app.backend.mark_as_failure(ticket["id"], problem, request=request)
    return keeper.store.settle(offer.keys, ticket["job"], ticket["message"], "withdraw")[1]
