"""What an operation is aimed at: a Celery app, or a `Locks`, which has no tasks."""

from typing import Any

from ..locks.locks import Locks
from ..tasks.declaration import Declaration
from ..tasks.task import SingletonTask


def locks_of(target: Any) -> Locks:
    return target if isinstance(target, Locks) else Locks.for_app(target)


def declarations_of(target: Any) -> dict[str, Declaration]:
    """The singleton tasks that the app has imported, by name."""
    tasks = {} if isinstance(target, Locks) else target.tasks
    return {
        name: task._declaration
        for name, task in sorted(tasks.items())
        if isinstance(task, SingletonTask)
    }
