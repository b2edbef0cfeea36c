"""What the scenarios share: sizes, turns, pinning, processes and checks."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Barrier
from typing import Any, TypeVar

import psutil

from testbed import FaultyProxy, RedisServer

T = TypeVar("T")

OURS, FLOOR = "ours", "floor"
#: Seconds after which a turn has hung.
PATIENCE = 300
LINK_DELAY = 0.001


class WorkNotDone(Exception):
    """A side did not do what it was timed for, so its figure means nothing."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise WorkNotDone(failure)


@dataclass(frozen=True)
class Bench:
    """What a scenario is given."""

    redis: RedisServer
    quick: bool

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def take_turns(self, sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
        """Each side runs once a round, and each round starts with the next side."""
        names = list(sides)
        results: dict[str, list[T]] = {name: [] for name in names}
        for index in range(self.size(rounds, quick=1)):
            first = index % len(names)
            for name in names[first:] + names[:first]:
                try:
                    results[name].append(sides[name]())
                except WorkNotDone as failure:
                    raise WorkNotDone(f"{name}: {failure}") from None
        return results

    @contextmanager
    def slow_link(self) -> Iterator[FaultyProxy]:
        with FaultyProxy(self.redis.port) as proxy:
            proxy.delay = LINK_DELAY
            yield proxy


@contextmanager
def one_core() -> Iterator[None]:
    """Pins this process and all that it started, so that a figure is the work of both ends."""
    cores = os.sched_getaffinity(0)
    _set_affinity({max(cores)})
    try:
        yield
    finally:
        _set_affinity(cores)


def _set_affinity(cores: set[int]) -> None:
    this = psutil.Process()
    for process in [this, *this.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores)


def in_processes(count: int, job: Callable[..., T], *args: Any) -> list[T]:
    """Runs `job(barrier, *args)` in fresh processes. Waiting on the barrier starts them as one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.scenarios"])
    barrier = context.Barrier(count, timeout=PATIENCE)
    processes, receivers = [], []
    try:
        for _ in range(count):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_answer, args=(sender, job, barrier, args))
            process.start()
            sender.close()
            processes.append(process)
            receivers.append(receiver)
        results: list[T] = []
        while receivers:
            ready = wait(receivers, PATIENCE)
            require(ready, f"{job.__name__} did not end within {PATIENCE} s")
            results.append(receivers.pop(receivers.index(ready[0])).recv())  # type: ignore[arg-type]
        return results
    except EOFError:
        raise WorkNotDone(f"{job.__name__} failed in a subprocess: see above") from None
    finally:
        for process in processes:
            process.kill()
            process.join()


def _answer(
    sender: Connection, job: Callable[..., object], barrier: Barrier, args: Sequence[Any]
) -> None:
    sender.send(job(barrier, *args))


def payload(size: int) -> str:
    return os.urandom(size // 2).hex()
