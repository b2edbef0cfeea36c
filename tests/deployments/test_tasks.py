"""Tasks on real workers, with their locks on Sentinel, a cluster and a quorum."""

from contextlib import ExitStack

import pytest

from celery_redislock import LockHeld, Locks, was_skipped
from testbed import Cluster, RedisServer, SentinelSet, wait_until
from tests.locks.helpers import snapshot, wait_for_renewal, wait_for_waiters

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("patient_caller")]


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as cleanup:
        yield cleanup


def configure(kind, enter):
    if kind == "sentinel":
        group = enter(SentinelSet())
        options = group.transport_options
        return group, {"broker_url": group.url, "broker_transport_options": options}
    if kind == "cluster":
        cluster = enter(Cluster(replicas=1))
        return cluster, {"redislock_url": cluster.url}
    quorum = [enter(RedisServer()) for _ in range(3)]
    return quorum, {"redislock_url": [server.url for server in quorum]}


@pytest.fixture(scope="module")
def setups(servers, start_module_celery):
    made = {}

    def get(kind):
        if kind not in made:
            deployment, config = configure(kind, servers.enter_context)
            made[kind] = start_module_celery("tests.deployments.tasks", config=config)
            made[kind].deployment = deployment
        return made[kind]

    return get


@pytest.fixture(params=["sentinel", "cluster", "quorum"])
def setup(request, setups):
    return setups(request.param)


def only(*kinds):
    return pytest.mark.parametrize("setup", kinds, indirect=True)


def hold(setup, task, label):
    result = task.delay(label)
    setup.journal.wait_for("started", label=label)
    return result


def steps(setup, label):
    return [(event.event, event.step) for event in setup.journal.events(label=label)]


def one_after_another(*order):
    return [(event, step) for step in order for event in ("started", "finished")]


def test_policies_that_give_up(setup, label):
    tasks = setup.tasks
    holder = hold(setup, tasks.auto, label)
    assert was_skipped(tasks.auto.apply_async([label], task_id=f"{label}-own").get(30))
    assert tasks.skip.delay(label).get(30)["holder"] == holder.id
    with pytest.raises(LockHeld) as refusal:
        tasks.fail.delay(label).get(30)
    assert refusal.value.holder == holder.id
    assert tasks.auto.lock_status(label).state == "running"
    setup.journal.open_gate(label)
    assert holder.get(30) == 0
    assert steps(setup, label) == one_after_another(0)


def test_policies_that_wait(setup, label):
    tasks = setup.tasks
    hold(setup, tasks.auto, label)
    retried = tasks.retry.delay(label, 2)
    wait_until(lambda: retried.state == "RETRY")
    waiting = tasks.wait.delay(label, 1)
    wait_for_waiters(Locks.for_app(setup.app), label, 1)
    setup.journal.open_gate(label)
    assert (waiting.get(30), retried.get(60)) == (1, 2)
    assert steps(setup, label) == one_after_another(0, 1, 2)
    tokens = [event.token for event in setup.journal.events("started", label=label)]
    assert tokens == sorted(set(tokens))


def test_once_per(setup, label):
    setup.journal.open_gate(label)
    assert setup.tasks.hourly.delay(label).get(30) == 0
    assert setup.tasks.hourly.delay(label).get(30)["reason"] == "period"


def test_a_copy_of_a_message_does_not_run(setup, label):
    tasks, task_id = setup.tasks, f"{label}-copied"
    headers = {"redislock_call": {"id": task_id, "message": label, "copied": True}}

    def deliver():
        return setup.app.send_task("late", [label], task_id=task_id, headers=headers)

    result = deliver()
    setup.journal.wait_for("started", label=label)
    deliver()
    wait_until(lambda: setup.worker.logs().count(f"[{task_id}] received") >= 3)
    setup.journal.open_gate(label)
    assert result.get(30) == 0
    deliver()
    assert tasks.wait.delay(label, 1).get(30) == 1
    inspect = setup.app.control.inspect(timeout=10, limit=1)
    wait_until(lambda: not any(any(ask().values()) for ask in (inspect.scheduled, inspect.active)))
    assert steps(setup, label) == one_after_another(0, 1)


@only("sentinel", "cluster")
def test_duplicates_joiners_and_follow_ups(setup, label):
    tasks = setup.tasks
    holder = hold(setup, tasks.join, label)
    assert tasks.join.delay(label).id == holder.id
    joiner = tasks.join.apply_async([label, 9], task_id=f"{label}-own")
    wait_until(lambda: snapshot(Locks.for_app(setup.app), label).parked == 1)
    follow_ups = [tasks.latest.delay(label, step) for step in (1, 2)]
    setup.journal.open_gate(label)
    assert [result.get(30) for result in (holder, joiner, *follow_ups)] == [0, 0, 2, 2]
    assert steps(setup, label) == one_after_another(0, 2)


@only("sentinel", "cluster")
def test_the_sweep_finds_calls_parked_behind_plain_code(setup, label):
    with Locks.for_app(setup.app).lock(label):
        results = [setup.tasks.queue.delay(label, step) for step in range(3)]
        setup.journal.open_gate(label)
    assert [result.get(30) for result in results] == [0, 1, 2]
    assert steps(setup, label) == one_after_another(0, 1, 2)


@only("cluster")
def test_parked_calls_survive_a_migration_and_a_failover(setup, label):
    cluster, key = setup.deployment, f"redislock:{{{label}}}"
    results = [hold(setup, setup.tasks.queue, label)]
    results += [setup.tasks.queue.delay(label, step) for step in (1, 2)]
    primary = cluster.migrate(key)
    replica = next(n for n in cluster.nodes if n.replication.get("master_port") == primary.port)
    replica.wait_in_sync(primary)
    wait_for_renewal(cluster.failover(key), key)
    setup.journal.open_gate(label)
    assert [result.get(60) for result in results] == [0, 1, 2]
    assert steps(setup, label) == one_after_another(0, 1, 2)


@only("sentinel")
def test_a_task_keeps_its_lock_through_a_failover(setup, label):
    group = setup.deployment
    holder = hold(setup, setup.tasks.auto, label)
    group.replicas[0].wait_in_sync(group.master)
    wait_for_renewal(group.failover(), f"redislock:{{{label}}}")
    setup.journal.open_gate(label)
    assert holder.get(60) == 0


@only("quorum")
def test_a_period_is_remembered_by_any_majority(setup, label):
    first, _, last = setup.deployment
    setup.journal.open_gate(label)
    first.stop()
    assert setup.tasks.hourly.delay(label).get(30) == 0
    first.start()
    last.freeze()
    try:
        assert setup.tasks.hourly.delay(label).get(30)["reason"] == "period"
    finally:
        last.thaw()
