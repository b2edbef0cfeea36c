"""Publishing the refresh that a stale read asks for."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from ..process import logger
from ..values.text import printable


class Refreshes:
    """Publishes from a thread, so that a slow broker delays no reader."""

    def __init__(self) -> None:
        # An executor finishes its work at exit, so a short script's refresh is still sent.
        self._sender = ThreadPoolExecutor(1, "redislock-refresh")
        self._stalled_at = 0.0

    def request(self, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        asked_at = monotonic()

        def send() -> None:
            if asked_at < self._stalled_at:  # No backlog for a dead broker: readers ask again.
                return
            started = monotonic()
            try:
                task.apply_async(args, kwargs, ignore_result=True, retry=False)
            except Exception as error:
                if monotonic() - started > 1:
                    self._stalled_at = monotonic()
                logger.warning(
                    "%s: a stale entry is not refreshed: %s", task.name, printable(error)
                )

        if task.app.conf.task_always_eager:
            send()
            return
        try:
            self._sender.submit(send)
        except RuntimeError:  # The main thread has ended.
            send()
