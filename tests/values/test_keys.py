"""Every form of `key=`, and the names that they must give in every release."""

import dataclasses
import enum
import hashlib
import os
import subprocess
import sys
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID, uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu import serialization
from pydantic import BaseModel, Field

from celery_redislock import LockConfigError
from celery_redislock.values.arguments import Parameters
from celery_redislock.values.keys import compile_key
from celery_redislock.values.names import clean_name, job_of, striped

ID = UUID("12345678-1234-5678-1234-567812345678")
NOON = datetime(2030, 1, 2, 12, tzinfo=timezone.utc)


def namer(key, function=lambda x, y=2: None):
    parameters = Parameters("shop.task", function)
    name_of = compile_key(key, parameters)
    return lambda *args, **kwargs: name_of(parameters.bind(args, kwargs))


def sent(value, serializer):
    kind, encoding, data = serialization.dumps([value], serializer)
    return serialization.loads(data, kind, encoding, force=True, accept=[kind])[0]


class Colour(str, enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    hidden: int = dataclasses.field(default=0, repr=False)


class Opaque:
    pass


class Named:
    def __str__(self):
        return "named"


class Wired:
    def __json__(self):
        return {"id": 7}


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (1, b"1"),
        ("1", b"'1"),
        (1.0, b"1.0"),
        (True, b"true"),
        (None, b"null"),
        ("é", b"'\xc3\xa9"),
        (Colour.RED, b"'red"),
        ((1, "é"), b'[1,"\\u00e9"]'),
        ({"b": 1, 10: 2, 9: 3}, b'{"10":2,"9":3,"b":1}'),
        (b"ab", b'{"__type__":"bytes","__value__":"ab"}'),
        (Decimal("1.50"), b'{"__type__":"decimal","__value__":"1.50"}'),
        (date(2030, 1, 2), b'{"__type__":"date","__value__":"2030-01-02"}'),
        (NOON, b'{"__type__":"datetime","__value__":"2030-01-02T12:00:00+00:00"}'),
        (ID, b'{"__type__":"uuid","__value__":{"hex":"12345678123456781234567812345678"}}'),
        ({2, 1}, b'{"__set__":["1","2"]}'),
        (PurePosixPath("/a/b"), b'{"__path__":"/a/b"}'),
        (timedelta(1), b'[{"__class__":"datetime.timedelta"},[1,0,0]]'),
    ],
    ids=lambda value: type(value).__name__,
)
def test_golden_forms(value, form):
    expected = hashlib.sha256(b"1:x%d:%s" % (len(form), form)).hexdigest()[:32]
    assert namer(None)(value) == f"shop.task:{expected}"


def test_golden_names():
    """A release that changed one of these would not exclude the release before it."""
    assert namer(None, lambda: None)() == "shop.task:e3b0c44298fc1c149afbf4c8996fb924"
    assert namer(None)(1, y="b") == "shop.task:fbf0428374e15b2a9e0c736408833ed7"
    assert namer(["y"])(1, 3) == "shop.task:54611b2b8748b8c8d2c0492425f98a9f"
    assert job_of("shop.task", "order:42") == "6fd00da467d03f38f45bcb8f59ed9fa7"
    assert [striped(f"order:{n}", 16) for n in (1, 2)] == ["stripe:13/16", "stripe:0/16"]
    assert clean_name("n" * 1025) == "n" * 64 + "#1199624721ffb91cc657d97eda97181f"


def test_one_call_is_one_key_however_it_is_spelt():
    name = namer(None)
    assert len({name(1), name(x=1), name(1, 2), name(y=2, x=1)}) == 1
    assert len({name(1), name("1"), name(1, 3), name(2, 1), name([1]), name(True)}) == 6


def test_a_new_parameter_with_a_default_changes_no_key():
    unstable = object()
    later = namer(None, lambda x, y=2, z=(1, 2), *rest, token=unstable, **more: None)
    assert later(1) == later(1, 2, [1, 2]) == namer(None)(1)


def test_variadic_arguments_count():
    name = namer(None, lambda *args, **kwargs: None)
    assert name(a=1, b=2) == name(b=2, a=1)
    assert len({name(), name(1), name(1, 2), name(12), name(a=1), name(b=1)}) == 6


