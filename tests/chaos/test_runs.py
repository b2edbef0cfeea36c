"""Short runs of `make chaos`: on the package, and on copies of it with a safeguard taken out."""

import re
import shutil
import subprocess
import sys

import pytest

from testbed.resource import PROJECT_ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

NO_RENEWAL = "do return 1 end\n"
# Whoever releases the lock passes for its holder.
NO_OWNER_CHECK = """
local present = redis.pcall('GET', KEYS[1])
if type(present) == 'string' then ARGV[1] = present:sub(1, #ARGV[1]) end
"""


def chaos(arguments, tmp_path, monkeypatch, cwd=PROJECT_ROOT):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.chaos", *arguments.split()]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    print(done.stdout, done.stderr)
    return done


def sabotaged(tmp_path, lua, *scripts):
    """A copy of the project in which these scripts begin with `lua`."""
    copy = tmp_path / "project"
    for package in ("celery_redislock", "testbed", "tests"):
        shutil.copytree(PROJECT_ROOT / package, copy / package)
    for script in scripts:
        path = copy / "celery_redislock" / "storage" / "lua" / f"{script}.lua"
        path.write_text(lua + path.read_text())
    return copy


def test_a_short_run_breaks_no_promise(tmp_path, monkeypatch):
    done = chaos("--calls 600 --rate 40 --faults 16 --long 0.03", tmp_path, monkeypatch)

    assert done.returncode == 0
    assert "600 calls:" in done.stdout
    assert "16 faults:" in done.stdout
    assert int(re.search(r"(\d+) bodies:", done.stdout)[1]) > 200


def test_a_lock_without_renewal_is_caught(tmp_path, monkeypatch):
    copy = sabotaged(tmp_path, NO_RENEWAL, "renew")
    arguments = "--tasks queue-late --calls 16 --long 1 --faults 0"

    done = chaos(arguments, tmp_path, monkeypatch, copy)

    assert done.returncode == 1
    assert "never_two_at_once: VIOLATED" in done.stdout


def test_a_lock_without_the_owner_check_is_caught(tmp_path, monkeypatch):
    copy = sabotaged(tmp_path, NO_OWNER_CHECK, "release", "end")
    arguments = "--tasks queue-late --calls 24 --rate 2 --long 1 --faults 8 --kinds pause_worker"

    # Harm needs a late release to meet a successor that is not paused. Most runs have that.
    for seed in range(1, 6):
        if (done := chaos(f"{arguments} --seed {seed}", tmp_path, monkeypatch, copy)).returncode:
            break

    assert done.returncode == 1
    # The successor's lock is taken from it. It may be interrupted before a third call starts.
    assert re.search("(never_two_at_once|live_holders_keep_their_locks): VIOLATED", done.stdout)
