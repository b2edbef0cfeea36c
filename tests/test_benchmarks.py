"""Keeps the benchmarks working. Their figures are not judged here."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from testbed.resource import PROJECT_ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def benchmarks(*args):
    command = [sys.executable, "-m", "benchmarks", "--quick", *args]
    return subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True)


def test_every_scenario_runs_and_its_rows_replace_the_figures_in_the_docs(tmp_path):
    page = tmp_path / "speed.md"
    shutil.copy(PROJECT_ROOT / "docs" / "speed.md", page)
    before, _, after = re.split("<!-- benchmarks:.* -->", page.read_text("utf-8"))

    run = benchmarks("--write-docs", str(tmp_path))

    assert run.returncode == 0, run.stderr
    table = run.stdout.split("\n\n")[0]
    for part in ("`with lock:`", "Cluster", "quorum", "eventlet", "stampede", "`locks list`"):
        assert part in table
    written = re.split("<!-- benchmarks:.* -->", page.read_text("utf-8"))
    assert (written[0], written[2]) == (before, after)
    assert table in written[1]
    labels = [element.text for element in ElementTree.parse(tmp_path / "speed.svg").iter()]
    assert "with lock:" in labels


def test_the_soak_runs_every_call_and_nothing_grows():
    run = benchmarks("soak")

    assert re.search(r"^\| 400 ", run.stdout, re.MULTILINE), run.stderr
    assert "Flat over" in run.stdout, run.stdout + run.stderr


def test_quick_figures_never_reach_the_projects_docs():
    run = benchmarks("--write-docs")

    assert run.returncode == 2
    assert "only a whole run" in run.stderr
