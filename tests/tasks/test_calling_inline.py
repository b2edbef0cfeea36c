"""Direct calls, `apply()` and eager mode, which have no broker to go back to."""

import logging
import threading
import time
from datetime import datetime, timedelta, timezone

import pytest
from celery.schedules import crontab

from celery_redislock import (
    LockConfigError,
    LockError,
    LockHeld,
    Locks,
    LockUnavailable,
    current_lock,
    singleton_task,
    was_skipped,
)
from testbed import FaultyProxy, wait_until
from tests.support.stalls import SHORT_LEASE

WAYS = {
    "direct": lambda task, *args: task(*args),
    "apply": lambda task, *args: task.apply(args).get(),
    "eager": lambda task, *args: task.delay(*args).get(),
}


@pytest.fixture
def app(new_app):
    return new_app(task_always_eager=True)


@pytest.fixture(params=WAYS)
def call(request):
    return WAYS[request.param]


@pytest.fixture
def declare(app, gate):
    def declare(name="job", key="k:{x}", **options):
        @singleton_task(app=app, name=name, key=key, **options)
        def job(x):
            gate.stop_first_caller()
            return current_lock().token

        return job

    return declare


def run():
    return "ran"


def waits(heard):
    return [event for event in heard if event.get("outcome") == "wait"]


@pytest.mark.parametrize("policy", ["auto", "skip"])
def test_a_duplicate_is_skipped_and_another_key_runs(declare, gate, call, policy):
    job = declare(on_locked=policy)
    with gate.holding(job, 1):
        marker = call(job, 1)
        assert not was_skipped(call(job, 2))
    assert was_skipped(marker)
    assert (marker["reason"], marker["lock"], marker["holder"]) == ("duplicate", "k:1", "holder")


def test_raise_names_the_lock_and_its_holder(declare, gate, call):
    job = declare(on_locked="raise")
    with gate.holding(job, 1), pytest.raises(LockHeld, match=r"job\[holder\]") as caught:
        call(job, 1)
    assert (caught.value.name, caught.value.holder) == ("k:1", "holder")


@pytest.mark.parametrize("policy", ["auto", "retry", "wait", "queue", "latest", "join"])
def test_what_a_worker_would_defer_blocks_in_place(declare, gate, call, elsewhere, heard, policy):
    holder, job = declare("other"), declare(on_locked=policy)
    with gate.holding(holder, 1):
        blocked = elsewhere(call, job, 1)
        wait_until(lambda: waits(heard) or blocked.done())
        assert not blocked.done()
    assert isinstance(blocked.result(30), int)


def test_max_wait_ends_the_blocking(declare, gate, call):
    job = declare(on_locked="retry", max_wait=timedelta(seconds=0.2))
    with gate.holding(job, 1):
        started = time.monotonic()
        with pytest.raises(LockHeld, match=r"Gave up after 0\.2 s"):
            call(job, 1)
        assert time.monotonic() - started >= 0.19


@pytest.mark.parametrize("choice", ["retry", "raise", "run"])
def test_without_redis_a_call_fails_unless_it_may_run_unlocked(new_app, redis_server, call, choice):
    with FaultyProxy(redis_server.port) as proxy:
        app = new_app(redislock_url=redis_server.url_for(port=proxy.port), task_always_eager=True)
        job = singleton_task(app=app, name="job", on_unavailable=choice)(run)
        proxy.cut()
        if choice == "run":
            assert call(job) == "ran"
        else:
            with pytest.raises(LockUnavailable, match=r"^job.* could not ask for the lock"):
                call(job)


def test_a_failure_frees_the_lock(app, call, is_locked):
    @singleton_task(app=app, key="k")
    def job():
        return 1 / 0

    with pytest.raises(ZeroDivisionError):
        call(job)
    assert not is_locked("k")


def test_a_holder_enters_its_own_lock_again(app, call, is_locked):
    @singleton_task(app=app, key="k", on_locked="raise")
    def descend(depth):
        inner = descend(depth - 1) if depth else [sibling(), sibling.apply().result]
        assert is_locked("k")
        return [current_lock().token, *inner]

    @singleton_task(app=app, key="k", on_locked="raise")
    def sibling():
        with Locks.for_app(app).lock("k", max_wait=0) as lock:
            return lock.token

    tokens = call(descend, 2)
    assert tokens == tokens[:1] * 5
    assert not is_locked("k")


