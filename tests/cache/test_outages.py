import pytest

from celery_redislock import BloomFilter, LockUnavailable
from celery_redislock.storage.server import Server
from celery_redislock.timing.keeper import Keeper
from testbed import wait_until
from tests.cache.support import ENTRY, LARGE, LOCK, Database, make_stale


def test_with_redis_down_a_process_loads_once_for_its_readers(
    new_app, own_redis, threads, caplog, wait_for_followers, monkeypatch
):
    monkeypatch.setattr("celery_redislock.cache.outages._WARN_EVERY", 600)
    app, database = new_app(own_redis.url), Database(["old"])
    ids = BloomFilter("ids", 10, app=app)
    ids.rebuild([1])
    row = database.cached(app, bloom=ids)
    own_redis.stop()
    readers = [database.start_load(threads, row, 1), *(threads.submit(row, 1) for _ in range(20))]
    wait_for_followers(20)
    database.resume()
    values = [reader.result(30) for reader in readers]
    assert (values, database.loads) == ([["old"]] * 21, [1])
    assert len(set(map(id, values))) == 21
    assert caplog.text.count("loads its cached values for itself") == 1
    assert 2 in ids

    own_redis.start()
    wait_until(lambda: row(1) and own_redis.client.exists(ENTRY))


def test_the_local_tier_serves_an_outage_and_forgets_it_afterwards(new_app, own_redis):
    database = Database()
    row = database.cached(new_app(own_redis.url), local_ttl=600)
    own_redis.stop()
    assert (row(1), row(1), database.loads) == ("old", "old", [1])
    with pytest.raises(LockUnavailable):
        row.evict(1)
    assert (row(1), row(1), database.loads) == ("old", "old", [1, 1])
    database.value = "new"
    own_redis.start()
    wait_until(lambda: row(1) == "new")


def test_loader_and_waiter_get_values_when_redis_dies_under_them(new_app, own_redis, threads):
    database = Database()
    row, other = (database.cached(new_app(own_redis.url)) for _ in range(2))
    load = database.start_load(threads, row, 1)
    waiter = threads.submit(other, 1)
    wait_until(lambda: own_redis.client.exists(f"{LOCK}:line"))
    own_redis.stop()
    database.resume()
    assert load.result(30) == waiter.result(30) == "old"


@pytest.mark.slow
def test_a_hung_redis_is_not_asked_by_every_reader(new_app, own_redis, monkeypatch):
    monkeypatch.setattr("celery_redislock.cache.outages._COOL_OFF", 600)
    app = new_app(own_redis.url)
    row, ids = Database().cached(app), BloomFilter("ids", 10, app=app)
    row(1)
    own_redis.freeze()
    assert row(1) == "old"
    for method in ("run", "command"):
        monkeypatch.setattr(Server, method, lambda *args: pytest.fail("Redis was asked"))
    assert (row(2), 2 in ids) == ("old", True)


@pytest.mark.slow
def test_hung_locks_are_not_asked_by_every_miss(new_app, own_redis, redis_url, monkeypatch):
    monkeypatch.setattr("celery_redislock.cache.outages._COOL_OFF", 600)
    database = Database()
    row = database.cached(new_app(own_redis.url, redislock_cache_url=redis_url))
    own_redis.freeze()
    assert row(1) == "old"
    monkeypatch.setattr(Keeper, "acquire", lambda *args: pytest.fail("the locks were asked"))
    assert (row(2), row(2), database.loads) == ("old", "old", [1, 2])


def test_a_full_redis_still_answers_and_evicts(new_app, own_redis):
    database = Database()
    row = database.cached(new_app(own_redis.url))
    row(1)
    own_redis.client.config_set("maxmemory", 1)
    database.value = "new"
    assert (row(1), row(2)) == ("old", "new")
    row.evict(1)
    assert row(1) == "new"
    row.put(LARGE, 1)
    assert own_redis.client.strlen(ENTRY) > len(LARGE)


def test_entries_are_stored_safely_while_only_the_locks_are_down(
    new_app, own_redis, redis_url, threads
):
    database = Database()
    row = database.cached(new_app(own_redis.url, redislock_cache_url=redis_url))
    own_redis.stop()
    load = database.start_load(threads, row, 1)
    database.value = "new"
    row.evict(1)
    database.resume()
    assert (load.result(30), row(1), row(1), database.loads) == ("old", "new", "new", [1, 1])


def test_a_stale_read_does_not_wait_for_a_hung_broker(app, own_redis, redis_client, threads):
    app.conf.broker_url = own_redis.url
    row = Database().cached(app, stale_ttl=600)
    row(1)
    make_stale(redis_client)
    own_redis.freeze()
    assert threads.submit(row, 1).result(30) == "old"
    own_redis.thaw()
    wait_until(lambda: own_redis.client.llen(app.conf.task_default_queue) == 1)
