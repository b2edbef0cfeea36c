"""Waiting on a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

POLL_INTERVAL = 0.01


def wait_until(
    condition: Callable[[], T | None], timeout: float = 30, message: str | Callable[[], str] = ""
) -> T:
    """Return the first true value of `condition()`, or raise `TimeoutError` with `message`."""
    deadline = time.monotonic() + timeout
    while True:
        overdue = time.monotonic() > deadline
        if value := condition():
            return value
        if overdue:
            awaited = message() if callable(message) else message
            raise TimeoutError(f"waited {timeout:g} s for {awaited or condition}")
        time.sleep(POLL_INTERVAL)
