"""The checks, on made-up histories. The lease is 2 s."""

import itertools

import pytest

from tests.chaos.checks import violations
from tests.chaos.history import History
from tests.chaos.plan import FAULTS, KINDS, plan_calls, plan_faults


class Story:
    """Process n runs on the node "wn". Unless told otherwise, tokens and counts rise."""

    def __init__(self):
        self.events = []
        self._numbers = itertools.count(1)

    def add(self, event, time=0, pid=0, **fields):
        self.events.append({"event": event, "time": time, "pid": pid, "node": f"w{pid}", **fields})

    def call(self, id, kind, number=0, state="PENDING", at=1, **result):
        about = {"kind": kind, "key": "k", "number": number, "own_id": False}
        self.add("called", at, id=id, began=at, **about)
        blank = {"skipped": None, "value": None, "error": None}
        self.add("result", id=id, state=state, **blank | result)

    def body(self, pid, start, end, kind="retry-late", *, id=None, number=0, **given):
        """Without an `end` it never leaves."""
        serial = next(self._numbers)
        attempt = {"attempt": f"a{serial}", "pid": pid}
        taken, token = given.get("taken", start - 0.01), given.get("token", serial)
        self.add("taken", taken, id=id or f"id{serial}", retries=given.get("retries", 0), **attempt)
        self.add("entered", start, kind=kind, key="k", number=number, token=token, **attempt)
        if end:
            self.add("wrote", end, count=given.get("count", serial), **attempt)
            self.add("left", end, worked="error" not in given, **attempt)
            self.add("ended", end + 0.01, state="SUCCESS", error=given.get("error"), **attempt)
        return attempt["attempt"]

    def completed(self, id, kind, start, number=0):
        attempt = self.body(1, start, start + 0.5, kind, id=id, number=number)
        self.call(id, kind, number, "SUCCESS", value=attempt)

    def fault(self, kind, pid, start, end, **fields):
        self.add("fault", end, pid, kind=kind, pids=[pid], began=start, **fields)

    @property
    def broken(self):
        return set(violations(History(self.events)))


@pytest.fixture
def story():
    return Story()


@pytest.mark.parametrize(("start", "broken"), [(2.1, set()), (1.9, {"never_two_at_once"})])
def test_bodies_may_follow_each_other_but_not_overlap(story, start, broken):
    story.body(1, 1, 2)
    story.body(2, start, 3)
    assert story.broken == broken


def test_a_limit_admits_that_many_and_no_more(story):
    for pid in (1, 2, 3):
        story.body(pid, pid, 9, "retry3-late")
    assert not story.broken
    story.body(4, 4, 9, "retry3-late")
    assert story.broken == {"never_two_at_once"}


def test_copies_may_not_run_together_under_a_limit(story):
    story.body(1, 1, 3, "retry3-late", id="x")
    story.body(2, 2, 4, "retry3-late", id="x")
    assert "one_copy_at_a_time" in story.broken


@pytest.mark.parametrize(("death", "broken"), [(2, set()), (3.5, {"never_two_at_once"})])
def test_a_killed_body_counts_until_its_death(story, death, broken):
    story.body(1, 1, None)
    story.fault("kill_child", 1, death, death)
    story.body(2, 3, 4)
    assert story.broken == broken


@pytest.mark.parametrize(("end", "broken"), [(6.1, set()), (7, {"never_two_at_once"})])
def test_a_paused_holder_must_stop_soon_after_it_resumes(story, end, broken):
    story.body(1, 1, end, count=None, error="LockLost")
    story.fault("pause_worker", 1, 2, 6)
    story.body(2, 4, 8)
    assert story.broken == broken


@pytest.mark.parametrize(("kind", "pid"), [("pause_worker", 2), ("cut", 1)])
def test_only_a_pause_of_the_older_holder_excuses_an_overlap(story, kind, pid):
    story.body(1, 1, 6.1)
    story.body(2, 4, 8)
    story.fault(kind, pid, 4.1, 6)
    assert story.broken == {"never_two_at_once"}


def test_a_late_write_that_is_accepted_loses_a_count(story):
    story.body(1, 1, 6.1, count=1)
    story.fault("pause_worker", 1, 2, 6)
    story.body(2, 4, 5, count=1)
    assert story.broken == {"tokens_refuse_late_writes_only"}


def test_a_running_holders_write_is_never_refused(story):
    story.body(1, 1, 2, count=None)
    assert story.broken == {"tokens_refuse_late_writes_only"}


@pytest.mark.parametrize(
    ("outage", "broken"), [(2, set()), (0.5, {"live_holders_keep_their_locks"})]
)
def test_a_short_outage_costs_no_lock(story, outage, broken):
    story.body(1, 1, 4, error="LockLost")
    story.fault("cut", 1, 2, 2 + outage)
    assert story.broken == broken


@pytest.mark.parametrize("token", [5, 4])
def test_a_later_holder_needs_a_higher_token(story, token):
    story.body(1, 1, 2, token=5)
    story.body(2, 3, 4, token=token)
    assert story.broken == {"tokens_rise"}


def test_a_holder_paused_before_its_body_may_enter_with_an_old_token(story):
    story.body(1, 6, 6.05, taken=1, count=None)
    story.fault("pause_worker", 1, 1.001, 6)
    story.body(2, 4, 8)
    assert not story.broken


