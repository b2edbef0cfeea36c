"""Celery signals for the cache. `sender` is the cached function's dotted name."""

from celery.utils.dispatch import Signal

__all__ = ["cache_hit", "cache_loaded"]

#: `tier` is "local", "redis" or "stale".
cache_hit = Signal(name="cache_hit", providing_args={"tier"})
#: The function has run and returned, which took `seconds`.
cache_loaded = Signal(name="cache_loaded", providing_args={"seconds"})
