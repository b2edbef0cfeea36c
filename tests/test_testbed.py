"""The testbed does what other tests rely on."""

import os
import signal
import socket
import sys
import time

import pytest
import redis
from pytest_celery import CeleryTestSetup, CeleryTestWorker, RabbitMQTestBroker, RedisTestBroker

from testbed import (
    Cluster,
    FaultyProxy,
    Process,
    RedisServer,
    SentinelSet,
    find_redis_server,
    redis_8_server,
    valkey_server,
    wait_until,
)
from testbed.programs import MissingProgram
from tests.support.processes import is_dead

TASKS = "tests.support.plain_tasks"

OWNER = """
import time
from testbed import Process
from tests.support import Journal

with Process(["sh", "-c", "sleep 600 & echo forked; wait"]) as process:
    process.wait_for_log("forked")  # Before that, its child may be the guard's passing subshell.
    process.freeze()
    Journal().record("started", pids=[process.pid, *process.children])
    time.sleep(600)
"""


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_even_frozen_processes_die_with_their_owner(journal, tmp_path, signum):
    env = {**journal.env, "TMPDIR": str(tmp_path)}  # A killed owner cannot remove its files.
    with Process([sys.executable, "-c", OWNER], env=env) as owner:
        pids = journal.wait_for("started").pids
        assert not any(map(is_dead, pids))
        owner.send_signal(signum)
        wait_until(lambda: all(map(is_dead, pids)), message="the orphans to die")


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(RuntimeError, match="no-such-option"), RedisServer("no-such-option 1"):
        pass


def test_a_chosen_server_must_exist(monkeypatch):
    monkeypatch.setenv("TESTBED_REDIS_SERVER", "no-such-server")
    with pytest.raises(MissingProgram, match="no-such-server"):
        find_redis_server()


def test_restart_keeps_or_loses_data():
    with RedisServer() as server:
        server.client.set("key", 1)
        server.restart(keep_data=True)
        assert server.client.get("key") == b"1"
        server.stop()
        with pytest.raises(redis.ConnectionError):
            server.client.ping()
        server.start()
        assert server.client.get("key") is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reserve a port")
def test_a_stopped_server_keeps_its_port():
    with RedisServer() as server, socket.socket() as rival:
        server.stop()
        with pytest.raises(OSError, match="in use"):
            rival.bind((server.host, server.port))


def test_a_frozen_server_hangs():
    with RedisServer() as server:
        server.freeze()
        with pytest.raises(redis.TimeoutError):
            server.connect(socket_timeout=0.05).ping()
        server.thaw()
        assert server.client.ping()


def test_password_tls_and_unix_socket():
    password = 'p@ss "w/rd'
    with RedisServer(password=password, tls=True, unix_socket=True) as server:
        assert server.url.startswith("rediss://")
        server.client.set("key", 1)
        with redis.Redis(unix_socket_path=str(server.socket_path), password=password) as local:
            assert local.get("key") == b"1"
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(f"unix://{server.socket_path}").ping()


def test_proxy_faults(redis_server, redis_client):
    with FaultyProxy(redis_server.port) as proxy:
        url = redis_server.url_for(port=proxy.port)
        client, hasty = (redis.Redis.from_url(url, socket_timeout=limit) for limit in (30, 0.2))
        client.ping()
        before = proxy.round_trips
        client.pipeline().incr("a").incr("b").execute()
        client.get("a")
        assert proxy.round_trips - before == 2

        proxy.drop_reply(to=b"INCR")
        assert client.get("a") == b"1"
        with pytest.raises(redis.ConnectionError):
            client.incr("a")
        assert (redis_client.get("a"), proxy.dropped_replies) == (b"2", 1)

        for fault, victim, error in [
            (proxy.cut, client, redis.ConnectionError),
            (proxy.freeze, hasty, redis.TimeoutError),
        ]:
            fault()
            with pytest.raises(error):
                victim.ping()
            proxy.heal()
            assert client.ping()

        proxy.delay, started = 0.3, time.monotonic()
        assert client.ping()
        assert time.monotonic() - started >= 0.3


