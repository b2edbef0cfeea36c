"""A callable that cannot connect is a Redis that does not answer."""

import pytest
import redis
from celery import Celery

from celery_redislock import LockConfigError, LockUnavailable, cached, singleton_task
from testbed import Cluster, RedisServer, wait_until
from tests.locks.helpers import is_free


class Client:
    """A callable that cannot connect until it is given a way to."""

    def __init__(self):
        self.connect, self.made = None, 0

    def __call__(self):
        if self.connect is None:
            raise redis.ConnectionError("refused")
        self.made += 1
        return self.connect()


@pytest.fixture
def client():
    return Client()


@pytest.fixture
def app(client):
    with Celery(broker="memory://") as app:
        app.conf.redislock_client = client
        yield app


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield lambda: redis.RedisCluster("127.0.0.1", cluster.nodes[0].port)


def test_a_direct_call_follows_on_unavailable(app, client, redis_client):
    def declare(choice):
        @singleton_task(app=app, name=choice, key="a", on_unavailable=choice)
        def is_locked():
            return redis_client.exists("redislock:{a}")

        return is_locked

    regardless = declare("run")
    assert regardless() == 0
    with pytest.raises(LockUnavailable, match="could not be made: refused"):
        declare("raise")()
    client.connect = lambda: redis_client
    assert regardless() == 1


def test_a_cached_function_loads_for_itself(app):
    @cached(app=app, ttl=60)
    def load():
        return 7

    assert load() == 7


def test_a_lock_that_was_named_before_a_cluster_was_known_finds_its_shard(
    client, cluster, locks_at, label
):
    locks = locks_at(client)
    store = locks.keeper.store
    keys, clone = store.keys(label), store.clone()
    assert isinstance(store.link.run_many(None, [(keys, ())])[0], LockUnavailable)
    client.connect = cluster
    with locks.lock(label) as lock:
        assert not is_free(locks_at(cluster), label)
        assert store.inspect(keys).holders[0].token == lock.token
        assert clone.inspect_many([keys])[0].holders[0].token == lock.token
    assert client.made == 1


def test_a_prefix_that_a_cluster_cannot_take_is_still_refused(client, cluster, locks_at):
    locks = locks_at(client, prefix="{shop")
    client.connect = cluster
    with pytest.raises(LockConfigError, match="must close"):
        is_free(locks, "a")


def test_a_worker_starts_and_takes_locks_once_redis_is_up(started, start_celery, locks_at):
    server = started(RedisServer())
    server.stop()
    setup = start_celery("tests.deployments.late_tasks", config={"locks_url": server.url})
    assert setup.tasks.regardless.delay().get(30) == "ran"
    waiting = setup.tasks.token.delay()
    setup.worker.assert_log_exists("and will try again")
    server.start()
    assert waiting.get(60) > 0

    with locks_at(server.url).lock("a"):  # Only the worker's sweep can hand this one on.
        parked = setup.app.send_task("queued")
        wait_until(lambda: server.client.exists("redislock:{a}:parked"))
    assert parked.get(30) == "ran"
    assert "Traceback" not in setup.worker.logs()
