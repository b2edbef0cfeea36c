"""TLS together with a cluster, Sentinel and a quorum."""

import ssl

import pytest

from celery_redislock import LockUnavailable
from testbed import RedisServer, wait_until
from testbed.cluster import ClusterNode
from testbed.sentinel import SentinelServer
from tests.deployments.test_celery_settings import keys_while_held
from tests.locks.helpers import in_thread, is_free, take_turn, wait_for_waiters

pytestmark = pytest.mark.slow


def assert_hands_on(locks):
    with locks.lock("a") as lock:
        waiter = in_thread(take_turn, locks, "a")
        wait_for_waiters(locks, "a", 1)
    assert waiter.result(30) > lock.token


def test_a_cluster(started, locks_at):
    node = started(ClusterNode("tls-cluster yes", tls=True))
    node.cluster("ADDSLOTSRANGE", 0, 16383)
    wait_until(lambda: b"cluster_state:ok" in node.cluster("INFO"))
    url = f"rediss+cluster://127.0.0.1:{node.port}"
    assert_hands_on(locks_at(f"{url}?ssl_ca_certs={node.certificate}"))
    with pytest.raises(LockUnavailable, match="certificate verify failed"):
        is_free(locks_at(url), "a")


def test_a_sentinel_broker(started):
    primary = started(RedisServer(tls=True))
    sentinel = started(SentinelServer(f"sentinel monitor main 127.0.0.1 {primary.port} 1"))
    trust = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_ca_certs": str(primary.certificate)}
    assert keys_while_held(
        primary.client,
        broker_url=f"sentinel://127.0.0.1:{sentinel.port}",
        broker_transport_options={"master_name": "main"},
        broker_use_ssl=trust,
    )


def test_a_quorum(started, locks_at):
    assert_hands_on(locks_at([started(RedisServer(tls=True)).url for _ in range(3)]))
