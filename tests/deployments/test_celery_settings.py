"""Whatever reaches Redis for Celery reaches it for the lock."""

import ssl

import kombu
import pytest
from celery import Celery
from redis.credentials import CredentialProvider

from celery_redislock import LockConfigError, Locks, LockUnavailable
from testbed import RedisServer, wait_until
from tests.locks.helpers import in_thread, snapshot, take_turn, wait_for_waiters

ACL = (
    "user ann on >pw ~* &* +@all -@dangerous -@admin",
    "user bob on >pw ~redislock:* &redislock:* +@all -@dangerous -@admin",
    "user default off",
)


class Ann(CredentialProvider):
    def get_credentials(self):
        return "ann", "pw"


def locks_of(**settings):
    app = Celery(set_as_current=False)
    app.conf.update({"broker_url": "memory://"} | settings)
    return Locks.for_app(app)


def keys_while_held(client, **settings):
    locks = locks_of(**settings)
    with locks.lock("a"):
        keys = client.keys("*{a}")
    locks.close()
    return keys


@pytest.fixture(scope="module")
def guarded():
    with RedisServer(*ACL, unix_socket=True) as server:
        yield server


@pytest.fixture(scope="module")
def secure():
    with RedisServer(tls=True) as server:
        yield server


@pytest.mark.parametrize("setting", ["broker_url", "result_backend"])
@pytest.mark.parametrize(
    "form",
    [
        "redis://ann:pw@127.0.0.1:{port}/2",
        "redis://bob:pw@127.0.0.1:{port}/2",
        *(
            [f"redis://127.0.0.1:{{port}}/2?credential_provider={__name__}.Ann"]
            if kombu.VERSION >= (5, 6)
            else []
        ),
    ],
)
def test_acl_users_and_credential_providers(guarded, setting, form):
    client = guarded.connect(db=2, username="ann", password="pw")
    locks = locks_of(**{setting: form.format(port=guarded.port)})
    with locks.lock("a"):
        assert client.exists("redislock:{a}")
        waiter = in_thread(take_turn, locks, "a")
        wait_for_waiters(locks, "a", 1)
    assert waiter.result(30)


@pytest.mark.parametrize("setting", ["broker_url", "result_backend"])
def test_unix_sockets(started, setting):
    server = started(RedisServer(unix_socket=True))
    url = f"redis+socket://{server.socket_path}?virtual_host=2"
    assert keys_while_held(server.connect(db=2), **{setting: url}) == [b"redislock:{a}"]


@pytest.mark.parametrize(
    ("setting", "tls_setting"),
    [("broker_url", "broker_use_ssl"), ("result_backend", "redis_backend_use_ssl")],
)
def test_tls(secure, setting, tls_setting):
    assert keys_while_held(secure.client, **{setting: secure.url})
    scheme = "redis" if setting == "broker_url" else "rediss"  # Celery 5.5's backend insists.
    plain, demand = f"{scheme}://127.0.0.1:{secure.port}", {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    trust = demand | {"ssl_ca_certs": str(secure.certificate)}
    assert keys_while_held(secure.client, **{setting: plain, tls_setting: trust})
    with pytest.raises(LockUnavailable, match="certificate verify failed"):
        keys_while_held(secure.client, **{setting: plain, tls_setting: demand})


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("broker_url", "broker_transport_options"),
        ("result_backend", "result_backend_transport_options"),
    ],
)
def test_global_keyprefix(redis_url, redis_client, setting, options):
    settings = {setting: redis_url, options: {"global_keyprefix": "shop:"}}
    assert keys_while_held(redis_client, **settings) == [b"shop:redislock:{a}"]


def test_a_sentinel_broker_needs_its_master_name():
    with pytest.raises(LockConfigError, match="master_name"):
        locks_of(broker_url="sentinel://127.0.0.1:1")


@pytest.mark.parametrize("join", [";".join, list], ids=["text", "list"])
def test_a_failover_list_means_its_first_primary_in_every_process(started, join):
    replica, first, second = (started(RedisServer()) for _ in range(3))
    replica.follow(second)
    urls = join([replica.url, first.url, second.url])
    locks = locks_of(broker_url=urls)
    with locks.lock("a"):
        assert (first.client.exists("redislock:{a}"), second.client.dbsize()) == (1, 0)
    first.stop()
    with locks.lock("a"):
        assert second.client.exists("redislock:{a}")
    first.start()
    with locks_of(broker_url=urls).lock("a"):
        wait_until(lambda: snapshot(locks, "a").holders, message="a return to the first server")
