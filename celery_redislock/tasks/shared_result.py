"""The result that a deduplicated call gets: that of the run which stands for it."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any

from celery import states
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import AsyncResult

from ..process import logger
from ..values.text import printable

#: Publishes the run with this id again if it may be lost. Returns whether it is still queued.
Revive = Callable[[str], bool]


class ShareableResult(AsyncResult):  # type: ignore[misc]
    """Several calls may have its id. A `ResultSet`'s native join gives all but one of them None."""

    supports_native_join = False


class SharedResult(ShareableResult):
    """The run's message may be purged or lost, and no later call may come to notice.

    So a caller that waits for the result, or polls it, looks after the message meanwhile.
    """

    deduplicated = True

    _revive: Revive | None = None
    _pause = math.inf
    _next_look = math.inf

    @classmethod
    def of(cls, task: Any, task_id: str) -> "SharedResult":
        """Few callers use it, so Celery's costly constructor waits until one does."""
        result = object.__new__(cls)
        result.__dict__.update(id=task_id, backend=task.backend, _ignored=task.ignore_result)
        return result

    def __getattr__(self, name: str) -> Any:
        if "on_ready" not in vars(self):
            known = vars(self).copy()
            super().__init__(self.id, self.backend)
            self.__dict__.update(known)
        return object.__getattribute__(self, name)

    def watch(self, revive: Revive, pause: float) -> None:
        self._revive, self._pause, self._next_look = revive, pause, monotonic() + pause

    def get(self, timeout: float | None = None, *args: Any, **kwargs: Any) -> Any:
        give_up = monotonic() + (timeout or math.inf)
        while self._next_look < give_up:
            try:
                return super().get(_until(self._next_look), *args, **kwargs)
            except ResultTimeout:
                if self._cache is not None:  # It is the task's own exception.
                    raise
            self._get_task_meta()
        return super().get(timeout and _until(give_up), *args, **kwargs)

    wait = get

    def _get_task_meta(self) -> Any:
        meta = super()._get_task_meta()
        if self._revive is not None and monotonic() >= self._next_look:
            try:
                is_queued = meta["status"] not in states.READY_STATES and self._revive(self.id)
            except Exception as error:
                logger.warning("%s could not be looked after: %s", self.id, printable(repr(error)))
                is_queued = True
            self._next_look = monotonic() + self._pause if is_queued else math.inf
        return meta

    def __del__(self) -> None:
        """Celery's own unsubscribes from the id, for which the first caller may still wait."""


def _until(moment: float) -> float:
    return max(moment - monotonic(), 0.001)  # To Celery, a timeout of 0 is none.
