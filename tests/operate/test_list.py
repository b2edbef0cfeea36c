"""`locks list`, and the facts behind it."""

import json
import signal
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_redislock import BloomFilter, LockConfigError, LockLost, Locks, LockUnavailable, cached
from celery_redislock.operations import list_locks, lock_names, release_lock
from testbed import Cluster, Process, RedisServer, wait_until
from tests.locks.helpers import hear_every_server
from tests.operate.support import held_elsewhere, locks_command
from tests.support.app import config_env

WATCH = [sys.executable, "-m", "celery", "-A", "tests.operate.tasks", "locks", "list"]
WATCH += ["--watch", "--interval", "0.1"]
ODD_NAMES = ["a*b", "a?b", "a[b]", "axb", "a\\b", "}a", "\\a", "a}:line", "a}:parked", "[b]é{x}"]


def names(target, pattern="*"):
    return [lock.name for lock in list_locks(target, pattern)]


def fill(client, count):
    script = "for i = 1, ARGV[1] do redis.call('SET', 'redislock:{n:' .. i .. '}', i) end"
    client.eval(script, 0, count)


def test_a_holder_is_listed_with_its_times(app, locks):
    with locks.lock("order:1", lease=60) as lock:
        (listed,) = json.loads(locks_command(app, "list", "--json").output)
        header, row = locks_command(app, "list").output.splitlines()
        (holder,) = listed["holders"]
        assert (listed["name"], holder["token"]) == ("order:1", lock.token)
    assert holder["held_for"] >= 0 and 30 < holder["lease_left"] <= 60
    assert row.index(holder["worker"]) == header.index("WORKER")
    assert locks_command(app, "list").output == "No lock is in use.\n"


def test_each_holder_of_a_semaphore_has_a_row(app, locks):
    with held_elsewhere(locks.lock("pool", limit=3)), locks.lock("pool", limit=3):
        assert locks_command(app, "list").output.count("\npool ") == 2
        assert "held (2 of 3 permits)" in locks_command(app, "show", "pool").output


def test_a_lock_with_only_a_waiter_is_listed(locks, redis_client):
    seconds, _ = redis_client.time()
    redis_client.zadd("redislock:{a}:line", {"place": 1})
    redis_client.zadd("redislock:{a}:patience", {"place": (seconds + 100) * 1000})
    (lock,) = list_locks(locks)
    assert (lock.name, lock.holders, lock.waiters) == ("a", [], 1)


def test_waiters_are_counted(app, locks):
    with ExitStack() as waiter, locks.lock("a"):
        waiter.enter_context(held_elsewhere(locks.lock("a", max_wait=60), in_line=True))
        wait_until(lambda: list_locks(locks)[0].waiters == 1)
        assert locks_command(app, "list").output.endswith("  1\n")


@pytest.mark.parametrize("write", [["SET"], ["RPUSH"], ["SADD"], ["HSET", "field"]], ids=" ".join)
def test_another_clients_key_is_listed_as_such(app, redis_client, write):
    key = "redislock:{theirs}"
    redis_client.execute_command(write[0], key, *write[1:], "1 secret-value")
    before = redis_client.dump(key)
    for arguments in (["list"], ["show", "theirs"]):
        output = locks_command(app, *arguments).output
        assert redis_client.dump(key) == before
        assert "(another client)" in output and "no expiry" in output
        assert "secret-value" not in output


def test_cache_entries_are_not_locks(app):
    ids = BloomFilter("ids", capacity=10, app=app)
    ids.rebuild([1])

    @cached(app=app, key="product:{number}", ttl=600, bloom=ids)
    def product(number):
        return number

    assert product(1) == 1
    assert lock_names(app) == []


def test_only_the_star_is_special_in_a_pattern(locks):
    with locks.lock_all(ODD_NAMES):
        assert names(locks) == sorted(ODD_NAMES)
        assert names(locks, "a*b") == ["a*b", "a?b", "a\\b", "axb"]
        assert names(locks, "*[b]*") == ["[b]é{x}", "a[b]"]
        for name in ODD_NAMES[1:]:
            assert names(locks, name) == [name]


