"""The pytest plugin."""

from collections.abc import Iterator

import pytest


@pytest.fixture
def redislock_reset() -> Iterator[None]:
    """Empties `memory://` before and after the test: locks, periods and cache entries."""
    from celery_redislock.testing import reset_memory

    reset_memory()
    yield
    reset_memory()
