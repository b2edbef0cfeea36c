"""`python -m benchmarks`"""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks import docs
from benchmarks.harness import Bench, WorkNotDone, require
from benchmarks.rows import Row
from benchmarks.scenarios import SCENARIOS
from benchmarks.soak import soak
from benchmarks.table import table
from testbed import RedisServer
from testbed.resource import PROJECT_ROOT

DOCS = PROJECT_ROOT / "docs"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Prints our speed beside the peers' and the floor."
    )
    parser.add_argument(
        "names",
        nargs="*",
        type=str.lower,
        metavar="SCENARIO",
        help=f"any of {', '.join(SCENARIOS)} (default: all); or soak, which runs alone",
    )
    parser.add_argument("--quick", action="store_true", help="tiny counts, to see that it works")
    parser.add_argument(
        "--write-docs",
        nargs="?",
        const=DOCS,
        type=Path,
        metavar="DIRECTORY",
        help=f"rewrite the figures in {docs.PAGE} and {docs.CHART} (default: in docs/)",
    )
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("pinning to one core needs Linux")
    if unknown := set(options.names) - {*SCENARIOS, "soak"}:
        parser.error(f"no scenario {min(unknown)!r}: choose from {', '.join(SCENARIOS)}, or soak")
    if "soak" in options.names and (len(options.names) > 1 or options.write_docs):
        parser.error("soak runs alone, and writes no docs")
    if options.write_docs:
        if options.write_docs.resolve() == DOCS and (options.quick or options.names):
            parser.error("the project's docs take only a whole run, without --quick")
        try:
            docs.around_figures(options.write_docs)
        except (OSError, ValueError):
            page = options.write_docs / docs.PAGE
            parser.error(f"{page} must exist, with one {docs.BEGIN} and one {docs.END}")
    return options


def measure(names: list[str], quick: bool, docs_directory: Path | None) -> None:
    """A scenario that fails costs only its own rows, but then no docs are written."""
    rows: list[Row] = []
    failed = []
    began = time.monotonic()
    for name in names:
        print(f"{name} ... ", end="", file=sys.stderr, flush=True)
        started = time.monotonic()
        try:
            with RedisServer() as redis:
                rows += SCENARIOS[name](Bench(redis, quick))
        except Exception:
            traceback.print_exc()
            failed.append(name)
        print(f"{time.monotonic() - started:.0f} s", file=sys.stderr)
    hardware = docs.machine()
    print(table(rows), docs.set_up(hardware), sep="\n\n")
    print(f"The run took {time.monotonic() - began:.0f} s.")
    if quick:
        print("With --quick, the figures mean nothing.")
    require(not failed, f"these scenarios did not finish: {', '.join(failed)}")
    if docs_directory:
        docs.write_docs(docs_directory, rows, hardware)


def main() -> None:
    options = parse_arguments()
    # Celery prefers CELERY_BROKER_URL and its like to the throwaway servers in an app's config.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    try:
        if "soak" in options.names:
            with RedisServer() as redis:
                soak(Bench(redis, options.quick))
        else:
            measure(options.names or list(SCENARIOS), options.quick, options.write_docs)
    except WorkNotDone as failure:
        sys.exit(f"Failed: {failure}")


if __name__ == "__main__":
    main()
