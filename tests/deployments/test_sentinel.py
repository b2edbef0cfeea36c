"""Sentinel, and `min_replicas`."""

import pytest
import redis

from celery_redislock import LockUnavailable
from testbed import RedisServer, SentinelSet, wait_until
from testbed.sentinel import SentinelServer
from tests.deployments.test_celery_settings import keys_while_held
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

KEY = "redislock:{a}"


def url_of(group):
    return f"{group.url}?master_name={group.master_name}"


@pytest.fixture(scope="module")
def guarded():
    """A primary and its Sentinel, with a password each."""
    with RedisServer(password="data") as primary:
        watch = f"sentinel monitor main 127.0.0.1 {primary.port} 1", "sentinel auth-pass main data"
        with SentinelServer(*watch, "sentinel sentinel-pass watch", 'requirepass "watch"') as one:
            yield primary, f"sentinel://:data@127.0.0.1:{one.port}/2", one.port


OPTIONS = {"master_name": "main", "sentinel_kwargs": {"password": "watch"}}


@pytest.mark.parametrize(
    "settings",
    [
        lambda url, port: {"broker_url": url, "broker_transport_options": OPTIONS},
        lambda url, port: {"result_backend": url, "result_backend_transport_options": OPTIONS},
        lambda url, port: {"redislock_url": url, "broker_transport_options": OPTIONS},
        lambda url, port: {"redislock_url": f"{url}?master_name=main&sentinel_password=watch"},
        lambda url, port: {
            "redislock_client": redis.Sentinel(
                [("127.0.0.1", port)], sentinel_kwargs={"password": "watch"}
            ).master_for("main", password="data", db=2, decode_responses=True)
        },
    ],
    ids=["broker", "backend", "url-and-options", "url", "client"],
)
def test_every_way_to_name_a_sentinel(guarded, settings):
    primary, url, port = guarded
    assert keys_while_held(primary.connect(db=2), **settings(url, port)) == [KEY.encode()]


@pytest.mark.parametrize(
    ("query", "cause"),
    [("master_name=other", "No such master"), ("master_name=main&min_other_sentinels=1", "fewer")],
)
def test_a_sentinel_that_cannot_tell_says_why(guarded, locks_at, query, cause):
    with pytest.raises(LockUnavailable, match=cause):
        is_free(locks_at(f"{guarded[1]}?sentinel_password=watch&{query}"), "a")


@pytest.mark.slow
def test_a_hung_sentinel_is_passed_over_and_none_is_needed_later(started, locks_at):
    primary = started(RedisServer())
    watch = f"sentinel monitor main 127.0.0.1 {primary.port} 1"
    hung, live = started(SentinelServer(watch)), started(SentinelServer(watch))
    hung.freeze()
    urls = ";".join(f"sentinel://127.0.0.1:{one.port}?master_name=main" for one in (hung, live))
    locks = locks_at(urls)
    assert is_free(locks, "a")
    live.stop()
    with locks.lock("a", lease=SAFE_LEASE) as lock:
        assert not in_thread(lambda: locks.lock("a").acquire(timeout=SAFE_LEASE + 0.2)).result(30)
        lock.check()


@pytest.mark.slow
@pytest.mark.parametrize("crash", [True, False], ids=["crashed", "still-writable"])
def test_a_holder_and_its_waiter_follow_a_failover(started, locks_at, crash):
    group = started(SentinelSet())
    locks, rival, old = locks_at(url_of(group)), locks_at(url_of(group)), group.master
    with locks.lock("a", lease=20) as lock:
        waiter = in_thread(take_turn, rival, "a")
        wait_for_waiters(locks, "a", 1)
        group.replicas[0].wait_in_sync(old)
        if not crash:  # Sentinel cannot demote it now.
            old.client.execute_command("ACL", "SETUSER", "default", "-slaveof", "-replicaof")
        wait_for_renewal(group.failover(crash=crash), KEY)
        assert crash or old.replication["role"] == "master"
        assert not waiter.done()
    assert waiter.result(30) > lock.token


@pytest.mark.slow
def test_a_demoted_primary_is_left(started, locks_at):
    group = started(SentinelSet())
    locks, old = locks_at(url_of(group)), group.master
    assert is_free(locks, "a")
    new = group.failover(crash=False)
    old.follow(new)
    with locks.lock("a"):
        assert new.client.exists(KEY)


def test_min_replicas_grants_only_what_a_replica_has(started, locks_at, monkeypatch):
    primary, replica = started(RedisServer()), started(RedisServer())
    replica.follow(primary)
    locks = locks_at(primary.url, min_replicas="1")
    with monkeypatch.context() as patch:
        hear_every_replica(patch)
        with locks.lock("a"):
            assert replica.client.exists(KEY)
    replica.freeze()
    with pytest.raises(LockUnavailable, match="Only 0 replicas"):
        locks.lock("a").acquire(blocking=False)
    assert not primary.client.exists(KEY)


def test_a_waiter_sends_no_release_that_could_arrive_after_its_grant(
    started, locks_at, monkeypatch
):
    primary, replica = started(RedisServer()), started(RedisServer())
    replica.follow(primary)
    locks, releases = locks_at(primary.url, min_replicas=1), []
    store = locks.keeper.store
    release = store.release
    monkeypatch.setattr(store, "release", lambda *args: releases.append(args) or release(*args))
    with locks_at(primary.url).lock("a"):
        waiter = in_thread(take_turn, locks, "a")
        wait_for_waiters(locks, "a", 1)
        replica.freeze()
    wait_until(
        lambda: primary.client.info("commandstats").get("cmdstat_wait", {}).get("calls", 0) > 1
    )
    replica.thaw()
    assert waiter.result(30)
    assert len(releases) == 1
