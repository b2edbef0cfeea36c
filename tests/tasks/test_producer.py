"""Our producer does what Celery's own would."""

import json
from unittest import mock

import pytest
import redis
from celery import Celery, Task
from celery.app.amqp import AMQP
from celery.signals import before_task_publish
from kombu import Exchange, Queue
from kombu.exceptions import EncodeError
from kombu.transport.redis import Channel

from celery_redislock import SingletonTask, singleton_task
from celery_redislock.tasks.headers import CALL_HEADER

pytestmark = pytest.mark.usefixtures("patient_caller")


@pytest.fixture(params=["auto", "queue"])
def policy(request):
    """One claims, and one parks."""
    return request.param


@pytest.fixture
def app(new_app, redis_url):
    return new_app(broker_url=redis_url)


def body(*args, **kwargs):
    pass


def declare(app, name="job", base=SingletonTask, **options):
    return app.task(body, name=name, base=base, shared=False, **options)


def take_message(redis_client):
    """Without what differs between any two messages."""
    message = json.loads(redis_client.rpop("celery"))
    for name in ("task", "id", "root_id", CALL_HEADER):
        message["headers"].pop(name, None)
    for name in ("correlation_id", "delivery_tag"):
        del message["properties"][name]
    return message


def test_the_message_is_the_one_of_a_plain_task(app, redis_client):
    for task in (declare(app), declare(app, "plain", Task)):
        task.apply_async([1, "it's"], {"a": [None]}, priority=0, headers={"own": 1})
    assert take_message(redis_client) == take_message(redis_client)


def borrowed_during(app, call):
    """How many of the app's producers and connections are in use as the message is made."""
    pools, seen = (app.producer_pool, app.producer_pool.connections), []

    def note(**_):
        seen.append([len(pool._dirty) for pool in pools])

    before_task_publish.connect(note)
    try:
        call()
    finally:
        before_task_publish.disconnect(note)
        assert [len(pool._dirty) for pool in pools] == [0, 0]
    return seen


def test_one_connection_is_borrowed_and_given_back(app, policy):
    task = declare(app, on_locked=policy, key="{n}")
    assert borrowed_during(app, lambda: task.delay(n=1)) == [[0, 1]]
    with pytest.raises(EncodeError):
        borrowed_during(app, lambda: task.delay(n=2, unsendable=object()))


def test_no_connection_is_held_while_a_router_runs(app):
    """With all of them held, a router that asks the broker would wait for ever."""
    held = []
    app.conf.task_routes = [lambda *_, **__: held.append(len(app.pool._dirty))]
    declare(app).delay()
    assert held == [0]


class OwnTask(Task):
    def apply_async(self, *args, **options):
        return super().apply_async(*args, **options)


class OwnApp(Celery):
    def send_task(self, *args, **options):
        return super().send_task(*args, **options)


class OwnAMQP(AMQP):
    pass


@pytest.mark.parametrize("own", ["apply_async", "send_task", "amqp", "timeout"])
def test_an_app_with_its_own_ways_keeps_celerys_producer(redis_url, policy, own):
    kind = OwnApp if own == "send_task" else Celery
    with kind(broker=redis_url, amqp=OwnAMQP if own == "amqp" else None) as app:
        app.conf.broker_pool_acquire_timeout = 5 if own == "timeout" else None
        base = OwnTask if own == "apply_async" else None
        task = singleton_task(app=app, base=base, on_locked=policy)(body)
        assert borrowed_during(app, task.delay) == [[1, 1]]


@pytest.mark.parametrize("option", ["producer", "connection"])
def test_the_callers_own_connection_is_used(app, redis_server, policy, option):
    with app.connection_for_write(redis_server.url_for(db=1)) as other:
        own = other if option == "connection" else other.Producer()
        declare(app, on_locked=policy).apply_async(**{option: own})
        assert other.default_channel._size("celery") == 1


@pytest.fixture
def routed(app, label, policy):
    """A task whose message reaches its queue only through a binding."""
    app.conf.task_queues = [Queue(label, Exchange("topics", "topic"), routing_key="a.#")]
    app.conf.task_routes = {"job": {"queue": label, "routing_key": "a.b"}}
    return declare(app, on_locked=policy)


def test_a_queue_is_declared_once(routed, redis_client, label):
    with mock.patch.object(Queue, "declare", autospec=True, side_effect=Queue.declare) as declared:
        routed.delay(1)
        routed.delay(2)
    assert (declared.call_count, redis_client.llen(label)) == (1, 2)


def test_a_queue_is_declared_again_after_a_reconnect(routed, redis_client, label):
    routed.delay(1)
    publish = Channel.basic_publish

    def restart(*_, **__):
        redis_client.flushdb()
        Channel.basic_publish = publish
        raise redis.ConnectionError

    with mock.patch.object(Channel, "basic_publish", restart):
        routed.delay(2)
    assert redis_client.llen(label) == 1
