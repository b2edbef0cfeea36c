import json
import pickle
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from datetime import date, datetime, timezone
from decimal import Decimal
from enum import Enum
from http import HTTPStatus
from unittest.mock import Mock
from uuid import UUID

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from hypothesis import example, given
from hypothesis import strategies as st
from kombu.utils import json as kombu_json

from celery_redislock import LockConfigError
from celery_redislock.cache import packing
from celery_redislock.cache.packing import dumps_and_copy, loads
from tests.cache.support import ENTRY, Database, wait_until_local

scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.uuids()
    | st.decimals(allow_nan=False)
    | st.dates()
    | st.times()
    | st.timedeltas()
    | st.datetimes(timezones=st.sampled_from([None, timezone.utc]))
    | st.sampled_from(["__type__", "__value__"])
)
values = st.recursive(
    scalars | st.sets(scalars, max_size=3) | st.frozensets(scalars, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(scalars, inner),
    max_leaves=8,
)
plain_scalars = st.sampled_from([None, True, 1, 2**63, -1.5, float("inf"), "é", b"\xff"])
plain_values = st.recursive(
    plain_scalars,
    lambda inner: st.lists(inner) | st.dictionaries(plain_scalars, inner),
    max_leaves=4,
)
plain_rows = st.lists(st.dictionaries(plain_scalars, plain_values, max_size=2), max_size=3)
circular = []
circular += [circular, circular]


def typed(value):
    if isinstance(value, dict):
        return type(value), [(typed(key), typed(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), set(map(typed, value))
    if isinstance(value, list | tuple):
        return type(value), list(map(typed, value))
    return type(value), value


def containers(value):
    if isinstance(value, dict | list | tuple | set):
        yield from [] if isinstance(value, tuple) else [id(value)]
        for member in value.values() if isinstance(value, dict) else value:
            yield from containers(member)


def round_trip(value):
    """What a hit returns, once it is clear that a miss returns the same and shares nothing."""
    data, copy = dumps_and_copy(value)
    assert typed(copy) == typed(loads(data))
    own = list(containers(copy))
    assert len(own) == len(set(own) - set(containers(value)))
    return loads(data)


@given(values | plain_values | plain_rows)
@example([{"id": 1}] * 2)
@example([{"tags": []}] * 2)
@example([{"tags": ["a"]}, {}])
@example([{Decimal(1): 1}, {1.5: b""}, {"a": 2**64}])
@example([{"a": date(2020, 1, 2), "b": "\ud800"}, {None: 1, True: 2, b"": 3}])
@example({"__type__": "decimal", "__value__": "1"})
@example({1: "a", "1": "b"})
@example(["\ud800", 2**80, '{"__type__":'])
@example("\ud800")
@example([{(1,): 1}, {"\ud800": -(2**63) - 1}])
@example([{frozenset(): 1}])
def test_values_keep_their_types(value):
    assert typed(round_trip(value)) == typed(value)


class Colour(str, Enum):
    RED = "red"


@dataclass
class Money:
    amount: Decimal


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({Colour.RED: [Colour.RED, HTTPStatus.OK]}, {"red": ["red", 200]}),
        (namedtuple("Row", "id")(1), (1,)),
        (defaultdict(list, a=[]), {"a": []}),
        ([OrderedDict(a=1)], [{"a": 1}]),
        ([{"a": Colour.RED}, {Colour.RED: 1}], [{"a": "red"}, {"red": 1}]),
    ],
)
def test_a_subclass_comes_back_as_its_base(value, expected):
    assert typed(round_trip(value)) == typed(expected)


def test_an_offset_is_kept():
    noon = datetime.fromisoformat("2020-01-02T12:00+05:30")
    assert round_trip([noon])[0].isoformat() == noon.isoformat()


def test_a_type_that_kombu_knows_is_kept(monkeypatch):
    for table in ("_encoders", "_decoders"):
        monkeypatch.setattr(kombu_json, table, getattr(kombu_json, table).copy())
    kombu_json.register_type(Money, "money", lambda money: money.amount, Money)
    assert round_trip([Money(Decimal("1.5"))]) == [Money(Decimal("1.5"))]


def test_a_time_limit_that_lands_in_decoding_is_not_swallowed(app, monkeypatch):
    row = Database((1,)).cached(app)
    row(1)
    monkeypatch.setitem(packing._BUILDERS, 1, Mock(side_effect=[SoftTimeLimitExceeded, (1,)]))
    with pytest.raises(SoftTimeLimitExceeded):
        row(1)


@pytest.mark.parametrize("options", [{}, {"stale_ttl": 60}, {"local_ttl": 60}])
def test_a_miss_returns_what_a_hit_does(app, options):
    plain = {"at": datetime(2020, 1, 2), "id": UUID(int=7), "price": Decimal("1.50"), 3: (1, 2)}
    database = Database(OrderedDict(plain))
    row = database.cached(app, **options)
    assert [typed(row(1)) for _ in range(3)] == [typed(plain)] * 3
    assert database.loads == [1]


@pytest.mark.parametrize(
    "value", [[1], {"a": [{"b": 1}]}, {"a": ([1],)}, [{1}], [[1]] * 5000, [{1}] * 5000]
)
def test_changing_a_value_changes_nobody_elses(app, tiers, value):
    def wreck(item):
        for member in list(item.values() if isinstance(item, dict) else item):
            if not isinstance(member, int):
                wreck(member)
        if not isinstance(item, tuple):
            item.clear()

    expected = typed(value)
    row = Database(value).cached(app, local_ttl=600)
    for _ in range(3):
        wreck(row(1))
    wait_until_local(row, tiers)
    wreck(row(1))
    assert typed(row(1)) == expected


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"a": [1, "é"]}, b"\x81\xa1a\x92\x01\xa2" + "é".encode()),
        (b"\xff", b"\xc4\x01\xff"),
        ((1,), b"\xd5\x01\x91\x01"),
        (date(2020, 1, 2), b"\xc7\x0b\x08\xaa2020-01-02"),
    ],
)
def test_the_format_is_version_1(app, redis_client, value, stored):
    Database(value).cached(app, stale_ttl=60, jitter=0)(1)
    assert redis_client.get(ENTRY) == b"1 default 60000 600000\n" + stored


