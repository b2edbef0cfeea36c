from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import redis

from celery_redislock import BloomFilter, LockConfigError
from testbed import Cluster, RedisServer, SentinelSet, wait_until
from tests.cache.support import ENTRY, LARGE, LOCK, Database, make_stale, wait_until_local
from tests.locks.helpers import hear_every_server


@pytest.fixture(params=["memory", "quorum", pytest.param("cluster", marks=pytest.mark.slow)])
def url(request, monkeypatch):
    hear_every_server(monkeypatch)
    with ExitStack() as stack:
        if request.param == "memory":
            yield "memory://"
        elif request.param == "quorum":
            yield [stack.enter_context(RedisServer()).url for _ in range(3)]
        else:
            yield stack.enter_context(Cluster()).url


def test_the_cache_works_on(url, new_app, tiers, label, threads):
    app, other = (new_app(url, redislock_prefix=label, task_always_eager=True) for _ in range(2))
    database, ids = Database(), BloomFilter("ids", 1000, app=app)
    row = database.cached(app, local_ttl=600, stale_ttl=600, bloom=ids)
    writer = database.cached(other)
    row_ids = [*range(10), "}", "{a}b", "{}"]
    ids.add(row_ids[0])
    ids.rebuild(row_ids[1:])
    assert list(threads.map(row, row_ids * 2)) == ["old"] * 26
    assert (row("absent"), writer(1), len(database.loads)) == (None, "old", 13)
    for row_id in row_ids:
        wait_until_local(row, tiers, row_id)
        writer.put("given", row_id)
        wait_until(lambda row_id=row_id: row(row_id) == "given")

    large = Database(LARGE)
    page = large.cached(app, key="page:{row_id}", name="page")
    assert (page(1), page(1), large.loads) == (LARGE, LARGE, [1])

    brief = database.cached(app, key="brief:{row_id}", name="brief", ttl=0.05, stale_ttl=600)
    assert brief(1) == "old"
    database.value = "new"
    wait_until(lambda: brief(1) == "new")


def test_a_quorum_keeps_entries_on_its_first_server(new_app, monkeypatch):
    hear_every_server(monkeypatch)
    with RedisServer() as first, RedisServer() as second, RedisServer() as third:
        servers, database = (first, second, third), Database()
        row = database.cached(new_app([server.url for server in servers]))
        row(1)
        assert [server.client.exists(ENTRY) for server in servers] == [1, 0, 0]
        third.stop()
        assert (row(2), row(2), database.loads) == ("old", "old", [1, 2])
        first.stop()
        assert row(1) == "old"


def test_entries_go_to_the_cache_url(new_app, redis_url, redis_client, own_redis):
    app = new_app(redis_url, redislock_cache_url=own_redis.url, task_always_eager=True)
    database = Database()
    row = database.cached(app, stale_ttl=600, bloom=BloomFilter("ids", 10, app=app))
    row(1)
    make_stale(own_redis.client)
    database.value = "new"
    assert (row(1), row(1)) == ("old", "new")
    assert sorted(own_redis.client.keys()) == [
        key.encode() for key in ("redislock:bloom:{ids}", ENTRY, f"{ENTRY}:state")
    ]
    assert not redis_client.exists(ENTRY)


def test_the_cache_url_is_one_redis(new_app, redis_url):
    row = Database().cached(new_app(redis_url, redislock_cache_url=[redis_url] * 3))
    with pytest.raises(LockConfigError, match="one Redis"):
        row(1)


def test_a_load_that_lost_its_lock_on_another_redis_is_not_stored(
    new_app, redis_url, redis_client, own_redis, threads
):
    database = Database()
    row = database.cached(new_app(redis_url, redislock_cache_url=own_redis.url))
    load = database.start_load(threads, row, 1)
    assert redis_client.delete(LOCK)
    database.resume()
    assert (load.result(30), own_redis.client.keys()) == ("old", [])


def connects_late(client):
    return Mock(spec=[], side_effect=[redis.ConnectionError("refused"), client])


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True])
def test_a_hung_cluster_node_costs_only_its_own_entries(new_app, monkeypatch, late):
    monkeypatch.setattr("celery_redislock.cache.outages._COOL_OFF", 600)
    with Cluster() as cluster:
        for node in cluster.nodes:
            node.client.config_set("cluster-require-full-coverage", "no")
        app = new_app(cluster.url)
        if late:
            client = redis.RedisCluster("127.0.0.1", cluster.nodes[0].port)
            app.conf.redislock_client = connects_late(client)
        row = Database("loaded").cached(app, stale_ttl=600)
        hung, on_hung = cluster.master_of(ENTRY), {}
        for row_id in range(1, 20):
            row.put("kept", row_id)
            on_hung[row_id] = cluster.master_of(f"{{row:{row_id}}}") is hung
        hung.freeze()
        assert {row_id: row(row_id) == "loaded" for row_id in on_hung} == on_hung
        assert set(on_hung.values()) == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize(("crash", "late"), [(True, False), (False, False), (False, True)])
def test_the_cache_follows_a_sentinel_failover(new_app, tiers, crash, late):
    with SentinelSet() as group:
        url, database = f"{group.url}?master_name={group.master_name}", Database()
        app = new_app(url)
        if late:
            client = redis.Sentinel(group.addresses).master_for(group.master_name)
            app.conf.redislock_client = connects_late(client)
        row, writer = database.cached(app, local_ttl=600), database.cached(new_app(url))
        wait_until_local(row, tiers)
        # As if cut off from Sentinel, the old primary is never demoted.
        group.master.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
        group.replicas[0].wait_in_sync(group.master)
        primary = group.failover(crash=crash)

        writer.put("given", 1)
        assert primary.client.get(ENTRY).endswith(b"given")
        wait_until(lambda: row(1) == "given")
        wait_until_local(row, tiers)
        writer.evict(1)
        wait_until(lambda: row(1) == "old")