@pytest.mark.parametrize(
    ("fault", "broken"),
    [
        (("kill_child", 1, 2, 2), set()),
        (("cut", 1, 1.5, 5), set()),
        (("kill_child", 1, 5, 5), {"one_completed_run"}),
        (("cut", 2, 1.5, 5), {"one_completed_run"}),
    ],
)
def test_a_message_runs_again_only_if_its_end_could_not_be_recorded(story, fault, broken):
    story.body(1, 1, 2, id="x")
    story.body(2, 7, 8, id="x")
    story.fault(*fault)
    assert story.broken == broken


def test_a_retry_is_not_a_second_run(story):
    story.body(1, 1, 2, id="x")
    story.body(2, 3, 4, id="x", retries=1)
    assert not story.broken


@pytest.mark.parametrize(("ack", "broken"), [("early", set()), ("late", {"every_call_ends"})])
def test_a_kill_may_lose_only_a_call_that_was_acknowledged_early(story, ack, broken):
    story.call("x", f"retry-{ack}")
    story.body(1, 1, None, f"retry-{ack}", id="x")
    story.fault("kill_worker", 1, 2, 3)
    assert story.broken == broken


@pytest.mark.parametrize("ack", ["early", "late"])
def test_a_message_that_no_worker_saw_is_the_brokers_loss(story, ack):
    story.call("x", f"retry-{ack}")
    story.fault("kill_worker", 1, 2, 3)
    assert story.broken == {"every_call_ends"}
    story.add("sent", 1.9, id="x", tag="t")
    assert not story.broken
    story.add("received", 1.95, 2, id="x", tag="t")
    assert story.broken == {"every_call_ends"}


def test_so_is_one_that_went_back_to_the_queue_and_was_not_seen_again(story):
    story.call("x", "retry-late")
    story.add("sent", 1, id="x", tag="t")
    story.add("received", 1.1, 2, id="x", tag="t")
    story.add("restored", 1.9, id="x", tag="t")
    assert story.broken == {"every_call_ends"}
    story.fault("kill_worker", 1, 2, 3)
    assert not story.broken
    story.add("received", 1.95, 2, id="x", tag="t")
    assert story.broken == {"every_call_ends"}


def test_one_kill_does_not_explain_two_vanished_messages(story):
    story.fault("kill_worker", 1, 2, 3)
    for id in "xy":
        story.call(id, "retry-late")
        story.add("sent", 1.9, id=id, tag=id)
    assert story.broken == {"every_call_ends"}


@pytest.mark.parametrize(("stored", "broken"), [(3.5, set()), (2.1, {"every_call_ends"})])
def test_retry_may_remain_only_if_it_was_stored_after_the_retry_ended(story, stored, broken):
    story.call("x", "retry-late", state="RETRY")
    first = story.body(1, 1, 2, id="x")
    story.add("ended", stored, attempt=first, state="RETRY", error="Retry")
    story.body(2, 2.5, 3, id="x", retries=1)
    assert story.broken == broken


@pytest.mark.parametrize(
    "result",
    [
        {"state": "SUCCESS", "skipped": "duplicate"},
        {"state": "SUCCESS", "value": "nobody's"},
        {"state": "FAILURE", "error": "LockHeld"},
        {"state": "FAILURE", "error": "WorkerLostError"},
    ],
)
def test_a_queued_call_must_run(story, result):
    story.call("x", "queue-late", **result)
    assert story.broken == {"results_are_earned"}


@pytest.mark.parametrize(
    ("kind", "broken"), [("join-late", set()), ("retry-late", {"results_are_earned"})]
)
def test_only_a_joiner_ends_with_anothers_result(story, kind, broken):
    story.call("x", kind, state="SUCCESS", value=story.body(1, 1, 2, kind, id="y"))
    assert story.broken == broken


def test_queued_calls_start_in_order_unless_the_caller_was_cut_off(story):
    attempts = {
        id: story.body(1, at, at + 1, "queue-late", id=id) for id, at in [("y", 2), ("x", 4)]
    }
    for number, id in enumerate("xy", 1):
        story.call(id, "queue-late", number, state="SUCCESS", value=attempts[id])
    assert story.broken == {"queued_calls_keep_their_order"}
    story.add("warned", 1, began=1, number=1)
    assert not story.broken


def test_the_last_update_must_run(story):
    story.completed("x", "latest-late", 2, number=1)
    story.call("y", "latest-late", 2, "SUCCESS", skipped="superseded")
    assert story.broken == {"no_update_is_lost"}
    story.completed("z", "latest-late", 3, number=3)
    assert not story.broken


def test_a_merged_update_must_reach_the_run_that_stands_for_it(story):
    story.completed("x", "latest-late", 2, number=1)
    story.call("x", "latest-late", 2, "SUCCESS", value="a1")
    story.completed("z", "latest-late", 3, number=3)
    assert story.broken == {"no_update_is_lost"}


def test_an_older_update_must_not_run_after_a_newer_one(story):
    story.completed("y", "latest-late", 2, number=2)
    story.completed("x", "latest-late", 3, number=1)
    assert story.broken == {"no_update_is_undone"}


def test_a_body_that_was_not_killed_must_end(story):
    story.body(1, 1, None)
    assert story.broken == {"nothing_hangs_or_dies_by_itself"}


def test_a_leftover_is_a_violation(story):
    story.add("left_behind", key="redislock:{k}:parked")
    assert story.broken == {"nothing_is_left_behind"}


def test_a_seed_fixes_a_plan_that_has_every_kind_of_call_and_fault():
    def plan(seed):
        return plan_calls(seed, 600, 15, list(KINDS), 0.03), plan_faults(seed, 16, 15, FAULTS)

    calls, faults = plan(1)
    assert plan(1) == (calls, faults) != plan(2)
    assert {call.kind for call in calls} == set(KINDS)
    assert {fault.kind for fault in faults} == set(FAULTS)
