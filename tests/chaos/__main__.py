"""python -m tests.chaos"""

import argparse
import json
import logging
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.checks import violations
from tests.chaos.history import History
from tests.chaos.plan import FAULTS, KINDS, plan_calls, plan_faults
from tests.chaos.report import report
from tests.chaos.run import run


def _arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.chaos",
        description="Make calls under random faults, and check the history against the promises.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=int, default=1, help="fixes the calls and faults, not their timing")
    add("--calls", type=int, default=10_000, help="how many calls to make")
    add("--faults", type=int, default=120, help="how many faults to spread over them")
    add("--rate", type=int, default=60, help="calls per second")
    add("--long", type=float, default=0.015, help="the share of bodies that last 0.5 to 2 leases")
    add("--tasks", nargs="+", choices=KINDS, default=list(KINDS), metavar="TASK", help="to call")
    add("--kinds", nargs="+", choices=FAULTS, default=FAULTS, metavar="KIND", help="of fault")
    add("--keep", action="store_true", help="keep the history and logs of a run that passes too")
    add("--check", type=Path, metavar="EVENTS", help="only check a kept events.jsonl")
    given = parser.parse_args()
    if min(given.calls, given.rate) < 1 or given.faults < 0:
        parser.error("--calls and --rate must be 1 or more, and --faults 0 or more")
    return given


def _judge(history):
    found = violations(history)
    print(report(history, found))
    return bool(found)


def main():
    given = _arguments()
    if given.check:
        return _judge(History(map(json.loads, given.check.read_text().splitlines())))
    duration = given.calls / given.rate
    calls = plan_calls(given.seed, given.calls, duration, given.tasks, given.long)
    faults = plan_faults(given.seed, given.faults, duration, given.kinds)
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    logging.basicConfig(filename=directory / "caller.log")
    print(f"Seed {given.seed}: calls and faults for {duration:.0f} s, then the checks.", flush=True)
    keep = True
    try:
        failed = _judge(run(calls, faults, directory))
        keep = failed or given.keep
    finally:
        if keep:
            print(f"\nThe history and the logs are in {directory}")
        else:
            shutil.rmtree(directory)
    return failed


if __name__ == "__main__":
    sys.exit(main())
