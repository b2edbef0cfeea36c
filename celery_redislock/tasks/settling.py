"""Changes to a message's state that can wait for Redis. settle.lua lists the actions."""

from typing import Any

from ..storage.link import Keys
from ..timing.keeper import Keeper
from ..timing.lease import Lease
from ..values.errors import LockUnavailable
from .hand_off import hand_off

_SETTLE_TIMEOUT = 1.0
_KEEP_TRYING = 600.0


def settle(
    app: Any, keeper: Keeper, keys: Keys, job: str, message: str, action: str, ttl: int = 0
) -> str:
    """If Redis does not answer, the change is made in the background."""
    try:
        status, offers = keeper.store.settle(keys, job, message, action, ttl, b"", _SETTLE_TIMEOUT)
    except LockUnavailable:
        settle_later(keeper, keys, job, message, action, ttl)
        return "unknown"
    hand_off(app, keeper, offers)
    return status


def settle_later(
    keeper: Keeper, keys: Keys, job: str, message: str, action: str, ttl: int = 0
) -> None:
    keeper.watchdog.repeat(
        lambda store, timeout: store.settle(keys, job, message, action, ttl, b"", timeout),
        _KEEP_TRYING,
    )


def stamp_later(keeper: Keeper, keys: Keys, job: str) -> None:
    """Keeps the record that a "latest" call is judged by, however late the call comes back."""
    keeper.watchdog.repeat(
        lambda store, timeout: store.calls and store.calls.stamp(keys, job, timeout), _KEEP_TRYING
    )


class OutlivedLease(Lease):
    """Of a shared run that goes on without its lock. The sweep would take it for dead."""

    __slots__ = ()

    def mark_lost(self, reason: str) -> None:
        if self.lost is None and (call := self.call) is not None:
            keeper = self.task._declaration.keeper
            settle_later(keeper, self.keys, call.job, call.message, "unwatch")
        super().mark_lost(reason)
