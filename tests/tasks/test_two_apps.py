"""Apps that have a process, or the locks' Redis, in common, but not their tasks."""

import subprocess
import sys

import pytest
from celery import Celery

from celery_redislock import Locks, singleton_task
from celery_redislock.tasks.sweeper import Sweeper

TWO_APPS = """
import sys
from unittest.mock import MagicMock
from celery import Celery, shared_task
from celery_redislock import SingletonTask
from celery_redislock.tasks.apps import is_ours

shop = Celery("shop", broker=sys.argv[1])
mail = Celery("mail", broker="memory://")
mail.conf.task_protocol = int(sys.argv[3])

@eval(sys.argv[2])(base=SingletonTask, name="job", on_locked="queue")
def job(): ...

mail.tasks["job"].start_strategy(mail, MagicMock())
print(is_ours(shop, {"task": "job"}), is_ours(mail, {"task": "job"}))
"""


@pytest.mark.parametrize("protocol", ["1", "2"])
@pytest.mark.parametrize("decorator", ["shop.task", "mail.task", "shared_task"])
def test_an_app_answers_only_for_its_own_tasks(redis_url, decorator, protocol):
    """Celery copies each `@app.task` into every other app of the process."""
    command = [sys.executable, "-c", TWO_APPS, redis_url, decorator, protocol]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if decorator == "shop.task":
        assert done.stdout == "True False\n", done.stderr
    else:
        assert "LockConfigError: job: " in done.stderr


@pytest.fixture
def service(redis_server, redis_url, patient_caller):
    """Makes apps of one name, with their locks in one Redis and their broker in database `db`."""

    def service(db):
        app = Celery("tasks", broker=redis_server.url_for(db=db), set_as_current=False)
        app.conf.redislock_url = redis_url
        return app

    return service


def nothing(): ...


def park_behind_a_holder_that_leaves(app, redis_client, name):
    redis_client.set(f"redislock:{{{name}}}", "another client")
    singleton_task(app=app, name=name, key=name, on_locked="queue")(nothing).delay()
    redis_client.delete(f"redislock:{{{name}}}")
    [index] = redis_client.keys("redislock:*due")
    redis_client.zadd(index, {f"redislock:{{{name}}}": 0})


def published_by_a_sweep(app):
    keeper = Locks.for_app(app).keeper
    sweeper = Sweeper(app, keeper, keeper.store.calls)
    for _ in range(2):
        sweeper.sweep(None)
    return app.control.purge()


def test_a_parked_call_is_handed_on_to_its_own_broker(service, redis_client):
    with service(1) as caller, service(2) as stranger, service(1) as without_the_task:
        park_behind_a_holder_that_leaves(caller, redis_client, "job")
        assert published_by_a_sweep(stranger) == 0
        assert published_by_a_sweep(without_the_task) == 1


def test_one_broken_lock_does_not_stop_the_sweep(service, redis_client, caplog):
    with service(1) as app:
        for name in ("a", "b", "c"):
            park_behind_a_holder_that_leaves(app, redis_client, name)
        redis_client.set("redislock:{a}:parked", "not a sorted set")
        assert published_by_a_sweep(app) == 2
    assert caplog.text.count('The sweep of the lock "a" failed') == 1
