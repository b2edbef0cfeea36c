"""Policies and periods on real workers and beats."""

import itertools
import re
import time
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest

from celery_redislock import LockConfigError, LockHeld, Locks, was_skipped
from celery_redislock.values.periods import Every
from testbed import FaultyProxy, RedisServer, wait_until
from tests.support.stalls import SHORT_LEASE

TASKS = "tests.tasks.worker_tasks"

pytestmark = pytest.mark.usefixtures("patient_caller")


@pytest.fixture(scope="module")
def setup(start_module_celery):
    config = {"accept_content": ["json", "pickle"], "worker_prefetch_multiplier": 1}
    return start_module_celery(TASKS, workers=2, concurrency=4, config=config)


@pytest.fixture
def hold(setup, label):
    """Starts a run that keeps the lock `label` until the gate `label` is opened."""

    def hold(task):
        result = task.delay(label, gate=label)
        setup.journal.wait_for("started", id=result.id)
        return result

    yield hold
    setup.journal.open_gate(label)


def log_lines(workers, task_id):
    lines = [line for worker in workers for line in worker.logs().splitlines()]
    about_it = re.compile(rf"\[{task_id}\] (skipped|will retry|waits)")
    return list(filter(about_it.search, lines))


def assert_ran_in_turn(journal, label, ids):
    steps = [e for e in journal.events(label=label) if e.event in ("started", "finished")]
    assert [(e.event, e.id) for e in steps] == [
        (s, n) for n in ids for s in ("started", "finished")
    ]
    tokens = [step.token for step in steps[::2]]
    assert tokens == sorted(set(tokens))


def test_auto_skips_a_duplicate(setup, hold, label):
    holder = hold(setup.tasks.auto)
    duplicate = setup.tasks.auto.delay(label)
    marker = duplicate.get(timeout=30)
    assert marker == {
        "redislock": "skipped",
        "reason": "duplicate",
        "lock": label,
        "holder": holder.id,
    }
    assert (duplicate.state, was_skipped(duplicate), was_skipped(holder)) == (
        "SUCCESS",
        True,
        False,
    )


@pytest.mark.parametrize("why", ["another task holds it", "it has a link", "retry"])
def test_a_deferred_call_runs_afterwards_and_uses_no_retry(setup, hold, label, why):
    tasks = setup.tasks
    holder = hold(tasks.other if why == "another task holds it" else tasks.auto)
    options = {
        "another task holds it": {},
        "it has a link": {"link": tasks.own_name.s()},
        "retry": {"lock": {"on_locked": "retry"}},
    }[why]
    result = tasks.auto.apply_async([label], **options)
    setup.journal.wait_for_count(2, "contended", id=result.id, outcome="retry", holder=holder.id)
    assert result.state == "RETRY"
    setup.journal.open_gate(label)
    assert result.get(timeout=60) == label
    assert setup.journal.events("started", id=result.id)[0].retries == 0
    assert_ran_in_turn(setup.journal, label, [holder.id, result.id])


def test_backoff_doubles_with_jitter_and_each_deferral_is_one_line(setup, hold, label):
    holder = hold(setup.tasks.retrying)
    result = setup.tasks.retrying.delay(label)
    setup.journal.wait_for_count(4, "contended", id=result.id)
    setup.journal.open_gate(label)
    result.get(timeout=60)
    tries, lines = (
        setup.journal.events("contended", id=result.id),
        log_lines(setup.workers, result.id),
    )
    assert len(lines) == len(tries)
    assert all(f'"{label}" is held by retrying[{holder.id}]' in line for line in lines)
    delays = sorted(float(line.split("will retry in ")[1].split()[0]) for line in lines)
    assert all(0.74 < delay / (0.1 * 2**n) < 1.26 for n, delay in enumerate(delays))
    for (earlier, later), delay in zip(itertools.pairwise(tries), delays, strict=False):
        assert later.time - earlier.time > 0.9 * delay


@pytest.mark.parametrize(
    ("task", "lock", "least"),
    [
        ("raising", None, 0),
        ("retrying", {"max_wait": 0.5}, 0.5),
        ("waiting", {"max_wait": 0.5}, 0.5),
    ],
)
def test_a_call_that_gives_up_fails_with_lock_held(setup, hold, label, task, lock, least):
    holder, sent = hold(setup.tasks.other), time.time()
    result = getattr(setup.tasks, task).apply_async([label], lock=lock)
    with pytest.raises(LockHeld) as caught:
        result.get(timeout=30)
    assert (caught.value.name, caught.value.holder) == (label, holder.id)
    assert setup.journal.wait_for("contended", id=result.id, outcome="raise").time - sent >= least
    assert not setup.journal.events("started", id=result.id)