@pytest.mark.parametrize("options", [{}, {"stale_ttl": 60}])
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"2 default 0 600000\n\x01",
        b"1 default 0 600000\n",
        b"1 default 0 600000\n\x92\x01",
        b"1 default 0 600000\n\x01\x02",
        b"1 default x y\n\x01",
        b"1 default 0 600000\n\xd5\x0b\xa1x",
        b"1 default 0 600000\n\xd4\x63\x01",
        b"1 pickle 0 600000\n" + pickle.dumps("pickled"),
        None,
    ],
)
def test_an_unreadable_entry_is_a_miss(app, redis_client, data, options, caplog):
    if data is None:
        redis_client.lpush(ENTRY, "another type")
    else:
        redis_client.set(ENTRY, data, ex=600)
    database = Database()
    row = database.cached(app, **options)
    assert (row(1), row(1), database.loads) == ("old", "old", [1])
    assert "loads its cached values for itself" not in caplog.text


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "cannot be cached"),
        ([Money(1)], "cannot be cached.*Money"),
        (circular, "cannot be cached"),
        ("x" * (16 * 2**20 + 1), "at most 16 MiB"),
    ],
    ids=["object", "dataclass", "circular", "large"],
)
def test_a_value_that_cannot_be_stored_is_an_error(app, redis_client, value, message):
    row = Database(value).cached(app)
    with pytest.raises(LockConfigError, match=f"row: .*{message}"):
        row(1)
    with pytest.raises(LockConfigError, match=message):
        row.put(value, 1)
    assert redis_client.keys("redislock:cache:*") == []


@pytest.mark.parametrize(
    ("serializer", "value"), [(" Pickle", range(3)), (pickle, range(3)), (json, [1]), ("json", [1])]
)
def test_another_serializer(app, serializer, value):
    database = Database(value)
    row = database.cached(app, serializer=serializer)
    assert (row(1), row(1), database.loads) == (value, value, [1])
