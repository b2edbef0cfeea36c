"""Read by mypy, and never run. Strict mode reports an `ignore` that silences nothing."""

from datetime import timedelta

from typing_extensions import assert_type

from celery_redislock import (
    Lock,
    Locks,
    LockStatus,
    SingletonTask,
    cached,
    current_lock,
    singleton_task,
)
from celery_redislock.operations import LockInfo, list_locks
from celery_redislock.testing import hold_lock


@singleton_task
def bare() -> None: ...


@singleton_task(key="a:{name}", on_locked="queue", lease=timedelta(minutes=1), acks_late=True)
def with_options(name: str) -> None:
    assert_type(current_lock().token, int)


@cached(ttl=60)
def product(product_id: int, *, language: str = "en") -> dict[str, int]:
    return {}


def tasks() -> None:
    assert_type(bare, SingletonTask)
    assert_type(with_options.lock_status("x"), LockStatus)
    singleton_task(on_locked="later")  # type: ignore[call-overload]
    singleton_task(lease=[30])  # type: ignore[call-overload]
    with hold_lock(bare) as task_id:
        assert_type(task_id, str)


def cache() -> None:
    assert_type(product(7, language="de"), dict[str, int])
    assert_type(product.refresh(7), dict[str, int])
    product("7")  # type: ignore[arg-type]
    product.evict(7, colour="red")  # type: ignore[call-arg]
    product.put("not a dict", 7)  # type: ignore[arg-type]


def plain_locks(locks: Locks) -> None:
    @locks.locked("stock:{product_id}")
    def reduce_stock(product_id: int, quantity: int = 1) -> bool:
        return True

    assert_type(reduce_stock(7, quantity=2), bool)
    reduce_stock("7")  # type: ignore[arg-type]
    reduce_stock()  # type: ignore[call-arg]
    with locks.lock("a", max_wait=5) as lock:
        assert_type(lock, Lock)
    assert_type(list_locks(locks), list[LockInfo])