def test_waiters_run_in_the_order_they_arrived(setup, hold, label):
    results = [hold(setup.tasks.waiting)]
    for _ in range(3):
        results.append(setup.tasks.waiting.delay(label))
        setup.journal.wait_for("contended", id=results[-1].id, outcome="wait")
    setup.journal.open_gate(label)
    assert [result.get(timeout=60) for result in results] == [label] * 4
    assert_ran_in_turn(setup.journal, label, [result.id for result in results])
    assert [len(log_lines(setup.workers, result.id)) for result in results[1:]] == [1, 1, 1]


def test_a_run_longer_than_its_lease_stays_alone(setup, hold, label):
    holder = hold(setup.tasks.short_lease)
    until = time.monotonic() + 1.5 * SHORT_LEASE
    while time.monotonic() < until:
        assert setup.tasks.short_lease.delay(label).get(timeout=30)["holder"] == holder.id
        time.sleep(0.2)
    setup.journal.open_gate(label)
    assert holder.get(timeout=30) == label


def test_a_limit_of_two_defers_the_third(setup, hold, label):
    results = [hold(setup.tasks.pair), hold(setup.tasks.pair), setup.tasks.pair.delay(label)]
    setup.journal.wait_for("contended", id=results[2].id, outcome="retry")
    assert len(setup.journal.events("started", label=label)) == 2
    setup.journal.open_gate(label)
    assert [result.get(timeout=60) for result in results] == [label] * 3


def test_skip_retries_behind_a_mere_stripe_mate(setup, hold, label):
    hold(setup.tasks.striped)
    mate = setup.tasks.striped.delay("mate")
    setup.journal.wait_for("contended", id=mate.id, name="stripe:0/1", outcome="retry")
    setup.journal.open_gate(label)
    assert mate.get(timeout=60) == "mate"


def test_send_task_sets_lock_options_by_header(setup, hold, label):
    def send(overrides):
        return setup.app.send_task("hourly", [label], headers={"redislock": overrides})

    with Locks.for_app(setup.app).lock(label), pytest.raises(LockHeld):
        send({"on_locked": "Raise"}).get(timeout=30)
    assert send({}).get(timeout=30) == label
    assert send({}).get(timeout=30)["reason"] == "period"
    assert send({"ignore_period": "true"}).get(timeout=30) == label
    with pytest.raises(LockConfigError, match='Did you mean "ignore_period"'):
        send({"ignore_peroid": True}).get(timeout=30)


def test_lock_options_reach_a_task_that_the_sender_has_not_imported(setup, label):
    # As beat sends an entry, or a canvas a signature, whose task it does not know.
    with Locks.for_app(setup.app).lock(label), pytest.raises(LockHeld):
        setup.app.send_task("hourly", [label], lock={"on_locked": "raise"}).get(timeout=30)


def test_a_signature_carries_its_lock_options_along_a_chain(setup, hold, label):
    hold(setup.tasks.other)
    last = setup.tasks.auto.si(label).set(lock={"on_locked": "skip"})
    assert (setup.tasks.own_name.si(label) | last).delay().get(timeout=30)["reason"] == "locked"


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_caller_and_worker_agree_on_the_key(setup, serializer):
    args = [(1, "é"), {2: Decimal("1.5"), "at": datetime.now(timezone.utc)}, uuid4(), b"\xff"]
    task = setup.tasks.own_name
    result = task.apply_async(args, {"z": None}, serializer=serializer)
    assert result.get(timeout=30) == task.lock_status(*args, z=None).name


def test_a_pydantic_task_is_keyed_by_its_model(setup, label):
    ship = setup.tasks.ship
    assert ship.lock_status(setup.tasks.Order(id=label)).name == f"eu:{label}"
    assert ship.delay({"id": label}).get(timeout=30) == f"eu:{label}"


def test_lock_status_follows_a_call(setup, label):
    task = setup.tasks.other
    result = task.apply_async([label, label], queue=label)
    queued = task.lock_status(label)
    assert (queued.state, queued.task_id) == ("queued", result.id)
    setup.app.control.add_consumer(label)
    setup.journal.wait_for("started", id=result.id)
    running = task.lock_status(label)
    assert (running.state, running.task_id) == ("running", result.id)
    assert queued.since <= running.since
    setup.journal.open_gate(label)
    result.get(timeout=30)
    assert task.lock_status(label).state == "idle"


def test_a_backlog_of_ticks_runs_once(setup, label):
    results = [setup.app.send_task("hourly", [label]) for _ in range(20)]
    assert sum(not was_skipped(result.get(timeout=60)) for result in results) == 1
    assert len(setup.journal.events("started", label=label)) == 1


