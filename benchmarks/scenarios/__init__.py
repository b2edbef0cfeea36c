"""The scenarios, in the order of the table. Each gets an empty Redis and yields rows."""

from collections.abc import Callable, Iterator

from benchmarks.harness import Bench
from benchmarks.rows import Row
from benchmarks.scenarios import (
    caching,
    command_line,
    contention,
    holding,
    publishing,
    queueing,
    throughput,
    uncontended,
)

SCENARIOS: dict[str, Callable[[Bench], Iterator[Row]]] = {
    "locks": uncontended.locks,
    "cluster": uncontended.cluster,
    "quorum": uncontended.quorum,
    "contention": contention.contention,
    "holding": holding.holding,
    "direct": uncontended.direct_calls,
    "delay": publishing.delay,
    "prefork": throughput.prefork,
    "pools": throughput.pools,
    "distant": throughput.distant_locks,
    "backlog": queueing.backlog,
    "hand-off": queueing.hand_off,
    "cache": caching.cache,
    "stampede": caching.stampede,
    "cli": command_line.command_line,
}
