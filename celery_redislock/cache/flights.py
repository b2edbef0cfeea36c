"""Lets the callers in one process share the work of filling an entry."""

from collections.abc import Callable
from concurrent.futures import Future

from celery.exceptions import SoftTimeLimitExceeded

from ..locks.callers import current_caller
from .entry import Entry


class Flight(Future[bytes | None]):
    """Ends with the value's bytes, with the leader's error, or with None if it was interrupted."""

    def __init__(self) -> None:
        super().__init__()
        self.leader = current_caller()


class Flights:
    def __init__(self) -> None:
        self._open: dict[bytes, Flight] = {}

    def lead_or_follow(self, key: bytes, fill: Callable[[], Entry]) -> Entry | Flight:
        """What `fill` returns, or another caller's flight once it has ended."""
        mine, payload = Flight(), None
        error: Exception | None = None
        try:
            flight = self._open.setdefault(key, mine)
            if flight.leader is not mine.leader:
                flight.exception()
                return flight
            entry = fill()
            payload = entry.payload
            return entry
        except SoftTimeLimitExceeded:
            raise
        except Exception as problem:
            error = problem
            raise
        finally:
            if self._open.get(key) is mine:
                self.close(key)
            if error is None:
                mine.set_result(payload)
            else:
                mine.set_exception(error)

    def close(self, key: bytes) -> None:
        """Later callers do not join the flight that is under way."""
        self._open.pop(key, None)