@pytest.fixture
def start_beats(setup):
    """One beat that has imported the tasks, and one that has not."""
    beats = []

    def start_beats(task, label, **timing):
        config = {"beat_schedule": {"entry": {"task": task, "args": [label], **timing}}}
        for module in (TASKS, "tests.tasks.beat_only"):
            beats.append(setup.add_beat(module=module, config=config))

    yield start_beats
    for beat in beats:
        beat.kill()


@pytest.mark.slow
def test_two_beats_give_one_run_per_period(setup, start_beats, label):
    period, journal = setup.tasks.PERIOD, setup.journal
    start_beats("refresh", label, schedule=period)
    journal.wait_for_count(7, "tick", timeout=90)
    started = journal.wait_for_count(6, "started", label=label)
    journal.wait_for("skipped", name=label)
    early = journal.events("skipped", name=label, reason="period")
    granted = {event.id: event.at for event in journal.events("granted", name=label)}

    # A stall can cost a period its call, so each call is judged by when Redis saw it.
    runs, slack = [granted[run.id] for run in started], Every.SLACK * period
    for (first, earlier), (last, later) in itertools.combinations(enumerate(runs), 2):
        assert later - earlier >= (last - first) * period - 2 * slack, "a run came too soon"
    for skip in (granted[event.id] for event in early if granted[event.id] < runs[-1]):
        assert skip - max(run for run in runs if run < skip) <= period + slack, "one was due"


@pytest.mark.slow
def test_the_other_beats_call_takes_over_a_failed_run(setup, start_beats, label):
    journal = setup.journal
    overdue = datetime.now(timezone.utc) - timedelta(hours=2)
    start_beats("takeover", label, schedule=3600, last_run_at=overdue)  # One call from each.
    failing = journal.wait_for("failing", label=label, timeout=60)
    journal.wait_for("tick")
    journal.wait_for("contended", name=label, holder=failing.id, outcome="retry")
    journal.open_gate(label)
    run = journal.wait_for("finished", label=label, timeout=90)
    assert journal.events("contended", id=run.id, outcome="retry")
    with pytest.raises(RuntimeError, match="the source is down"):
        setup.app.AsyncResult(failing.id).get(timeout=30)
    assert setup.tasks.takeover.delay(label).get(timeout=30)["reason"] == "period"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"redislock_lease": "soon"}, "redislock_lease='soon' is not valid"),
        ({"broker_url": "memory://", "result_backend": None}, "no Redis is configured"),
    ],
    ids=["bad setting", "no Redis"],
)
def test_a_worker_that_cannot_lock_does_not_start(start_celery, config, message):
    worker = start_celery(TASKS, workers=0).add_worker(config=config, wait=False)
    assert worker.process.wait(timeout=60) != 0
    assert message in worker.logs()


def test_skips_and_deferrals_show_at_a_workers_default_log_level(start_celery, label):
    setup = start_celery(TASKS, workers=0)
    worker = setup.add_worker(args=["--loglevel=WARNING"], concurrency=1, wait=False)
    setup.redis.client.set(f"redislock:{{{label}}}", "taken", px=600_000)
    skipped = setup.tasks.short_lease.delay(label)
    worker.assert_log_exists("[queues]")  # At this level it does not say that it is ready.
    skipped.get(timeout=30)
    deferred = setup.tasks.retrying.delay(label)
    setup.journal.wait_for("contended", id=deferred.id)
    [line] = log_lines([worker], skipped.id)
    assert f'skipped (locked): the lock "{label}" is held by another client' in line
    assert "will retry in" in log_lines([worker], deferred.id)[0]
    assert "succeeded in" not in worker.logs()


def test_a_run_costs_two_round_trips_with_or_without_a_period(start_celery):
    with RedisServer() as server, FaultyProxy(server.port) as proxy:
        config = {"redislock_url": server.url_for(port=proxy.port)}
        setup = start_celery(TASKS, concurrency=1, config=config)

        def cost(task, label, send):
            before = proxy.round_trips
            assert send(task, label).get(timeout=30) == label
            return proxy.round_trips - before

        def by_name(task, label):
            return setup.app.send_task(task, [label])

        def by_delay(task, label):
            return getattr(setup.tasks, task).delay(label)

        def assert_costs(expected, task, send):
            """Connecting, loading scripts and the sweep only ever add to a count."""
            counts = []

            def has_been_undisturbed():
                counts.append(cost(task, uuid4().hex, send))
                return counts[-1] <= expected

            wait_until(has_been_undisturbed, message=lambda: f"{expected} among {set(counts)}")
            assert counts[-1] == expected

        for task, send in itertools.product(("auto", "hourly"), (by_name, by_delay)):
            assert_costs(2, task, send)
        assert_costs(3, "other", by_delay)  # With the caller's check for a duplicate.
