"""The locks on one Redis."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar

from celery.local import Proxy

from ..storage.layout import DEFAULT_PREFIX
from ..storage.sources import open_store
from ..timing.keeper import Keeper
from ..values.arguments import Parameters
from ..values.errors import LockConfigError
from ..values.keys import Key, compile_key
from ..values.names import Name, clean_name, striped
from ..values.options import DEFAULT_WAIT, LOCK_PARSERS, Duration, LockOptions, count, parse
from ..values.text import quoted
from .group import hold_all
from .lock import Lock
from .settings import app_defaults, redis_of, setting

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
R = TypeVar("R")

_UNFINISHED = (
    Generator,
    AsyncIterator,
    Awaitable,
    AbstractContextManager,
    AbstractAsyncContextManager,
)


class LockKeywords(TypedDict, total=False):
    lease: Duration | None
    renew: bool | None
    max_hold: Duration | None
    max_wait: Duration | None
    limit: int | None
    stripes: int | None


class Locks:
    """Keep one for as long as the process lives: it owns the connections and the watchdog.

    `source` is a URL, a redis-py client, a callable that returns one, or a list of these for a
    quorum. Nothing is opened or started until a lock is taken.
    """

    def __init__(
        self,
        source: Any,
        *,
        prefix: str = DEFAULT_PREFIX,
        lease: Duration | None = None,
        min_replicas: int | None = None,
    ) -> None:
        parsers = {"lease": LOCK_PARSERS["lease"], "min_replicas": count(0, 100)}
        given = parse("Locks", {"lease": lease, "min_replicas": min_replicas}, parsers)
        self.keeper = Keeper(open_store(source, prefix, given.pop("min_replicas", 0)))
        self._defaults = LockOptions(**given)
        self._parsed = functools.lru_cache(256, typed=True)(
            lambda **given: self._checked("", given)
        )

    @classmethod
    def for_app(cls, app: Any) -> "Locks":
        """The locks that the app's tasks use."""
        locks: Locks | None = getattr(app, "_redislock_locks", None)
        if locks is None:
            if isinstance(app, Proxy):
                app = app._get_current_object()
            source, prefix = redis_of(app)
            lease = app_defaults(app, "Celery settings").get("lease")
            new = cls(source, prefix=prefix, lease=lease, min_replicas=setting(app, "min_replicas"))
            locks = vars(app).setdefault("_redislock_locks", new)
        return locks

    def lock(
        self,
        name: Name,
        **given: "Unpack[LockKeywords]",
    ) -> Lock:
        """A handle on the named lock. It is taken by `with` or by `acquire()`."""
        name = clean_name(name)
        if not given:
            return Lock(self.keeper, name, self._defaults)
        return self._handle(name, self._options(name, given))

    def lock_all(
        self,
        names: Iterable[Name],
        **given: "Unpack[LockKeywords]",
    ) -> AbstractContextManager[list[Lock]]:
        """Holds all of the locks or none. `max_wait` is for all of them together."""
        if isinstance(names, str | bytes):
            raise LockConfigError(f"lock_all takes a list of names: write [{quoted(names)}].")
        options = self._options("lock_all", given)
        locks = [self._handle(clean_name(name), options) for name in names]
        return hold_all(locks, DEFAULT_WAIT if options.max_wait is None else options.max_wait)

    def locked(
        self,
        key: Key = None,
        **given: "Unpack[LockKeywords]",
    ) -> Callable[[Callable[P, R]], Callable[P, R]]:
        """Runs a function under a lock. `key` takes the same forms as for tasks."""

        def decorate(function: Any = None, *extra: Any, **more: Any) -> Any:
            if extra or more or not callable(function):
                raise LockConfigError("Write @locks.locked() with parentheses, or give it a key.")
            if not hasattr(function, "__qualname__"):
                raise LockConfigError(f"locked takes a function, not a {type(function).__name__}.")
            subject = f"{function.__module__}.{function.__qualname__}"
            refuse_deferred_body(subject, function)
            # Another decorator may hide one, and either run it to its end or hand it on.
            may_defer = _defers_its_body(inspect.unwrap(function))
            options = self._options(subject, given)
            parameters = Parameters(subject, function)
            name_of = compile_key(key, parameters)

            @functools.wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                with self._handle(name_of(parameters.bind(args, kwargs)), options):
                    value = function(*args, **kwargs)
                if inspect.iscoroutine(value):
                    value.close()
                elif not (may_defer and isinstance(value, _UNFINISHED)):
                    return value
                raise _deferred_body(subject)

            return wrapper

        return decorate

    def close(self) -> None:
        """Ends idle threads and connections now, and not a few seconds later."""
        self.keeper.close()

    def _handle(self, name: str, options: LockOptions) -> Lock:
        return Lock(self.keeper, striped(name, options.stripes), options)

    def _options(self, name: str, given: Mapping[str, Any]) -> LockOptions:
        try:
            return self._parsed(**given)
        except (LockConfigError, TypeError):  # Once more, for an error that names the lock.
            return self._checked(f"lock {quoted(name)}", given)

    def _checked(self, subject: str, given: Mapping[str, Any]) -> LockOptions:
        options = replace(self._defaults, **parse(subject, given, LOCK_PARSERS))
        if options.limit > 1 and self.keeper.store.calls is None:
            raise LockConfigError(
                f"{subject}: a quorum cannot keep limit={options.limit}, because different "
                "majorities admit different holders. Use one Redis, Sentinel or Cluster."
            )
        return options


def refuse_deferred_body(subject: str, function: Callable[..., Any]) -> None:
    """A coroutine's or generator's body runs after the call returns, and so after the release."""
    if _defers_its_body(function):
        raise _deferred_body(subject)


def _defers_its_body(function: Callable[..., Any]) -> bool:
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(is_kind(function) for is_kind in kinds)


def _deferred_body(subject: str) -> LockConfigError:
    return LockConfigError(
        f"{subject}: a coroutine or generator function would run after the lock is released. "
        "Take the lock inside it, with `with locks.lock(name):`."
    )
