"""Taking and releasing a free lock, through each interface and on each kind of Redis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count

import pottery
import redis

from benchmarks.calls import Side, call_cost
from benchmarks.harness import OURS, Bench, payload, require
from benchmarks.peers import LEASE, REDIS_LOCK, REDIS_PY, NewLock, lock_makers
from benchmarks.rows import Row, Target
from benchmarks.tasks import open_tasks
from celery_redislock import Locks, SingletonTask
from testbed import Cluster, RedisServer

Body = Callable[[], object]
#: Given a body, returns a call that runs it under a lock with "bench" in its name.
Guard = Callable[[Body], Callable[[int], object]]

_FILL = "for i = 1, ARGV[1] do redis.call('SET', 'other:' .. i, i, 'EX', 3600) end"


def locks(bench: Bench) -> Iterator[Row]:
    makers = lock_makers(bench.redis.url)
    row = _cost(bench, "`with lock:`", _each(_with, makers), Target(ratio=2))
    yield row
    yield replace(
        row, name="`with lock:`, against renewal", against=[REDIS_LOCK], target=Target(ratio=4)
    )

    with closing(Locks(bench.redis.url)) as ours:

        def decorated(body: Body) -> Callable[[int], object]:
            return ours.locked("bench:{number}")(lambda number: body())

        yield _cost(bench, "`@locked`", _each(_with_new_names, makers) | {OURS: decorated})

        semaphore = _with(lambda name: ours.lock(name, limit=5))
        name = "Semaphore, `limit=5`, against a mutex"
        yield _cost(bench, name, _each(_with, makers) | {OURS: semaphore})

    with bench.slow_link() as link:
        distant = _each(_with, lock_makers(bench.redis.url_for(port=link.port)))
        yield _cost(bench, "`with lock:`, 1 ms link", distant, ports=[link.port])

    for keys in bench.size((100_000, 1_000_000), quick=(100, 1000)):
        bench.redis.client.eval(_FILL, 0, keys)
        yield _cost(bench, f"`with lock:`, among {keys:,} keys", _each(_with_new_names, makers))


def direct_calls(bench: Bench) -> Iterator[Row]:
    """celery-once and celery-singleton do not lock a direct call, so they are no peers here."""
    data = payload(100)
    with open_tasks(bench) as tasks:

        def in_task(new_lock: NewLock | None) -> Guard:
            def guard(body: Body) -> Callable[[int], object]:
                def ours(number: int, data: str) -> None:
                    body()

                def theirs(number: int, data: str) -> None:
                    with new_lock(f"bench:{number}"):  # type: ignore[misc]
                        body()

                if new_lock is None:
                    task = tasks.declare(ours, base=SingletonTask, key="bench:{number}")
                else:
                    task = tasks.declare(theirs)
                return lambda number: task(number, data)

            return guard

        guards = _each(in_task, lock_makers(bench.redis.url)) | {OURS: in_task(None)}
        yield _cost(bench, "Direct call of a task", guards, Target(round_trips=2))


def cluster(bench: Bench) -> Iterator[Row]:
    with Cluster() as servers, closing(Locks(servers.url)) as ours:
        client = redis.RedisCluster.from_url(servers.nodes[0].url)
        makers: dict[str, NewLock] = {
            OURS: lambda name: ours.lock(name),
            REDIS_PY: lambda name: client.lock(name, timeout=LEASE),
        }
        with closing(client):
            guards = _each(_with_new_names, makers)
            yield _cost(bench, "`with lock:`, Cluster", guards, servers=servers.nodes)


def quorum(bench: Bench) -> Iterator[Row]:
    with ExitStack() as stack:
        servers = [stack.enter_context(RedisServer()) for _ in range(3)]
        ours = stack.enter_context(closing(Locks([server.url for server in servers])))
        masters = {redis.Redis.from_url(server.url) for server in servers}
        # As in pottery's documentation, one object serves every cycle.
        redlock = pottery.Redlock(key="bench", masters=masters, auto_release_time=LEASE)
        guards = {OURS: _with(lambda name: ours.lock(name)), "pottery": _with(lambda _: redlock)}
        yield _cost(bench, "`with lock:`, quorum of 3", guards, Target(ratio=2), servers=servers)


def _each(guard: Callable[[NewLock], Guard], makers: Mapping[str, NewLock]) -> dict[str, Guard]:
    return {side: guard(new_lock) for side, new_lock in makers.items()}


def _with(new_lock: NewLock) -> Guard:
    def guard(body: Body) -> Callable[[int], object]:
        def call(number: int) -> None:
            with new_lock("bench"):
                body()

        return call

    return guard


def _with_new_names(new_lock: NewLock) -> Guard:
    def guard(body: Body) -> Callable[[int], object]:
        numbers = count()

        def call(number: int) -> None:
            with new_lock(f"bench:{next(numbers)}"):
                body()

        return call

    return guard


def _cost(
    bench: Bench,
    name: str,
    guards: Mapping[str, Guard],
    target: Target | None = None,
    servers: Sequence[RedisServer] = (),
    ports: Sequence[int] = (),
) -> Row:
    servers = servers or [bench.redis]
    sides = {label: _side(label, guard, servers) for label, guard in guards.items()}
    return call_cost(bench, name, sides, target, ports or [server.port for server in servers])


def _side(label: str, guard: Guard, servers: Sequence[RedisServer]) -> Side:
    """Sees one call put its lock in Redis, and then every turn make enough writes."""

    def keys() -> set[bytes]:
        return {key for server in servers for key in server.client.keys("*bench*")}

    def writes() -> int:
        infos = [server.client.info("persistence") for server in servers]
        return sum(info["rdb_changes_since_last_save"] for info in infos)

    before, inside = keys(), set[bytes]()
    guard(lambda: inside.update(keys()))(0)
    require(inside - before, f"{label}: no lock was in Redis during the body")

    earlier = 0

    def reset() -> None:
        nonlocal earlier
        earlier = writes()

    def check(calls: int) -> None:
        require(writes() - earlier >= 2 * calls, "not every cycle took and released a lock")

    return Side(guard(lambda: None), check, reset)
