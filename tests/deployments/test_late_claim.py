"""A claim that timed out can still reach Redis, after its call has run."""

from testbed import FaultyProxy, RedisServer, wait_until


def test_a_claim_that_arrives_after_its_run_holds_up_no_later_call(started, start_celery, label):
    server = started(RedisServer())
    proxy = started(FaultyProxy(server.port))
    config = {"redislock_url": server.url_for(port=proxy.port)}
    setup = start_celery("tests.deployments.tasks", redis=server, workers=0, config=config)
    setup.add_worker(config={"redislock_url": server.url})
    setup.journal.open_gate(label)
    setup.tasks.auto.delay(label, 0).get(30)  # Connects, and loads the script.

    proxy.freeze()
    assert setup.tasks.auto.delay(label, 1).get(30) == 1
    proxy.heal()
    wait_until(lambda: not proxy.connections, message="the abandoned request to be delivered")

    assert setup.tasks.auto.lock_status(label).state == "idle"
