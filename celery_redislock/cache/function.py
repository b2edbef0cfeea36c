"""A cached function."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, cast
from uuid import UUID

from ..tasks.task import SingletonTask
from ..values.arguments import Parameters
from ..values.errors import LockConfigError, LockUnavailable
from ..values.keys import Key, compile_key
from ..values.text import quoted
from . import loading
from .apps import store_finder
from .entry import NO_VALUE
from .slot import Slot, Source
from .store import CacheStore
from .task import declare_task

P = ParamSpec("P")
R = TypeVar("R")

#: Types whose equal values always give the same key, so that the key can be remembered.
_are_ids = frozenset({int, str, UUID}).issuperset
_REMEMBERED_KEYS = 4096


class Cached(Generic[P, R]):
    """What `@cached` makes of a function."""

    #: Refreshes one entry, unless that has just been done. It takes the function's arguments.
    task: SingletonTask

    def __init__(self, source: Source, parameters: Parameters, key: Key, app: Any) -> None:
        functools.update_wrapper(self, source.function)
        self._source, self._parameters = source, parameters
        self._name_of = compile_key(key, parameters)
        self._store = store_finder(app)
        # A key function may read more than its arguments, such as the current tenant.
        self._remembers = not callable(key)
        self._remembered: Callable[..., tuple[str, bytes]]
        self._remembered = functools.lru_cache(_REMEMBERED_KEYS)(self._locate)
        self._may_have_twins = "<locals>" in source.name and not isinstance(key, str)
        self.task = declare_task(source, self._slot, self._name, app)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        # The two kinds of hit that have to be fast are spelt out here. `loading` does the rest.
        store, source, options = self._store(), self._source, self._source.options
        is_simple = _are_ids(map(type, (*args, *kwargs.values()) if kwargs else args))
        locate = self._remembered if is_simple and self._remembers else self._locate
        name, key = locate(store, *args, **kwargs)
        value: R
        missing = False
        if options.local_ttl:
            if make := store.tier.get(key):
                source.report_hit("local")
                value = make()
                return value
        else:
            try:
                data, state = store.glance(key, options.stale_ttl > 0)
            except LockUnavailable:
                pass
            else:
                if data is None:
                    missing = True
                elif (value := source.format.glance(data, state)) is not NO_VALUE:
                    source.report_hit("stale" if state == b"stale" else "redis")
                    return value
        value = loading.get(Slot(source, store, name, key, args, kwargs), missing)
        return value

    def refresh(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Loads the value now, stores it and returns it."""
        entry = loading.refresh(self._slot(*args, **kwargs))
        assert entry is not None
        return cast(R, entry.value)

    def put(self, value: R, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._slot(*args, **kwargs).put(self._source.format.entry_of(value))

    def evict(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._slot(*args, **kwargs).evict()

    def put_on_commit(self, value: R, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`put`, with the value as it is now, once Django's transaction has committed."""
        slot, entry = self._slot(*args, **kwargs), self._source.format.entry_of(value)
        _on_commit(lambda: slot.put(entry))

    def evict_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """`evict`, once Django's transaction has committed."""
        _on_commit(self._slot(*args, **kwargs).evict)

    def warm(
        self, calls: Iterable[Any], progress: Callable[[int, int], object] | None = None
    ) -> int:
        """Loads the entries that are not fresh, and returns how many those were.

        Each call is one argument, or a tuple of them. `progress` gets (done, total) after each.
        """
        if isinstance(calls, str | bytes):
            raise LockConfigError(f"{self._source.name}: warm takes a list: [{quoted(calls)}].")
        calls, loaded = list(calls), 0
        for done, call in enumerate(calls, 1):
            slot = self._slot(*call) if isinstance(call, tuple) else self._slot(call)
            loaded += loading.refresh(slot, unless_fresh=True) is not None
            if progress is not None:
                progress(done, len(calls))
        return loaded

    def __repr__(self) -> str:
        return f"<cached {self._source.name}>"

    def __reduce__(self) -> str:
        return self._source.function.__qualname__

    def _name(self, /, *args: Any, **kwargs: Any) -> str:
        return self._name_of(self._parameters.bind(args, kwargs))

    def _locate(self, store: CacheStore, /, *args: Any, **kwargs: Any) -> tuple[str, bytes]:
        subject = self._source.name
        if self._may_have_twins and store.nested.setdefault(subject, self) is not self:
            raise LockConfigError(
                f"{subject}: two functions of this name would share a task, or entries. "
                "Give each its own name=."
            )
        name = self._name(*args, **kwargs)
        return name, store.entry_key(name)

    def _slot(self, /, *args: Any, **kwargs: Any) -> Slot:
        store = self._store()
        return Slot(self._source, store, *self._locate(store, *args, **kwargs), args, kwargs)


def _on_commit(action: Callable[[], None]) -> None:
    from django.db import transaction

    transaction.on_commit(action)
