"""Which app's cache a function or a filter uses."""

from collections.abc import Callable
from typing import Any

from celery import _state
from celery.local import Proxy

from .store import CacheStore


def store_finder(bound_app: Any) -> Callable[[], CacheStore]:
    """Finds the store of that app, or without one, of the app that is current at the time."""
    declared_under = _state._tls.current_app

    def find() -> CacheStore:
        app = bound_app
        if app is None:
            app = _state.get_current_app()
            # A new thread has no current app, and Celery makes up an unconfigured one for it.
            if app.main == "default" and declared_under is not None:
                app = declared_under
        store: CacheStore | None = getattr(app, "_redislock_cache", None)
        return _attach_store(app) if store is None else store

    return find


def _attach_store(app: Any) -> CacheStore:
    if isinstance(app, Proxy):
        app = app._get_current_object()
    store: CacheStore = vars(app).setdefault("_redislock_cache", CacheStore(app))
    return store
