"""Celery signals for all that happens to a lock.

`sender` is the task, or None for a lock outside a task. Every signal carries `name` (the lock)
and `task_id`. Celery logs a receiver's exception, and the lock is not affected.
"""

from celery.utils.dispatch import Signal

__all__ = [
    "lock_acquired",
    "lock_contended",
    "lock_lost",
    "lock_released",
    "lock_renewed",
    "task_skipped",
]


def _signal(name: str, *arguments: str) -> Signal:
    return Signal(name=name, providing_args={"name", "task_id", *arguments})


#: `waited` is in seconds.
lock_acquired = _signal("lock_acquired", "token", "waited")
#: `held` is in seconds.
lock_released = _signal("lock_released", "token", "held")
#: Sent from a background thread.
lock_renewed = _signal("lock_renewed", "token")
#: May be sent from a background thread.
lock_lost = _signal("lock_lost", "token", "reason")
#: `holder` is a task id or None. `outcome` is what the call does about it.
lock_contended = _signal("lock_contended", "holder", "outcome")
task_skipped = _signal("task_skipped", "holder", "reason")
