"""A busy machine can keep any process waiting, at any point. Tests must pass all the same."""

from unittest import mock

#: The longest such wait that tests allow for, in seconds.
STALL = 1.5
#: For tests in which a lease has to run out. Its renewal can be a stall late.
SHORT_LEASE = 3


def patient_publishing():
    """A patch. Without it, a call that waits a second for Redis is neither shared nor parked."""
    return mock.patch("celery_redislock.tasks.publish._TIMEOUT", 30)
