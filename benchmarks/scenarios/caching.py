"""`@cached` beside dogpile.cache, each with its default serializer."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from decimal import Decimal
from functools import partial
from multiprocessing.synchronize import Barrier
from threading import Event
from typing import Any

import redis
from celery import Celery
from dogpile.cache import make_region

from benchmarks.calls import Side, call_cost, peak_memory
from benchmarks.harness import FLOOR, OURS, Bench, in_processes, require
from benchmarks.rows import Row, Target
from celery_redislock import cached

DOGPILE = "dogpile.cache"
TTL = 3600
#: About the bytes of one record as JSON.
RECORD_SIZE = 100
PROCESSES = 4
LOAD_SECONDS = 0.05

Loader = Callable[[int], Any]


def cache(bench: Bench) -> Iterator[Row]:
    def sides(
        kind: Callable[[Bench, Callable[[Loader], Loader], Any], Side],
        size: int = RECORD_SIZE,
        url: str = bench.redis.url,
        make: Callable[[int], Any] = _value,
        **options: Any,
    ) -> dict[str, Side]:
        bench.redis.client.flushall()
        value = make(size)
        return {
            side: kind(bench, _decorator(side, url, **options), value) for side in (OURS, DOGPILE)
        }

    one_trip = Target(ratio=2, round_trips=1)
    yield call_cost(bench, "Cache hit, 100 B", sides(_hit), one_trip)
    yield call_cost(bench, "Cache hit, 100 B, `stale_ttl`", sides(_hit, stale_ttl=TTL), one_trip)
    local = sides(_hit, local_ttl=TTL)
    yield call_cost(bench, "Local hit, 100 B, against a Redis hit", local, Target(ratio=10))
    yield call_cost(bench, "Cache miss, 100 B", sides(_miss))

    large, huge = bench.size((10**6, 10**7), quick=(10**3, 10**4))
    label = bench.size("1 MB", quick="1 kB")
    yield call_cost(bench, f"Cache hit, {label}", sides(_hit, large))
    yield call_cost(bench, f"Cache hit, {label}, pickle", sides(_hit, large, serializer="pickle"))
    local = sides(_hit, large, local_ttl=TTL)
    yield call_cost(bench, f"Local hit, {label}, against a Redis hit", local)
    yield call_cost(bench, f"Cache miss, {label}", sides(_miss, large))
    yield call_cost(
        bench, f"Cache miss, {label}, dates and decimals", sides(_miss, large, make=_dated_value)
    )
    label, hits = bench.size("10 MB", quick="10 kB"), sides(_hit, huge)
    yield call_cost(bench, f"Cache hit, {label}", hits)
    yield peak_memory(bench, f"Cache hit, {label}: peak memory", hits)
    del hits, local  # Or every collection would walk their values.

    with bench.slow_link() as link:
        url = bench.redis.url_for(port=link.port)
        yield call_cost(bench, "Cache hit, 1 ms link", sides(_hit, url=url), ports=[link.port])
        yield call_cost(bench, "Cache miss, 1 ms link", sides(_miss, url=url), ports=[link.port])


def stampede(bench: Bench) -> Iterator[Row]:
    threads = bench.size(50, quick=2)

    def turn(side: str) -> float:
        bench.redis.client.flushall()
        spans = in_processes(PROCESSES, _read_as_a_crowd, side, bench.redis.url, threads)
        loads = int(bench.redis.client.get("loads"))
        require(loads == 1, f"the value was loaded {loads} times")
        return max(end for _, end in spans) - min(start for start, _ in spans)

    samples = bench.take_turns({side: partial(turn, side) for side in (OURS, DOGPILE)}, rounds=3)
    name = f"Cold stampede: until {PROCESSES * threads} readers have it"
    yield Row(name, "s", samples | {FLOOR: [LOAD_SECONDS]})


def _decorator(side: str, url: str, **our_options: Any) -> Callable[[Loader], Loader]:
    if side == OURS:
        return cached(key="product:{number}", ttl=TTL, app=Celery(broker=url), **our_options)
    arguments = {"url": url, "redis_expiration_time": 2 * TTL}
    locking = {"distributed_lock": True, "thread_local_lock": False}
    region = make_region().configure("dogpile.cache.redis", TTL, arguments | locking)
    return region.cache_on_arguments()


def _value(size: int) -> Any:
    """One row of a database, or a list of them."""
    records = [
        {"id": n, "name": f"Product {n:07}", "price": n + 0.5, "stocked": True, "sku": f"{n:020}"}
        for n in range(100_000, 100_000 + size // RECORD_SIZE)
    ]
    return records if size > RECORD_SIZE else records[0]


def _dated_value(size: int) -> Any:
    """Rows with types that MessagePack lacks."""
    return [
        row | {"price": Decimal(row["price"]), "added": datetime(2020, 1, 2)}
        for row in _value(size)
    ]


def _hit(bench: Bench, decorate: Callable[[Loader], Loader], value: Any) -> Side:
    loads: list[int] = []

    @decorate
    def product(number: int) -> Any:
        loads.append(number)
        return value

    product(7)
    require(product(7) == value, "a hit returned another value")
    return Side(
        lambda number: product(7), lambda calls: require(loads == [7], "a hit called the loader")
    )


def _miss(bench: Bench, decorate: Callable[[Loader], Loader], value: Any) -> Side:
    client = bench.redis.client

    @decorate
    def product(number: int) -> Any:
        return value

    def check(calls: int) -> None:
        entries = client.keys("*product*")
        require(len(entries) == calls, f"{calls} misses left {len(entries)} entries")
        require(client.strlen(entries[0]) > RECORD_SIZE / 2, "a miss stored no value")

    return Side(product, check, client.flushall)


def _read_as_a_crowd(barrier: Barrier, side: str, url: str, threads: int) -> tuple[float, float]:
    """When this process's readers set off, and when the last of them had the value."""
    client, value, go = redis.Redis.from_url(url), _value(RECORD_SIZE), Event()

    @_decorator(side, url)
    def product(number: int) -> Any:
        if number:
            client.incr("loads")
            time.sleep(LOAD_SECONDS)
        return value

    def read() -> float:
        go.wait()
        require(product(7) == value, "a reader got another value")
        return time.monotonic()

    product(0)
    client.ping()
    with ThreadPoolExecutor(threads) as pool:
        readers = [pool.submit(read) for _ in range(threads)]
        try:
            barrier.wait()
            started = time.monotonic()
        finally:
            go.set()
        return started, max(reader.result() for reader in readers)
