"""`memory://`: one fakeredis server for the whole process, for users' unit tests."""

import functools
from typing import Any

from ..values.errors import LockConfigError


@functools.cache
def memory_client() -> Any:
    try:
        import fakeredis
        import lupa  # type: ignore[import-untyped,unused-ignore]  # noqa: F401
    except ImportError:
        raise LockConfigError(
            'memory:// needs fakeredis with Lua: pip install "celery-redislock[testing]".'
        ) from None
    return fakeredis.FakeRedis(server=fakeredis.FakeServer(), host="memory")


def reset_memory() -> None:
    """Forgets every lock, period, parked call and cache entry at `memory://`."""
    if memory_client.cache_info().currsize:
        memory_client().flushall()
