"""The locks that are compared, each made as its own documentation shows."""

from collections.abc import Callable
from typing import Any

import redis
import redis_lock

from benchmarks.harness import OURS
from celery_redislock import Locks

REDIS_PY = "redis-py Lock"
REDIS_LOCK = "python-redis-lock"
CELERY_ONCE = "celery-once"
CELERY_SINGLETON = "celery-singleton"
PLUGINS = (CELERY_ONCE, CELERY_SINGLETON)

LEASE = 30

#: From a name to a context manager that also has `acquire()`.
NewLock = Callable[[str], Any]


def lock_makers(url: str, lease: int = LEASE) -> dict[str, NewLock]:
    """Ours and python-redis-lock's are renewed. redis-py's cannot be."""
    # The default pool raises when its connections run out, and a thread per lock does that.
    client = redis.Redis(connection_pool=redis.ConnectionPool.from_url(url, max_connections=5000))
    locks = Locks(url, lease=lease)
    return {
        OURS: lambda name: locks.lock(name),
        REDIS_PY: lambda name: client.lock(name, timeout=lease),
        REDIS_LOCK: lambda name: redis_lock.Lock(client, name, expire=lease, auto_renewal=True),
    }
