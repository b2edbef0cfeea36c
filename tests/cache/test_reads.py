import json
import random
import subprocess
import sys
from datetime import timedelta

import pytest
from celery import Celery
from celery.beat import PersistentScheduler

from celery_redislock import BloomFilter, LockConfigError, cached, was_skipped
from celery_redislock.cache.signals import cache_loaded
from testbed import wait_until
from tests.cache.support import ENTRY, LARGE, Database, make_stale


def lifetimes(client):
    return [int(client.get(key).split()[3]) for key in client.keys("redislock:cache:*}")]


def test_put_evict_and_refresh(app):
    database = Database()
    row = database.cached(app)
    assert row(1) == row(row_id=1) == "old"
    database.value = "new"
    assert (row(1), row.refresh(1), row(1)) == ("old", "new", "new")
    row.put("given", row_id=1)
    assert row(1) == "given"
    row.evict(1)
    assert (row(1), database.loads) == ("new", [1, 1, 1])


def test_equal_arguments_of_other_types_are_other_entries(app):
    @cached(ttl=600, app=app)
    def echo(value, other=0):
        return repr((value, other))

    for value in (1, True, 1.0, "1", (1,), (True,), [2]) * 2:
        assert echo(value) == echo(value=value) == repr((value, 0))
    assert echo(1, other=1) == "(1, 1)"


def test_a_key_function_is_asked_each_time(app):
    tenant = "a"

    @cached(key=lambda row_id: f"{tenant}:{row_id}", ttl=600, app=app)
    def row(row_id):
        return tenant

    assert row(1) == "a"
    tenant = "b"
    assert row(1) == "b"


@pytest.mark.filterwarnings("ignore:Task name")
def test_functions_from_one_factory_do_not_share_entries(app):
    def make(table, **options):
        @cached(ttl=600, app=app, **options)
        def row():
            return table

        return row

    assert [make("a")(), make("b", name="b")(), make("c", name="c")()] == ["a", "b", "c"]
    with pytest.raises(LockConfigError, match="its own name="):
        make("d")()


@pytest.mark.filterwarnings("ignore:Task name")
def test_functions_from_one_factory_are_each_refreshed(app, redis_client):
    app.conf.task_always_eager = True

    def make(table, key):
        @cached(key=key, ttl=600, stale_ttl=600, app=app)
        def row(row_id):
            return table

        return row

    for table in "ab":
        row = make(table, table + ":{row_id}")
        row.put("stale", 1)
        make_stale(redis_client, f"redislock:cache:{{{table}:1}}")
        assert (row(1), row(1)) == ("stale", table)
    assert make("c", lambda row_id: "c")(1) == "c"
    with pytest.raises(LockConfigError, match="its own name="):
        make("d", lambda row_id: "d")(1)


def test_the_task_goes_straight_into_a_beat_schedule(app, tmp_path):
    database = Database()
    row = database.cached(app, name="shop.scheduled", min_age=300)
    app.conf.task_always_eager = True
    app.conf.beat_schedule = {"row": {"task": row.task, "schedule": 600, "args": [1]}}
    for _ in range(2):  # The second reads the file that the first has written.
        beat = PersistentScheduler(app=app, schedule_filename=str(tmp_path / "beat"))
        beat.apply_async(beat.schedule["row"])
        beat.close()
    assert (database.loads, json.dumps(row.task)) == ([1], '"shop.scheduled"')
    row.task.rate_limit = "1/s"
    assert app.tasks[row.task].rate_limit == "1/s"


def test_a_loader_may_read_other_entries(app):
    @cached(ttl=600, app=app)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(30) == 832040


def test_without_an_app_it_uses_the_current_one_also_on_a_new_thread(
    redis_url, threads, monkeypatch
):
    monkeypatch.setattr("celery._state.default_app", None)
    Celery("shop", broker=redis_url)
    database = Database()
    row = database.cached(None, name="shop.row")
    assert (row(1), threads.submit(row, 1).result(), database.loads) == ("old", "old", [1])


