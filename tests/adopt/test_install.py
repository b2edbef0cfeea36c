"""A wheel and a git URL each install into a clean environment, and run the main job there."""

import shutil
import subprocess
import sys

import pytest

from testbed import Process, RedisServer
from testbed.resource import PROJECT_ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

TASKS = """
import os
from celery import Celery
from celery_redislock import cached, singleton_task

app = Celery(broker=os.environ["REDIS_URL"], backend=os.environ["REDIS_URL"])

@cached(ttl=60)
def price():
    return 450

@singleton_task(key="prices", once_per=3600)
def refresh():
    return price()
"""
CALLER = """
import sys
import celery_redislock
from tasks import refresh

assert celery_redislock.__file__.startswith(sys.prefix)
assert refresh.delay().get(timeout=120) == 450
assert celery_redislock.was_skipped(refresh.delay().get(timeout=60))
"""


def run(*command, cwd, env=None, status=0):
    with Process(list(map(str, command)), cwd=cwd, env={"PYTHONPATH": "", **(env or {})}) as step:
        assert step.wait(timeout=600) == status, step.log
        return step.log


@pytest.fixture
def source(tmp_path):
    """A copy of what git has or would add, so that a file that it ignores is missed here too."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.check_output(command, cwd=PROJECT_ROOT, text=True)
    for name in listed.split("\0"):
        if (PROJECT_ROOT / name).is_file():
            (copy := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT_ROOT / name, copy)
    return tmp_path / "source"


def wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # By way of the source archive.
    (built,) = source.glob("dist/*.whl")
    return built


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "commit", "-q", "--no-gpg-sign", "-m", "Copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_installs_and_runs(package, source, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "tasks.py").write_text(TASKS)
    run(sys.executable, "-m", "venv", "venv", cwd=project)
    python, celery = project / "venv/bin/python", [project / "venv/bin/celery", "-A", "tasks"]
    run(python, "-m", "pip", "install", "--no-compile", package(source), cwd=project)
    shutil.rmtree(source)

    with RedisServer() as redis:
        env = {"REDIS_URL": redis.url, "PYTHONPATH": ""}
        with Process([*map(str, celery), "worker", "--concurrency=1"], cwd=project, env=env):
            run(python, "-c", CALLER, cwd=project, env=env)
        assert "Next due: 2" in run(*celery, "locks", "show", "prices", cwd=project, env=env)
        run(*celery, "locks", "check", cwd=project, env=env)

    assert list(project.glob("venv/lib/*/site-packages/celery_redislock/py.typed"))
    uses_of_extras = {
        "metrics": "import celery_redislock.metrics",
        "testing": "from celery_redislock import Locks; Locks('memory://').lock('a').acquire()",
    }
    for extra, use in uses_of_extras.items():
        assert f"celery-redislock[{extra}]" in run(python, "-c", use, cwd=project, status=1)
