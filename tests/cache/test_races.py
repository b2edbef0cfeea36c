"""Loads that overlap with each other, with writes and with lost locks."""

import os

import pytest

from celery_redislock import cached
from celery_redislock.cache.store import CacheStore
from testbed import wait_until
from tests.cache.support import ENTRY, LARGE, LOCK, Database


@pytest.mark.parametrize("how", ["__call__", "refresh", "task"])
@pytest.mark.parametrize("write", ["put", "evict"])
def test_a_load_that_began_before_a_write_is_not_stored(new_app, redis_url, threads, how, write):
    database = Database()
    row, other = (database.cached(new_app(redis_url)) for _ in range(2))
    load = database.start_load(threads, getattr(row, how), 1)
    database.value = "new"
    other.put("new", 1) if write == "put" else other.evict(1)
    database.resume()
    load.result(30)
    assert row(1) == "new"


def test_a_reader_after_an_evict_does_not_get_the_older_load(
    new_app, redis_url, threads, wait_for_followers
):
    database = Database()
    row, other = (database.cached(new_app(redis_url)) for _ in range(2))
    early = database.start_load(threads, row, 1)
    database.value = "new"
    other.evict(1)
    late = [threads.submit(row, 1) for _ in range(5)]
    wait_for_followers(5)
    database.resume()
    assert [reader.result(30) for reader in (early, *late)] == ["old"] + ["new"] * 5
    assert len(database.loads) == 2


@pytest.mark.parametrize("value", ["old", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("mishap", ["lost lock", "evict"])
def test_a_void_load_leaves_nothing_in_redis(app, redis_client, threads, value, mishap):
    database = Database(value)
    row = database.cached(app)
    load = database.start_load(threads, row, 1)
    row.evict(1) if mishap == "evict" else redis_client.delete(LOCK)
    database.resume()
    assert load.result(30) == value
    assert redis_client.keys("redislock:cache:*") == []


def test_a_load_whose_upload_redis_has_dropped_stores_nothing(app, redis_client, monkeypatch):
    write = CacheStore._write

    def after_eviction(*args):
        (upload,) = redis_client.keys(f"{ENTRY}:upload:*")
        assert redis_client.ttl(upload) > 0
        redis_client.delete(upload)
        write(*args)

    monkeypatch.setattr(CacheStore, "_write", after_eviction)
    assert Database(LARGE).cached(app)(1) == LARGE
    assert redis_client.keys("redislock:cache:*") == []


def test_a_load_whose_lock_was_taken_over_does_not_replace_the_newer_value(
    new_app, redis_url, redis_client, threads
):
    slow = Database()
    load = slow.start_load(threads, slow.cached(new_app(redis_url)), 1)
    assert redis_client.delete(LOCK)
    row = Database("new").cached(new_app(redis_url))
    assert row(1) == "new"
    slow.resume()
    assert (load.result(30), row(1)) == ("old", "new")


def test_a_waiter_takes_a_value_that_is_put(new_app, redis_url, redis_client, threads):
    database = Database()
    row, other = (database.cached(new_app(redis_url)) for _ in range(2))
    load = database.start_load(threads, row, 1)
    waiter = threads.submit(other, 1)
    wait_until(lambda: redis_client.exists(f"{LOCK}:line"))
    row.put("given", 1)
    assert waiter.result(30) == "given"
    database.resume()
    load.result(30)


@pytest.mark.parametrize("error", [ValueError("down"), SystemExit()])
def test_one_failed_load_fails_only_its_own_caller(app, threads, error, wait_for_followers):
    database = Database(error)
    row = database.cached(app)
    first = database.start_load(threads, row, 1)
    others = [threads.submit(row, 1) for _ in range(10)]
    wait_for_followers(10)
    database.value = "new"
    database.resume()
    assert first.exception(30) is error
    assert [reader.result(30) for reader in others] == ["new"] * 10
    assert len(database.loads) == 2


def test_waiters_do_not_each_repeat_a_failing_load(app, redis_client, threads, wait_for_followers):
    loads = []

    @cached(ttl=600, app=app)
    def row():
        loads.append(1)
        if len(loads) <= 2:
            wait_for_followers(11 - len(loads))
        raise ValueError("down")

    readers = [threads.submit(row) for _ in range(11)]
    assert [type(reader.exception(60)) for reader in readers] == [ValueError] * 11
    assert len(loads) == 2
    assert redis_client.keys("redislock:cache:*") == []


def test_a_refresh_may_read_its_own_entry_while_a_reader_waits(app, redis_client, threads):
    readers = []

    @cached(key="row:1", ttl=600, app=app)
    def row():
        if readers:
            return 1
        readers.append(threads.submit(row))
        wait_until(lambda: redis_client.exists(f"{LOCK}:line"))
        return row() + 1

    assert threads.submit(row.refresh).result(30) == 2
    assert readers[0].result(30) in (1, 2)


def test_a_forked_child_does_not_wait_for_its_parents_thread(app, redis_client, threads):
    database = Database()
    row = database.cached(app, local_ttl=600)
    load = database.start_load(threads, row, 1)
    if (child := os.fork()) == 0:
        try:
            os._exit(row(1) != "old" or database.loads != [1])
        finally:
            os._exit(2)
    try:
        wait_until(lambda: redis_client.exists(f"{LOCK}:line"))
    except TimeoutError:
        os.kill(child, 9)
    database.resume()
    assert (load.result(30), os.waitpid(child, 0)[1]) == ("old", 0)
    assert redis_client.exists(ENTRY)
