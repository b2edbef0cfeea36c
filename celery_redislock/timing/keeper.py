"""The life of a lease: wait for it, hold it, give it back."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from ..forks import reset_now_and_after_fork
from ..process import logger, process_name
from ..signals import lock_acquired, lock_released
from ..storage.records import ASK_FOR_JOINERS, GRANTED, Answer, Closing, Released
from ..storage.store import Store
from ..values.errors import LockConfigError, LockUnavailable
from ..values.text import compact_json, quoted
from .backup import Notes
from .lease import Lease
from .wakeups import Wakeups
from .watchdog import Watchdog

_OUTAGE_PAUSE = 0.1
_ASSUMED_HELD = Released(True)


class Keeper:
    """Owns one store's threads and connections."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.watchdog = Watchdog(store)
        self._wakeups = Wakeups(store)
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self.worker = process_name()
        #: What others are told about a holder that is not a task.
        self.about = compact_json({"worker": self.worker}).encode()
        #: In a prefork child, where it tells the parent about its leases.
        self.notes: Notes | None = None

    def acquire(
        self,
        lease: Lease,
        runner: Callable[[], Any],
        wait: float,
        on_wait: Callable[[Lease, Answer], None] | None = None,
    ) -> Answer:
        """The one wait loop. Returns Redis's last answer.

        A granted lease is being renewed when this returns. Any other is withdrawn, in the
        background if Redis does not answer.
        """
        lease.runner = runner
        started = monotonic()
        try:
            unheard = self._wakeups.unheard
            if wait > 0:
                lease.channel = self._wakeups.channel
            answer = self._bid(lease, started)
            if answer.status == "held" and wait > 0:
                with self._wakeups.bell(lease.owner, unheard) as bell:
                    if on_wait is not None:
                        on_wait(lease, answer)
                    answer = self._wait(lease, answer, bell, started + wait)

            if answer.status != "granted":
                self._withdraw(lease, in_line=wait > 0)
                if answer.status == "limit":
                    raise other_limit(lease.name, answer.number, lease.options.limit)
                return answer
            self.watchdog.watch(lease)
            if lock_acquired.receivers:
                lease.send(lock_acquired, token=lease.token, waited=monotonic() - started)
            return answer
        except LockUnavailable:
            # The bid may have been granted with its reply lost.
            self._withdraw(lease, in_line=False)
            self._release_later(lease, None)
            raise
        except BaseException:
            self._withdraw(lease, in_line=True)
            raise

    def release(self, lease: Lease, closing: Closing | None = None) -> Released:
        """Never raises a `LockError`: see `lease.lost` afterwards."""
        if lease.ended:
            return _ASSUMED_HELD
        now = monotonic()
        overdue = lease.overdue(now) if now >= lease.deadline else None
        lease.ended = True
        try:
            try:
                released = self.store.release(lease, closing)
            except LockUnavailable as error:
                logger.warning("The lock %s is not released yet. %s", quoted(lease.name), error)
                released = _ASSUMED_HELD
                self._release_later(lease, closing)
            self.watchdog.forget(lease)
        except BaseException:
            self.watchdog.forget(lease)
            self._release_later(lease, closing)
            raise
        if released.wants_outcome:
            lease.ended = False
            return released
        if overdue or not released.was_held:
            lease.mark_lost(overdue or "its key was gone, another's, or released by an operator")
        if lease.lost:
            lease.report_loss()
        elif lock_released.receivers:
            lease.send(lock_released, token=lease.token, held=now - lease.granted_at)
        return released

    def close(self) -> None:
        self.watchdog.stop()
        self._wakeups.stop()
        self.store.close()

    def _bid(self, lease: Lease, now: float, last_try: bool = False) -> Answer:
        lease.begin(now)
        if self.notes is not None:
            self.notes.write(lease)
        reply = self.store.acquire(lease)
        answer = GRANTED
        if isinstance(reply, int):
            lease.token = reply
        elif reply.status == "granted":
            lease.token, answer = reply.number, reply
        else:
            return reply
        if (now := monotonic()) < lease.deadline:
            return answer
        if not last_try:  # The grant came too late to be trusted. Asking again extends it.
            return self._bid(lease, now, last_try=True)
        raise LockUnavailable(
            f"Redis took longer to grant the lock {quoted(lease.name)} than its lease lasts."
        )

    def _wait(self, lease: Lease, answer: Answer, bell: Any, give_up: float) -> Answer:
        pause = answer.number / 1000
        while (left := give_up - monotonic()) > 0:
            self._wakeups.wait(bell, min(pause, left))
            try:
                latest = self._bid(lease, monotonic())
            except LockUnavailable:
                if monotonic() >= give_up:
                    raise
                pause = _OUTAGE_PAUSE
                continue
            if latest.status != "held":
                return latest
            answer, pause = latest, latest.number / 1000
        return answer

    def _withdraw(self, lease: Lease, in_line: bool) -> None:
        was_open, lease.ended = not lease.ended, True
        self.watchdog.forget(lease)
        if was_open and in_line:
            try:
                self.store.release(lease)
            except LockUnavailable:
                self._release_later(lease, None)

    def _release_later(self, lease: Lease, closing: Closing | None) -> None:
        if closing is not None and closing.outcome == ASK_FOR_JOINERS:
            closing = closing._replace(outcome=b"")
        self.watchdog.repeat(
            lambda store, timeout: store.release(lease, closing, timeout, again=True),
            max(lease.options.lease, 60.0) if closing else lease.options.lease,
        )


def other_limit(name: str, held_with: int, asked_with: int) -> LockConfigError:
    return LockConfigError(
        f"The lock {quoted(name)} is held with limit={held_with}, and was asked for with "
        f"limit={asked_with}. Use one limit for a name."
    )
