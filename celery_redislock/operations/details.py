"""All that is known about one lock."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..storage.store import Store
from ..tasks.declaration import Declaration
from ..values.errors import LockConfigError
from ..values.names import Name, clean_name
from ..values.periods import restated
from ..values.text import did_you_mean, printable, quoted
from .facts import JobInfo, LockInfo, between, lock_info, moment
from .reading import reading
from .targets import declarations_of, locks_of

_LISTED_CALLS = 20


def show_lock(
    target: Any,
    name: Name,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> LockInfo:
    """`name` is a lock's, or a task's: then it is the lock of a call with these arguments."""
    store, declarations = locks_of(target).keeper.store, declarations_of(target)
    name = key = clean_name(name)
    if isinstance(args, str):
        raise LockConfigError(f"args is a list of a call's arguments: write [{quoted(args)}].")
    named_task = declarations.get(name)
    has_arguments = args is not None or kwargs is not None
    if has_arguments and named_task is None:
        raise LockConfigError(
            f"Arguments go with a task's name, and {quoted(name)} is not a singleton task."
            f"{did_you_mean(name, declarations)}"
        )
    lock = _inspect(store, name)
    if named_task is not None and (has_arguments or not lock.in_use):
        try:
            called = named_task.target_of(args, kwargs)
        except Exception as problem:  # A key function may raise anything.
            raise LockConfigError(
                f"{quoted(name)} is a task, and its lock could not be worked out "
                f"({printable(problem)}). Give a call's args or kwargs, or the lock's name."
            ) from None
        key, lock = called.key, _inspect(store, called.name)
    jobs = (_job(store, task, key, task is named_task) for task in declarations.values())
    return replace(lock, jobs=[job for job in jobs if job is not None])


def _inspect(store: Store, name: str) -> LockInfo:
    with reading(store, name):
        return lock_info(name, store.inspect(store.keys(name), tickets=_LISTED_CALLS))


def _job(store: Store, task: Declaration, key: str, asked_for: bool) -> JobInfo | None:
    """Redis knows a job only by a digest, so each task has to be tried."""
    period = task.options.once_per
    target = task.target_for(key)
    with reading(store, target.name):
        snapshot = store.inspect(store.keys(target.name), target.job)
    job = JobInfo(task.name, None, None, None, None, None)
    if snapshot.queued:
        task_id, since = snapshot.queued
        job = replace(job, queued_id=task_id, queued_for=between(since, snapshot.now))
    if period is None:
        return job if snapshot.queued else None
    if snapshot.last_run is None:
        is_known = asked_for or snapshot.queued
        return replace(job, next_due=moment(snapshot.now)) if is_known else None
    last = restated(period, snapshot.last_run, task.app.timezone)
    started, ended, due = map(moment, (last.started, last.ended, last.due))
    return replace(job, last_started=started, last_ended=ended, next_due=due)
