"""Crowds in several processes, real workers and beats, Django, and the example."""

import re
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from testbed import Process, wait_until
from tests.cache.support import make_stale

pytestmark = pytest.mark.usefixtures("patient_caller")


@pytest.fixture(scope="module")
def setup(start_module_celery):
    return start_module_celery("tests.cache.tasks")


@pytest.fixture
def start_readers(setup, label):
    with ExitStack() as stack:
        yield lambda count: stack.enter_context(
            Process([sys.executable, "-m", "tests.cache.tasks", label, str(count)], env=setup.env)
        )


def waiters(setup, label):
    return setup.redis.client.zcard(f"redislock:{{cached:row:{label}}}:line")


def put_stale(setup, label):
    setup.tasks.row.put("stale", label)
    make_stale(setup.redis.client, f"redislock:cache:{{row:{label}}}")


def test_200_readers_cause_one_load_that_outlasts_its_lease(setup, label, start_readers):
    journal = setup.journal
    for _ in range(4):
        start_readers(50)
    journal.wait_for_count(200, "reading", label=label, timeout=90)
    began = journal.wait_for("load", label=label).time
    wait_until(lambda: waiters(setup, label) == 3 and time.time() > began + 1.5 * setup.tasks.LEASE)
    journal.open_gate(label)
    journal.wait_for_count(200, "read", label=label, value="loaded")
    assert len(journal.events("load", label=label)) == 1


@pytest.mark.slow
def test_one_waiter_takes_over_from_a_killed_loader(setup, label, start_readers):
    journal, loader = setup.journal, start_readers(1)
    journal.wait_for("load", label=label, timeout=90)
    start_readers(10), start_readers(10)
    wait_until(lambda: waiters(setup, label) == 2, 90)
    loader.kill()
    assert setup.redis.client.pttl(f"redislock:{{cached:row:{label}}}") <= setup.tasks.LEASE * 1000
    journal.open_gate(label)
    journal.wait_for_count(20, "read", label=label, value="loaded")
    assert len(journal.events("load", label=label)) == 2


def test_stale_readers_do_not_wait_and_one_task_refreshes(setup, label, threads):
    row, journal = setup.tasks.row, setup.journal
    put_stale(setup, label)
    assert list(threads.map(row, [label] * 100)) == ["stale"] * 100
    assert journal.wait_for("load", label=label).pid in setup.worker.process.children
    assert row(label) == "stale"
    journal.open_gate(label)
    wait_until(lambda: row(label) == "loaded")
    assert len(journal.events("load", label=label)) == 1


def test_a_failed_refresh_keeps_the_value_and_is_not_repeated_by_each_reader(setup, label):
    row, journal, client = setup.tasks.row, setup.journal, setup.redis.client
    journal.open_gate(label), journal.open_gate(f"fail {label}")
    put_stale(setup, label)
    row(label)
    setup.worker.assert_log_exists("the database is down")
    wait_until(lambda: row.task.lock_status(label).state == "idle")
    for _ in range(10):
        assert row(label) == setup.tasks.read.delay(label).get(30) == "stale"
    assert len(journal.events("load", label=label)) == 1
    assert client.pexpire(f"redislock:cache:{{row:{label}}}:state", 1)
    wait_until(lambda: row(label) == "stale" and len(journal.events("load", label=label)) == 2)


def test_a_reader_waits_for_the_tasks_load(setup, label, threads):
    result = setup.tasks.row.task.delay(label)
    setup.journal.wait_for("load", label=label)
    reader = threads.submit(setup.tasks.row, label)
    wait_until(lambda: waiters(setup, label))
    setup.journal.open_gate(label)
    assert (reader.result(30), result.get(30)) == ("loaded", None)
    assert len(setup.journal.events("load", label=label)) == 1


@pytest.mark.slow
def test_several_beats_cause_one_load(setup, label):
    setup.journal.open_gate(label)
    entry = {"task": setup.tasks.row.task, "schedule": 0.5, "args": [label]}
    beats = [setup.add_beat(config={"beat_schedule": {"row": entry}}) for _ in range(2)]
    try:
        wait_until(lambda: all(beat.logs().count("Sending due task") >= 3 for beat in beats), 60)
        wait_until(lambda: len(re.findall(f"{label}.*only_if", setup.worker.logs())) >= 3)
    finally:
        for beat in beats:
            beat.kill()
    assert len(setup.journal.events("load", label=label)) == 1


def run_python(*arguments):
    run = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=110)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


DJANGO = """
import sys
from celery import Celery
from django.conf import settings
from django.db import transaction
from celery_redislock import cached

sqlite = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
settings.configure(DATABASES={"default": sqlite})
Celery("shop", broker=sys.argv[1])

@cached(ttl=600)
def row(row_id):
    return "loaded"

row.put("old", 1), row.put("old", 2)
for rollback in (True, False):
    with transaction.atomic():
        row.put_on_commit(value := ["new"], 1)
        value.clear()
        row.evict_on_commit(2)
        print(row(1), row(2))
        transaction.set_rollback(rollback)
    print(row(1), row(2))
"""


def test_writes_on_commit_wait_for_djangos_transaction(redis_url):
    assert run_python("-c", DJANGO, redis_url).splitlines() == ["old old"] * 3 + ["['new'] loaded"]


GEVENT = """
from gevent import monkey; monkey.patch_all()
import sys, time, gevent
from celery import Celery
from celery_redislock import cached

Celery("shop", broker=sys.argv[1])
loads = []

@cached(ttl=600, local_ttl=600)
def row(row_id):
    loads.append(row_id)
    time.sleep(0.2)
    return row_id

readers = [gevent.spawn(row, 7) for _ in range(200)]
print({reader.get() for reader in readers}, loads)
"""


@pytest.mark.slow
def test_greenlets_share_a_load(redis_url):
    assert run_python("-c", GEVENT, redis_url) == "{7} [7]\n"


def test_the_catalogue_example():
    output = run_python("-m", "examples.catalogue")
    queries = re.findall(r"(\d+) +(\d+)$", output, re.MULTILINE)
    assert queries == [("200", "1"), ("200", "1"), ("200", "0"), ("200", "0")]
