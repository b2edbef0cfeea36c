"""The policies that park calls: "queue", "latest" and "join"."""

import json
import os
import signal
import time
from datetime import datetime, timedelta, timezone
from unittest import mock

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError
from kombu.exceptions import ContentDisallowed

from celery_redislock import LockConfigError, LockHeld, LockUnavailable
from celery_redislock.storage.calls import Calls
from testbed import wait_until
from tests.messages.scene import SHORT_LEASES, SLOTS, TASKS, TIMEOUT, Scene, get


def names(count):
    return [f"n{number}" for number in range(count)]


def test_queue_runs_in_order_and_blocks_no_slot(scene):
    task = scene.tasks.job["queue"]
    scene.hold(task)
    results = [task.delay(scene.key, name) for name in names(30)]
    scene.occupy_workers(SLOTS - 1)()
    scene.finish()
    assert [get(result) for result in results] == names(30)
    assert scene.started() == ["holder", *names(30)]
    assert scene.most_at_once() == 1


def test_queue_keeps_the_head_of_the_line_for_a_retry(scene):
    retrying = scene.app.tasks["retrying.queue"].delay(scene.key, countdown=0.3, gate=True)
    behind = scene.tasks.job["queue"].delay(scene.key, "behind")
    scene.finish("try0")
    scene.finish("unwind")
    assert (get(retrying), get(behind)) == ("try1", "behind")
    assert scene.started() == ["try0", "try1", "behind"]
    assert (
        scene.wait_for("started", name="try1").time
        > scene.wait_for("ended", name="try0").time + 0.29
    )


def test_queue_gives_a_redelivered_call_its_place_back(scene):
    task = scene.tasks.requeued["queue"]
    first = scene.hold(task)
    second = task.delay(scene.key, "second")
    with scene.lock_after("holder"):
        scene.held_back(first)
    assert (get(first), get(second)) == ("holder", "second")
    assert scene.started() == ["holder", "holder", "second"]


def test_a_call_with_a_connection_of_its_own_is_parked_at_publish(scene):
    with scene.lock(), scene.app.connection_for_write() as connection:
        result = scene.tasks.job["queue"].apply_async([scene.key], connection=connection)
        assert scene.wait_for("contended", id=result.id).pid == os.getpid()
    assert get(result) == "run"


def test_a_call_that_was_parked_with_the_reply_lost_runs_once(scene):
    def park_unanswered(*args, park=Calls.park):
        park(*args)
        raise LockUnavailable("no reply")

    with scene.lock(), mock.patch.object(Calls, "park", park_unanswered):
        result, deliver = scene.intercept(scene.tasks.job["queue"].si(scene.key))
    assert get(result) == "run"
    [record] = scene.keys(":message:*")
    wait_until(lambda: scene.redis.hexists(record, "done"), TIMEOUT)
    wait_until(lambda: scene.redis.ttl(record) > 80_000, TIMEOUT)
    deliver()
    scene.wait_for("contended", outcome="drop_copy")
    assert scene.started() == ["run"]


def test_queue_goes_on_after_a_failure(scene):
    results = [scene.tasks.job["queue"].delay(scene.key, name) for name in ("fails", "next")]
    assert get(results[1]) == "next"
    assert isinstance(get(results[0], propagate=False), ValueError)


def test_queue_with_a_limit_admits_that_many_in_order(scene):
    results = [scene.tasks.two_at_once.delay(scene.key, name, True) for name in names(5)]
    for count in range(2, 6):
        scene.wait_for("started", count)
        assert sorted(scene.started()) == names(count)
        scene.finish(f"n{count - 1}")
    scene.finish("n0")
    assert [get(result) for result in results] == names(5)
    assert scene.most_at_once() == 2