def test_current_lock_is_the_innermost_tasks(app):
    @singleton_task(app=app, key="k:{depth}")
    def descend(depth):
        return [*(descend(depth - 1) if depth else []), current_lock().name]

    assert descend(1) == ["k:0", "k:1"]
    with pytest.raises(LockError, match="only inside a singleton task"):
        current_lock()


@pytest.mark.parametrize(
    "name", ["a b\n\x00\x1b", "}{", "*[?]\\", "é😀", "']]--", "n" * 5000], ids=len
)
def test_any_characters_make_a_name(declare, gate, name):
    job = declare(key="{x}")
    with gate.holding(job, name):
        assert was_skipped(job(name))
        assert not was_skipped(job(name + "."))


def test_a_task_and_a_plain_set_exclude_each_other(declare, gate, redis_client):
    job = declare(on_locked="skip")
    with gate.holding(job, 1):
        assert not redis_client.set("redislock:{k:1}", "x", nx=True, px=60_000)
    assert redis_client.set("redislock:{k:1}", "x", nx=True, px=60_000)
    assert (job(1)["reason"], job(1)["holder"]) == ("locked", None)


def test_a_limit_admits_that_many(app, elsewhere):
    @singleton_task(app=app, key="vendor", limit=3, on_locked="skip")
    def nest():
        inner = elsewhere(nest).result(30)
        return 1 if was_skipped(inner) else inner + 1

    assert nest() == nest() == 3


def test_another_limit_than_the_holders_is_an_error(declare, gate):
    with gate.holding(declare("other"), 1), pytest.raises(LockConfigError, match="limit"):
        declare(limit=2, on_locked="skip")(1)


@pytest.mark.parametrize("policy", ["auto", "skip"])
def test_a_stripe_mate_is_no_duplicate(declare, gate, elsewhere, heard, policy):
    job = declare(stripes=1, on_locked=policy)
    with gate.holding(job, 1):
        assert job(1)["lock"] == "stripe:0/1"
        mate = elsewhere(job, 2)
        wait_until(lambda: waits(heard) or mate.done())
        assert not mate.done()
    assert isinstance(mate.result(30), int)


def test_a_calls_lock_option_overrides_the_tasks(declare, gate):
    job = declare(on_locked="skip")
    lock = {"on_locked": "Wait", "max_wait": "0.05"}
    with gate.holding(job, 1):
        signature = job.s(1).set(lock=lock)
        results = [job.apply([1], lock=lock), job.apply_async([1], lock=lock)]
        for result in [*results, signature.apply(), signature.delay()]:
            assert isinstance(result.result, LockHeld)
            assert "Gave up after 0.05 s" in str(result.result)
        assert was_skipped(job.apply([1]))


@pytest.mark.parametrize(
    ("lock", "message"),
    [
        ("skip", "Give a dict"),
        ({"on_lock": "skip"}, 'Did you mean "on_locked"'),
        ({"stripes": 5}, 'no option "stripes". Use on_locked, max_wait, ignore_period'),
        ({"max_wait": "long"}, "Give seconds"),
        ({"on_locked": "queue"}, "Remove once_per"),
    ],
)
def test_a_bad_lock_option_is_refused_at_the_call(declare, lock, message):
    job = declare(once_per=60)
    for send in (job.apply, job.apply_async):
        with pytest.raises(LockConfigError, match=f"^job: .*{message}"):
            send([1], lock=lock)


@pytest.mark.parametrize("period", [3600, "3600", timedelta(hours=1), crontab(0, 0, "*", 29, 2)])
def test_once_per_goes_by_task_and_key(declare, gate, call, period):
    gate.opened.set()
    job, other = declare(once_per=period, stripes=1), declare("other", once_per=period, stripes=1)
    assert not any(map(was_skipped, [call(job, 1), call(job, 2), call(other, 1)]))
    assert call(job, 1)["reason"] == "period"