def test_unnamed_arguments_do_not_show():
    assert "hunter2" not in namer(None)("hunter2") + namer(["x"])("hunter2")


def test_a_list_picks_arguments():
    name = namer(["x"])
    assert name(1, 5) == name(1, Opaque()) != name(2, 5)
    assert namer(["x", "y"])(1, 5) == namer(("y", "x"))(1, 5)
    assert namer([])(1) == namer([])(2) == "shop.task"
    in_kwargs = namer(["user"], lambda **kwargs: None)
    assert in_kwargs(user=1, other=1) == in_kwargs(user=1) != in_kwargs(user=2)


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("nightly", 1, "nightly"),
        ("a:{x}:{y}", 1, "a:1:2"),
        ("{{{x}}}", "{y}", "{{y}}"),
        ("order:{x.id}", {"id": 42}, "order:42"),
        ("order:{x.id}", Wired(), "order:7"),
        ("shop:{x[shop]}", {"shop": "a b"}, "shop:a b"),
        ("{x[0]}-{x[1].id}", (5, {"id": 6}), "5-6"),
        ("{x[3]}", {3: "three"}, "three"),
        ("{x:04d}", 7, "0007"),
        ("{x:0{y}d}", 7, "07"),
        ("{x:%Y-%m}/{x.day}", NOON, "2030-01/2"),
        ("{x!r}", "a", "'a'"),
        ("{x}", ID, str(ID)),
        ("{x}", Colour.RED, "red"),
        ("{x}", None, "None"),
        ("{x}", (1, 2), "[1,2]"),
        ("{x}", {"b": 1, "a": 2}, '{"a":2,"b":1}'),
        (lambda x: x, 42, "42"),
        (lambda x: x, ID, str(ID)),
        (lambda x: x, Colour.RED, "red"),
        (lambda y, x: f"{x}-{y}", 1, "1-2"),
        (lambda a, b: f"{a}-{b}", 1, "1-2"),
        (lambda a=None, b=None: f"{a}-{b}", 1, "1-2"),
        (lambda *args: "-".join(map(str, args)), 1, "1-2"),
        (lambda **kwargs: kwargs["y"], 1, "2"),
        (lambda: "fixed", 1, "fixed"),
    ],
)
def test_names_before_and_after_the_broker(key, value, name):
    assert namer(key)(value) == namer(key)(sent(value, "json")) == name


def test_a_key_function_reads_arguments_that_arrive_as_kwargs():
    name = namer(lambda x, shop=None: f"{shop}:{x}", lambda x, **kwargs: None)
    assert (name(1, shop="a", other=0), name(1)) == ("a:1", "None:1")
    assert namer(lambda shop: shop, lambda **kwargs: None)(shop="a", other=0) == "a"


scalars = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary()),
    *(st.uuids(), st.decimals(), st.dates(), st.times(), st.just(Colour.RED)),
    st.datetimes(timezones=st.none() | st.just(timezone(timedelta(hours=2)))),
)
json_values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.text() | st.integers() | st.none(), inner, max_size=3),
    ),
    max_leaves=8,
)
pickled_values = st.one_of(
    json_values, st.sets(st.text() | st.integers()), st.timedeltas(), st.builds(Point, json_values)
)


@pytest.mark.parametrize("key", [None, ["x"], "k:{x}"], ids=str)
@given(value=json_values)
def test_a_key_survives_json(key, value):
    assert namer(key)(sent(value, "json")) == namer(key)(value)


@pytest.mark.parametrize("key", [None, "k:{x}"], ids=str)
@given(value=pickled_values)
def test_a_key_survives_pickle(key, value):
    assert namer(key)(sent(value, "pickle")) == namer(key)(value)


@given(st.lists(st.tuples(*[st.text("1',:") | st.integers(0, 11)] * 2), unique=True))
def test_different_calls_have_different_keys(calls):
    assert len({namer(None)(*call) for call in calls}) == len(calls)


def test_state_that_a_repr_hides_still_counts():
    assert namer(None)(Point(1, hidden=1)) != namer(None)(Point(1, hidden=2))