def requests_of(client, prefix, call):
    """The prefix keeps out whatever earlier tests' threads still send."""
    with client.monitor() as monitor:
        call()
        client.echo("end")
        seen = []
        while (event := monitor.connection.read_response(disable_decoding=True)).count(b"ECHO") < 1:
            if b" lua] " not in event and prefix.encode() in event:
                seen.append(event.split(b'"')[1].decode())
    return seen


@pytest.mark.parametrize("options", [{}, {"stale_ttl": 600}])
def test_a_hit_is_one_round_trip_and_a_miss_five(app, redis_client, label, options):
    app.conf.redislock_prefix = label
    row = Database().cached(app, bloom=BloomFilter("ids", 10, app=app), **options)
    row(1)
    assert requests_of(redis_client, label, lambda: row(1)) == ["MGET"]
    row = Database().cached(app, name="unfiltered", **options)
    assert requests_of(redis_client, label, lambda: row(2)) == ["MGET"] + ["EVALSHA"] * 4


def test_a_large_value_is_stored_without_passing_through_lua(app, redis_client, label):
    app.conf.redislock_prefix = label
    database, key = Database(LARGE), f"{label}:cache:{{row:1}}".encode()
    row = database.cached(app)
    row(2)
    requests = requests_of(redis_client, label, lambda: row(1))
    assert requests == ["MGET", "EVALSHA", "EVALSHA", "SET", "EVALSHA", "EVALSHA"]
    assert redis_client.keys(key + b"*") == [key]
    assert 300 < redis_client.ttl(key) <= 600
    assert (row(1), database.loads) == (LARGE, [2, 1])


def test_a_stale_read_is_one_round_trip_once_a_refresh_was_asked_for(
    app, redis_client, tiers, label
):
    app.conf.update(task_always_eager=True, redislock_prefix=label)
    database = Database()
    row = database.cached(app, stale_ttl=600)
    row(1), make_stale(redis_client, f"{label}:cache:{{row:1}}")
    database.value = ValueError("down")
    row(1)
    assert requests_of(redis_client, label, lambda: row(1)) == ["MGET"]
    assert (tiers, database.loads) == (["stale", "stale"], [1, 1])


def test_an_entry_whose_state_redis_has_dropped_is_still_fresh(app, redis_client, tiers):
    row = Database().cached(app, stale_ttl=600)
    row(1)
    assert redis_client.delete(f"{ENTRY}:state")
    assert (row(1), tiers) == ("old", ["redis"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"ttl": 3600}, 300), ({"ttl": 100, "stale_ttl": 900}, 100), ({"none_ttl": "50"}, 50)],
)
def test_none_is_cached_for_none_ttl(app, redis_client, options, expected):
    database = Database(None)
    row = database.cached(app, jitter=0, **options)
    assert (row(1), row(1), database.loads) == (None, None, [1])
    assert lifetimes(redis_client) == [expected * 1000]
    assert 0 < redis_client.pttl(ENTRY) <= expected * 1000


def test_a_none_ttl_of_zero_caches_no_none(app):
    database = Database(None)
    row = database.cached(app, none_ttl=0)
    assert (row(1), row(1), database.loads) == (None, None, [1, 1])


def test_lifetimes_are_spread_below_ttl(app, redis_client, monkeypatch):
    monkeypatch.setattr("celery_redislock.cache.options.random", random.Random(0))
    Database().cached(app, ttl=timedelta(seconds=1000)).warm(range(100))
    spread = lifetimes(redis_client)
    assert 900_000 <= min(spread) < 930_000
    assert 970_000 < max(spread) <= 1_000_000
    assert len(redis_client.keys("redislock:cache:*")) == 100


def test_warm_skips_fresh_entries_and_reports_progress(app, redis_client):
    database, progress = Database(), []
    row = database.cached(app, stale_ttl=600)
    row.put("stale", 1)
    row.put("fresh", 2)
    make_stale(redis_client)
    assert row.warm(iter([1, 2, (3,)]), lambda *step: progress.append(step)) == 2
    assert (database.loads, progress) == ([1, 3], [(1, 3), (2, 3), (3, 3)])
    with pytest.raises(LockConfigError, match="takes a list"):
        row.warm("12")


