import json
import pickle
from collections import OrderedDict
from datetime import date, datetime, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from celery_redislock import LockConfigError
from celery_redislock.cache.codec import JSON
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


def typed(value):
    if isinstance(value, dict):
        return type(value), [(typed(key), typed(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), set(map(typed, value))
    if isinstance(value, list | tuple):
        return type(value), list(map(typed, value))
    return type(value), value


@given(values)
@example({"__type__": "decimal", "__value__": "1"})
@example({1: "a", "1": "b"})
@example(["\ud800", 2**80, '{"__type__":'])
@example("\ud800")
def test_values_keep_their_types(value):
    assert typed(JSON.loads(JSON.dumps(value))) == typed(value)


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
        ({"a": [1, "é"]}, '{"a":[1,"é"]}'.encode()),
        ("<p>", b"'<p>"),
        (b"\xff", b"b\xff"),
        ((1,), b' {"__type__":"tuple","__value__":[1]}'),
        (date(2020, 1, 2), b' {"__type__":"date","__value__":"2020-01-02"}'),
    ],
)
def test_the_format_is_version_1(app, redis_client, value, stored):
    Database(value).cached(app, stale_ttl=60, jitter=0)(1)
    assert redis_client.get(ENTRY) == b"1 json 60000 600000\n" + stored


@pytest.mark.parametrize("options", [{}, {"stale_ttl": 60}])
@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"2 json 0 600000\n1",
        b"1 json 0 600000\n",
        b"1 json 0 600000\n[1",
        b"1 json 0 600000\n1 2",
        b"1 json x y\n1",
        b'1 json 0 600000\n {"__type__":"decimal","__value__":"x"}',
        b"1 pickle 0 600000\n" + pickle.dumps("pickled"),
        None,
    ],
)
def test_an_unreadable_entry_is_a_miss(app, redis_client, data, options):
    if data is None:
        redis_client.lpush(ENTRY, "another type")
    else:
        redis_client.set(ENTRY, data, ex=600)
    database = Database()
    row = database.cached(app, **options)
    assert (row(1), row(1), database.loads) == ("old", "old", [1])


@pytest.mark.parametrize(
    ("value", "message"),
    [(object(), "cannot be cached as json"), ("x" * (16 * 2**20 + 1), "at most 16 MiB")],
    ids=["object", "large"],
)
def test_a_value_that_cannot_be_stored_is_an_error(app, redis_client, value, message):
    row = Database(value).cached(app)
    with pytest.raises(LockConfigError, match=f"row: .*{message}"):
        row(1)
    with pytest.raises(LockConfigError, match=message):
        row.put(value, 1)
    assert redis_client.keys("redislock:cache:*") == []


@pytest.mark.parametrize(
    ("serializer", "value"), [(" Pickle", range(3)), (pickle, range(3)), (json, [1])]
)
def test_another_serializer(app, serializer, value):
    database = Database(value)
    row = database.cached(app, serializer=serializer)
    assert (row(1), row(1), database.loads) == (value, value, [1])
