"""Running `celery locks`, and holding locks for it to find."""

import threading
from contextlib import contextmanager

from celery.bin.celery import celery
from click.testing import CliRunner

from celery_redislock import LockLost
from testbed import wait_until


def locks_command(app, *arguments, answer=None):
    """The whole `celery` command, entry point included, in this process."""
    command = ["-A", app, "locks", *arguments]
    return CliRunner().invoke(celery, command, input=answer, catch_exceptions=False)


@contextmanager
def held_elsewhere(lock, *, until_lost=False, in_line=False):
    """Another thread holds the lock during the block, or with `in_line`, waits for it."""
    entered, leave = threading.Event(), threading.Event()

    def hold():
        try:
            with lock:
                entered.set()
                wait_until(lambda: leave.is_set() or (until_lost and not lock.held), 100)
        except LockLost:
            pass

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        assert in_line or entered.wait(60)
        yield
    finally:
        leave.set()
        thread.join()
