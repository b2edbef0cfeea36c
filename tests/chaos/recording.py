"""Writing the history, from any process of a run."""

import json
import os
from time import monotonic

from kombu.transport import redis

from tests.chaos.plan import CALLER, LEASE
from tests.support import Journal

NODE_VARIABLE = "CHAOS_NODE"
_RESTORED = "chaos:restored"
#: A process that takes this long over one step was not running, as if it had been paused.
STALL = LEASE / 20

journal = Journal()


def record(event, /, **fields):
    # Every process of a machine reads the same monotonic clock.
    node = os.environ.get(NODE_VARIABLE, CALLER)
    journal.record(event, **{"time": monotonic(), "node": node, **fields})


def record_restored(broker):
    """Adds the messages that went back to the queue, which are noted in the broker's Redis."""
    for note in broker.lrange(_RESTORED, 0, -1):
        record("restored", **json.loads(note))


def _about(message):
    return {"id": message["headers"].get("id"), "tag": message["properties"]["delivery_tag"]}


class _Channel(redis.Channel):
    def _put(self, queue, message, **kwargs):
        super()._put(queue, message, **kwargs)
        record("sent", **_about(message))

    def _do_restore_message(self, payload, exchange, routing_key, pipe, leftmost=False):
        super()._do_restore_message(payload, exchange, routing_key, pipe, leftmost)
        # In the same transaction, which may be given up.
        pipe.rpush(_RESTORED, json.dumps({"time": monotonic(), **_about(payload)}))


class Transport(redis.Transport):
    """Notes each message, which tells one that the broker lost from one that was never sent."""

    Channel = _Channel
