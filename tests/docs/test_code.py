"""Every Python block of the manual runs, and does what its page says."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from celery import Celery

from celery_redislock import Locks, was_skipped
from testbed import Process, Worker, wait_until
from tests.docs.pages import PAGES, blocks, blocks_at
from tests.docs.reader import FRAGMENTS
from tests.support.metrics import value


@pytest.fixture(scope="module")
def setup(start_module_celery):
    setup = start_module_celery("tests.docs.reader", workers=0)
    setup.add_worker(module="tests.docs.worker")
    return setup


def calls(setup, name, count):
    return [event.args for event in setup.journal.wait_for_count(count, name)]


def run(command, **options):
    with Process(command, **options) as process:
        assert process.wait(timeout=100) == 0, process.log
        return process.log


def test_no_page_with_python_is_left_out():
    with_python = {page for page in PAGES if blocks(page)}
    assert with_python == {*FRAGMENTS, "README", "operations", "testing"}
    assert [page for page in with_python if f"test_{page.lower()}" not in globals()] == []


def test_readme(redis_url, tmp_path, port):
    """With the metrics block of the operations page, which goes "where the app is made"."""
    (tasks,), (_, metrics) = blocks_at("README", redis_url), blocks_at("operations", redis_url)
    metrics, replaced = re.subn(r"port=\d+", f"port={port}", metrics)
    assert replaced == 1
    (tmp_path / "tasks.py").write_text(f"{tasks}\n{metrics}")
    (commands,) = [block for block in blocks("README", "sh") if "celery -A" in block]
    start_worker, call = commands.splitlines()
    assert start_worker == "celery -A tasks worker &"

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with Worker("tasks", cwd=tmp_path, concurrency=1):
        assert run(["sh", "-c", call], cwd=tmp_path, env={"PATH": path}) == "refreshed north\n"
        wait_until(lambda: value(port, "acquisitions_total", task="tasks.refresh") == 1)


def test_the_readmes_task_keeps_its_app_in_a_web_servers_thread(redis_url):
    defined = {"__name__": "tests.docs.readme"}
    exec(*blocks_at("README", redis_url), defined)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: defined["refresh"].app).result() is defined["app"]


def test_testing(redis_url, redis_client, tmp_path):
    for source in blocks_at("testing", redis_url):
        (tmp_path / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)
    assert "4 passed" in run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path)
    assert redis_client.dbsize() == 0


def test_operations(redis_url):
    source, _ = blocks_at("operations", redis_url)
    defined = {"app": Celery(broker=redis_url)}
    with Locks.for_app(defined["app"]).lock("order:42"):
        exec(source, defined)
    assert (defined["lock"].name, defined["waiting"], defined["errors"]) == ("order:42", 0, [])


def test_beat(setup):
    page = setup.tasks.follow("beat")
    for entry in setup.app.conf.beat_schedule.values():
        ticks = [setup.app.send_task(entry["task"]).get(timeout=60) for _ in range(2)]
        assert (ticks[0], ticks[1]["reason"]) == (None, "period")
    assert page.refresh_prices.lock_status().next_due is not None
    assert page.rebuild_index.delay("fresh").get(timeout=60)["reason"] == "only_if"
    assert page.rebuild_index.delay("stale").get(timeout=60) is None


@pytest.mark.filterwarnings("ignore:Task name")  # The page declares its function twice.
def test_cache(setup):
    read = []
    page = setup.tasks.follow("cache", lambda defined: read.append(defined["product"](7)))
    assert read == [{"id": 7}] * len(blocks("cache"))
    assert (7 in page.ids, 8 in page.ids, page.product(404)) == (True, True, None)
    assert calls(setup, "query", 1) == [[7]]

    stored = "redislock:cache:{product:7}"
    assert setup.redis.client.delete(stored)
    (entry,) = setup.app.conf.beat_schedule.values()
    setup.app.send_task(entry["task"], entry["args"])
    wait_until(lambda: setup.redis.client.exists(stored))


def test_keys(setup, capsys):
    page = setup.tasks.follow("keys")
    printed = capsys.readouterr().out
    assert printed.strip() and f"# {printed}" in blocks("keys")[0]
    assert page.sync_user.lock_status(7).name == page.sync_user.lock_status(7, force=True).name
    assert page.charge.lock_status({"id": 7}, 100).name == "account:7"
    assert page.call_vendor.delay(1).get(timeout=60) is None


def test_locks(setup):
    page = setup.tasks.follow("locks")
    assert setup.journal.wait_for("save").fence == page.lock.token
    assert calls(setup, "transfer", 1) == [[1, 2]]
    assert page.reduce_stock(7, 1) is None


def test_policies(setup):
    page = setup.tasks.follow("policies")
    report = page.result.get(timeout=60)
    assert report == "report 7" or was_skipped(report)  # The page's earlier calls may still run.

    (shown,) = map(json.loads, blocks("policies", "json"))
    setup.redis.client.set("redislock:{report:8}", "another client's")
    marker = page.build_report.apply_async([8], lock={"on_locked": "skip"}).get(timeout=60)
    assert was_skipped(shown) and marker.keys() == shown.keys()


def test_recipes(setup, patient_caller):
    setup.tasks.follow("recipes")
    assert calls(setup, "post_webhook", 3) == [[7, "created"], [7, "paid"], [7, "shipped"]]
    assert calls(setup, "update_search_index", 1) == [[7]]
    assert calls(setup, "write_page", 2) == [[7, 1], [7, 2]]
    assert calls(setup, "rebuild", 1) == [["prices"]]
    assert calls(setup, "reduce_stock", 1) == [[7]]


def test_reference(setup):
    page = setup.tasks.follow("reference")
    for task, name in ((page.first, "a:1"), (page.second, "b:1")):
        assert (task.lock_status(1).name, task.delay(1).get(timeout=60)) == (name, None)