@pytest.mark.parametrize("policy", ["queue", "latest", "join"])
@pytest.mark.parametrize("holder", ["Lock", "SET"])
def test_parked_calls_follow_a_holder_that_is_no_task(scene, policy, holder):
    lock, key = scene.lock(), f"redislock:{{{scene.key}}}"
    assert lock.acquire() if holder == "Lock" else scene.redis.set(key, "x", nx=True, px=600_000)
    result = scene.tasks.job[policy].delay(scene.key)
    assert scene.held_back(result) == "park"
    assert scene.started() == []
    lock.release() if holder == "Lock" else scene.redis.delete(key)
    assert get(result) == "run"


@pytest.mark.parametrize("policy", ["queue", "latest", "join"])
def test_a_parked_call_fails_after_max_wait(scene, policy):
    holder = scene.hold(scene.tasks.other)
    result = scene.tasks.job[policy].apply_async([scene.key], lock={"max_wait": 0.3})
    with pytest.raises(LockHeld) as raised:
        get(result)
    assert (raised.value.name, raised.value.holder) == (scene.key, holder.id)
    assert scene.started() == ["holder"]


def test_a_call_that_gives_up_leaves_the_line_to_the_others(scene):
    scene.hold(scene.tasks.other)
    first = scene.tasks.job["queue"].delay(scene.key, "first")
    impatient = scene.tasks.impatient.delay(scene.key, "impatient")
    last = scene.tasks.job["queue"].delay(scene.key, "last")
    assert isinstance(get(impatient, propagate=False), LockHeld)
    scene.finish()
    assert (get(first), get(last)) == ("first", "last")
    assert scene.started() == ["holder", "first", "last"]


def test_revoked_and_expired_calls_are_passed_over(scene):
    task = scene.tasks.job["queue"]
    scene.hold(task)
    revoked = task.delay(scene.key, "revoked")
    expiry = datetime.now(timezone.utc) + timedelta(seconds=0.2)
    expired = task.apply_async([scene.key, "expired"], expires=expiry)
    last = task.delay(scene.key, "last")
    revoked.revoke()
    scene.setup.worker.assert_log_exists(f"Tasks flagged as revoked: {revoked.id}")
    wait_until(lambda: datetime.now(timezone.utc) > expiry)
    scene.finish()
    assert get(last) == "last"
    for result in (revoked, expired):
        with pytest.raises(TaskRevokedError):
            get(result)
    assert scene.started() == ["holder", "last"]


def test_a_call_parked_at_publish_keeps_its_options(scene):
    options = {"queue": "side", "priority": 3, "time_limit": 200, "headers": {"tenant": "acme"}}
    options |= {"serializer": "pickle", "compression": "gzip", "kwargsrepr": "{hidden}"}
    options |= {"root_id": "root"}
    call = ([scene.key], {"secret": {1j}})
    undisturbed = get(scene.tasks.describe.apply_async(*call, **options))
    with scene.lock():
        result = scene.tasks.describe_in_line.apply_async(*call, **options)
        [body] = scene.redis.hvals(*scene.keys(":bodies"))
    assert get(result) == undisturbed | {"id": result.id}
    head = json.loads(body.partition(b"\n")[0])
    assert (head["v"], head["options"]["content_type"]) == (1, "application/x-python-serialize")


def test_a_call_that_is_too_large_to_park_fails_at_once(scene):
    with pytest.raises(LockConfigError, match="a parked call may take 8"):
        scene.tasks.job["queue"].delay(scene.key, payload="x" * 8 * 2**20)
    assert scene.keys() == []


def test_a_full_line_refuses_further_calls(scene):
    task = scene.tasks.job["queue"]
    with scene.lock():
        first = task.delay(scene.key)
        [line] = scene.keys(":parked")
        scene.redis.zadd(line, dict.fromkeys(range(99999), 10))
        with pytest.raises(LockHeld, match="100,000 calls parked"):
            task.delay(scene.key)
        with pytest.raises(LockHeld, match="100,000 calls parked"):
            get(scene.app.send_task(task.name, [scene.key]))
        scene.redis.zremrangebyscore(line, 10, 10)
    assert get(first) == "run"


