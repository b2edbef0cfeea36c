"""Keeps a process's leases alive, and says when one is lost.

Two threads, because a renewal can hang: one talks to Redis, and one only watches the clock.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from ..forks import reset_now_and_after_fork
from ..process import has_ended
from ..signals import lock_renewed
from ..storage.server import DEFAULT_TIMEOUT
from ..storage.store import GONE, RENEWED, Store
from ..values.errors import LockUnavailable
from .courier import courier
from .lease import RENEW_AFTER, Lease
from .ticker import Ticker

#: A request that failed and is worth repeating. It gets a store and a timeout.
Chore = Callable[[Store, float], object]

#: Leases that are due within this share of their length join the batch.
_BATCH_WINDOW = 0.1
_BATCH_SIZE = 1000
_CHORE_TIMEOUT = 0.25
_SHORTEST_TIMEOUT = 0.05
_MOST_CHORES = 10_000
#: How often a body that has lost its lock is checked on, until it has unwound.
_INSIST_EVERY = 0.05


def renew(store: Store, leases: list[Lease]) -> list[int | LockUnavailable]:
    """Renews a batch, and moves each lease's deadline and next renewal to match."""
    now = monotonic()
    earned = [lease.ask_for(now) for lease in leases]
    # Half of the time that is left, so that a request that hangs is never the last.
    left = min(lease.deadline for lease in leases) - now
    results = store.renew(leases, min(max(left / 2, _SHORTEST_TIMEOUT), DEFAULT_TIMEOUT))
    for lease, deadline, result in zip(leases, earned, results, strict=True):
        length = lease.options.lease
        if result == RENEWED:
            lease.deadline = max(lease.deadline, deadline)
            lease.renew_at = now + length * RENEW_AFTER
        else:
            lease.renew_at = now + min(length / 30, 1.0)
    return results


class Watchdog:
    def __init__(self, store: Store) -> None:
        self._shared_store = store
        self._leases: dict[Lease, bool] = {}
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        for lease in self._leases:
            lease.ended = True
        self._leases = {}
        self._chores: deque[tuple[Chore, float]] = deque(maxlen=_MOST_CHORES)
        self._store: Store | None = None
        self._renewer = Ticker("renewal", self.renew_due, self._disconnect)
        self._timer = Ticker("deadlines", self.expire_due, lambda: None)

    def watch(self, lease: Lease) -> None:
        self._leases[lease] = True
        if lease.deadline < self._timer.due:
            courier.start()
            self._timer.expect(lease.deadline)
        if lease.renew_at < self._renewer.due:
            self._renewer.expect(lease.renew_at)

    def forget(self, lease: Lease) -> None:
        self._leases.pop(lease, None)
        if lease.backup is not None:
            lease.backup.erase(lease)

    def abandon(self, lease: Lease) -> None:
        """Ends a lease without a release. It expires, or is freed when this child is dead."""
        if not lease.ended:  # In a forked process it has, and the notes are the parent's.
            if lease.backup is not None:
                lease.backup.dismiss(lease)
            lease.ended = True
            self._leases.pop(lease, None)

    def lose(self, lease: Lease, reason: str) -> None:
        if not lease.ended and lease.lost is None:
            lease.mark_lost(reason)
            if lease.backup is not None:
                lease.backup.dismiss(lease)
            courier.post(lease.report_loss)
            if (on_lost := lease.on_lost) is not None:
                self._timer.expect(monotonic() + _INSIST_EVERY)
                on_lost()

    def repeat(self, chore: Chore, seconds: float) -> None:
        """Tries the chore in the background until it works or the time is up."""
        self._chores.append((chore, monotonic() + seconds))
        self._renewer.expect(0)

    def stop(self) -> None:
        """Tries what is left to do once more. The threads end when the last lease has."""
        self._do_chores(self._shared_store, math.inf)
        self._chores.clear()
        self._renewer.stop_when_idle()
        self._timer.stop_when_idle()

    def expire_due(self) -> float:
        """One tick of the thread that watches the clock. Returns when the next is due."""
        now, soonest = monotonic(), math.inf
        for lease in self._leases.copy():
            if lease.lost and not lease.ended and (on_lost := lease.on_lost) is not None:
                on_lost()
                soonest = min(soonest, now + _INSIST_EVERY)
            elif now >= lease.deadline and (reason := lease.overdue(now)):
                self.lose(lease, reason)
                if has_ended(lease.runner()):
                    self.forget(lease)
            elif lease.deadline < soonest:
                soonest = lease.deadline
        return soonest

    def renew_due(self) -> float:
        """One tick of the thread that talks to Redis. Returns when the next is due."""
        # Connections of its own: under gevent a socket belongs to one thread.
        store = self._store = self._store or self._shared_store.clone()
        now = monotonic()
        due = []
        for lease in self._leases.copy():
            if lease.lost or lease.renew_at > now + lease.options.lease * _BATCH_WINDOW:
                continue
            if lease.ended:  # An exception may have cut its release short.
                self.forget(lease)
            elif has_ended(lease.runner()):
                self.lose(lease, "its thread or asyncio task ended without releasing it")
                self.forget(lease)
                self._chores.append((partial(_release, lease), lease.deadline))
            else:
                due.append(lease)
        for start in range(0, len(due), _BATCH_SIZE):
            self._renew(store, due[start : start + _BATCH_SIZE])
        renewals = (lease.renew_at for lease in self._leases.copy() if not lease.lost)
        soonest = min(renewals, default=math.inf)
        self._do_chores(store, soonest)
        return min(soonest, monotonic() + 0.1) if self._chores else soonest

    def _renew(self, store: Store, leases: list[Lease]) -> None:
        for lease, result in zip(leases, renew(store, leases), strict=True):
            if result == RENEWED:
                if lock_renewed.receivers:
                    courier.post(partial(lease.send, lock_renewed, token=lease.token))
            elif result == GONE:
                self.lose(lease, "its key was deleted, or expired and may have a new holder")
            elif not isinstance(result, LockUnavailable):
                self.lose(lease, "an operator released it")

    def _do_chores(self, store: Store, until: float) -> None:
        while (now := monotonic()) < until:
            try:
                chore, give_up = self._chores.popleft()
            except IndexError:
                return
            try:
                if now < give_up:
                    chore(store, max(min(_CHORE_TIMEOUT, until - now), _SHORTEST_TIMEOUT))
            except LockUnavailable:
                self._chores.append((chore, give_up))
                return

    def _disconnect(self) -> None:
        if self._store is not None:
            self._store.close()


def _release(lease: Lease, store: Store, timeout: float) -> None:
    store.release(lease, None, timeout)
