"""A request that timed out can still reach Redis, and be carried out."""

import pytest

from testbed import FaultyProxy, RedisServer, wait_until


@pytest.mark.parametrize(("expires", "state"), [(None, "SUCCESS"), (-1, "REVOKED")])
def test_a_claim_that_arrives_after_its_call_has_ended_holds_up_no_later_call(
    started, start_celery, label, expires, state
):
    server = started(RedisServer())
    proxy = started(FaultyProxy(server.port))
    config = {"redislock_url": server.url_for(port=proxy.port)}
    setup = start_celery("tests.deployments.tasks", redis=server, workers=0, config=config)
    setup.add_worker(config={"redislock_url": server.url})
    setup.journal.open_gate(label)
    setup.tasks.auto.delay(label, 0).get(30)  # Connects, and loads the script.

    proxy.freeze()
    result = setup.tasks.auto.apply_async([label, 1], expires=expires)
    wait_until(lambda: result.state == state)
    proxy.heal()
    wait_until(lambda: not proxy.connections, message="the abandoned request to be delivered")

    assert setup.tasks.auto.lock_status(label).state == "idle"


def test_a_latest_call_whose_grant_came_late_stays_answerable_to_newer_ones(
    started, start_celery, label
):
    server = started(RedisServer())
    proxy = started(FaultyProxy(server.port))
    setup = start_celery("tests.deployments.tasks", redis=server, workers=0)
    config = {"redislock_url": server.url_for(port=proxy.port), "redislock_backoff": 3600}
    worker = setup.add_worker(config=config, concurrency=1)

    proxy.freeze()
    setup.tasks.latest.delay(label)
    worker.assert_log_exists("could not ask for the lock")
    proxy.heal()

    def record_outlasts_any_backlog():
        return any(server.client.ttl(key) > 80_000 for key in server.client.keys("*:newest:*"))

    wait_until(record_outlasts_any_backlog)