@pytest.mark.slow
@pytest.mark.parametrize("crash", [True, False])
def test_sentinel_failover(crash):
    with SentinelSet(sentinels=3, password="secret") as servers:
        old, [replica] = servers.master, servers.replicas
        old.client.set("key", 1)
        replica.wait_in_sync(old)
        assert servers.failover(crash=crash) is replica
        assert replica.client.incr("key") == 2
        assert old.running != crash


@pytest.mark.slow
@pytest.mark.parametrize("crash", [True, False])
def test_cluster_migration_and_failover(crash):
    with Cluster(replicas=1) as cluster:
        source = cluster.master_of("key")
        source.client.set("key", 1)
        with cluster.migrating("key") as target, pytest.raises(redis.ResponseError) as redirect:
            source.client.get("key")
        assert str(target.port) in str(redirect.value)
        assert cluster.master_of("key") is target
        assert target.client.pipeline(transaction=False).incr("key").wait(1, 0).execute() == [2, 1]
        heir = cluster.failover("key", crash=crash)
        assert heir is not target
        assert heir.client.incr("key") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("find", "field", "prefix"),
    [(redis_8_server, "redis_version", "8."), (valkey_server, "server_name", "valkey")],
)
def test_other_servers(find, field, prefix):
    with RedisServer(binary=find()) as server:
        assert server.client.info()[field].startswith(prefix)


@pytest.fixture(scope="module")
def setup(start_module_celery, broker_kind):
    return start_module_celery(TASKS, broker=broker_kind)


def test_setup_is_pytest_celerys(setup, broker_kind):
    broker_class = {"redis": RedisTestBroker, "rabbitmq": RabbitMQTestBroker}[broker_kind]
    assert isinstance(setup, CeleryTestSetup)
    assert isinstance(setup.worker, CeleryTestWorker)
    assert isinstance(setup.broker, broker_class)
    # On Redis, a worker says that it is ready before it subscribes to broadcasts.
    pongs = wait_until(lambda: setup.app.control.ping(limit=1, timeout=5))
    assert pongs == [{setup.worker.hostname(): {"ok": "pong"}}]
    setup.worker.assert_log_does_not_exist("Traceback", timeout=0.01)
    with pytest.raises(AssertionError):
        setup.worker.assert_log_exists("Traceback", timeout=0.01)


def test_a_gate_holds_a_task(setup, label):
    result = setup.tasks.gated.delay(label)
    assert setup.journal.wait_for("started", label=label).pid in setup.worker.process.children
    assert not result.ready()
    setup.journal.open_gate(label)
    assert result.get(timeout=30) == label
    setup.worker.assert_log_exists(f"[{result.id}] succeeded")


def test_setups_stay_apart(setup, start_celery):
    other = start_celery(TASKS, workers=0, config={"greeting": "hi"})
    assert (other.tasks.greet(), setup.tasks.greet()) == ("hi", "hello")
    assert [(event.greeting, event.pid) for event in other.journal.events()] == [
        ("hi", os.getpid())
    ]


def test_added_beat_and_worker_and_warm_shutdown(start_celery, label):
    setup = start_celery(TASKS, workers=0)
    schedule = {"tick": {"task": setup.tasks.greet.name, "schedule": 0.2}}
    setup.add_beat(config={"beat_schedule": schedule}, wait=False)
    worker = setup.add_worker(pool="gevent", config={"greeting": "hi"})
    setup.journal.wait_for_count(2, "greeted", greeting="hi")

    result = setup.tasks.gated.delay(label)
    setup.journal.wait_for("started", label=label)
    worker.process.warm_shutdown()
    setup.journal.open_gate(label)
    assert result.get(timeout=30) == label
    assert worker.process.wait() == 0
