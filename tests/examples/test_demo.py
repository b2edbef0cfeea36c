"""`make demo`: it passes, its checks can fail, and it leaves no process behind."""

import re
import signal
import sys
from dataclasses import replace

import psutil
import pytest

from examples.periodic_refresh.history import LEASE, PERIOD, REBUILD, REFRESH, Event
from examples.periodic_refresh.report import RebuildCalls, claims
from testbed import Process, wait_until
from tests.support.processes import is_dead

CALLS = RebuildCalls(long="long", repeated="long", skipping="skip", retrying="retry")


@pytest.fixture
def demo():
    with Process([sys.executable, "-m", "examples.periodic_refresh"]) as process:
        process.wait_for_log("Watching", timeout=90)
        started = process.children
        assert sum("beat" in psutil.Process(pid).cmdline() for pid in started) == 2
        yield process
        wait_until(lambda: all(map(is_dead, started)), message="the demo's processes to be gone")


def test_the_demo_bears_out_its_claims(demo):
    assert demo.wait(timeout=90) == 0, demo.log
    assert demo.log.count("\n  ok ") == 6
    # Which of the two depends on how close together the beats started.
    why = "this period's run is done|the same job is running"
    assert re.search(rf"tick from beat-\d +skipped: ({why})", demo.log)
    assert "Traceback" not in demo.log


def test_ctrl_c_stops_everything(demo):
    demo.send_signal(signal.SIGINT)
    assert demo.wait() == 130
    assert "Traceback" not in demo.log


def run(task, task_id, start, end):
    return [
        Event("started", task, task_id, "worker-1", start, token=int(100 * start)),
        Event("finished", task, task_id, "worker-1", end),
    ]


def good_history():
    events = [
        *run(REBUILD, "long", 0, 1.5 * LEASE),
        Event("skipped", REBUILD, "skip", "worker-2", LEASE + 1, reason="duplicate", holder="long"),
        Event("deferred", REBUILD, "retry", "worker-2", LEASE + 1, holder="long"),
        *run(REBUILD, "retry", 2 * LEASE, 2 * LEASE + 0.5),
    ]
    for n in range(5):
        events += [Event("sent", REFRESH, f"{b}{n}", f"beat-{b}", n * PERIOD) for b in "ab"]
        events += run(REFRESH, f"a{n}", n * PERIOD, n * PERIOD + 0.3)
    return events


def failed_claims(events, calls=CALLS):
    in_order = sorted(events, key=lambda event: event.time)
    return [claim for holds, claim in claims(in_order, calls) if not holds]


def test_a_good_history_passes():
    assert failed_claims(good_history()) == []


@pytest.mark.parametrize(
    ("spoil", "claim"),
    [
        (lambda h: h + run(REFRESH, "b0", 1, 1.3) + run(REFRESH, "b1", 2, 2.3), "Once per period"),
        (lambda h: [e for e in h if e.kind == "sent" or e.task == REBUILD], "Once per period"),
        (lambda h: h + run(REBUILD, "intruder", 3, 4), "Never two at once"),
        (lambda h: [replace(e, token=1) for e in h], "Never two at once"),
        (lambda h: [replace(e, time=1) if e.holder else e for e in h], "still held its lock"),
        (lambda h: h + run(REBUILD, "skip", 3 * LEASE, 3 * LEASE + 1), '"skip" duplicate'),
        (lambda h: [e for e in h if e.task_id != "retry" or e.holder], '"retry" duplicate'),
    ],
)
def test_a_bad_history_fails_its_claim(spoil, claim):
    [failed] = failed_claims(spoil(good_history()))
    assert claim in failed


def test_a_published_duplicate_fails_its_claim():
    [failed] = failed_claims(good_history(), replace(CALLS, repeated="another"))
    assert "second delay()" in failed
