"""What the worker's main process does for a singleton task's message."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

from celery.worker.request import Request

from ..locks.locks import Locks
from ..process import logger
from .delivery import ARRIVAL, Deferred, Delivery
from .headers import LOCK_HEADER, call_header
from .settling import settle


def withdraw(app: Any, headers: Mapping[str, Any] | None, task_id: str) -> None:
    """Ends the claim or ticket of a message that will never ask for its lock."""
    header = call_header(headers, task_id)
    if "lock" in header:
        keeper = Locks.for_app(app).keeper
        keys = keeper.store.keys(header["lock"])
        action = "withdraw-copy" if header.get("copied") else "withdraw"
        settle(app, keeper, keys, header["job"], header["message"], action)


class SingletonRequest(Request):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The task sees neither. Properties reach it, and are not copied to later messages.
        arrival = {ARRIVAL: (self.content_type, monotonic())}
        self.request_dict["properties"] = self.request_dict["properties"] | arrival
        # `send_task` makes a property of `lock=`, as of any option that it does not know.
        if overrides := self.request_dict["properties"].get("lock"):
            self.request_dict[LOCK_HEADER] = overrides

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, Deferred):
            # Or monitors would show it as started for as long as it waits.
            self.send_event("task-retried", exception=repr(error), traceback=None)
        return super().on_failure(exc_info, *args, **kwargs)

    def _announce_revoked(self, reason: str, terminated: bool, *args: Any, **kwargs: Any) -> None:
        # Before the state is stored, so that whoever sees REVOKED can make a call that runs.
        try:
            if terminated:
                self._disown()
            else:
                withdraw(self.app, self.request_dict, self.id)
        except Exception:
            logger.exception("The lock did not hear that %s was revoked.", self.humaninfo())
        super()._announce_revoked(reason, terminated, *args, **kwargs)

    def _disown(self) -> None:
        """The lock stays until the process is dead, but no call counts as its duplicate."""
        declaration = self.task._declaration
        header = Delivery(self.task, self._context).header
        if "lock" in header:
            name, job = header["lock"], header["job"]
        else:
            target = declaration.target_of(self.args, self.kwargs)
            name, job = target.name, target.job
        keeper = declaration.keeper
        settle(self.app, keeper, keeper.store.keys(name), job, header["message"], "disown")
