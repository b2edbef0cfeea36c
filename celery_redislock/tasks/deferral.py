"""Putting a delivered call off: back to the broker, or into Redis."""

import random
import time
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from ..process import logger
from ..storage.calls import Parked
from ..values.errors import LockUnavailable
from ..values.text import printable
from . import reports
from .call import Call
from .envelope import DivertingProducer, Envelope
from .hand_off import hand_off
from .parking import park

LONGEST_BACKOFF = 60.0
#: With the broker down too, a call keeps its slot, and asks again at least this often.
_LONGEST_PAUSE_IN_PLACE = 2.0

# The system's, because applications seed the shared one and forks copy it.
_jitter = random.SystemRandom().uniform


def next_backoff(call: Call) -> float:
    header, first = call.delivery.header, call.options.backoff
    tries = header.get("tries", 0)
    header["tries"] = tries + 1
    delay = first * 2.0 ** min(tries, 30) * _jitter(0.75, 1.25)
    return min(delay, max(LONGEST_BACKOFF, first) * _jitter(0.75, 1.0))


def store_retry_state(call: Call, reason: Exception) -> None:
    """Before the message is sent: afterwards it could overwrite the final state."""
    if not call.delivery.stores_result:
        return
    try:
        call.task.backend.mark_as_retry(call.id, reason, request=call.delivery.request)
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        logger.warning("The state RETRY could not be stored: %s", printable(repr(error)))


def send_back(call: Call, delay: float, keep_expiry: bool = True) -> bool:
    """Returns whether the broker took the message. If not, this has paused in its place."""
    try:
        call.delivery.resend(countdown=delay, keep_expiry=keep_expiry)
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        # The message is acknowledged, so this slot is the only place where it still exists.
        name = reports.call_name(call.task, call.id)
        logger.warning("%s waits in place: the broker said %s", name, printable(repr(error)))
        call.delivery.header["copied"] = True  # The publish may have worked all the same.
        time.sleep(min(delay, _LONGEST_PAUSE_IN_PLACE))
        return False
    return True


def park_delivered(call: Call) -> Parked:
    app, delivery = call.task.app, call.delivery
    delivery.header["protected"] = delivery.is_protected
    captured: list[Envelope] = []

    def capture(envelope: Envelope, how: dict[str, Any]) -> bool:
        captured.append(envelope)
        return False

    with app.producer_or_acquire() as producer:
        delivery.resend(producer=DivertingProducer(producer, capture, declare=False))
    [envelope] = captured
    # Its turn had come, and then its grant was lost or its worker died.
    had_turn = call.policy.parks_as == "queue" and bool(delivery.header.get("ticket"))
    try:
        parked = park(call.task, call.target, envelope, front=had_turn)
    except LockUnavailable:
        delivery.header["copied"] = True  # It may have been parked with the reply lost.
        raise
    offers = [offer._replace(body=offer.body or envelope.dumps()) for offer in parked.offers]
    hand_off(app, call.keeper, offers)
    return parked
