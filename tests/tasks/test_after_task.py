"""What a worker slot does after each message."""

import pytest

from testbed import wait_until

TASKS = "tests.tasks.untidy_tasks"

pytestmark = pytest.mark.usefixtures("patient_caller")


@pytest.fixture(scope="module", params=["prefork", "solo"])
def setup(request, start_module_celery):
    return start_module_celery(TASKS, pool=request.param, concurrency=1)


def is_held(setup, name):
    return setup.redis.client.exists(f"redislock:{{{name}}}")


@pytest.mark.parametrize("name", ["plain", "singleton"])
def test_only_the_lock_of_a_block_that_was_cut_short_is_released(setup, label, name):
    task = getattr(setup.tasks, name)
    task.delay(label).get(timeout=30)
    task.delay(f"{label}-next").get(timeout=30)  # The one slot is done with the first.
    assert not is_held(setup, label)
    assert is_held(setup, f"{label}-kept")
    assert is_held(setup, "from-the-start")


def test_a_call_that_fails_before_it_asks_for_its_lock_gives_up_its_claim(setup, label):
    with pytest.raises(PermissionError):
        setup.tasks.refused.delay(label).get(timeout=30)
    wait_until(lambda: setup.tasks.refused.lock_status(label).state == "idle")
