"""What an operation is aimed at: a Celery app, or a `Locks`, which has no tasks."""

from typing import Any

from celery import Celery

from ..locks.locks import Locks
from ..tasks.declaration import Declaration
from ..tasks.task import SingletonTask
from ..values.errors import LockConfigError


def locks_of(target: Any) -> Locks:
    if isinstance(target, Locks):
        return target
    if not isinstance(target, Celery):
        # Only its type: it may be a URL with a password.
        raise LockConfigError(f"Give a Celery app or a Locks, not a {type(target).__name__}.")
    return Locks.for_app(target)


def declarations_of(target: Any) -> dict[str, Declaration]:
    """The singleton tasks that the app has imported, by name."""
    tasks = {} if isinstance(target, Locks) else target.tasks
    return {
        name: task._declaration
        for name, task in sorted(tasks.items())
        if isinstance(task, SingletonTask)
    }
