"""The errors keep their type, message and fields on the way through a result backend."""

import pickle

import pytest
from celery import Celery

from celery_redislock import LockConfigError, LockError, LockHeld, LockLost, LockUnavailable

ERRORS = [
    LockError("base"),
    LockHeld("held", "order:42", "task-1"),
    LockHeld("held by no task", "order:42"),
    LockLost("lost"),
    LockUnavailable("unavailable"),
    LockConfigError("wrong"),
]


def through_pickle(error):
    return pickle.loads(pickle.dumps(error))


def through_json_backend(error):
    backend = Celery(backend="cache+memory://", set_as_current=False).backend
    return backend.exception_to_python(
        backend.decode(backend.encode(backend.prepare_exception(error)))
    )


@pytest.mark.parametrize("carry", [through_pickle, through_json_backend])
@pytest.mark.parametrize("error", ERRORS, ids=str)
def test_an_error_survives(error, carry):
    copy = carry(error)
    assert isinstance(copy, LockError)
    assert (type(copy), str(copy), vars(copy)) == (type(error), error.args[0], vars(error))
