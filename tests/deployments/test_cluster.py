"""Redis Cluster: spread, slot migration and failover."""

import pytest
import redis
from redis.crc import key_slot

from celery_redislock import LockConfigError, Locks
from celery_redislock.storage.slots import slot_tags
from testbed import Cluster, wait_until
from tests.locks.helpers import (
    SAFE_LEASE,
    hear_every_replica,
    in_thread,
    is_free,
    take_turn,
    wait_for_renewal,
    wait_for_waiters,
)

pytestmark = pytest.mark.shared_redis


@pytest.fixture(scope="module")
def cluster():
    with Cluster(password="pw") as cluster:
        yield cluster


def test_each_slot_has_a_tag_that_never_changes():
    assert [key_slot(tag) for tag in slot_tags()] == list(range(16384))
    assert (slot_tags()[0], slot_tags()[13907]) == (b"{3560}:", b"{0}:")


def busy_nodes(cluster, locks, label):
    with locks.lock_all(f"{label}{number}" for number in range(60)):
        return sum(bool(node.client.keys(f"*{{{label}*")) for node in cluster.nodes)


def test_locks_spread_over_the_shards(cluster, locks_at, label):
    assert (
        busy_nodes(cluster, locks_at(f" {cluster.url} ".replace("redis+c", "Redis+C")), label) == 3
    )


def test_a_prefix_with_a_hash_tag_keeps_them_together(cluster, locks_at, label):
    assert busy_nodes(cluster, locks_at(cluster.url, prefix="{shop}locks"), label) == 1
    with pytest.raises(LockConfigError, match="must close"):
        Locks(cluster.url, prefix="{shop")


def test_a_cluster_client(cluster, locks_at, label):
    def connect():
        port = cluster.nodes[0].port
        return redis.RedisCluster("127.0.0.1", port, password="pw", decode_responses=True)

    assert busy_nodes(cluster, locks_at(connect), label) == 3


@pytest.mark.parametrize("limit", [1, 2])
def test_a_holder_renews_through_a_migration_and_hands_on(cluster, locks_at, label, limit):
    locks, other, rival = (locks_at(cluster.url) for _ in range(3))
    key = f"redislock:{{{label}}}"
    second = other.lock(label, limit=limit)
    with locks.lock(label, lease=SAFE_LEASE, limit=limit) as lock:
        assert second.acquire(blocking=False) == (limit == 2)
        waiter = in_thread(lambda: take_turn(rival, label, limit=limit))
        wait_for_waiters(locks, label, 1)
        with cluster.migrating(key) as target:

            def expiry():
                pipe = target.client.pipeline(transaction=False).execute_command("ASKING")
                if limit == 1:
                    return pipe.pexpiretime(key).execute()[1]
                return pipe.hgetall(key).execute()[1]

            before = expiry()
            wait_until(lambda: expiry() != before, message="a renewal")
        assert not waiter.done()
    assert waiter.result(30) > lock.token
    if limit == 2:
        second.release()


def test_a_bid_during_a_migration_waits_for_its_end(cluster, locks_at, label, monkeypatch):
    monkeypatch.setattr("celery_redislock.storage.cluster.DEFAULT_TIMEOUT", 60)
    locks, key = locks_at(cluster.url), f"redislock:{{{label}}}"
    first = take_turn(locks, label)
    with cluster.migrating(key) as target:
        target.client.config_resetstat()
        bid = in_thread(take_turn, locks, label)
        wait_until(lambda: "errorstat_TRYAGAIN" in target.client.info("errorstats"))
        assert not bid.done()
    assert bid.result(30) > first


def test_a_stale_map_is_corrected(cluster, locks_at, label):
    locks, key = locks_at(cluster.url), f"redislock:{{{label}}}"
    store, rival = locks.keeper.store, locks_at(cluster.url)
    assert is_free(rival, label)
    assert store.link.command(key.encode(), (b"EXISTS", key)) == 0
    with locks_at(cluster.url).lock(label) as lock:
        cluster.migrate(key)
        assert not is_free(rival, label)
        assert store.inspect_many([store.keys(label)])[0].holders[0].token == lock.token
        cluster.migrate(key)
        assert store.link.command(key.encode(), (b"EXISTS", key)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("crash", [True, False], ids=["crashed", "planned"])
def test_a_holder_and_its_waiter_follow_a_failover(started, locks_at, crash, monkeypatch):
    hear_every_replica(monkeypatch)
    cluster, key = started(Cluster(replicas=1)), "redislock:{b}"
    assert cluster.master_of(key) is cluster.nodes[0]  # The one that the URL names.
    locks, rival = locks_at(cluster.url, min_replicas=1), locks_at(cluster.url)
    with locks.lock("b", lease=20) as lock:
        waiter = in_thread(take_turn, rival, "b")
        wait_for_waiters(locks, "b", 1)
        wait_for_renewal(cluster.failover(key, crash=crash), key)
        assert not waiter.done()
    assert waiter.result(30) > lock.token


@pytest.mark.slow
def test_a_hung_primary_is_left_and_holds_up_no_other_shard(started, locks_at, monkeypatch):
    hear_every_replica(monkeypatch)
    cluster, key = started(Cluster(replicas=1)), "redislock:{b}"
    hung = cluster.master_of(key)
    heir = next(n for n in cluster.nodes if n.replication.get("master_port") == hung.port)
    locks, rival = locks_at(cluster.url, min_replicas=1), locks_at(cluster.url)
    with locks.lock_all(["a", "b", "c"], lease=20):
        assert not is_free(rival, "b")
        hung.freeze()
        heir.cluster("FAILOVER", "TAKEOVER")
        assert not rival.lock("a").acquire(timeout=20)
        assert not is_free(rival, "b")
