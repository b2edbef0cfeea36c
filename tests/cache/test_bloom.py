from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from celery_redislock import BloomFilter, LockConfigError, LockLost, cached
from tests.cache.support import Database

KEY = "redislock:bloom:{ids}"
some_ids = st.lists(st.integers() | st.text() | st.uuids(), max_size=5)


@pytest.fixture
def ids(app):
    return BloomFilter("ids", capacity=1000, app=app)


@given(built=some_ids, added=some_ids)
def test_it_never_denies_an_id_that_it_was_given(ids, built, added):
    ids.rebuild(built)
    ids.update(added)
    assert all(item in ids and str(item) in ids for item in built + added)


def test_other_spellings_of_an_id_pass(ids):
    uuid = UUID(int=2**127 + 10)
    ids.rebuild([7, "Ann", uuid])
    assert all(item in ids for item in ("007", " 7", "ANN", uuid.hex, str(uuid).upper()))
    assert -7 not in ids


def test_the_stored_bits_are_version_1(ids, redis_client):
    ids.rebuild([7])
    stored = redis_client.get(KEY)
    assert stored.split()[:4] == [b"1", b"1226", b"7", b"built"]
    assert [place for place, byte in enumerate(stored[64:]) if byte] == [
        175,
        290,
        406,
        622,
        752,
        968,
        982,
    ]


def test_it_denies_nothing_until_it_is_built_or_once_it_is_lost(ids, redis_client):
    ids.add(1)
    assert 2 in ids
    ids.rebuild([1])
    assert 2 not in ids
    assert redis_client.delete(KEY)
    assert 2 in ids
    ids.add(1)
    assert 2 in ids


def test_a_rebuild_is_one_step_and_keeps_what_is_added_meanwhile(ids):
    ids.rebuild([1])
    ids.add("before")

    def rows():
        yield 2
        assert (1 in ids, 2 in ids) == (True, False)
        ids.add("during")

    ids.rebuild(rows())
    assert [item in ids for item in (1, 2, "before", "during")] == [False, True, True, True]
    ids.rebuild([])
    assert "during" not in ids


def test_a_failed_rebuild_changes_nothing(ids):
    ids.rebuild([1])
    with pytest.raises(LockConfigError, match="not a tuple"):
        ids.rebuild([2, (3,)])
    assert (1 in ids, 2 in ids) == (True, False)


def test_a_rebuild_that_may_have_missed_an_id_is_refused(ids, redis_client):
    def rows():
        ids.add(5)
        redis_client.delete(KEY)
        yield 1

    with pytest.raises(LockLost, match="rebuild it again"):
        ids.rebuild(rows())
    assert 5 in ids


def test_processes_with_different_capacities_agree(app, ids):
    larger = BloomFilter("ids", capacity=50_000, error_rate="0.001", app=app)
    for builder, other in [(ids, larger), (larger, ids)]:
        builder.rebuild([1])
        other.add(UUID(int=2))
        for bloom in (builder, other):
            assert [item in bloom for item in (1, UUID(int=2), 3)] == [True, True, False]


def test_cached_does_not_load_an_id_that_the_filter_lacks(app, ids):
    database = Database()
    row = database.cached(app, bloom=ids)
    ids.rebuild([1])
    assert (row(1), row(2), database.loads) == ("old", None, [1])
    row.put("given", 2)
    row.refresh(3)
    assert (2 in ids, 3 in ids, row(2), row(4.0)) == (True, True, "given", "old")


def test_the_id_is_named_where_there_is_a_choice(app, ids):
    def row(shop, row_id):
        return row_id

    with pytest.raises(LockConfigError, match="bloom_id="):
        cached(ttl=9, bloom=ids, app=app)(row)
    ids.rebuild([1])
    row = cached(ttl=9, bloom=ids, bloom_id="row_id", app=app)(row)
    assert (row(2, 1), row(1, 2)) == (1, None)


def test_limits(ids, caplog):
    for capacity, error_rate in [(0, 0.01), (10, 0), (10, 1), (10**9, 0.01)]:
        with pytest.raises(LockConfigError, match=r"capacity|error_rate"):
            BloomFilter("ids", capacity, error_rate)
    with pytest.raises(LockConfigError, match="list of ids"):
        ids.update("12")
    ids.rebuild(range(1001))
    assert "Raise its capacity" in caplog.text


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_error_rate_holds_at_a_million_ids(app):
    ids = BloomFilter("ids", capacity=1_000_000, error_rate=0.01, app=app)
    ids.rebuild(range(1_000_000))
    assert all(item in ids for item in range(0, 1_000_000, 500))
    let_through = sum(item in ids for item in range(1_000_000, 1_050_000))
    print(f"{let_through} of 50,000")
    assert 350 < let_through <= 500