def test_latest_makes_one_follow_up_with_the_newest_arguments(scene):
    task = scene.tasks.job["latest"]
    scene.hold(task)
    scene.occupy_workers(SLOTS - 1)  # What remains is a worker with one slot.
    results = [task.delay(scene.key, name) for name in names(100)]
    assert [result.deduplicated for result in results] == [False] + [True] * 99
    scene.finish()
    assert {get(result) for result in results} == {"n99"}
    scene.assert_tidy()
    assert scene.started() == ["holder", "n99"]


def test_latest_updates_a_message_that_is_already_on_its_way(scene):
    free_workers = scene.occupy_workers()
    results = [scene.tasks.job["latest"].delay(scene.key, name) for name in ("old", "new")]
    free_workers()
    assert [get(result) for result in results] == ["new", "new"]


def test_latest_ends_a_replaced_call_with_an_id_of_its_own(scene):
    task = scene.tasks.job["latest"]
    scene.hold(task)
    own = task.apply_async([scene.key, "own"], task_id=f"{scene.key}-own")
    scene.held_back(own)
    newer = task.delay(scene.key, "newer")
    assert get(own)["reason"] == "superseded"
    scene.finish()
    assert get(newer) == "newer"


def test_latest_goes_by_the_time_of_publishing(scene):
    task = scene.tasks.job["latest"]
    scene.hold(task)
    free_workers = scene.occupy_workers(SLOTS - 1)
    older = task.apply_async([scene.key, "older"], task_id=f"{scene.key}-older")
    newer = task.delay(scene.key, "newer")
    free_workers()
    assert get(older)["reason"] == "superseded"
    scene.finish()
    assert get(newer) == "newer"


def test_latest_does_not_let_a_redelivered_run_undo_a_newer_call(scene):
    task = scene.tasks.requeued["latest"]
    with scene.lock():
        older = task.delay(scene.key, "holder", True)
    scene.wait_for("started")
    newer = task.delay(scene.key, "newer")
    with scene.lock_after("holder"):
        assert get(older)["reason"] == "superseded"
    assert get(newer) == "newer"


def test_latest_does_not_run_an_older_call_after_a_newer_one(scene):
    task = scene.tasks.job["latest"]
    older, deliver = scene.intercept(task.si(scene.key, "older").set(countdown=0.01))
    assert get(task.delay(scene.key, "newer")) == "newer"
    deliver()
    assert get(older)["reason"] == "superseded"
    assert scene.started() == ["newer"]


def test_latest_remembers_its_newest_call_for_long_only_if_an_older_one_is_under_way(scene):
    task = scene.tasks.job["latest"]

    def remembered_for():
        [key] = scene.redis.keys(f"redislock:{{{scene.key}}}:newest:*")
        return scene.redis.ttl(key)

    get(task.delay(scene.key, "plain"))
    assert 0 < remembered_for() <= 30
    scene.intercept(task.si(scene.key, "older").set(countdown=0.01))
    get(task.delay(scene.key, "newer"))
    assert remembered_for() > 80_000


def test_latest_loses_no_update_and_is_not_starved(scene):
    task, number = scene.tasks.job["latest"], 0
    while len(scene.events("ended")) < 5:
        number += 1
        result = task.delay(scene.key, number)
    assert get(result) == number
    assert scene.started() == sorted(set(scene.started()))


def test_debounce_waits_for_a_pause(scene):
    for name in names(3):
        before = time.time()
        result = scene.tasks.debounced.delay(scene.key, name)
    assert get(result) == "n2"
    assert scene.wait_for("started", name="n2").time > before + 0.49


@pytest.mark.slow
def test_debounce_runs_during_a_stream_that_never_pauses(scene):
    wait_until(lambda: scene.tasks.debounced.delay(scene.key) and scene.started(), TIMEOUT)


def _two_chains(scene, name):
    tails = []
    for count in (1, 2):
        head = scene.tasks.job["join"].si(scene.key, name, True)
        tails.append(chain(head, scene.tasks.echo.s(scene.key)).delay())
        scene.wait_for("started" if count == 1 else "contended")
    scene.finish(name)
    return tails


