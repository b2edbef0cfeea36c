"""Runs the demo on a throwaway Redis, prints what happened, and checks it."""

import os
import sys
import time
from contextlib import ExitStack

from examples.periodic_refresh.history import LEASE, PERIOD, REBUILD, REFRESH, Event, select
from examples.periodic_refresh.report import RebuildCalls, claims, timeline
from testbed import Beat, Process, RedisServer, Worker, wait_until

APP = "examples.periodic_refresh.tasks"
TICKS_PER_BEAT = 5
LONG_RUN = 3 * LEASE


def play(stack: ExitStack) -> tuple[list[Event], RebuildCalls]:
    def start(process: Process, name: str) -> Process:
        process.env["NODE_NAME"] = name
        return stack.enter_context(process)

    def wait_for(kind: str, count: int = 1, **fields: object) -> None:
        wait_until(
            lambda: len(select(history.read(), kind, **fields)) >= count,
            message=lambda: "\n".join([f"{kind} {fields}", *(p.log for p in workers + beats)]),
        )

    def all_settled() -> list[Event] | None:
        events = history.read()
        settled = {event.task_id for event in select(events, "finished", "skipped")}
        unsettled = [e for e in select(events, "sent", "started") if e.task_id not in settled]
        return None if unsettled else events

    print("Starting Redis, two workers and two beats.", flush=True)
    url = stack.enter_context(RedisServer()).url
    # Celery would prefer a broker or backend that the caller's own environment names.
    for variable in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable]
    os.environ["REDIS_URL"] = url
    from examples.periodic_refresh.tasks import history, rebuild_index

    workers = [start(Worker(APP, wait=False), f"worker-{n}") for n in (1, 2)]
    for worker in workers:
        worker.wait_ready()
    beats = [start(Beat(APP), f"beat-{n}") for n in (1, 2)]

    long = rebuild_index.delay(LONG_RUN).id
    wait_for("started", task_id=long)
    print(f"Watching them for {TICKS_PER_BEAT} periods of {PERIOD} s.", flush=True)
    time.sleep(1.25 * LEASE)  # A lock that nobody renewed would have expired by now.
    calls = RebuildCalls(
        long=long,
        repeated=rebuild_index.delay(LONG_RUN).id,
        skipping=rebuild_index.apply_async([0.3], lock={"on_locked": "skip"}).id,
        retrying=rebuild_index.apply_async([0.3], lock={"on_locked": "retry"}).id,
    )

    wait_for("sent", TICKS_PER_BEAT, node="beat-2")
    for beat in beats:
        beat.kill()
    return wait_until(all_settled, message="every call to run or be skipped"), calls


def main() -> int:
    with ExitStack() as stack:
        events, calls = play(stack)
    headings = {
        REFRESH: f"once_per={PERIOD}, and each beat sends it every {PERIOD} s",
        REBUILD: f"lease={LEASE}, and three duplicates meet a run of {LONG_RUN} s",
    }
    for task, heading in headings.items():
        print(f"\n{task}: {heading}", *timeline(events, task, calls), sep="\n")
    print("\nChecked against what was recorded:")
    verdicts = list(claims(events, calls))
    for holds, claim in verdicts:
        print(f"  {'ok' if holds else 'FAILED':<6}  {claim}")
    return 0 if all(holds for holds, _ in verdicts) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("\nInterrupted. Redis, the workers and the beats are stopped.")
        sys.exit(130)
