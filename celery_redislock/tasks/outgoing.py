"""One call on its way to the broker."""

from collections.abc import Callable
from typing import Any

from ..process import logger
from ..storage.link import Keys
from ..values.errors import LockUnavailable
from . import reports
from .declaration import Target
from .headers import CALL_HEADER, LOCK_HEADER, CallHeader, new_message, new_task_id
from .producer import BorrowingProducer
from .settling import settle

#: Celery's own `apply_async`.
Send = Callable[..., Any]

_NOT_PLAIN = ("task_id", "link", "link_error", "countdown", "eta", "chord", "group_id", "retries")
_OWN_PRODUCER = ("producer", "publisher", "connection")


class Outgoing:
    __slots__ = (
        "_send",
        "args",
        "borrows",
        "header",
        "keys",
        "kwargs",
        "options",
        "plain",
        "target",
        "task",
    )

    #: Set once it is known that Redis will be asked about the call.
    target: Target
    keys: Keys

    def __init__(
        self, task: Any, send: Send, args: Any, kwargs: Any, options: dict[str, Any], borrows: bool
    ) -> None:
        self.task, self._send = task, send
        self.args, self.kwargs, self.options = args, kwargs, options
        #: Our producer may publish it.
        self.borrows = borrows and not (options and any(map(options.get, _OWN_PRODUCER)))
        #: Nothing depends on this very message being the one that runs.
        self.plain = not options or not (
            any(map(options.get, _NOT_PLAIN))
            or options.get("chain") is not None
            or LOCK_HEADER in (options.get("headers") or ())
        )
        task_id = options.get("task_id") or new_task_id()
        self.header: CallHeader = {
            "id": task_id,
            "message": task_id if self.plain else new_message(),
        }

    @property
    def overrides(self) -> Any:
        return None if self.plain else (self.options.get("headers") or {}).get(LOCK_HEADER)

    def send(self, **extra: Any) -> Any:
        headers = {**(self.options.get("headers") or {}), CALL_HEADER: self.header}
        options = {**self.options, **extra, "task_id": self.header["id"], "headers": headers}
        if self.borrows and not options.get("producer"):
            with BorrowingProducer(self.task.app) as producer:
                result = self._send(self.args, self.kwargs, **options | {"producer": producer})
        else:
            result = self._send(self.args, self.kwargs, **options)
        result.deduplicated = False
        return result

    def give_up(self, error: BaseException) -> None:
        """Its publish failed, so it must hold up no later call, and nobody who shares it."""
        task, header = self.task, self.header
        keeper = task._declaration.keeper
        status = settle(task.app, keeper, self.keys, self.target.job, header["message"], "unsent")
        if status == "shared" and not task.ignore_result:
            failure = error if isinstance(error, Exception) else LockUnavailable(repr(error))
            try:
                task.backend.mark_as_failure(header["id"], failure)
            except Exception:
                name = reports.call_name(task, header["id"])
                logger.exception("%s was not published, and its failure was not stored.", name)