@given(st.text("ab*?[]\\{}:^-\n\x00é", min_size=1, max_size=8))
def test_any_name_finds_its_own_lock(locks, name):
    with locks.lock(name):
        assert names(locks, name) == names(locks) == [name]


def test_glob_characters_in_the_prefix_are_text(redis_url):
    starred, other = Locks(redis_url, prefix="a*"), Locks(redis_url, prefix="ab")
    with starred.lock("mine"), other.lock("theirs"):
        assert lock_names(starred) == ["mine"]


def test_control_characters_do_not_reach_the_terminal(app, locks):
    name = "a\x1b[2J\nb\x9b\u202e[red]"
    with locks.lock(name):
        for arguments in (["list"], ["show", name], ["release", name], ["list", "--json"]):
            output = locks_command(app, *arguments, answer="n\n").output
            assert output.replace("\n", "").isprintable()
            assert "[2J\\nb" in output and "[red]" in output
        assert json.loads(locks_command(app, "list", "--json").output)[0]["name"] == name


def test_a_part_of_a_name_gets_a_hint(app):
    assert '"*order*"' in locks_command(app, "list", "order").output


def test_a_long_list_is_cut_and_says_so(app, redis_client):
    fill(redis_client, 5000)
    redis_client.config_resetstat()
    lines = locks_command(app, "list").output.splitlines()
    assert len(lines) == 202 and lines[-1].startswith("and 4,800 more")
    assert len(json.loads(locks_command(app, "list", "--json").output)) == 5000
    assert len(locks_command(app, "list", "n:12*", "--limit", "0").output.splitlines()) == 1 + 111
    commands = redis_client.info("commandstats")
    assert "cmdstat_scan" in commands and "cmdstat_keys" not in commands


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_100_000_locks(app, redis_client):
    fill(redis_client, 100_000)
    assert "and 99,800 more" in locks_command(app, "list").output
    assert len(list_locks(app)) == 100_000


def test_every_node_of_a_cluster_is_listed_and_checked(app_on, round_trips):
    wanted = sorted(f"n:{number}" for number in range(30))
    with Cluster() as cluster:
        app = app_on(cluster.url)
        with Locks.for_app(app).lock_all(wanted):
            assert all(node.client.keys("redislock:{n:*}") for node in cluster.masters)
            assert names(app) == wanted
        assert locks_command(app, "check", "--strict").exit_code == 0
        cluster.masters[2].client.config_set("maxmemory-policy", "allkeys-lru")
        assert "allkeys-lru" in locks_command(app, "check").output


def test_a_quorum_is_listed_while_a_majority_answers(app_on, monkeypatch):
    hear_every_server(monkeypatch)
    with RedisServer() as first, RedisServer() as second, RedisServer() as third:
        app = app_on([first.url, second.url, third.url])
        first.stop()
        forced = Locks.for_app(app).lock("a", renew=False, lease=100)
        assert forced.acquire()
        (lock,) = list_locks(app)
        assert (lock.name, len(lock.holders)) == ("a", 1)
        checked = locks_command(app, "check")
        assert checked.exit_code == 1 and "A real lock was taken" in checked.output
        assert locks_command(app, "release", "a", "--yes", "--force").exit_code == 0
        with pytest.raises(LockLost):
            forced.release()
        with held_elsewhere(Locks.for_app(app).lock("b", lease=9), until_lost=True):
            assert names(app) == ["b"]
            assert release_lock(app, "b").outcome == "stopped"
        assert names(app) == []
        second.stop()
        with pytest.raises(LockUnavailable):
            list_locks(app)


