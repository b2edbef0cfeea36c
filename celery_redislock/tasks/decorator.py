"""`@singleton_task`."""

import inspect
from collections.abc import Callable
from typing import Any, overload

from celery import Task, shared_task
from celery.local import Proxy

from ..values.errors import LockConfigError
from ..values.keys import Key
from ..values.options import Duration, OnLocked, OnLost, OnUnavailable
from .declaration import OPTION_NAMES, Declaration, refuse_near_misses
from .task import SingletonTask


class _OnAppTask(type):
    """Puts the lock on the app's task class, which is known only when Celery builds the task."""

    def __new__(mcs, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if "app" not in members:
            return super().__new__(mcs, name, bases, members)
        return type(name, (_with_lock(members["app"].Task),), members)


class _AppTask(metaclass=_OnAppTask):
    """The `base` that stands for the app's own task class."""


def _is_task(function: Any) -> bool:
    return isinstance(function, Proxy | Task)


def _with_lock(base: type) -> type:
    if issubclass(base, SingletonTask):
        return base
    return type(f"Singleton{base.__name__}", (SingletonTask, base), {"__module__": __name__})


@overload
def singleton_task(function: Callable[..., Any], /) -> SingletonTask: ...


@overload
def singleton_task(
    *,
    key: Key = None,
    on_locked: OnLocked | None = None,
    max_wait: Duration | None = None,
    backoff: Duration | None = None,
    lease: Duration | None = None,
    renew: bool | None = None,
    max_hold: Duration | None = None,
    on_lost: OnLost | None = None,
    on_unavailable: OnUnavailable | None = None,
    once_per: Any = None,
    only_if: Callable[..., object] | None = None,
    limit: int | None = None,
    stripes: int | None = None,
    dedupe: bool | None = None,
    debounce: Duration | None = None,
    app: Any = None,
    base: type | None = None,
    **celery_options: Any,
) -> Callable[[Callable[..., Any]], SingletonTask]: ...


def singleton_task(*functions: Any, app: Any = None, base: Any = None, **options: Any) -> Any:
    """`@shared_task` with a lock. With `app=`, the task belongs to that app alone."""

    def decorate(function: Any) -> Any:
        if _is_task(inner := inspect.unwrap(function, stop=_is_task)):
            raise LockConfigError(
                f"{inner.name}: @singleton_task is on a function that is already a task. It "
                "takes the place of @app.task or @shared_task, so remove the other decorator."
            )
        if not callable(function):
            raise LockConfigError(
                f"Write @singleton_task(key={function!r}), with the option's name."
            )
        name = options.get("name") or f"{function.__module__}.{function.__name__}"
        refuse_near_misses(name, options)
        if base is None:  # What a base adds is known only once Celery has built the task.
            given = {option: options[option] for option in OPTION_NAMES if option in options}
            Declaration(name, function, bool(options.get("bind")), given)

        kind = _AppTask if base is None else _with_lock(base)
        if app is None:
            return shared_task(base=kind, **options)(function)
        return app.task(**{"shared": False, "base": kind} | options)(function)

    return decorate(*functions) if functions else decorate
