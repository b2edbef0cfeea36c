import pytest

from celery_redislock.cache import local
from celery_redislock.cache.store import CacheStore
from testbed import RedisServer, wait_until
from tests.cache.support import ENTRY, Database, wait_until_local


def test_writes_reach_other_tiers(new_app, redis_url, tiers):
    database = Database()
    row = database.cached(new_app(redis_url), local_ttl=600)
    writer = database.cached(new_app(redis_url))
    for value, write in [
        ("put", lambda: writer.put("put", 1)),
        ("evicted", lambda: writer.evict(1)),
        ("refreshed", lambda: writer.refresh(1)),
    ]:
        wait_until_local(row, tiers)
        database.value = value
        write()
        wait_until(lambda value=value: row(1) == value)


def test_a_process_reads_its_own_writes_at_once(app):
    row = Database().cached(app, local_ttl=600)
    for number in range(200):
        row.put(number, 1)
        assert row(1) == row(1) == number


def test_a_read_that_a_write_overtook_is_not_kept(app, tiers, monkeypatch):
    row = Database().cached(app, local_ttl=600)
    wait_until_local(row, tiers, row_id=2)
    row(1)
    read = CacheStore.read

    def overtaken(store, key):
        found = read(store, key)
        monkeypatch.undo()
        store.tier.on_message(key)
        return found

    monkeypatch.setattr(CacheStore, "read", overtaken)
    tiers.clear()
    row(1), row(1)
    assert tiers == ["redis", "redis"]


def test_a_tier_that_loses_its_connection_empties_itself(new_app, own_redis, tiers):
    database = Database()
    row = database.cached(new_app(own_redis.url), local_ttl=600)
    wait_until_local(row, tiers)
    database.value = "new"
    own_redis.client.delete(ENTRY)
    assert row(1) == "old"
    own_redis.client.client_kill_filter(_type="pubsub")
    wait_until(lambda: row(1) == "new")
    wait_until_local(row, tiers)


def test_a_tier_that_may_not_subscribe_keeps_nothing(new_app, tiers):
    with RedisServer("user default on nopass ~* resetchannels +@all") as server:
        row = Database().cached(new_app(server.url), local_ttl=600)
        row.put("given", 1)
        assert ([row(1), row(1)], tiers) == (["given"] * 2, ["redis"] * 2)


@pytest.mark.parametrize("options", [{"local_ttl": 1}, {"local_ttl": 600, "ttl": 1}])
def test_a_copy_ends_with_local_ttl_or_with_its_entry(app, redis_client, tiers, options):
    database = Database()
    row = database.cached(app, **options)
    wait_until_local(row, tiers)
    redis_client.delete(ENTRY)
    database.value = "new"
    wait_until(lambda: row(1) == "new")


def test_the_tier_is_bounded(app, tiers):
    row = Database("x" * (local.MOST_BYTES // 4)).cached(app, local_ttl=600)
    for row_id in range(4):
        wait_until_local(row, tiers, row_id)
    tiers.clear()
    row(3), row(0)
    assert tiers == ["local", "redis"]


def test_an_idle_tier_unsubscribes_and_comes_back(new_app, own_redis, tiers, monkeypatch, label):
    monkeypatch.setattr(local, "_IDLE_EXIT", 0.5)
    row = Database().cached(new_app(own_redis.url, redislock_prefix=label), local_ttl=0.5)
    wait_until_local(row, tiers)
    wait_until(lambda: not own_redis.client.pubsub_channels(f"{label}:cache"))
    wait_until_local(row, tiers)


def test_clear_all(app, tiers):
    row = Database().cached(app, local_ttl=600)
    wait_until_local(row, tiers)
    local.clear_all()
    row(1)
    assert tiers[-1] == "redis"


def test_a_refresh_reaches_tiers_whose_entry_redis_has_dropped(
    new_app, redis_url, redis_client, tiers
):
    row = Database().cached(new_app(redis_url), local_ttl=600)
    wait_until_local(row, tiers)
    redis_client.delete(ENTRY)
    Database("new").cached(new_app(redis_url)).refresh(1)
    wait_until(lambda: row(1) == "new")
