"""Who the caller is, with and without `greenlet`, and whose lease a block releases."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_redislock import LockError
from celery_redislock.locks import callers
from celery_redislock.process import has_ended

SCRIPT = """
import sys, threading
sys.modules["greenlet"] = None  # Celery would import it.
from celery_redislock.locks.callers import current_caller
from celery_redislock.process import has_ended

before = current_caller()
del sys.modules["greenlet"]
import greenlet
print(current_caller() is before, greenlet.greenlet(current_caller).switch() is before)

callers = []
thread = threading.Thread(target=lambda: callers.extend([current_caller(), greenlet.getcurrent()]))
thread.start()
thread.join()
print(has_ended(callers[0].runner()), has_ended(before.runner()))
"""


def test_a_thread_stays_itself_when_greenlet_is_imported_and_ends_when_it_does():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=60)
    assert printed.split() == ["True", "False", "True", "False"]


def test_a_thread_of_c_code_is_a_live_caller_in_each_callback():
    def second_callback_has_ended():
        callers.current_caller()
        vars(callers._thread_locals).clear()  # As when a callback returns to C.
        return has_ended(callers.current_caller().runner())

    with ThreadPoolExecutor() as pool:
        assert not pool.submit(second_callback_has_ended).result()


def test_each_block_on_a_shared_handle_releases_its_own_permit(locks):
    lock = locks.lock("a", limit=2)

    async def hold(entered, may_leave):
        with lock:
            entered.set()
            await may_leave.wait()
            assert lock.held

    async def overlap():
        first_in, second_in, first_out = (asyncio.Event() for _ in range(3))
        first = asyncio.create_task(hold(first_in, second_in))
        await first_in.wait()
        second = asyncio.create_task(hold(second_in, first_out))
        await first
        first_out.set()
        await second

    asyncio.run(overlap())


def test_a_block_that_ends_on_another_thread_is_an_error(locks):
    lock = locks.lock("a")
    with lock, ThreadPoolExecutor() as pool, pytest.raises(LockError, match="this caller"):
        pool.submit(lock.__exit__, None, None, None).result()
