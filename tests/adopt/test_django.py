"""The Django example, on a real worker and django-celery-beat."""

import sqlite3
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from testbed import Beat, Process, RedisServer, Worker, wait_until

APP = "examples.django_shop"

SAVES = """
from django.db import transaction
from examples.django_shop.shop.prices import set_price
from examples.django_shop.shop.tasks import reindex
from celery_redislock.testing import hold_lock
from tests.support.stalls import patient_publishing

patient_publishing().start()

with transaction.atomic():
    set_price("ghost", 1)
    assert reindex.lock_status("ghost").state == "idle"
    transaction.set_rollback(True)
assert reindex.lock_status("ghost").state == "idle"

with hold_lock(reindex, "tea"):
    for cents in (100, 200, 450):
        set_price("tea", cents)
"""


def run(env, *arguments):
    with Process([sys.executable, "-m", *arguments], env=env) as process:
        assert process.wait(timeout=100) == 0, process.log
        return process.log


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    database = tmp_path_factory.mktemp("shop") / "shop.sqlite3"

    def query(sql):
        with closing(sqlite3.connect(database, timeout=30)) as connection:
            return connection.execute(sql).fetchall()

    with RedisServer() as redis:
        env = {
            "REDIS_URL": redis.url,
            "SHOP_DATABASE": str(database),
            "DJANGO_SETTINGS_MODULE": f"{APP}.settings",
        }
        run(env, "django", "migrate", "--run-syncdb")
        with Worker(APP, env=env) as worker:
            yield SimpleNamespace(env=env, redis=redis, worker=worker, query=query)


def test_saves_are_sent_on_commit_and_merge_into_one_run(shop):
    run(shop.env, "django", "shell", "-c", SAVES)
    wait_until(lambda: shop.query("SELECT search_text FROM shop_product") == [("tea 4.50",)], 60)
    assert shop.worker.log.count("Task shop.reindex[") <= 2  # Received, and succeeded.
    assert "DoesNotExist" not in shop.worker.log


def test_a_database_schedule_runs_once_per_period(shop):
    with Beat(APP, env=shop.env):
        wait_until(lambda: shop.worker.log.count("skipped (period)") >= 2, 60)
    assert shop.query("SELECT count(*) FROM shop_digest") == [(1,)]
    assert shop.query("SELECT name FROM django_celery_beat_periodictask WHERE name = 'digest'")
    assert shop.redis.client.keys("shop:{digest}:period:*")
    shown = run(shop.env, "celery", "-A", APP, "locks", "show", "digest")
    assert "Task shop.send_digest:\n  Last successful run: 2" in shown
