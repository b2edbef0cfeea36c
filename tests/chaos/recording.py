"""Writing the history, from any process of a run."""

import os
from time import monotonic

from kombu.transport import redis

from tests.chaos.plan import CALLER, LEASE
from tests.support import Journal

NODE_VARIABLE = "CHAOS_NODE"
#: A process that takes this long over one step was not running, as if it had been paused.
STALL = LEASE / 20

journal = Journal()


def record(event, /, **fields):
    # Every process of a machine reads the same monotonic clock.
    node = os.environ.get(NODE_VARIABLE, CALLER)
    journal.record(event, **{"time": monotonic(), "node": node, **fields})


class _Channel(redis.Channel):
    def _put(self, queue, message, **kwargs):
        super()._put(queue, message, **kwargs)
        record("sent", id=message["headers"].get("id"), tag=message["properties"]["delivery_tag"])


class Transport(redis.Transport):
    """Notes each message, which tells one that the broker lost from one that was never sent."""

    Channel = _Channel
