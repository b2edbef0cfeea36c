"""What the workers and beats did, kept in a Redis list."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

from redis import Redis

REFRESH = "refresh_prices"
REBUILD = "rebuild_index"
PERIOD = 3
LEASE = 4

KEY = "demo:history"
MAX_EVENTS = 1000


@dataclass(frozen=True)
class Event:
    kind: str
    task: str
    task_id: str
    node: str
    time: float
    token: int | None = None
    reason: str | None = None
    holder: str | None = None


class History:
    def __init__(self, url: str, node: str) -> None:
        self.redis: Any = Redis.from_url(url)
        self.node = node

    def record(self, kind: str, task: str, task_id: str, **details: Any) -> None:
        event = json.dumps(asdict(Event(kind, task, task_id, self.node, time.time(), **details)))
        self.redis.pipeline().rpush(KEY, event).ltrim(KEY, -MAX_EVENTS, -1).execute()

    def read(self) -> list[Event]:
        events = (Event(**json.loads(entry)) for entry in self.redis.lrange(KEY, 0, -1))
        return sorted(events, key=lambda event: event.time)


def select(events: list[Event], *kinds: str, **fields: object) -> list[Event]:
    """The events of one of these kinds that have these field values."""
    return [e for e in events if e.kind in kinds and fields.items() <= vars(e).items()]
