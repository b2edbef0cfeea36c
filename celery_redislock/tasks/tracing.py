"""What a worker slot does after a message, once Celery has stored its result.

It wraps the task's tracer, which is what a pool calls. Receivers of `task_prerun` and
`task_postrun` would do, but sending those signals slows every task of the worker.
"""

from collections.abc import Callable
from time import monotonic
from typing import Any

from celery import states

from ..locks.callers import current_caller
from ..process import logger
from ..values.text import call_label
from .call import delivered_call
from .request import withdraw

Tracer = Callable[[str, Any, Any, Any], Any]


def followed(task: Any, tracer: Tracer) -> Tracer:
    def trace(task_id: str, args: Any, kwargs: Any, request: Any) -> Any:
        started, state = monotonic(), None
        try:
            traced = tracer(task_id, args, kwargs, request)
            state = traced.info.state if traced.info else states.SUCCESS
            return traced
        finally:
            try:
                current_caller().release_scoped(since=started)
                _close_call(task, task_id, request, state)
            except Exception:  # Such as a soft time limit. The result stands.
                logger.exception("%s was not cleaned up after.", call_label(task.name, task_id))

    return trace


def _close_call(task: Any, task_id: str, request: Any, state: str | None) -> None:
    if (call := delivered_call.get()) is not None:
        delivered_call.set(None)
        call.after_result(state)
    # A call that is not accounted for has failed before it reached Redis.
    if call is None or not call.accounted or call.was_published_for_another_key():
        withdraw(task.app, request, task_id)
