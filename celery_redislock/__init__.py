"""Run a Celery job once: Redis locks for tasks, plain code and caches."""

from . import signals
from .cache.bloom import BloomFilter
from .cache.decorator import cached
from .cache.function import Cached
from .locks.lock import Lock
from .locks.locks import Locks
from .tasks.call import current_lock
from .tasks.decorator import singleton_task
from .tasks.skips import was_skipped
from .tasks.status import LockStatus
from .tasks.task import SingletonTask
from .tasks.worker import connect_signals
from .values.errors import LockConfigError, LockError, LockHeld, LockLost, LockUnavailable

__all__ = [
    "BloomFilter",
    "Cached",
    "Lock",
    "LockConfigError",
    "LockError",
    "LockHeld",
    "LockLost",
    "LockStatus",
    "LockUnavailable",
    "Locks",
    "SingletonTask",
    "cached",
    "current_lock",
    "signals",
    "singleton_task",
    "was_skipped",
]

connect_signals()
