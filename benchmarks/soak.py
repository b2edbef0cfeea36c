"""Many task runs, during which nothing may grow."""

import gc
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import psutil

from benchmarks.harness import OURS, Bench, require
from benchmarks.rows import Unit
from benchmarks.table import amount, markdown
from benchmarks.tasks import POLICIES, Tasks, open_tasks
from testbed import Worker, wait_until

RUNS = 200_000
SAMPLES = 20
#: Caches, pools and lazily started threads fill up during this many samples.
WARM_UP = 5
BATCH = 1000
HOT_KEYS = 5

_COUNT_KEYS = """
local keys, brief = redis.call('KEYS', '*'), 0
for _, key in ipairs(keys) do
  local ttl = redis.call('PTTL', key)
  if ttl ~= -1 and ttl <= 30000 then brief = brief + 1 end
end
return {brief, #keys}
"""


class Gauge(NamedTuple):
    unit: Unit
    #: Growth that is noise. Over the runs after the warm-up, 2 MB is about 15 bytes a run.
    slack: float


GAUGES = {
    "Caller memory": Gauge("B", 2e6),
    "Worker memory": Gauge("B", 4e6),
    "Redis memory": Gauge("B", 2e6),
    "Threads": Gauge("", 5),
    "Connections": Gauge("", 5),
    # Their number follows the rate of calls, which varies. A leak would add tens of thousands.
    "Keys that end within 30 s": Gauge("", 2000),
    "Other keys": Gauge("", 10),
}

Sample = Mapping[str, float]


def soak(bench: Bench) -> None:
    step = bench.size(RUNS // SAMPLES, quick=20)
    samples: list[Sample] = []
    with open_tasks(bench) as tasks, tasks.worker() as worker:
        for first in range(0, step * SAMPLES, step):
            numbers = range(first, first + step)
            for start in range(0, step, BATCH):
                _run_batch(tasks, numbers[start : start + BATCH])
            samples.append(_sample(bench, worker))
    lines = [["Runs", *GAUGES]] + [
        [f"{step * index:,}", *(amount(sample[name], gauge.unit) for name, gauge in GAUGES.items())]
        for index, sample in enumerate(samples, start=1)
    ]
    print(markdown(lines))
    grown = growing(samples)
    require(not grown, f"not flat: {', '.join(grown)}")
    print(f"Flat over {step * SAMPLES:,} runs.")


def growing(samples: Sequence[Sample]) -> list[str]:
    """The gauges whose last three samples all lie above the warm-up's peak and its slack."""
    return [
        name
        for name, gauge in GAUGES.items()
        if min(sample[name] for sample in samples[-3:])
        > max(sample[name] for sample in samples[:WARM_UP]) + gauge.slack
    ]


def _run_batch(tasks: Tasks, numbers: range) -> None:
    """Every policy on keys that never come back, and calls that queue on a few that do."""
    queued = tasks.by_key[OURS]
    mix = [*(tasks.by_arguments[name] for name in (OURS, *POLICIES)), queued, queued]
    for number, task in zip(numbers, cycle(mix)):
        task.delay(f"hot:{number // len(mix) % HOT_KEYS}" if task is queued else "new", number)
    tasks.journal.take_exactly(numbers)


def _sample(bench: Bench, worker: Worker) -> Sample:
    client = bench.redis.client
    wait_until(lambda: not client.exists("unacked"), message="the worker to go idle")
    gc.collect()
    brief, keys = client.eval(_COUNT_KEYS, 0)
    caller = psutil.Process()
    workers = [psutil.Process(pid) for pid in (worker.pid, *worker.children)]
    return {
        "Caller memory": caller.memory_info().rss,
        "Worker memory": sum(process.memory_info().rss for process in workers),
        "Redis memory": client.info("memory")["used_memory"],
        "Threads": sum(process.num_threads() for process in (caller, *workers)),
        "Connections": client.info("clients")["connected_clients"],
        "Keys that end within 30 s": brief,
        "Other keys": keys - brief,
    }
