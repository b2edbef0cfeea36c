"""Claims made at publish, parked calls, and the sweep that looks after them."""

from contextlib import suppress
from typing import Any, NamedTuple

from ..values.errors import LockUnavailable
from ..values.text import compact_json, encode
from .layout import Layout
from .link import Keys, Link
from .records import Holder, Offer
from .scripts import Script
from .wire import Command

CLAIM = Script("claim")
PARK = Script("park")
STAMP = Script("stamp")
SWEEP = Script("sweep")
DUE = Script("due")

MOST_PARKED = 100_000
LARGEST_PARKED = 8 * 1024 * 1024
_DUE_BATCH = 500
_TURN_MILLISECONDS = 1000


class Duplicate(NamedTuple):
    task_id: str
    #: If so, the caller publishes it again.
    may_be_lost: bool


class Parked(NamedTuple):
    """park.lua's reply."""

    status: str
    task_id: str | None
    holders: list[Holder]
    offers: list[Offer]


class Calls:
    def __init__(self, link: Link, layout: Layout) -> None:
        self._link = link
        self._layout = layout

    def claim(
        self, keys: Keys, job: str, task_id: str, lease: int, timeout: float, only_ask: bool = False
    ) -> Duplicate | None:
        args: Command = (job, task_id, lease)
        reply = self._link.run(CLAIM, keys, (*args, b"ask") if only_ask else args, timeout)
        if type(reply) is bytes:
            return Duplicate(reply.decode(), False)
        return Duplicate(reply[0].decode(), True) if reply else None

    def park(
        self, keys: Keys, ticket: dict[str, Any], body: bytes, timeout: float | None = None
    ) -> Parked:
        """An offer of this very call comes back without its body."""
        args = (compact_json(ticket), body, MOST_PARKED)
        status, task_id, records, offers = self._link.run(PARK, keys, args, timeout)
        return Parked(
            status.decode(),
            task_id and task_id.decode(),
            [Holder.parse(record) for record in records],
            Offer.parse_all(keys, offers),
        )

    def due(self, app_name: str) -> list[Keys]:
        """The locks that need a sweep now. A shard that does not answer waits for the next."""
        names = self._link.shards()
        if len(names) > 1 and not self._takes_turn(app_name):
            return []
        shards = [self._layout.root + name for name in names]
        replies = self._link.run_many(DUE, [((shard + b"due",), (_DUE_BATCH,)) for shard in shards])
        return [
            (key, shard)
            for shard, keys in zip(shards, replies, strict=True)
            if not isinstance(keys, LockUnavailable)
            for key in keys
        ]

    def _takes_turn(self, app_name: str) -> bool:
        """Asking every slot of a cluster is costly, so an app's workers take turns."""
        turn = self._layout.root + b"sweeper:" + encode(app_name)
        with suppress(LockUnavailable):  # One node being down must not stop the others' sweep.
            command = (b"SET", turn, b"", b"NX", b"PX", _TURN_MILLISECONDS)
            return bool(self._link.command(turn, command))
        return True

    def sweep(self, keys: Keys) -> tuple[list[Offer], list[Holder]]:
        """The calls to publish, and the dead runs whose result others wait for."""
        offers, orphans = self._link.run(SWEEP, keys, ())
        return Offer.parse_all(keys, offers), [Holder.parse(record) for record in orphans]

    def stamp(self, keys: Keys, job: str, timeout: float) -> float:
        """When a call is published, in milliseconds on the clock of the lock's server."""
        return int(self._link.run(STAMP, keys, (job,), timeout)) / 1000
