"""The worker signals that start and stop renewal, the prefork backup and the sweep."""

import logging
import os
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any

from celery import concurrency, signals
from celery.concurrency.prefork import TaskPool as PreforkPool

from ..locks.callers import current_caller
from ..locks.locks import Locks
from ..process import logger
from ..timing.backup import Backup, Notes
from ..timing.keeper import Keeper
from ..values.errors import LockConfigError
from .call import delivered_call
from .request import withdraw
from .sweeper import Sweeper
from .task import SingletonTask

_task_started: ContextVar[float] = ContextVar("redislock_task_started", default=float("inf"))


class _Worker:
    """Celery holds receivers weakly, so these last as long as the worker that they serve."""

    def __init__(self, controller: Any, keeper: Keeper) -> None:
        self._controller, self._app, self._keeper = controller, controller.app, keeper
        self._sweeper: Sweeper | None = None
        self._backup: Backup | None = None
        pool = concurrency.get_implementation(controller.pool_cls)
        if issubclass(pool, PreforkPool) and hasattr(os, "waitid"):
            self._backup = Backup(keeper.store)
            self._backup.start()
            signals.worker_before_create_process.connect(self.before_fork)
            signals.worker_process_init.connect(self.on_child_start)
            signals.worker_process_shutdown.connect(self.on_child_exit)
        signals.worker_ready.connect(self.on_ready)
        signals.worker_shutdown.connect(self.on_shutdown)
        signals.task_unknown.connect(self.on_unknown_task)

    def before_fork(self, **_: Any) -> None:
        """Compiling a task takes milliseconds, which each child would spend again."""
        for task in self._app.tasks.values():
            if isinstance(task, SingletonTask):
                with suppress(LockConfigError):  # `start_strategy` reports it.
                    task._declaration.compile()

    def on_child_start(self, **_: Any) -> None:
        assert self._backup is not None
        self._keeper.notes = Notes(self._backup.to_parent)

    def on_child_exit(self, **_: Any) -> None:
        self._keeper.close()

    def on_ready(self, sender: Any, **_: Any) -> None:
        calls = self._keeper.store.calls
        has_tasks = any(isinstance(task, SingletonTask) for task in self._app.tasks.values())
        if sender.controller is self._controller and has_tasks and calls and not self._sweeper:
            self._sweeper = Sweeper(self._app, self._keeper, calls)
            self._sweeper.start()

    def on_shutdown(self, sender: Any, **_: Any) -> None:
        """Not `worker_shutting_down`: tasks still run after that, and keep their locks."""
        if sender is self._controller:
            for service in (self._sweeper, self._backup):
                if service is not None:
                    service.stop()
            self._keeper.close()

    def on_unknown_task(self, sender: Any, message: Any, id: str, **_: Any) -> None:
        if sender.controller is self._controller:
            withdraw(self._app, message.headers, id)


def _on_worker_init(sender: Any, **_: Any) -> None:
    _follow_tasks()
    with suppress(LockConfigError):  # Each task says so itself, with its name.
        sender.redislock = _Worker(sender, Locks.for_app(sender.app).keeper)


def _follow_tasks(**_: Any) -> None:
    signals.task_prerun.connect(_before_task)
    signals.task_postrun.connect(_after_task)


def _before_task(task: Any, **_: Any) -> None:
    if not task.request.is_eager:
        _task_started.set(monotonic())


def _after_task(task: Any, task_id: str, state: str | None, **_: Any) -> None:
    request = task.request
    if request.is_eager:
        return
    current_caller().release_scoped(since=_task_started.get())
    if not isinstance(task, SingletonTask):
        return
    call = delivered_call.get()
    delivered_call.set(None)
    if call is not None:
        call.after_result(state)
    # A call that is not accounted for has failed before it reached Redis.
    if call is None or not call.accounted or call.was_published_for_another_key():
        withdraw(task.app, request.headers, task_id)


def _after_setup_logger(loglevel: Any, **_: Any) -> None:
    """Skips and deferrals are logged at INFO, and a worker's default level would hide them."""
    if loglevel == logging.WARNING and logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def connect_signals() -> None:
    signals.worker_init.connect(_on_worker_init)
    signals.worker_process_init.connect(_follow_tasks)  # A spawned child inherits no receivers.
    signals.after_setup_logger.connect(_after_setup_logger)
