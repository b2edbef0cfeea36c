"""`delay()`, with no worker running."""

from collections.abc import Iterator
from typing import Any

from benchmarks.calls import Side, call_cost, peak_memory
from benchmarks.harness import OURS, Bench, payload, require
from benchmarks.peers import PLUGINS
from benchmarks.rows import Row, Target
from benchmarks.tasks import Tasks, open_tasks

NEW, DUPLICATE = Target(ratio=1), Target(ratio=2, round_trips=1)


def delay(bench: Bench) -> Iterator[Row]:
    with open_tasks(bench) as tasks:
        new, duplicate = _sides(bench, tasks, payload(100))
        yield call_cost(bench, "New `delay()`, 100 B", new, NEW)
        yield call_cost(bench, "Duplicate `delay()`, 100 B", duplicate, DUPLICATE)

        for label, size in bench.size({"1 MB": 10**6, "10 MB": 10**7}, {"10 kB": 10**4}).items():
            new, duplicate = _sides(bench, tasks, payload(size))
            yield call_cost(bench, f"New `delay()`, {label}", new)
            yield call_cost(bench, f"Duplicate `delay()`, {label}", duplicate)
        yield peak_memory(bench, f"New `delay()`, {label}: peak memory", new)

    with bench.slow_link() as link:
        url = bench.redis.url_for(port=link.port)
        with open_tasks(bench, url, url) as tasks:
            new, duplicate = _sides(bench, tasks, payload(100))
            yield call_cost(bench, "New `delay()`, 1 ms link", new, ports=[link.port])
            yield call_cost(bench, "Duplicate `delay()`, 1 ms link", duplicate, ports=[link.port])


def _sides(bench: Bench, tasks: Tasks, data: str) -> tuple[dict[str, Side], dict[str, Side]]:
    client = bench.redis.client

    def require_messages(expected: int) -> None:
        found = client.llen("celery")
        require(found == expected, f"the broker has {found} messages, not {expected}")

    def new(task: Any) -> Side:
        return Side(
            lambda number: task.delay("key", number, data=data), require_messages, client.flushall
        )

    def duplicate(task: Any) -> Side:
        def queue_the_first() -> None:
            client.flushall()
            task.delay("key", 0, data=data)

        return Side(
            lambda number: task.delay("key", 0, data=data),
            lambda calls: require_messages(1),
            queue_the_first,
        )

    compared = {side: tasks.by_arguments[side] for side in (OURS, *PLUGINS)}
    return (
        {side: new(task) for side, task in compared.items()},
        {side: duplicate(task) for side, task in compared.items()},
    )
