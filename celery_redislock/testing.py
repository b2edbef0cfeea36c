"""Helpers for unit tests of your own tasks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from uuid import uuid4

from .cache.local import clear_all
from .locks.callers import current_caller
from .locks.lock import held_error
from .storage import memory
from .tasks.declaration import Declaration
from .timing.lease import Lease
from .values.errors import LockConfigError
from .values.options import LockOptions
from .values.stable import digest
from .values.text import compact_json, encode

__all__ = ["hold_lock", "reset_memory"]


def reset_memory() -> None:
    """Empties `memory://`, and this process's copies of cache entries. It touches no server."""
    # A lock that a failed test left held would let the next test in, because it is reentrant.
    holds = current_caller().holds
    for keeper, name in list(holds):
        if keeper.store.links[0].address.startswith("memory"):
            keeper.release(holds.pop((keeper, name)))
    memory.reset_memory()
    clear_all()


@contextmanager
def hold_lock(task: Any, /, *args: Any, **kwargs: Any) -> Iterator[str]:
    """Holds the lock of `task(*args, **kwargs)`, as a run of that call on another worker would.

    It takes every permit of a `limit`, and gives the pretended run's task id. A plain `Lock`
    would not do: it is reentrant, so it lets in a task that the test calls.
    """
    declaration: Declaration | None = getattr(task, "_declaration", None)
    if declaration is None:
        raise LockConfigError(f"hold_lock needs a singleton task, and {task!r} is not one.")
    keeper, target = declaration.keeper, declaration.target_of(args, kwargs)
    options = LockOptions(limit=declaration.options.limit)
    task_id = str(uuid4())
    about = {"task": task.name, "id": task_id, "worker": "hold_lock", "job": target.job}
    about |= {"message": task_id, "key": digest(encode(target.key))}
    record = compact_json(about).encode()
    with ExitStack() as held:
        for _ in range(options.limit):
            lease = Lease(target.name, keeper.store.keys(target.name), options, record)
            answer = keeper.acquire(lease, current_caller().runner, 0)
            if answer.status != "granted":
                raise held_error(target.name, answer.holders, 0, "hold_lock")
            held.callback(keeper.release, lease)
        yield task_id
