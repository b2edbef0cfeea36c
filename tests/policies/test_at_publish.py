"""Deduplication when a call is made, and keys that never stay stuck."""

import os
import pickle
import signal
import subprocess
import sys
from unittest import mock

import pytest
from billiard.exceptions import WorkerLostError
from celery import chain, group
from celery.exceptions import TaskRevokedError
from celery.exceptions import TimeoutError as ResultTimeout
from celery.result import ResultSet
from kombu import Producer

from celery_redislock import was_skipped
from celery_redislock.storage.calls import SWEEP
from celery_redislock.storage.store import RENEW
from celery_redislock.values.options import LockOptions
from testbed import RedisServer, wait_until
from tests.messages.scene import SHORT_LEASES, TASKS, TIMEOUT, Scene, get
from tests.support.stalls import SHORT_LEASE

LEASE = LockOptions().lease

CALLER = """
import sys
from tests.messages.tasks import job
from tests.support.stalls import patient_publishing
patient_publishing().start()
results = [job["auto"].delay(sys.argv[1], "holder", True) for _ in range(25)]
published = sum(not result.deduplicated for result in results)
print(*{result.id for result in results}, published, flush=True)
print(*{result.get(timeout=60) for result in results})
"""


def received(scene, result):
    return scene.setup.worker.logs().count(f"[{result.id}] received")


def age_claim(scene, seconds=LEASE):
    """As if the queued call had been published so much earlier."""
    [claim] = scene.keys(":queued:*")
    scene.redis.hincrby(claim, "published", -round(seconds * 1000))


