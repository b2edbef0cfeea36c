"""A lock is reentrant for the innermost of asyncio task, greenlet and thread."""

import asyncio

import pytest
from greenlet import greenlet

from tests.locks.helpers import in_thread, is_free


def test_the_outermost_block_releases(locks, rival):
    with locks.lock("a") as outer:
        with locks.lock("a", max_wait=0) as inner:
            assert inner.token == outer.token
        assert not is_free(rival, "a")
    assert is_free(rival, "a")


def run_in_task(function):
    async def main():
        return function()

    return asyncio.run(main())


@pytest.mark.parametrize(
    "spawn",
    [lambda f: in_thread(f).result(30), lambda f: greenlet(f).switch(), run_in_task],
    ids=["thread", "greenlet", "asyncio"],
)
def test_what_is_spawned_inherits_nothing_and_reenters_its_own(locks, spawn):
    def spawned():
        with locks.lock("own"):
            return lock.held, is_free(locks, "a"), is_free(locks, "own")

    with locks.lock("a") as lock:
        assert spawn(spawned) == (False, False, True)


def test_asyncio_tasks_of_one_thread_exclude_each_other(locks):
    async def attempt():
        return is_free(locks, "a")

    async def main():
        with locks.lock("a"):
            return await attempt(), await asyncio.create_task(attempt())

    assert asyncio.run(main()) == (True, False)
