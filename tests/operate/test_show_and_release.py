"""`locks show` and `locks release`, against a real worker."""

import json
from datetime import timedelta

import pytest

from celery_redislock import LockConfigError, LockLost, was_skipped
from celery_redislock.operations import describe_locks, list_locks, release_lock, show_lock
from testbed import wait_until
from tests.operate.support import held_elsewhere, locks_command

pytestmark = pytest.mark.usefixtures("patient_caller")


@pytest.fixture(scope="module")
def setup(start_module_celery):
    return start_module_celery("tests.operate.tasks")


def running_with_two_parked(setup, label, **options):
    first = setup.tasks.work.delay(label, 1, **options)
    setup.journal.wait_for("started", label=label, step=1)
    parked = [setup.tasks.work.delay(label, step) for step in (2, 3)]
    wait_until(lambda: show_lock(setup.app, f"work:{label}").parked == 2)
    for step in (2, 3):
        setup.journal.open_gate(f"{label}-{step}")
    return first, parked


def test_show_names_the_holder_and_the_parked_calls(setup, label):
    first, parked = running_with_two_parked(setup, label)
    text = locks_command(setup.app, "show", f"work:{label}").output
    shown = json.loads(locks_command(setup.app, "show", f"work:{label}", "--json").output)
    row = locks_command(setup.app, "list", f"*{label}").output.splitlines()[1].split()
    setup.journal.open_gate(f"{label}-1")

    assert row[:4] == [f"work:{label}", "ops.work", first.id, setup.worker.hostname()]
    assert row[-1] == "2"
    assert [call["task_id"] for call in shown["next_calls"]] == [call.id for call in parked]
    assert text.index(first.id) < text.index(parked[0].id) < text.index(parked[1].id)
    assert parked[1].get(timeout=60) == 3


def test_release_stops_the_holder_before_the_next_starts(setup, label):
    first, parked = running_with_two_parked(setup, label)
    result = locks_command(setup.app, "release", f"work:{label}", answer="y\n")

    assert result.exit_code == 0 and first.id in result.output
    assert [call.get(timeout=60) for call in parked] == [2, 3]
    setup.journal.wait_for("ended", label=label, step=1)
    events = [(e.event, e.step) for e in setup.journal.events(label=label)]
    assert events.index(("ended", 1)) < events.index(("started", 2))
    with pytest.raises(LockLost, match="an operator released it"):
        first.get(timeout=60)


def test_force_frees_a_holder_that_does_not_stop_and_keeps_the_parked_calls(setup, label):
    first, parked = running_with_two_parked(setup, label, deaf=True)
    name = f"work:{label}"
    pending = locks_command(setup.app, "release", name, "--yes", "--timeout", "0")
    assert pending.exit_code == 1 and "still has the lock" in pending.output
    assert "(stopping)" in locks_command(setup.app, "list", name).output

    assert release_lock(setup.app, name, force=True).outcome == "forced"
    assert [call.get(timeout=60) for call in parked] == [2, 3]
    assert not setup.journal.events("ended", label=label, step=1)
    setup.journal.open_gate(f"{label}-unwound")
    with pytest.raises(LockLost):
        first.get(timeout=60)


def test_a_lock_with_only_parked_calls_is_listed(start_celery, label):
    setup = start_celery("tests.operate.tasks", workers=0)
    setup.redis.client.set(f"redislock:{{work:{label}}}", "theirs")
    call = setup.tasks.work.delay(label, 1)
    setup.redis.client.delete(f"redislock:{{work:{label}}}")

    (lock,) = list_locks(setup.app)
    assert (lock.holders, lock.parked, lock.next_calls[0].task_id) == ([], 1, call.id)
    assert "ops.work" in locks_command(setup.app, "list").output


def test_show_names_a_call_that_no_worker_has_taken(start_celery, label):
    setup = start_celery("tests.operate.tasks", workers=0)
    call = setup.tasks.hourly.delay(label)
    assert f"Queued: {call.id}" in locks_command(setup.app, "show", f"hourly:{label}").output


def test_show_tells_when_a_periodic_job_ran_and_is_due(setup, label):
    by_task = ["show", "ops.hourly", "--args", json.dumps([label])]
    assert "none on record" in locks_command(setup.app, *by_task).output
    assert setup.tasks.hourly.delay(label).get(timeout=60) == label
    assert was_skipped(setup.tasks.hourly.delay(label).get(timeout=60))

    (job,) = show_lock(setup.app, f"hourly:{label}").jobs
    assert job.task == "ops.hourly"
    assert abs(job.next_due - job.last_started - timedelta(hours=1)) < timedelta(seconds=1)
    output = locks_command(setup.app, *by_task).output
    assert f"Next due: {job.next_due.isoformat(' ', 'seconds')}" in output