def test_a_failure_and_a_no_from_only_if_leave_the_period_open(app, is_locked):
    def is_stale(stale):
        assert is_locked("k")
        return stale

    @singleton_task(app=app, key="k", once_per=3600, only_if=is_stale)
    def refresh(divisor, stale=True):
        return 1 / divisor

    assert refresh(1, stale=False)["reason"] == "only_if"
    with pytest.raises(ZeroDivisionError):
        refresh(0)
    assert refresh(1) == 1
    assert refresh(1)["reason"] == "period"


def test_run_now_locks_but_leaves_the_period_alone(declare, gate):
    job, now = declare(once_per=3600), {"ignore_period": True}
    with gate.holding(declare("other"), 1):
        assert job.apply([1], lock=now | {"on_locked": "skip"}).result["reason"] == "locked"
    assert not was_skipped(job.apply([1], lock=now))
    assert not was_skipped(job(1))
    due = job.lock_status(1).next_due
    assert not was_skipped(job.apply([1], lock=now))
    assert job.lock_status(1).next_due == due


def test_the_period_counts_for_a_caller_that_already_holds_the_lock(app, declare, gate):
    gate.opened.set()
    job = declare(once_per=3600)
    with Locks.for_app(app).lock("k:1") as lock:
        assert job(1) == lock.token
        assert was_skipped(job(1))
        lock.check()
    assert was_skipped(job(1))


def test_a_changed_once_per_takes_effect_at_once(new_app):
    def release(once_per):
        return singleton_task(app=new_app(), name="job", once_per=once_per)(run)

    assert release(3600)() == "ran"
    shorter = release(0.05)
    wait_until(lambda: shorter() == "ran")
    time.sleep(0.1)  # The short period is over.
    assert was_skipped(release(3600)())


def test_lock_status(declare, gate):
    job, before = declare(once_per=3600), datetime.now(timezone.utc) - timedelta(seconds=1)
    idle = job.lock_status(1)
    assert (idle.name, idle.state, idle.task_id, idle.since) == ("k:1", "idle", None, None)
    with gate.holding(job, 1):
        running = job.lock_status(x=1)
        assert job.lock_status(2).state == "idle"
    assert (running.state, running.task_id, running.next_due) == ("running", "holder", None)
    assert before < running.since <= datetime.now(timezone.utc)
    done = job.lock_status(1)
    assert done.state == "idle"
    assert abs((done.next_due - running.since).total_seconds() - 3600) < 0.01


def test_signals_tell_of_a_run_and_a_skip(declare, gate, heard):
    job = declare()
    with gate.holding(job, 1):
        job.apply([1], task_id="late")
    assert {(event["sender"].name, event["name"]) for event in heard} == {("job", "k:1")}
    acquired, contended, skipped, released = heard
    assert [(event["signal"], event["task_id"]) for event in heard] == [
        ("lock_acquired", "holder"),
        ("lock_contended", "late"),
        ("task_skipped", "late"),
        ("lock_released", "holder"),
    ]
    assert acquired["token"] == released["token"] > 0
    assert (contended["holder"], contended["outcome"]) == ("holder", "skip")
    assert (skipped["holder"], skipped["reason"]) == ("holder", "duplicate")


def test_signals_tell_of_a_renewal_and_a_loss(app, heard, redis_client):
    def hear(name):
        return wait_until(lambda: [event for event in heard if event["signal"] == name])[0]

    @singleton_task(app=app, key="k", lease=SHORT_LEASE, on_lost="continue")
    def job():
        renewed = hear("lock_renewed")
        redis_client.delete("redislock:{k}")
        return current_lock().token, renewed, hear("lock_lost")

    token, *events = job.apply(task_id="id").get()
    assert {(e["name"], e["task_id"], e["token"]) for e in events} == {("k", "id", token)}


def test_a_name_cannot_forge_a_log_line(declare, gate, caplog):
    job = declare()
    with gate.holding(job, "a\nb"), caplog.at_level(logging.INFO, "celery_redislock"):
        job("a\nb")
    [line] = [r.getMessage() for r in caplog.records if r.thread == threading.get_ident()]
    assert line.startswith(r'job skipped (duplicate): the lock "k:a\nb" is held by job[holder] on')
