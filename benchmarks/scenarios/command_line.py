"""`celery -A app locks ...` from start to exit. No peer has such a command."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import psutil

from benchmarks.floor import record, send_copies
from benchmarks.harness import FLOOR, OURS, PATIENCE, Bench, require
from benchmarks.rows import Row, figures
from benchmarks.tasks import APP, Tasks, open_tasks
from celery_redislock import Locks
from testbed import Process, wait_until

#: Whether a command's output is right.
Check = Callable[[str], bool]


class Outcome(NamedTuple):
    seconds: float
    peak_bytes: int


def command_line(bench: Bench) -> Iterator[Row]:
    many = bench.size(100_000, quick=300)
    with open_tasks(bench) as tasks:
        locks = Locks.for_app(tasks.app)
        with locks.lock("warm-up"):
            pass
        first = locks.lock(_name(0), lease=3600, renew=False)
        taking = record(first.acquire, [bench.redis.port])

        def fill(held: int, wanted: int) -> None:
            send_copies(taking, _name(0), map(_name, range(held, wanted)))

        def measure(command: str, held: int, check: Check, rounds: int = 1) -> tuple[Row, Row]:
            sides = {
                OURS: partial(_run, tasks, command, check),
                FLOOR: partial(_run, tasks, "--help", lambda output: "list" in output),
            }
            results = bench.take_turns(sides, rounds)
            name = f"`locks {command}`, {held:,} held"
            return (
                Row(name, "s", figures(results, lambda each: each.seconds)),
                Row(f"{name}: peak memory", "B", figures(results, lambda each: each.peak_bytes)),
            )

        yield measure("list", 1, partial(_lists, 1), rounds=3)[0]
        fill(1, many)
        yield measure("list", many, partial(_lists, many), rounds=3)[0]
        yield measure(f"show {_name(0)}", many, lambda output: str(first.token) in output)[0]
        yield from measure("list --json", many, lambda output: len(json.loads(output)) == many)
        fill(many, 10 * many)
        yield from measure("list", 10 * many, partial(_lists, 10 * many))
        first.release()


def _name(number: int) -> str:
    return f"order:{number:07}"


def _lists(count: int, output: str) -> bool:
    shown = output.count("order:")
    return shown == count or (shown > 0 and f"{count - shown:,} more" in output)


def _run(tasks: Tasks, command: str, check: Check) -> Outcome:
    argv = [sys.executable, "-m", "celery", "-A", APP, "locks", *command.split()]
    started, peak = time.monotonic(), 0
    with Process(argv, env=tasks.environment()) as process:

        def has_exited() -> bool:
            nonlocal peak
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            return not process.running

        wait_until(has_exited, PATIENCE, f"{process} to exit")
        seconds = time.monotonic() - started
        require(process.wait() == 0 and check(process.log), f"it printed: {process.log[:2000]}")
    return Outcome(seconds, peak)
