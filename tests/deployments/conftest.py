from contextlib import ExitStack

import pytest

from celery_redislock import Locks


@pytest.fixture
def started():
    """Enters a server for the length of the test."""
    with ExitStack() as cleanup:
        yield cleanup.enter_context


@pytest.fixture
def locks_at(started):
    with ExitStack() as cleanup:

        def new(source, **options):
            locks = Locks(source, **options)
            cleanup.callback(locks.close)
            return locks

        yield new