def test_100_calls_from_several_processes_are_one_run(scene):
    command = [sys.executable, "-c", CALLER, scene.key]
    callers = [
        subprocess.Popen(command, env=scene.setup.env, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    reports = [caller.stdout.readline().split() for caller in callers]
    scene.finish()
    assert [caller.communicate(timeout=TIMEOUT)[0] for caller in callers] == ["holder\n"] * 4
    run = scene.wait_for("started")
    assert [report[:-1] for report in reports] == [[run.id]] * 4
    assert sum(int(report[-1]) for report in reports) == 1
    assert (scene.started(), received(scene, run)) == (["holder"], 1)


@pytest.mark.parametrize("policy", ["auto", "skip", "join"])
def test_a_duplicate_shares_the_queued_then_the_running_call(scene, policy):
    task = scene.tasks.job[policy]
    assert task.lock_status(scene.key).state == "idle"
    free_workers = scene.occupy_workers()
    first = task.delay(scene.key, "holder", True)
    results = [first]
    for state in ("queued", "running"):
        status, duplicate = task.lock_status(scene.key), task.delay(scene.key)
        assert (status.state, status.task_id) == (state, first.id)
        assert (duplicate.id, duplicate.deduplicated) == (first.id, True)
        results.append(duplicate)
        free_workers()
        scene.wait_for("started")
    scene.finish()
    assert not first.deduplicated
    assert [get(result) for result in results] == ["holder"] * 3
    assert pickle.loads(pickle.dumps(duplicate)).id == first.id
    assert get(task.delay(scene.key, "next")) == "next"


@pytest.mark.parametrize("policy", ["auto", "latest"])
def test_a_result_set_has_a_value_for_each_call_that_shares_a_run(scene, policy):
    free_workers = scene.occupy_workers()
    results = [scene.tasks.job[policy].delay(scene.key) for _ in range(3)]
    free_workers()
    assert get(ResultSet(results, app=scene.app)) == ["run"] * 3
    assert {pickle.loads(pickle.dumps(result)).id for result in results} == {results[0].id}


def test_a_duplicate_is_one_request_to_redis_and_none_to_the_broker(scene):
    task = scene.tasks.job["auto"]
    scene.hold(task)
    task.delay(scene.key)
    with scene.redis.monitor() as monitor, mock.patch.object(Producer, "publish") as publish:
        task.delay(scene.key)
        scene.redis.echo("end")
        commands = list(iter(lambda: _next_from_a_client(monitor), "ECHO end"))
    by_workers = (RENEW.sha.decode(), SWEEP.sha.decode())
    about_the_lock = [command.split() for command in commands if scene.key in command]
    assert len([command for command in about_the_lock if command[1] not in by_workers]) == 1
    assert not publish.called


def _next_from_a_client(monitor):
    return next(line["command"] for line in monitor.listen() if line["client_type"] != "lua")


ALWAYS_PUBLISHED = {
    "task_id": lambda call, echo: call.apply_async(task_id=f"{call.args[0]}-own"),
    "link": lambda call, echo: call.apply_async(link=echo.s()),
    "link_error": lambda call, echo: call.apply_async(link_error=echo.s()),
    "countdown": lambda call, echo: call.apply_async(countdown=0.01),
    "eta": lambda call, echo: call.apply_async(eta=call.app.now()),
    "lock": lambda call, echo: call.apply_async(lock={"max_wait": 100}),
    "chain": lambda call, echo: chain(call, echo.s()).delay().parent,
    "group": lambda call, echo: group([call]).delay()[0],
}


@pytest.mark.parametrize("kind", ALWAYS_PUBLISHED)
def test_a_call_that_something_depends_on_is_never_swallowed(scene, kind):
    task = scene.tasks.job["auto"]
    holder = scene.hold(task)
    result = ALWAYS_PUBLISHED[kind](task.si(scene.key), scene.tasks.echo)
    assert result.id != holder.id
    outcome = scene.held_back(result)
    scene.finish()
    if kind in ("link", "link_error", "chain", "group"):
        assert (outcome, get(result)) == ("retry", "run")
    else:
        assert was_skipped(get(result))


def test_without_dedupe_the_worker_skips_the_duplicate(scene):
    scene.hold(scene.tasks.undeduplicated)
    result = scene.tasks.undeduplicated.delay(scene.key)
    assert not result.deduplicated
    assert get(result)["reason"] == "duplicate"


def test_another_task_on_the_same_key_is_no_duplicate(scene):
    scene.hold(scene.tasks.other)
    result = scene.tasks.job["auto"].delay(scene.key)
    assert scene.held_back(result) == "retry"
    assert scene.tasks.job["auto"].delay(scene.key).id == result.id
    scene.finish()
    assert get(result) == "run"


@pytest.mark.parametrize("policy", ["auto", "queue", "latest"])
def test_the_call_after_a_failed_publish_runs_at_once(scene, policy):
    task = scene.tasks.job[policy]
    with (
        mock.patch.object(Producer, "publish", side_effect=RuntimeError),
        pytest.raises(RuntimeError),
    ):
        task.delay(scene.key, "unsent")
    assert task.lock_status(scene.key).state == "idle"
    result = task.delay(scene.key)
    assert (result.deduplicated, get(result), scene.started()) == (False, "run", ["run"])


def test_a_failed_publish_fails_those_who_share_it(scene):
    task, shared = scene.tasks.job["auto"], []

    def share_and_fail(*args, **kwargs):
        shared.append(task.delay(scene.key))
        raise RuntimeError("no broker")

    with mock.patch.object(Producer, "publish", share_and_fail), pytest.raises(RuntimeError):
        task.delay(scene.key)
    with pytest.raises(RuntimeError, match="no broker"):
        get(shared[0])


def test_the_call_after_a_revoke_runs_at_once(scene):
    task = scene.tasks.job["auto"]
    with scene.lock():
        revoked = task.delay(scene.key, "revoked")
        revoked.revoke(wait=False)
        # Workers store REVOKED when they hear of it, which is before they see the message.
        wait_until(lambda: task.lock_status(scene.key).task_id is None, TIMEOUT)
    assert get(task.delay(scene.key)) == "run"
    assert (revoked.state, scene.started()) == ("REVOKED", ["run"])


def test_the_call_after_an_expiry_runs_at_once(scene):
    task = scene.tasks.job["auto"]
    with scene.lock(), pytest.raises(TaskRevokedError):
        get(task.apply_async([scene.key, "expired"], expires=1))
    result = task.delay(scene.key)
    assert (result.deduplicated, get(result), scene.started()) == (False, "run", ["run"])


def test_the_call_after_a_terminate_is_not_given_the_dying_run(scene):
    task = scene.tasks.job["auto"]
    holder = scene.hold(task)
    holder.revoke(terminate=True, signal="SIGKILL")
    with pytest.raises(TaskRevokedError):
        get(holder)
    scene.setup.worker.assert_log_exists(f"Terminating {holder.id}")
    wait_until(lambda: task.lock_status(scene.key).state == "idle", TIMEOUT)
    assert get(task.delay(scene.key)) == "run"


def test_a_call_one_lease_after_a_lost_message_runs_for_both(scene):
    task = scene.tasks.job["auto"]
    lost, _ = scene.intercept(task.si(scene.key))
    age_claim(scene)
    later = task.delay(scene.key)
    assert (get(lost), get(later), scene.started()) == ("run", "run", ["run"])


@pytest.mark.parametrize("polls", [False, True])
def test_a_caller_that_shares_a_lost_message_revives_it(scene, polls):
    task = scene.tasks.brief
    lost, _ = scene.intercept(task.si(scene.key))
    age_claim(scene, -TIMEOUT)  # It stays fresh, however long the next steps take.
    shared = task.delay(scene.key)
    with pytest.raises(ResultTimeout):
        shared.get(timeout=0.05)
    age_claim(scene, TIMEOUT + SHORT_LEASE)
    if polls:
        wait_until(shared.ready, TIMEOUT)
    assert (get(shared), get(lost), scene.started()) == ("run", "run", ["run"])


def test_a_backlog_of_many_leases_gives_one_run(scene):
    task = scene.tasks.job["auto"]
    free_workers = scene.occupy_workers()
    results = [task.delay(scene.key)]
    for _ in range(4):
        age_claim(scene)
        results.append(task.delay(scene.key))
    free_workers()
    scene.wait_for("contended", count=4, outcome="drop_copy")
    assert [get(result) for result in results] == ["run"] * 5
    assert scene.started() == ["run"]


@pytest.mark.slow
def test_purged_calls_hold_up_nothing(new_scene):
    scene = new_scene(workers=0, config=SHORT_LEASES)
    auto, queue = scene.tasks.job["auto"], scene.tasks.job["queue"]
    auto.delay(scene.key)
    shared, parked = auto.delay(scene.key), queue.delay(f"{scene.key}-line")
    wait_until(scene.app.control.purge, TIMEOUT)
    scene.setup.add_worker()
    assert (get(shared), get(parked)) == ("run", "run")
    scene.assert_tidy()


@pytest.mark.slow
def test_shared_runs_fail_when_their_worker_is_killed(new_scene):
    scene = new_scene(config=SHORT_LEASES)
    task, first = scene.tasks.job["auto"], scene.setup.worker
    scene.hold(task)
    shared = [task.delay(scene.key)]

    retrying, other_key = scene.tasks.retrying_slowly, f"{scene.key}-retry"
    shared += [retrying.delay(other_key), retrying.delay(other_key)]
    scene.journal.open_gate(f"{other_key}/try0")
    scene.journal.wait_for("started", name="try1", timeout=TIMEOUT)

    scene.wait_for_acks()  # Or RabbitMQ would deliver the messages again.
    first.kill()
    scene.setup.add_worker()
    for result in shared:
        with pytest.raises(WorkerLostError):
            get(result)
    assert get(task.delay(scene.key)) == "run"
    scene.assert_tidy()


@pytest.mark.slow
def test_a_shared_run_fails_when_its_worker_is_killed_before_storing_the_result(
    start_celery, label
):
    # Not on RabbitMQ, which may not have the ack yet, and then delivers the message again.
    scene = Scene(start_celery(TASKS, pool="solo", env={"DIE_AT": "before the result"}), label)
    task = scene.tasks.job["auto"]
    scene.hold(task)
    shared = task.delay(scene.key)
    scene.finish()
    scene.journal.wait_for("died", timeout=TIMEOUT)
    [grace] = scene.keys(":storing:*")
    scene.redis.delete(grace)
    scene.redis.zadd(scene.redis.keys("redislock:*due")[0], {f"redislock:{{{scene.key}}}": 0})
    scene.setup.add_worker(env={"DIE_AT": ""})
    with pytest.raises(WorkerLostError):
        get(shared)
    scene.assert_tidy()


@pytest.mark.slow
def test_a_shared_run_that_goes_on_without_its_lock_is_not_taken_for_dead(scene):
    task = scene.tasks.outliving
    free_workers = scene.occupy_workers()
    results = [task.delay(scene.key, "holder", True) for _ in range(2)]
    free_workers()
    scene.wait_for("started")
    # The run says so a tenth of a lease before the lock lapses, and a stall may be longer.
    sweeping = scene.setup.worker.process.pid
    os.kill(sweeping, signal.SIGSTOP)
    try:
        scene.assert_tidy()  # The lock has lapsed, and no sweep is due for it.
    finally:
        os.kill(sweeping, signal.SIGCONT)
    assert [result.state for result in results] == ["PENDING"] * 2
    scene.finish()
    assert [get(result) for result in results] == ["holder"] * 2


@pytest.mark.slow
def test_with_redis_frozen_calls_are_published_and_run_later(new_scene, patient_caller):
    patient_caller.stop()
    with RedisServer() as locks:
        scene = new_scene(config={"redislock_url": locks.url})
        locks.freeze()
        results = [scene.tasks.job[policy].delay(scene.key) for policy in ("auto", "queue")]
        wait_until(lambda: all(received(scene, result) for result in results), TIMEOUT)
        locks.thaw()
        assert [get(result) for result in results] == ["run", "run"]
        wait_until(lambda: scene.tasks.other.lock_status(scene.key).state == "idle", TIMEOUT)
        assert scene.started() == ["run", "run"]


@pytest.mark.slow
def test_under_the_rpc_backend_every_caller_gets_an_answer_of_its_own(new_scene):
    with RedisServer() as locks:
        scene = new_scene(config={"redislock_url": locks.url, "result_backend": "rpc://"})
        job, key = scene.tasks.job, scene.key
        holder = scene.hold(job["join"])
        calls = {"joined": "join", "skipped": "skip", "a": "queue", "b": "retry"}
        results = {}
        for name, policy in (calls | {"old": "latest", "c": "latest"}).items():
            results[name] = job[policy].delay(key, name)
            scene.held_back(results[name])
        scene.finish()
        assert not any(result.deduplicated for result in results.values())
        values = [get(result) for result in (holder, *results.values())]
        values = [value["reason"] if was_skipped(value) else value for value in values]
        assert values == ["holder", "holder", "locked", "a", "b", "superseded", "c"]
