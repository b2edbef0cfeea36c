"""The figures in speed.md and speed.svg, and what they were measured on."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.chart import chart
from benchmarks.rows import Row
from benchmarks.table import table
from testbed import RedisServer

PAGE, CHART = "speed.md", "speed.svg"
BEGIN, END = "<!-- benchmarks:begin -->", "<!-- benchmarks:end -->"
PACKAGES = (
    *("celery-redislock", "celery", "kombu", "redis", "hiredis", "gevent", "eventlet"),
    *("python-redis-lock", "celery-once", "celery-singleton", "pottery", "dogpile.cache"),
)


def machine() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    with RedisServer() as server:
        info = server.client.info("server")
    redis = f"Valkey {info['valkey_version']}" if "valkey_version" in info else None
    return (
        f"{named[1] if named else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, {redis or 'Redis ' + info['redis_version']}"
    )


def set_up(hardware: str) -> str:
    return f"{hardware}.\n{', '.join(f'{name} {version(name)}' for name in PACKAGES)}."


def around_figures(directory: Path) -> tuple[str, str]:
    """The page's text before and after the figures. Raises `ValueError` without the markers."""
    before, rest = (directory / PAGE).read_text("utf-8").split(BEGIN)
    _, after = rest.split(END)
    return before + BEGIN, END + after


def write_docs(directory: Path, rows: Sequence[Row], hardware: str) -> None:
    before, after = around_figures(directory)
    picture = f"![The ratios of the table below]({CHART})"
    parts = [before, set_up(hardware), picture, table(rows), after]
    (directory / PAGE).write_text("\n\n".join(parts), "utf-8")
    (directory / CHART).write_text(chart(rows, hardware), "utf-8")
