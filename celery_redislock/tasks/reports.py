"""Never silent: one log line and one signal for each call that is held back."""

import logging
from typing import Any

from ..locks.lock import describe_holders
from ..process import logger
from ..signals import lock_contended, task_skipped
from ..storage.records import Holder, first_task_id
from ..values.text import call_label, printable, quoted


def call_name(task: Any, task_id: str | None) -> str:
    """A call that is dropped at publish has no id either, so none is not always a direct call."""
    return call_label(task.name, task_id) if task_id else printable(task.name)


def log(task: Any, task_id: str | None, what: str, name: str, why: str) -> None:
    if logger.isEnabledFor(logging.INFO):
        call = call_name(task, task_id)
        logger.info("%s %s: the lock %s %s.", call, what, quoted(name), printable(why))


def contended(
    task: Any, task_id: str | None, name: str, holders: list[Holder], outcome: str, what: str = ""
) -> None:
    """Without `what` nothing is logged, because a skip or an error follows that says it all."""
    if what:
        log(task, task_id, what, name, describe_holders(holders))
    if lock_contended.receivers:
        holder = first_task_id(holders)
        lock_contended.send(task, name=name, task_id=task_id, holder=holder, outcome=outcome)


def skipped(
    task: Any, task_id: str | None, name: str, reason: str, holder: str | None, why: str
) -> None:
    log(task, task_id, f"skipped ({reason})", name, why)
    if task_skipped.receivers:
        task_skipped.send(task, name=name, task_id=task_id, reason=reason, holder=holder)
