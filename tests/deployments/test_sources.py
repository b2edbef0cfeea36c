"""URLs and clients, as people write them."""

import sys
import traceback

import pytest
import redis
import redis.asyncio

from celery_redislock import LockConfigError, Locks, LockUnavailable
from celery_redislock.storage.memory import memory_client, reset_memory
from testbed import RedisServer
from tests.locks.helpers import in_thread, is_free, take_turn, wait_for_waiters

KEY = "redislock:{a}"
SECRET = "hunter2"


def assert_locks_in(locks, client):
    with locks.lock("a"):
        assert client.exists(KEY)
    assert not client.exists(KEY)


def full_text(error):
    return "".join(traceback.format_exception(error))


@pytest.fixture(scope="module")
def server():
    with RedisServer(password=SECRET, unix_socket=True) as server:
        yield server


@pytest.mark.parametrize(
    "form",
    [
        "redis://:{secret}@127.0.0.1:{port}/3",
        "  REDIS://default:{secret}@127.0.0.1:{port}/3/ \n",
        "redis://:{secret}@127.0.0.1:{port}?db=3&max_connections=1&protocol=3&socket_timeout=9",
        "Unix://:{secret}@{path}?db=3",
        "redis+socket://:{secret}@{path}?virtual_host=3",
        "socket://{path}?db=3&password={secret}",
    ],
)
@pytest.mark.parametrize("wrap", [str, lambda url: [url], lambda url: lambda: url])
def test_urls(server, locks_at, form, wrap):
    url = form.format(secret=SECRET, port=server.port, path=server.socket_path)
    assert_locks_in(locks_at(wrap(url)), server.connect(db=3))


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize("decode_responses", [False, True])
@pytest.mark.parametrize("wrap", [lambda c: c, lambda c: lambda: c, lambda c: c.connection_pool])
def test_clients(server, locks_at, protocol, decode_responses, wrap):
    options = {"protocol": protocol, "decode_responses": decode_responses}
    client = redis.Redis("127.0.0.1", server.port, db=2, password=SECRET, **options)
    locks, rival = locks_at(wrap(client)), locks_at(wrap(client))
    assert_locks_in(locks, server.connect(db=2))
    with locks.lock("é"):
        assert not is_free(rival, "é")


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("", "must start with"),
        (f"{SECRET}@127.0.0.1:1", "must start with"),
        (f"amqp://guest:{SECRET}@127.0.0.1:1", "must start with"),
        (f"redis://:{SECRET}/x@127.0.0.1:1", "%2F"),
        (f"redis://:1/{SECRET}@127.0.0.1:1", "%2F"),
        (f"redis://:1#{SECRET}@127.0.0.1:1", "%23"),
        (f"redis://:1?{SECRET}@127.0.0.1:1", "%3F"),
        (f"redis://:{SECRET}@127.0.0.1:port", "port"),
        (f"redis://:{SECRET}@127.0.0.1:1/locks", "database's number"),
        (f"redis://:{SECRET}@127.0.0.1:1?ssl_ca_certs=x", '"ssl_ca_certs"'),
        (f"rediss://:{SECRET}@127.0.0.1:1?ssl_cert_reqs=maybe", "required, optional or none"),
        (f"redis+cluster://:{SECRET}@127.0.0.1:1/2", "only database 0"),
        (f"sentinel://:{SECRET}@127.0.0.1:1", "master_name"),
        ("unix://tmp/redis.sock", "three slashes"),
        (f"unix://:x/{SECRET}@/run/redis.sock", "%2F"),
        (f"redis://127.0.0.1:1?{SECRET}=x@127.0.0.1:1", "%3F"),
        (f"redis://:1?client_name={SECRET}@127.0.0.1:1", "%3F"),
        (f"redis://:{SECRET}@bad..host:1", "host"),
        ([f"redis://:{SECRET}@127.0.0.1:1/{db}" for db in range(3)], "127.0.0.1:1 twice"),
        (["redis://127.0.0.1:1", "redis+cluster://127.0.0.1:2"], "single Redis servers"),
        (["redis://127.0.0.1:1", "memory://"], "single Redis servers"),
        ([], "list of 0"),
        (None, "not a Redis URL"),
        (redis.asyncio.Redis(host="127.0.0.1", port=1, password=SECRET), "blocking"),
        (redis.Sentinel([("127.0.0.1", 1)]), "master_for"),
        (redis.Sentinel([("127.0.0.1", 1)]).slave_for("x"), "master_for"),
    ],
)
def test_a_bad_source_is_refused_without_its_password(source, advice):
    with pytest.raises(LockConfigError, match=advice) as refusal:
        Locks(source)
    assert SECRET not in full_text(refusal.value)


@pytest.mark.parametrize(
    "form",
    [
        "redis://{}",
        "redis+cluster://{}",
        "sentinel://{}?master_name=x&sentinel_password=not-hunter2",
        "redis://{0};redis://{0}",
    ],
)
def test_a_wrong_password_is_named_and_not_shown(server, locks_at, form):
    locks = locks_at(form.format(f":not-{SECRET}@127.0.0.1:{server.port}"))
    with pytest.raises(LockUnavailable, match=f"127.0.0.1:{server.port}.*password") as refusal:
        locks.lock("a").acquire(blocking=False)
    assert SECRET not in full_text(refusal.value)


def test_rediss_verifies_the_certificate_and_its_name(started, locks_at):
    server = started(RedisServer("bind 127.0.0.1 127.0.0.2", tls=True))
    bare, trust = f"rediss://127.0.0.1:{server.port}", f"?ssl_ca_certs={server.certificate}"
    assert_locks_in(locks_at(bare + trust), server.client)
    assert_locks_in(locks_at(bare + "?ssl_cert_reqs=CERT_NONE"), server.client)
    for url in (bare, f"rediss://127.0.0.2:{server.port}{trust}"):
        with pytest.raises(LockUnavailable, match="certificate verify failed"):
            locks_at(url).lock("a").acquire(blocking=False)


def test_memory_is_one_server_that_can_be_emptied(locks_at):
    holder, rival = locks_at("memory://"), locks_at(" Memory:// ")
    with holder.lock("a"):
        assert not is_free(rival, "a")
    memory_client().set(KEY, "left over")
    assert not is_free(rival, "a")
    reset_memory()
    assert is_free(rival, "a")


@pytest.mark.parametrize("missing", ["fakeredis", "lupa"])
def test_memory_names_the_extra_that_it_needs(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(LockConfigError, match=r"celery-redislock\[testing\]"):
        memory_client.__wrapped__()


def test_a_user_without_channels_can_still_wait(started, locks_at):
    server = started(RedisServer("user deaf on >pw ~redislock:* resetchannels +@all"))
    locks = locks_at(f"redis://deaf:pw@127.0.0.1:{server.port}")
    with locks.lock("a"):
        waiter = in_thread(take_turn, locks, "a")
        wait_for_waiters(locks, "a", 1)
    assert waiter.result(30)