def test_watch_follows_changes_and_outlasts_an_outage():
    with (
        RedisServer() as server,
        Process(WATCH, env=config_env({"redislock_url": server.url})) as watch,
    ):
        watch.wait_for_log("No lock is in use.", timeout=90)
        server.stop()
        watch.wait_for_log("did not answer")
        server.start()
        server.client.set("redislock:{newcomer}", 1)
        watch.wait_for_log("newcomer")
        watch.send_signal(signal.SIGINT)
        assert watch.wait() == 0


def test_on_a_terminal_watch_redraws_what_fits(redis_url, redis_client):
    fill(redis_client, 50)
    on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    env = {**config_env({"redislock_url": redis_url}), "LINES": "10"}
    with Process([sys.executable, "-c", on_terminal, *WATCH], env=env) as watch:
        watch.wait_for_log("and 44 more", timeout=90)
        wait_until(lambda: watch.log.count("\x1b[2J") >= 2)


def test_a_key_that_is_not_text_hides_no_other_lock(app, locks, redis_client):
    redis_client.set(b"redislock:{caf\xe9}", "theirs")
    with locks.lock("ours"):
        assert [lock.name for lock in list_locks(app)] == ["ours"]


RECORD = "a" * 32 + " 1 1 "
DAMAGE = {
    "cut record": [("SET", "", RECORD + '{"task": "secret')],
    "binary record": [("SET", "", RECORD.encode() + b'{"task": "\xff"}')],
    "endless time": [("SET", "", "a" * 32 + f" 1 {'9' * 400} {{}}")],
    "parked string": [("SET", ":parked", "secret")],
    "no ticket": [("ZADD", ":parked", 1, "m")],
    "empty ticket": [("ZADD", ":parked", 1, "m"), ("HSET", ":tickets", "m", "{}")],
    "cut ticket": [("ZADD", ":parked", 1, "m"), ("HSET", ":tickets", "m", "{")],
}


def damage(client, name, kind):
    for command, suffix, *arguments in DAMAGE[kind]:
        client.execute_command(command, f"redislock:{{{name}}}{suffix}", *arguments)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_lock_is_marked_and_hides_no_other(app, redis_client, kind):
    fill(redis_client, 9)
    damage(redis_client, "n:5x", kind)
    keys = set(redis_client.keys("redislock:{n:*"))

    listed = json.loads(locks_command(app, "list", "--json").output)
    assert [lock["name"] for lock in listed if lock["unreadable"]] == ["n:5x"]
    assert sum(len(lock["holders"]) for lock in listed) == 9
    table = locks_command(app, "list")
    assert table.exit_code == 0 and "secret" not in table.output
    assert table.output.splitlines()[6].split()[:4] == ["n:5x", "-", "-", "(unreadable)"]
    for arguments in (["show", "n:5x"], ["release", "n:5x", "--yes", "--force"]):
        result = locks_command(app, *arguments)
        assert result.exit_code == 78 and '"redislock:{n:5x}"' in result.output
    assert set(redis_client.keys("redislock:{n:*")) == keys


def test_a_listed_lock_that_is_unreadable_is_not_reported_as_released(app, redis_client):
    damage(redis_client, "a", "cut record")
    (lock,) = list_locks(app)
    with pytest.raises(LockConfigError, match="unreadable"):
        release_lock(app, lock, force=True)


def test_a_damaged_lock_on_a_quorum_hides_no_other(app_on, monkeypatch):
    hear_every_server(monkeypatch)
    with RedisServer() as first, RedisServer() as second, RedisServer() as third:
        for server in (first, second, third):
            fill(server.client, 2)
            damage(server.client, "bad", "parked string")
        listed = list_locks(app_on([first.url, second.url, third.url]))
    assert [lock.unreadable for lock in listed] == [True, False, False]


@pytest.mark.parametrize("command", ["evalsha", "zcard"])
def test_a_refusal_does_not_pass_for_damage(app_on, command):
    with RedisServer(f"user default on nopass ~* &* +@all -{command}") as server:
        server.client.set("redislock:{a}", 1)
        server.client.zadd("redislock:{a}:parked", {"m": 1})
        assert locks_command(app_on(server.url), "list").exit_code == 69
