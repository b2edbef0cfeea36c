"""Semaphores, stripes, `lock_all` and `@locked`."""

import contextlib
import functools
import time

import pytest

from celery_redislock import LockConfigError, LockHeld, Locks
from tests.locks.helpers import bid_and_die, in_thread, is_free, take_turn

without_quorums = pytest.mark.parametrize(
    "deployment",
    [
        "server",
        "cluster",
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("sentinel", "replicated", "memory")),
    ],
    indirect=True,
)


@without_quorums
def test_a_semaphore_admits_its_limit_each_with_a_token(new_locks):
    first, second, third = (new_locks() for _ in range(3))
    with first.lock("a", limit=2) as one:
        with second.lock("a", limit=2) as two:
            assert two.token > one.token
            assert not is_free(third, "a", limit=2)
            waiter = in_thread(lambda: take_turn(third, "a", limit=2))
        assert waiter.result(30) > two.token
        one.check()


@without_quorums
def test_a_crashed_holder_returns_its_permit_while_another_holds_on(locks, rival):
    with locks.lock("a", limit=2) as survivor:
        token = bid_and_die(rival, "a", lease=0.3, limit=2)
        assert take_turn(rival, "a", limit=2) > token
        survivor.check()


@without_quorums
@pytest.mark.parametrize(("held", "asked"), [(1, 2), (2, 1), (2, 3)])
def test_another_limit_than_the_holders_is_an_error(locks, rival, held, asked):
    with locks.lock("a", limit=held), pytest.raises(LockConfigError, match=f"limit={held}"):
        rival.lock("a", limit=asked).acquire()
    assert is_free(rival, "a", limit=asked)


def test_stripes_share_a_fixed_number_of_locks(locks, rival):
    stripes = {number: locks.lock(number, stripes=3).name for number in range(12)}
    assert len(set(stripes.values())) == 3
    with locks.lock(0, stripes=3):
        for number, stripe in stripes.items():
            assert is_free(rival, number, stripes=3) == (stripe != stripes[0])


def test_lock_all_holds_all_or_none(locks, rival):
    with locks.lock_all(["b", "a", "b"]) as held:
        assert [lock.name for lock in held] == ["b", "a", "b"]
        assert not is_free(rival, "a")
        assert not is_free(rival, "b")
    with rival.lock("b"):
        with pytest.raises(LockHeld), locks.lock_all(["a", "b"], max_wait=0.05):
            pass
        assert is_free(rival, "a")


@pytest.mark.parametrize("stripes", [None, 2])
def test_lock_all_in_opposite_orders_does_not_deadlock(locks, rival, stripes):
    accounts = {"a": 0, "b": 0, "c": 0}

    def transfer(locks, names):
        for _ in range(10):
            with locks.lock_all(names, stripes=stripes, max_wait=20):
                before = dict(accounts)
                time.sleep(0.001)
                accounts.update({name: before[name] + 1 for name in names})

    for done in [in_thread(transfer, locks, [*"abc"]), in_thread(transfer, rival, [*"cba"])]:
        done.result(100)
    assert accounts == {"a": 20, "b": 20, "c": 20}


@pytest.mark.parametrize("key", ["stock:{product}", lambda product, amount: f"stock:{product}"])
def test_locked_holds_the_name_during_the_call(locks, rival, key):
    @locks.locked(key)
    def reduce(product, amount=1):
        return is_free(rival, "stock:7")

    assert (reduce(7), reduce(amount=2, product=7), reduce(8)) == (False, False, True)


@pytest.mark.parametrize(("key", "other_is_free"), [(None, True), (["a"], False), ([], False)])
def test_locked_by_arguments(locks, key, other_is_free):
    @locks.locked(key, max_wait=0)
    def work(a, b):
        return b or in_thread(work, a, "other").exception(30) is None

    assert work(1, None) == other_is_free


async def coroutine():
    pass


def generator():
    yield


async def async_generator():
    yield


def hidden(function):
    return functools.wraps(function)(lambda: function())


DEFERRED = [coroutine, generator, async_generator]


@pytest.mark.parametrize(
    "function", [*DEFERRED, *map(hidden, DEFERRED), contextlib.contextmanager(generator)]
)
def test_a_body_that_would_run_after_the_release_is_refused(redis_url, function):
    with pytest.raises(LockConfigError, match="after the lock is released"):
        Locks(redis_url).locked("a")(function)()


def test_a_function_that_drives_a_generator_to_its_end_is_locked(redis_url):
    drained = functools.wraps(generator)(lambda: list(generator()))
    assert Locks(redis_url).locked("a")(drained)() == [None]


def test_locked_without_parentheses_never_passes_for_the_function(redis_url):
    with pytest.raises(LockConfigError, match="parentheses"):
        Locks(redis_url).locked(lambda product: product)(7)
