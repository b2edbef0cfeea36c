"""Our cheaper publish gives the broker what Celery's own would."""

import json
from unittest import mock

import pytest
import redis
from celery import Task
from celery.app.amqp import AMQP
from celery.signals import before_task_publish
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kombu import Exchange, Queue
from kombu.exceptions import EncodeError
from kombu.transport.redis import Channel

from celery_redislock import SingletonTask, singleton_task
from celery_redislock.tasks.headers import CALL_HEADER
from celery_redislock.tasks.sending import BorrowingProducer

pytestmark = pytest.mark.usefixtures("patient_caller")

texts = st.text(max_size=12) | st.text("a '\"\\\n", max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
values = scalars | st.lists(scalars, max_size=2)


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


@settings(max_examples=300)
@given(
    args=st.lists(values, max_size=3),
    kwargs=st.dictionaries(texts, values, max_size=2),
    kind=st.sampled_from([tuple, list]),
    longest=st.sampled_from([1024, 1024, None]) | st.integers(0, 30),
)
@example(args=["x" * 1019], kwargs={"a": "x" * 1015}, kind=tuple, longest=1024)
@example(args=["x" * 1023], kwargs={"a": "x" * 1019}, kind=tuple, longest=1024)
@example(args=[[[[[1]]]]], kwargs={}, kind=tuple, longest=1024)
def test_the_message_is_the_one_of_a_plain_task(app, redis_client, args, kwargs, kind, longest):
    redis_client.flushdb()
    app.amqp.argsrepr_maxsize = app.amqp.kwargsrepr_maxsize = longest
    ours = app.tasks.get("job") or declare(app)
    plain = app.tasks.get("plain") or declare(app, "plain", Task)
    ours.apply_async(kind(args), kwargs, priority=0)
    plain.apply_async(kind(args), kwargs, priority=0)
    assert take_message(redis_client) == take_message(redis_client)


def test_the_callers_own_reprs_stand(app, redis_client, policy):
    declare(app, on_locked=policy).apply_async(["secret"], argsrepr="hidden")
    assert take_message(redis_client)["headers"]["argsrepr"] == "hidden"


class Hiding(Task):
    def apply_async(self, *args, **options):
        assert not isinstance(options.get("producer"), BorrowingProducer)
        return super().apply_async(*args, **{"argsrepr": "hidden"} | options)


class HidingAMQP(AMQP):
    def as_task_v2(self, *args, argsrepr=None, **options):
        return super().as_task_v2(*args, argsrepr=argsrepr or "hidden", **options)


def test_a_base_class_can_hide_the_arguments(app, redis_client):
    singleton_task(app=app, base=Hiding)(body).delay("secret")
    assert take_message(redis_client)["headers"]["argsrepr"] == "hidden"


def test_an_amqp_class_can_hide_the_arguments(app, redis_client):
    app.amqp_cls = HidingAMQP
    declare(app).delay("secret")
    assert take_message(redis_client)["headers"]["argsrepr"] == "hidden"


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


def test_a_pool_with_a_timeout_sees_every_publish(app, policy):
    app.conf.broker_pool_acquire_timeout = 5
    assert borrowed_during(app, declare(app, on_locked=policy).delay) == [[1, 1]]


@pytest.mark.parametrize("option", ["producer", "connection"])
def test_the_callers_own_connection_is_used(app, redis_server, policy, option):
    with app.connection_for_write(redis_server.url_for(db=1)) as other:
        own = other if option == "connection" else other.Producer()
        declare(app, on_locked=policy).apply_async(**{option: own})
        assert other.default_channel._size("celery") == 1


@pytest.fixture
def routed(app, label):
    """A task whose message reaches its queue only through a binding."""
    app.conf.task_queues = [Queue(label, Exchange("topics", "topic"), routing_key="a.#")]
    app.conf.task_routes = {"job": {"queue": label, "routing_key": "a.b"}}
    return declare(app)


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
