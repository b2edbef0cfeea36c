"""What merely having the package installed costs others."""

import subprocess
import sys

import pytest

APP_WITH_OPTION = """
import click
from celery import Celery, signals

app = Celery(broker="memory://")
app.user_options["preload"].add(click.Option(["--locks-at"]))

@signals.user_preload_options.connect
def configure(options, **_):
    app.conf.redislock_url = options["locks_at"]
"""


def python(*arguments, cwd):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "use",
    [
        "from celery.bin.celery import celery; assert 'locks' in celery.commands; "
        "celery(['--help'], standalone_mode=False)",
        "import celery_redislock_plugins.fixtures",
    ],
    ids=["celery", "pytest"],
)
def test_neither_the_package_nor_redis_is_imported(use, tmp_path):
    loaded = python("-c", f"{use}; import sys; print(*sys.modules)", cwd=tmp_path).split()
    assert "celery_redislock_plugins" in loaded
    assert not {"celery_redislock", "redis"} & set(loaded)


def test_an_apps_preload_options_work(tmp_path, redis_url):
    (tmp_path / "preloading.py").write_text(APP_WITH_OPTION)
    command = ["-m", "celery", "-A", "preloading", "locks", "--locks-at", redis_url, "list"]
    assert python(*command, cwd=tmp_path) == "No lock is in use.\n"