def test_a_key_is_the_same_in_a_process_with_other_hashes():
    code = (
        "from celery_redislock.values.keys import Parameters, compile_key\n"
        "print(compile_key(None, Parameters('shop.task', lambda x: 0))({'x': set('abcdefgh')}))"
    )
    env = {**os.environ, "PYTHONHASHSEED": "12345"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() == namer(None)(set("abcdefgh"))


@pytest.mark.parametrize("key", [None, ["x"], "k:{x}"], ids=str)
@pytest.mark.parametrize(
    "value", [Opaque(), [{"deep": Opaque()}], len, (n for n in ()), Point(Opaque())], ids=type
)
def test_a_value_with_no_stable_form_is_refused(key, value):
    with pytest.raises(LockConfigError, match=r'shop\.task: the argument "x".*stable form.*key='):
        namer(key)(value)


def test_a_default_repr_is_refused_even_if_str_is_fine():
    assert namer("{x}")(Named()) == "named"
    with pytest.raises(LockConfigError, match="address in memory"):
        namer("{x!r}")(Named())


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("a:{xx}", r'uses "xx", but the parameters are \(x, y\)\. Did you mean "x"'),
        (["z"], 'uses "z"'),
        ("a:{}", "Name one of the parameters"),
        ("a:{0}", "Name one of the parameters"),
        ("a:{x", "not a valid template"),
        ("", "empty"),
        (5, "Give a template"),
        ([1], "Give a template"),
        (lambda a, b, c: a, r"takes \(a, b, c\), but is called with \(x, y\)"),
    ],
)
def test_a_bad_key_is_refused_before_any_call(key, message):
    with pytest.raises(LockConfigError, match=rf"shop\.task: .*{message}"):
        namer(key)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("{x.id}", {}, 'cannot fill "x.id"'),
        ("{x:d}", "text", 'cannot fill "x"'),
        ("{x}", "", "empty"),
        (lambda x: x, None, "not a NoneType"),
        (lambda x: x, (1, 2), "not a tuple"),
        (lambda x: x, True, "not a bool"),
    ],
)
def test_a_call_that_gives_no_name_is_refused(key, value, message):
    with pytest.raises(LockConfigError, match=rf"shop\.task: .*{message}"):
        namer(key)(value)


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"x": 1})])
def test_arguments_that_do_not_fit_are_a_type_error(args, kwargs):
    with pytest.raises(TypeError, match=r"shop\.task"):
        namer(None)(*args, **kwargs)


def test_only_names_past_one_kib_are_hashed():
    assert clean_name("é" * 512) == "é" * 512
    first, second = (clean_name("é" * 512 + end) for end in "ab")
    assert first != second
    assert len(first.encode()) <= 1024


def test_stripes_spread_the_keys():
    assert {striped(f"k{n}", 4) for n in range(100)} == {f"stripe:{n}/4" for n in range(4)}


class Order(BaseModel):
    id: int = Field(alias="orderId")
    region: str = "eu"
    placed: datetime = NOON
    tags: set[str] = set()


class Traced(BaseModel):
    id: int
    trace: UUID = Field(default_factory=uuid4)


def takes_order(order: Order | None): ...


def takes_traced(order: Traced): ...


@pytest.mark.parametrize(
    "key", [None, ["order"], "{order.id}:{order.region}:{order.placed:%Y}", lambda order: order.id]
)
def test_a_model_and_every_dict_that_spells_it_are_one_key(key):
    name, order = namer(key, takes_order), Order(orderId=1, tags={"a", "b"})
    spellings = [
        order,
        order.model_dump(mode="json", by_alias=True),
        {"orderId": 1, "tags": ["a", "b"]},
        {"orderId": "1", "tags": ["b", "a"]},
    ]
    assert len(set(map(name, spellings))) == 1
    assert name(order) != name(Order(orderId=2, tags={"a", "b"}))


def test_a_default_factory_neither_unsettles_a_key_nor_merges_two():
    name, model = namer(None, takes_traced), Traced(id=1)
    assert name({"id": 1}) == name({"id": 1})
    assert name(model) == name(model.model_dump(mode="json")) != name(Traced(id=1))


def test_a_dict_that_is_no_valid_model_is_left_for_the_task_to_refuse():
    name = namer(None, takes_order)
    assert len({name({"a": 1}), name({"a": 2}), name(None)}) == 3
