"""`.task`: the singleton task that refreshes one entry."""

import functools
from collections.abc import Callable
from typing import Any, cast

from ..tasks.decorator import singleton_task
from ..tasks.task import SingletonTask
from . import loading
from .slot import Slot, Source, lock_name


def declare_task(
    source: Source, slot_of: Callable[..., Slot], name_of: Callable[..., str], app: Any
) -> SingletonTask:
    """It takes the lock that readers load under, so the refresh enters that again."""

    @functools.wraps(source.function, updated=())
    def refresh(*args: Any, **kwargs: Any) -> None:
        loading.refresh(slot_of(*args, **kwargs))

    def is_due(*args: Any, **kwargs: Any) -> bool:
        entry = slot_of(*args, **kwargs).fresh()
        return entry is None or entry.age_ms >= source.options.min_age * 1000

    task = singleton_task(
        name=source.task_name,
        key=lambda *args, **kwargs: lock_name(name_of(*args, **kwargs)),
        only_if=is_due,
        on_locked="skip",
        lease=source.options.lease,
        app=app,
    )(refresh)
    return cast(SingletonTask, NamedTask(source.task_name, task))


class NamedTask(str):
    """A task that is also its own name, because a name is all that beat's schedulers take."""

    _task: Any

    def __new__(cls, name: str, task: Any) -> "NamedTask":
        named = super().__new__(cls, name)
        vars(named)["_task"] = task
        return named

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Looking at it must not finalize the app.
            raise AttributeError(attribute)
        return getattr(self._task, attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        setattr(self._task, attribute, value)

    def __delattr__(self, attribute: str) -> None:
        delattr(self._task, attribute)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._task(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
