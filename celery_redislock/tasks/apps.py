"""Which app a task or a call belongs to. Apps may share a process, and the locks' Redis."""

import sys
from typing import Any

from celery import Task

from ..values.stable import digest
from ..values.text import encode


def is_borrowed(task: Any) -> bool:
    """Celery copies each `@app.task` into every other app of the process."""
    declared = getattr(sys.modules.get(task.__module__), task.__name__, None)
    return bool(
        isinstance(declared, Task) and declared.name == task.name and declared.app is not task.app
    )


def app_identity(app: Any) -> str:
    """The name is not enough: many apps are called "tasks", or nothing."""
    broker = app.connection_for_write()
    place = f"{broker.hostname} {broker.port} {broker.virtual_host}"
    return f"{app.main}@{digest(encode(place))[:8]}"


def is_ours(app: Any, about: dict[str, Any]) -> bool:
    """Whether this app has the broker and the result backend of a ticket's or a holder's call."""
    task = app.tasks.get(about.get("task"))
    return (task is not None and not is_borrowed(task)) or about.get("app") == app_identity(app)
