"""What `celery locks` does, from Python. `target` is a Celery app or a `Locks`."""

from .checks import check_locks
from .details import show_lock
from .facts import Finding, HolderInfo, JobInfo, LockInfo, ParkedCall
from .listing import describe_locks, list_locks, lock_names
from .release import Release, release_lock

__all__ = [
    "Finding",
    "HolderInfo",
    "JobInfo",
    "LockInfo",
    "ParkedCall",
    "Release",
    "check_locks",
    "describe_locks",
    "list_locks",
    "lock_names",
    "release_lock",
    "show_lock",
]
