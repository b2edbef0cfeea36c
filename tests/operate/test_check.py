"""`locks check`, and what every subcommand says when Redis cannot be used."""

import json

import pytest
from celery import Celery

from celery_redislock import singleton_task
from celery_redislock.operations import check_locks
from testbed import RedisServer, wait_until
from tests.operate.support import locks_command

pytestmark = pytest.mark.usefixtures("round_trips")

PASSWORD = "hunter2-pw"
SUBCOMMANDS = [["list"], ["show", "a"], ["release", "a", "--yes"], ["check"], ["check", "--json"]]


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


def problems(app):
    return {(f.level, f.topic) for f in check_locks(app) if f.level != "ok"}


def as_user(server, *rules):
    server.client.execute_command("ACL", "SETUSER", "ann", "on", f">{PASSWORD}", *rules)
    return server.url.replace("//", f"//ann:{PASSWORD}@")


def test_a_default_redis_passes_and_keeps_no_lock(app, redis_client):
    redis_client.set("bystander", "untouched")
    result = locks_command(app, "check", "--strict", "--json")
    assert result.exit_code == 0, result.output
    topics = [finding["topic"] for finding in json.loads(result.output)]
    assert topics == ["latency", "version", "eviction", "permissions", "lock"]
    assert redis_client.keys("*check*") == []
    assert redis_client.get("bystander") == b"untouched"


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lfu"])
def test_eviction_is_found_without_config(app_on, policy):
    config = ["maxmemory 100mb", f"maxmemory-policy {policy}", 'rename-command CONFIG ""']
    with RedisServer(*config) as server:
        result = locks_command(app_on(server.url), "check")
    assert result.exit_code == 1
    assert policy in result.output and "Fix: Set maxmemory-policy to noeviction" in result.output


def test_a_warning_fails_only_under_strict(app_on, server):
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    app = app_on(server.url)
    assert problems(app) == {("warning", "eviction")}
    assert locks_command(app, "check").exit_code == 0
    assert locks_command(app, "check", "--strict").exit_code == 1


def test_a_full_redis_is_found(app_on, server):
    server.client.config_set("maxmemory", 1)
    assert problems(app_on(server.url)) >= {("warning", "memory"), ("error", "lock")}


def test_a_replica_fails_the_real_lock(app_on, server):
    with RedisServer() as replica:
        replica.follow(server)
        assert problems(app_on(replica.url)) == {("error", "lock")}


def test_without_info_the_policy_is_unknown_and_not_fine(app_on, server):
    url = as_user(server, "~*", "&*", "+@all", "-info", "-config")
    assert problems(app_on(url)) == {("warning", "eviction")}


@pytest.mark.parametrize(
    ("rules", "level", "fix"),
    [
        (["~*", "&*", "+@all", "-zrank"], "error", "+zrank"),
        (["~*", "&*", "+@all", "-evalsha", "-time"], "error", "+evalsha +time"),
        (["~other:*", "&*", "+@all"], "error", "~redislock:*"),
        (["~*", "resetchannels", "+@all"], "warning", "&redislock:*"),
        (["~*", "&*", "+@all", "-subscribe"], "warning", "+subscribe"),
        (["~*", "&*", "+@all", "-scan"], "warning", "+scan"),
    ],
)
def test_an_acl_gap_is_named_with_its_fix(app_on, server, rules, level, fix):
    findings = check_locks(app_on(as_user(server, *rules)))
    gaps = [(f.level, f.fix) for f in findings if f.topic == "permissions"]
    assert gaps == [(level, f"ACL SETUSER <user> {fix}")]


def test_following_the_fixes_is_enough(app_on, server):
    app = app_on(as_user(server, "resetchannels", "+info"))
    for _ in ("the commands", "the keys and channels, which Redis checks second"):
        for finding in check_locks(app):
            if finding.topic == "permissions" and finding.fix:
                as_user(server, *finding.fix.split()[3:])
    assert problems(app) == set()