def test_a_task_name_leads_to_a_hashed_and_striped_lock(setup, label):
    setup.tasks.hashed.delay(label).get(timeout=60)
    lock = show_lock(setup.app, "ops.hashed", kwargs={"label": label})
    assert lock.name == setup.tasks.hashed.lock_status(label).name
    assert [job.last_started is not None for job in lock.jobs] == [True]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["ops.hourly"], 78, "missing a required argument: 'label'"),
        (["ops.hourli", "--args", "[1]"], 78, 'Did you mean "ops.hourly"?'),
        (["ops.hourly", "--args", "7"], 2, "give JSON such as"),
        ([""], 78, "the name is empty"),
    ],
)
def test_show_explains_wrong_input(setup, arguments, status, message):
    result = locks_command(setup.app, "show", *arguments)
    assert (result.exit_code, message in result.output) == (status, True), result.output


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_release_does_nothing_without_a_yes(app, locks, answer):
    with locks.lock("a"):
        assert locks_command(app, "release", "a", "--force", answer=answer).exit_code == 1
        assert [holder.stopping for holder in show_lock(locks, "a").holders] == [False]


@pytest.mark.parametrize("force", [False, True])
def test_a_holder_that_came_after_the_question_is_left_alone(locks, force):
    with locks.lock("a"):
        seen = show_lock(locks, "a")
    with locks.lock("a"):
        assert release_lock(locks, seen, force=force).outcome == "free"
        assert [holder.stopping for holder in show_lock(locks, "a").holders] == [False]


def test_every_holder_of_a_semaphore_is_stopped(locks):
    lock = locks.lock("pool", limit=2, lease=9)
    with held_elsewhere(lock, until_lost=True), held_elsewhere(lock, until_lost=True):
        release = release_lock(locks, "pool")
        assert (release.outcome, len(release.holders)) == ("stopped", 2)
        assert not show_lock(locks, "pool").in_use


def test_a_holder_that_never_lets_go_is_reported(locks):
    with held_elsewhere(locks.lock("a", lease=6)):
        assert release_lock(locks, "a").outcome == "expired"


@pytest.mark.parametrize("write", [["SET"], ["RPUSH"], ["HSET", "field"]], ids=" ".join)
def test_another_clients_key_needs_force(app, redis_client, write):
    redis_client.execute_command(write[0], "redislock:{theirs}", *write[1:], "1 x")
    before = redis_client.dump("redislock:{theirs}")
    refused = locks_command(app, "release", "theirs", "--yes")
    assert refused.exit_code == 1 and "--force" in refused.output
    assert redis_client.dump("redislock:{theirs}") == before
    assert locks_command(app, "release", "theirs", "--yes", "--force").exit_code == 0
    assert not redis_client.exists("redislock:{theirs}")


def test_releasing_a_free_lock_asks_nothing(app):
    result = locks_command(app, "release", "a")
    assert (result.exit_code, result.output.splitlines()[0]) == (0, 'The lock "a" is free.')


@pytest.mark.parametrize("command", ["show", "release"])
@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("hourly", 'Did you mean the task "ops.hourly"?'),
        ("ops.Hourli", 'Did you mean the task "ops.hourly"?'),
        ("work:*", "`locks list`"),
        ("redislock:{work:1}", "`locks list`"),
    ],
)
def test_a_name_that_nothing_has_does_not_pass_for_an_idle_job(setup, command, name, hint):
    assert hint in locks_command(setup.app, command, name).output


def test_a_known_name_gets_no_hint(setup, label):
    idle_task = locks_command(setup.app, "show", "ops.work", "--args", json.dumps([label, 1]))
    assert idle_task.output.splitlines()[1:] == ["Waiters: 0", "Parked calls: 0"]


def test_a_timeout_is_any_duration_and_a_wrong_one_stops_nobody(locks):
    with held_elsewhere(locks.lock("a")):
        with pytest.raises(LockConfigError, match="timeout"):
            release_lock(locks, "a", timeout="soon")
        assert [holder.stopping for holder in show_lock(locks, "a").holders] == [False]
        assert release_lock(locks, "a", timeout=timedelta(0)).outcome == "pending"


def test_names_are_read_as_a_lock_reads_them(locks):
    long_name = "n" * 2000
    with locks.lock(7), locks.lock(long_name) as long_lock:
        found = describe_locks(locks, [7, long_name])
    assert [lock.name for lock in found] == ["7", long_lock.name]


def test_arguments_of_the_wrong_kind_are_refused(setup):
    with pytest.raises(LockConfigError, match="list of names"):
        describe_locks(setup.app, "work:1")
    with pytest.raises(LockConfigError, match="args"):
        show_lock(setup.app, "ops.hourly", "a")
    with pytest.raises(LockConfigError, match="Celery app or a Locks") as caught:
        list_locks(setup.redis.url)
    assert setup.redis.url not in str(caught.value)