def test_join_runs_the_head_once_and_both_tails(scene):
    assert [get(tail) for tail in _two_chains(scene, "head")] == ["head", "head"]
    assert (scene.started(), len(scene.events("echoed"))) == (["head"], 2)


def test_join_shares_the_holders_failure(scene):
    for tail in _two_chains(scene, "fails"):
        with pytest.raises(ValueError, match="fails"):
            get(tail.parent)
    assert (scene.started(), scene.events("echoed")) == (["fails"], [])


def test_join_waits_through_the_holders_retry(scene):
    task = scene.app.tasks["retrying.join"]
    holder = task.delay(scene.key, gate=True)
    scene.wait_for("started")
    joiner = task.apply_async([scene.key], countdown=0.01)
    scene.held_back(joiner)
    scene.finish("try0")
    scene.finish("unwind")
    assert (get(holder), get(joiner), scene.started()) == ("try1", "try1", ["try0", "try1"])


def test_join_promotes_one_joiner_when_the_holder_dies(scene):
    task = scene.tasks.job["join"]
    scene.hold(task)
    joiners = [task.apply_async([scene.key, name], countdown=0.01) for name in names(3)]
    for joiner in joiners:
        scene.held_back(joiner)
    os.kill(scene.wait_for("started").pid, signal.SIGKILL)
    [value] = {get(joiner) for joiner in joiners}
    assert scene.started() == ["holder", value]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", ["before the release", "after the release", "after publishing", "after the ack"]
)
def test_every_parked_call_starts_once_whichever_step_is_killed(new_scene, step):
    scene = new_scene(pool="solo", env={"DIE_AT": step}, config=SHORT_LEASES)
    task, line = scene.tasks.job["queue"], ["second", "third", "fourth"]
    scene.hold(task)
    results = [task.delay(scene.key, name) for name in line]
    scene.finish()
    scene.journal.wait_for("died", timeout=TIMEOUT)
    scene.setup.add_worker(pool="prefork", env={})
    assert [get(result) for result in results] == line
    scene.assert_tidy()
    # The holder was never parked. If its ack died with the worker, the broker sends it again.
    assert [name for name in scene.started() if name != "holder"] == line


@pytest.mark.slow
def test_a_format_that_workers_refuse_fails_and_blocks_nobody(new_scene):
    scene = new_scene(workers=0, config=SHORT_LEASES)
    scene.setup.add_worker(config={"accept_content": ["json"]})
    task = scene.tasks.job["queue"]
    published, parked = (task.apply_async([scene.key], serializer="pickle") for _ in range(2))
    assert get(task.delay(scene.key, "json")) == "json"
    for result in (published, parked):
        with pytest.raises(ContentDisallowed):
            get(result)
    assert scene.started() == ["json"]
    scene.assert_tidy()


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["threads", "gevent", "eventlet"])
def test_calls_are_parked_and_handed_on_in_other_pools(start_celery, label, pool):
    scene = Scene(start_celery(TASKS, pool=pool), label)
    with scene.lock():
        results = [scene.tasks.job["queue"].delay(label, name) for name in names(5)]
        results.append(scene.app.send_task("job.queue", [label, "n5"]))
        scene.held_back(results[-1])
    assert [get(result) for result in results] == scene.started() == names(6)
    scene.assert_tidy()


@pytest.mark.slow
def test_every_policy_works_without_a_result_backend(start_celery, label):
    scene = Scene(start_celery(TASKS, config={"result_backend": None}), label)
    job = scene.tasks.job
    scene.hold(job["join"])
    assert job["join"].delay(label).deduplicated
    scene.held_back(chain(job["join"].si(label), scene.tasks.echo.s(label)).delay().parent)
    for policy in ("skip", "retry", "queue", "latest"):
        scene.held_back(job[policy].delay(label, policy))
    scene.finish()
    assert scene.wait_for("echoed").value == "holder"
    scene.wait_for("ended", count=4)
    scene.assert_tidy()
    assert sorted(scene.started()) == ["holder", "latest", "queue", "retry"]