@pytest.mark.parametrize(("lease", "level"), [(30, "warning"), (1, "error")])
def test_a_slow_link_is_judged_by_the_shortest_lease(app, redis_server, round_trips, lease, level):
    @singleton_task(app=app, lease=lease)
    def job(): ...

    round_trips[redis_server.port] = 0.11
    assert problems(app) == {(level, "latency")}


def test_the_lease_of_plain_locks_counts_too(app_on, redis_url, redis_server, round_trips):
    round_trips[redis_server.port] = 2.1
    assert problems(app_on(redis_url, redislock_lease=20)) == {("error", "latency")}
    assert problems(app_on(redis_url)) == {("warning", "latency")}


def test_a_cache_server_is_checked_and_may_evict(app_on, redis_url, server):
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    server.client.config_set("maxmemory", "100mb")
    app = app_on(redis_url, redislock_cache_url=server.url)
    assert locks_command(app, "check", "--strict").exit_code == 0
    topics = [f.topic for f in check_locks(app) if f":{server.port}" in (f.server or "")]
    assert topics == ["latency", "version", "permissions", "cache"]
    wait_until(lambda: server.client.keys() == [])


def test_what_is_wrong_with_a_cache_server_is_found(app_on, redis_url, server, round_trips):
    def found(url):
        return problems(app_on(redis_url, redislock_cache_url=url))

    assert found("memory://") == {("error", "connection")}
    with RedisServer() as replica:
        replica.follow(server)
        assert found(replica.url) == {("error", "cache")}
    server.client.config_set("maxmemory", 1)
    round_trips[server.port] = 4
    assert found(server.url) == {("warning", "latency"), ("warning", "memory"), ("error", "cache")}
    url = as_user(server, "~*", "&*", "+@all")
    server.stop()
    result = locks_command(app_on(redis_url, redislock_cache_url=url), "check")
    assert result.exit_code == 1 and "redislock_cache_url" in result.output
    assert PASSWORD not in result.output


@pytest.mark.parametrize(
    ("role", "denied", "level"),
    [
        ("both", "mget", "warning"),
        ("locks", "mget", None),
        ("cache", "mget", "error"),
        ("cache", "evalsha", "error"),
        ("cache", "publish", "warning"),
        ("cache", "zrank", None),
    ],
)
def test_a_server_is_asked_only_for_what_its_role_needs(
    app_on, redis_url, server, role, denied, level
):
    url = as_user(server, "~*", "&*", "+@all", f"-{denied}")
    lock_url, cache_url = {
        "both": (url, None),
        "locks": (url, redis_url),
        "cache": (redis_url, url),
    }[role]
    findings = check_locks(app_on(lock_url, redislock_cache_url=cache_url))
    gaps = [(f.level, f.fix) for f in findings if f.level != "ok"]
    assert gaps == ([(level, f"ACL SETUSER <user> +{denied}")] if level else [])


def test_memory_is_no_place_for_real_locks(app_on):
    assert problems(app_on("memory://")) == {("error", "connection")}


@pytest.mark.parametrize("arguments", SUBCOMMANDS, ids=" ".join)
def test_no_password_is_shown(app_on, arguments, caplog):
    caplog.set_level("DEBUG")
    failure = 1 if arguments[0] == "check" else 69
    with RedisServer(password=PASSWORD) as server:

        def run(url):
            result = locks_command(app_on(url), *arguments)
            assert "hunter2" not in result.output + caplog.text
            return result.exit_code

        assert run(server.url) == 0
        assert run(server.url.replace(PASSWORD, "hunter2-wrong")) == failure
        assert run(server.url.replace(f":{PASSWORD}@", "")) == failure
        assert run(server.url.replace(PASSWORD, "hunter2/unescaped")) == 78
        server.stop()
        assert run(server.url) == failure


@pytest.mark.parametrize("arguments", SUBCOMMANDS, ids=" ".join)
def test_an_app_without_redis_is_told_what_to_set(arguments):
    result = locks_command(Celery(broker="memory://"), *arguments)
    assert result.exit_code == 78 and "redislock_url" in result.output
