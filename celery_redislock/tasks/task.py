"""The task class."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery import Task
from celery.utils.imports import symbol_by_name

from ..values.errors import LockConfigError
from ..values.keys import Key
from ..values.options import Duration, OnLocked, OnLost, OnUnavailable
from .apps import is_borrowed
from .call import running_call
from .declaration import Declaration
from .publish import Publisher, with_overrides
from .request import SingletonRequest
from .run import run_locked
from .status import LockStatus, lock_status


class SingletonTask(Task):  # type: ignore[misc]
    """A task that runs under a Redis lock. Give its options to `@app.task`, or as attributes.

    The lock wraps `run` and not `__call__`. So no base class can bypass it, and it is taken
    inside whatever context a base class sets up.
    """

    key: Key
    on_locked: OnLocked
    max_wait: Duration | None
    backoff: Duration
    lease: Duration
    renew: bool
    max_hold: Duration | None
    on_lost: OnLost
    on_unavailable: OnUnavailable
    once_per: Any
    only_if: Callable[..., object] | None
    limit: int
    stripes: int | None
    dedupe: bool
    debounce: Duration | None

    _tracks_started = False

    def __new__(cls, *args: Any, **kwargs: Any) -> "SingletonTask":
        task: SingletonTask = super().__new__(cls)
        task.run = task.run
        return task

    def __setattr__(self, name: str, value: Any) -> None:
        # `autoretry_for` and tracing libraries wrap `run`. The lock stays outermost, so that it is
        # still held when a retry is sent.
        if name == "run" and getattr(value, "locked_run", None) is not value:
            value = _locking(self, value)
        super().__setattr__(name, value)

    @classmethod
    def bind(cls, app: Any) -> Any:
        declared_run = cls.run
        super().bind(app)
        if cls.track_started:
            # Celery would store STARTED before we know whether this delivery runs.
            cls._tracks_started, cls.track_started = True, False
        # Not `app.tasks`, which would finalize the app.
        for task in [task for task in app._tasks.values() if type(task) is cls]:
            # `task_annotations` have replaced it. As in Celery, an earlier autoretry hides them.
            if cls.run != declared_run and not hasattr(task, "_orig_run"):
                del task.run
                task.run = task.run
            with _refused_unless_borrowed(task):
                _ = Declaration.of(task).options
        return app

    def start_strategy(self, app: Any, consumer: Any, **kwargs: Any) -> Any:
        # A worker that cannot lock must not start, or it would fail every call that it takes.
        with _refused_unless_borrowed(self):
            self._declaration.compile()
        request = symbol_by_name(self.Request)  # type: ignore[has-type]
        if not issubclass(request, SingletonRequest):
            self.Request = type("Request", (SingletonRequest, request), {})
        return super().start_strategy(app, consumer, **kwargs)

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        *more: Any,
        lock: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """As in Celery. The result's `deduplicated` says whether it is another call's."""
        if task_id is not None:
            options["task_id"] = task_id
        if more:
            options.update(zip(("producer", "link", "link_error", "shadow"), more, strict=False))
        if lock is not None:
            options = with_overrides(self._declaration, options, lock)
        apply_async = super().apply_async
        if self._publisher.is_eager():
            result = apply_async(args, kwargs, **options)
            result.deduplicated = False
            return result
        return self._publisher.publish(apply_async, args, kwargs, options)

    def apply(self, *args: Any, lock: Mapping[str, Any] | None = None, **options: Any) -> Any:
        if lock is not None:
            options = with_overrides(self._declaration, options, lock)
        return super().apply(*args, **options)

    def on_replace(self, sig: Any) -> Any:
        if (call := running_call.get()) is not None and call.task is self:
            call.replaced = True
        return super().on_replace(sig)

    def lock_status(self, *args: Any, **kwargs: Any) -> LockStatus:
        """Whether a call with these arguments is queued or running."""
        return lock_status(self._declaration, self._declaration.target_of(args, kwargs))

    @functools.cached_property
    def _declaration(self) -> Declaration:
        self._get_app()
        return Declaration.of(self)

    @functools.cached_property
    def _publisher(self) -> Publisher:
        return Publisher(self)


@contextmanager
def _refused_unless_borrowed(task: SingletonTask) -> Iterator[None]:
    """Another app's task must not stop this one. If it is called all the same, it fails."""
    try:
        yield
    except LockConfigError:
        if not is_borrowed(task):
            raise


def _locking(task: SingletonTask, body: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(body, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if task.run is not run and _is_running(task, args, kwargs):
            return body(*args, **kwargs)  # The wrapper's own lock has admitted this call.
        return run_locked(task, body, args, kwargs)

    run.locked_run = run  # type: ignore[attr-defined]
    return run


def _is_running(task: SingletonTask, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    call = running_call.get()
    return (
        call is not None and call.task is task and (tuple(call.args), call.kwargs) == (args, kwargs)
    )
