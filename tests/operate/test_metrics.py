"""Metrics, scraped from real workers."""

import re
import socket
import threading
from pathlib import Path
from urllib.error import HTTPError

import pytest

from celery_redislock import LockConfigError, LockLost, was_skipped
from celery_redislock.metrics import enable_metrics
from celery_redislock.metrics.relay import Relay
from celery_redislock.operations import release_lock
from testbed import wait_until
from tests.support.metrics import scrape, value

pytestmark = pytest.mark.usefixtures("patient_caller")

ROOT = Path(__file__).parents[2]
SQUARE = "tests.operate.metered_tasks.square"


def scraped(read, *args, **labels):
    """In its multiprocess mode, prometheus-client fails on a file that a child has just created."""
    try:
        return read(*args, **labels)
    except HTTPError:
        return None


def wait_for_value(port, count, name, **labels):
    wait_until(
        lambda: scraped(value, port, name, **labels) == count,
        message=lambda: f"{name} {labels} to be {count}, not {value(port, name, **labels)}",
    )


@pytest.mark.parametrize(
    ("pool", "directory"),
    [
        ("prefork", False),
        pytest.param("prefork", True, marks=pytest.mark.slow),
        pytest.param("spawn", True, marks=pytest.mark.slow),
        pytest.param("threads", False, marks=pytest.mark.slow),
        pytest.param("gevent", False, marks=pytest.mark.slow),
    ],
)
def test_a_worker_counts_all_that_its_pool_does(
    start_celery, port, label, tmp_path, pool, directory
):
    env = {"METRICS_PORT": str(port)}
    if directory:
        env["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path)
    options = {"config": {"worker_pool_start_method": pool}} if pool == "spawn" else {"pool": pool}
    args = ["--max-tasks-per-child=2"]
    setup = start_celery("tests.operate.metered_tasks", env=env, args=args, **options)
    wait_for_value(port, 0, "losses_total", task="gated")

    for number in range(6):
        assert setup.tasks.reading.delay(number).get(timeout=60) == 9
    holder = setup.tasks.gated.delay(label)
    setup.journal.wait_for("started", label=label)
    assert was_skipped(setup.tasks.gated.delay(label).get(timeout=60))
    wait_until(lambda: scraped(value, port, "renewals_total", task="gated"))
    release_lock(setup.app, f"secret:{label}", timeout=0)
    wait_for_value(port, 1, "losses_total", task="gated")
    setup.journal.open_gate(f"{label}-counted")
    with pytest.raises(LockLost, match="an operator"):
        holder.get(timeout=60)

    expected = [
        (6, "acquisitions_total", {"task": "reading"}),
        (6, "wait_seconds_count", {"task": "reading"}),
        (6, "hold_seconds_count", {"task": "reading"}),
        (1, "acquisitions_total", {"task": "gated"}),
        (1, "contentions_total", {"task": "gated", "outcome": "skip"}),
        (1, "skips_total", {"task": "gated", "reason": "duplicate"}),
        (1, "losses_total", {"task": "gated"}),
        (1, "cache_load_seconds_count", {"function": SQUARE}),
        (5, "cache_hits_total", {"function": SQUARE, "tier": "redis"}),
    ]
    if pool == "prefork":
        expected.append((1, "cache_load_seconds_count", {"function": "warmed"}))
    for count, name, labels in expected:
        wait_for_value(port, count, name, **labels)
    text = wait_until(lambda: scraped(scrape, port))
    assert label not in text
    assert "ZeroDivisionError" in setup.worker.logs()
    alerts = (ROOT / "examples" / "prometheus" / "alerts.yml").read_text()
    named = re.findall(r"redislock_\w+_(?:total|seconds)\w*", alerts)
    assert named and [name for name in named if name not in text] == []


@pytest.mark.slow
def test_a_worker_whose_port_is_taken_says_so_and_works(start_celery):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"METRICS_PORT": str(taken.getsockname()[1])}
        setup = start_celery("tests.operate.metered_tasks", env=env)
        assert setup.tasks.reading.delay(1).get(timeout=60) == 9
        assert "Give each worker a port of its own" in setup.worker.logs()


def test_a_stalled_parent_neither_blocks_a_child_nor_loses_its_counts():
    received, going = [], threading.Event()
    relay = Relay(lambda name, labels, amount: going.wait() and received.append(amount))
    for number in range(20_000):
        relay.send("wait", ["a\ntask"], number)
    going.set()
    wait_until(lambda: relay.flush() or len(received) == 20_000)
    assert received == list(range(20_000))


def test_a_wrong_port_is_refused():
    with pytest.raises(LockConfigError, match="port"):
        enable_metrics(port="http")