def test_stale_reads_do_not_prolong_an_entry(app, redis_client, tiers):
    row = Database().cached(app, ttl=0.05, stale_ttl=600)
    row(1)
    assert redis_client.pttl(ENTRY) <= 600_050
    wait_until(lambda: row(1) == "old" and "stale" in tiers)
    assert redis_client.expire(ENTRY, 100) and redis_client.delete(f"{ENTRY}:state")
    assert (row(1), row(1)) == ("old", "old")
    assert 0 < redis_client.ttl(ENTRY) <= 100


def test_without_a_worker_a_stale_value_still_ends(app):
    database = Database()
    row = database.cached(app, ttl=0.05, stale_ttl=0.5)
    row(1)
    database.value = "new"
    wait_until(lambda: row(1) == "new")
    assert database.loads == [1, 1]


def test_a_stale_entry_is_a_miss_once_stale_ttl_is_taken_away(new_app, redis_url, redis_client):
    Database().cached(new_app(redis_url), stale_ttl=600)(1)
    row = Database("new").cached(new_app(redis_url))
    assert row(1) == "old"
    make_stale(redis_client)
    assert row(1) == "new"


def test_the_task_skips_only_an_entry_that_was_just_refreshed(app, redis_client):
    database = Database()
    row = database.cached(app, min_age=100, jitter=0)
    assert not was_skipped(row.task.apply([1]).get())
    assert was_skipped(row.task.apply([1]).get())
    redis_client.expire(ENTRY, 499)
    assert not was_skipped(row.task.apply(kwargs={"row_id": 1}).get())
    assert database.loads == [1, 1]


def test_signals(app, redis_client, tiers):
    loaded = []

    def note(sender, seconds, **details):
        loaded.append((sender, seconds > 0))

    row = Database().cached(app, stale_ttl=600, name="shop.row")
    cache_loaded.connect(note, sender="shop.row")
    try:
        row(1), row(1), make_stale(redis_client), row(1)
    finally:
        cache_loaded.disconnect(note, sender="shop.row")
    assert (loaded, tiers) == ([("shop.row", True)], ["redis", "stale"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ttl": None}, "ttl=0 is not valid"),
        ({"stale_ttl": -1}, "stale_ttl=-1 is not valid"),
        ({"jitter": 10}, "from 0 to 0.9"),
        ({"serializer": "jsno"}, 'one of "json"'),
        ({"key": "row:{id}"}, 'Did you mean "row_id"'),
        ({"bloom": "ids"}, "Give a BloomFilter"),
    ],
)
def test_a_wrong_option_fails_at_declaration(app, options, message):
    with pytest.raises(LockConfigError, match=f"row: .*{message}"):
        Database().cached(app, **options)


def test_what_cannot_be_cached_fails_at_declaration(app):
    async def coroutine(): ...
    def method(self): ...
    def plain(): ...

    refused = {
        "coroutine": coroutine,
        "method": method,
        "name=": lambda: 1,
        "task": app.task(plain),
    }
    for message, function in refused.items():
        with pytest.raises(LockConfigError, match=f": .*{message}"):
            cached(ttl=1, app=app)(function)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_type_checkers_see_the_signature(tmp_path):
    program = """
from celery_redislock import cached
@cached(ttl=1)
def price(product_id: int) -> float: return 1.0
total: float = price(1) + price.refresh(product_id=1)
price.put(1.0, 1); price.evict(1); price.put_on_commit(1.0, 1); price.evict_on_commit(1)
text: str = price(1)  # type: ignore[assignment]
text = price.refresh(1)  # type: ignore[assignment]
price("1")  # type: ignore[arg-type]
price.refresh("1")  # type: ignore[arg-type]
price.put("1.0", 1)  # type: ignore[arg-type]
price.put(1.0, "1")  # type: ignore[arg-type]
price.evict()  # type: ignore[call-arg]
"""
    (path := tmp_path / "typed.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", path]
    command += ["--cache-dir", tmp_path]  # Other tests run mypy at the same time.
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
