"""A task's lock options, checked and compiled."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import FunctionType
from typing import Any

from celery import Task

from ..locks.locks import Locks, refuse_deferred_body
from ..locks.settings import app_defaults, uses_quorum
from ..timing.keeper import Keeper
from ..values.arguments import Arguments, Parameters
from ..values.errors import LockConfigError
from ..values.keys import compile_key
from ..values.names import job_of, striped
from ..values.options import CALL_PARSERS, TASK_PARSERS, TaskOptions, check_combination, parse
from ..values.text import closest, quoted
from .apps import app_identity
from .policies import POLICIES

OPTION_NAMES = ("key", "only_if", *TASK_PARSERS)

#: What other plugins, and first guesses, call our options.
_OTHER_NAMES = {
    "unique_on": "key",
    "lock_key": "key",
    "lock_name": "key",
    "lock_expiry": "lease",
    "lock_timeout": "lease",
    "lock_ttl": "lease",
    "raise_on_duplicate": "on_locked",
    "on_duplicate": "on_locked",
    "once": "on_locked",
    "blocking_timeout": "max_wait",
    "auto_renewal": "renew",
    "deduplicate": "dedupe",
    "kye": "key",
}


@dataclass(slots=True)
class Target:
    """The lock that one call needs. Duplicates have equal ones."""

    #: After striping.
    name: str
    key: str
    job: str


class Declaration:
    """Creating one raises `LockConfigError` for all that can be known without the app."""

    def __init__(
        self, name: str, function: Callable[..., Any], bound: bool, given: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.app: Any = None
        refuse_deferred_body(name, inspect.unwrap(function))
        self.parameters = Parameters(name, function, bound=bound)
        options = dict(given)
        key, only_if = options.pop("key", None), options.pop("only_if", None)
        self._key_of = compile_key(key, self.parameters)
        self.only_if = None if only_if is None else self.parameters.adapt(only_if, "only_if")
        self._declared = parse(name, options, TASK_PARSERS)
        self._stripes: int | None = self._declared.get("stripes")
        self._job = job_of(name)

        declared = TaskOptions(**self._declared)
        check_combination(name, declared)
        if declared.limit > 1 and (key is None or "on_locked" not in self._declared):
            raise LockConfigError(
                f"{name}: limit={declared.limit} needs a key that names what is limited, and an "
                'on_locked for the calls beyond it, such as key="vendor", on_locked="queue".'
            )
        if declared.debounce and declared.on_locked != "latest":
            raise LockConfigError(f'{name}: debounce works only with on_locked="latest". Add it.')

    @classmethod
    def of(cls, task: Any) -> "Declaration":
        kind = type(task)
        refuse_near_misses(task.name, _custom_attributes(kind))
        # An annotation may replace `run`. A decorator also keeps the function as it was written.
        body = "__wrapped__" if "_decorated" in vars(kind) else "run"
        bound = not isinstance(inspect.getattr_static(kind, body), staticmethod | classmethod)
        declaration = cls(task.name, getattr(kind, body), bound, _attribute_options(task))
        declaration.app = task._app
        return declaration

    @cached_property
    def options(self) -> TaskOptions:
        return self._checked(TaskOptions(**app_defaults(self.app, self.name) | self._declared))

    @cached_property
    def app_identity(self) -> str:
        return app_identity(self.app)

    def compile(self) -> None:
        """Works out now what is otherwise left to the first call."""
        _ = self.options, self.keeper, self.app_identity

    def options_for(self, overrides: Any) -> TaskOptions:
        """With one call's `lock=`."""
        if not overrides:
            return self.options
        return self._checked(replace(self.options, **self.clean_overrides(overrides)))

    def clean_overrides(self, overrides: Any) -> dict[str, Any]:
        if not isinstance(overrides, Mapping):
            raise LockConfigError(
                f"{self.name}: lock={overrides!r} is not valid. "
                'Give a dict, such as {"on_locked": "retry"}.'
            )
        return parse(f"{self.name}: lock=", overrides, CALL_PARSERS)

    @cached_property
    def keeper(self) -> Keeper:
        try:
            return Locks.for_app(self.app).keeper
        except LockConfigError as problem:
            raise LockConfigError(f"{self.name}: {problem}") from None

    def target(self, arguments: Arguments) -> Target:
        return self.target_for(self._key_of(arguments))

    def target_for(self, key: str) -> Target:
        if self._stripes is None:
            return Target(key, key, self._job)
        return Target(striped(key, self._stripes), key, job_of(self.name, key))

    def target_of(self, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Target:
        return self.target(self.parameters.bind(args or (), kwargs or {}))

    def _checked(self, options: TaskOptions) -> TaskOptions:
        check_combination(self.name, options)
        parks = POLICIES[options.on_locked].parks_as is not None
        if parks and str(self.app.conf.task_protocol) == "1":
            raise LockConfigError(
                f"{self.name}: on_locked={quoted(options.on_locked)} needs message headers, which "
                'task_protocol=1 lacks. Set task_protocol=2, or use on_locked="retry".'
            )
        if (parks or options.limit > 1) and uses_quorum(self.app):
            option = f"on_locked={quoted(options.on_locked)}" if parks else f"limit={options.limit}"
            raise LockConfigError(
                f"{self.name}: a quorum cannot make {option} safe, because its servers can "
                'disagree. Use on_locked="retry" and limit=1, or one Redis, Sentinel or Cluster.'
            )
        return options


def _attribute_options(task: Any) -> dict[str, Any]:
    """Read statically: Celery turns `key=lambda ...` into a method, which would get `self`."""
    options = {}
    for name in OPTION_NAMES:
        value = inspect.getattr_static(task, name, None)
        if isinstance(value, staticmethod | classmethod | property | cached_property):
            value = getattr(task, name)
        elif isinstance(value, FunctionType) and value.__code__.co_varnames[:1] == ("self",):
            value = value.__get__(task)
        options[name] = value
    return options


def refuse_near_misses(task_name: str, attributes: Iterable[str]) -> None:
    """Celery accepts any option, so a misspelt one would silently do nothing."""
    for attribute in attributes:
        if attribute in OPTION_NAMES or attribute.startswith("_") or attribute in vars(Task):
            continue
        meant = _OTHER_NAMES.get(attribute) or closest(attribute, OPTION_NAMES, cutoff=0.8)
        if meant:
            raise LockConfigError(
                f"{task_name}: there is no option {quoted(attribute)}. Did you mean "
                f"{quoted(meant)}? If it is an attribute of your own, rename it."
            )


def _custom_attributes(kind: type) -> list[str]:
    """What a decorator or a subclass of ours has set, apart from methods."""
    return [
        name
        for base in kind.__mro__
        if hasattr(base, "lock_status")
        for name, value in vars(base).items()
        if "_decorated" in vars(base) or not hasattr(value, "__get__")
    ]
