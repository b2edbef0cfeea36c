"""`locks check`, and what every subcommand says when Redis cannot be used."""

import json
import time

import pytest
from celery import Celery

from celery_redislock import singleton_task
from celery_redislock.operations import check_locks
from celery_redislock.storage.server import Server
from testbed import RedisServer
from tests.operate.support import locks_command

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
def test_a_slow_link_is_judged_by_the_shortest_lease(app, monkeypatch, lease, level):
    @singleton_task(app=app, lease=lease)
    def job(): ...

    pipeline = Server.pipeline

    def slowly(server, commands, timeout=None):
        time.sleep(0.11 * (commands == [(b"PING",)]))
        return pipeline(server, commands, timeout)

    monkeypatch.setattr(Server, "pipeline", slowly)
    assert problems(app) == {(level, "latency")}


def test_the_lease_of_plain_locks_counts_too(app_on, redis_url, monkeypatch):
    pipeline = Server.pipeline
    monkeypatch.setattr(Server, "pipeline", lambda *given: time.sleep(0.06) or pipeline(*given))
    findings = check_locks(app_on(redis_url, redislock_lease=0.5))
    assert [finding.level for finding in findings if finding.topic == "latency"] == ["error"]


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
