"""Types reach a user's code, without this project's mypy settings."""

import shutil
import sys
from pathlib import Path

import pytest

from testbed import Process


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_mypy_accepts_right_use_and_rejects_wrong_use(tmp_path):
    usage = shutil.copy(Path(__file__).with_name("typed_usage.py"), tmp_path)
    with Process([sys.executable, "-m", "mypy", "--strict", usage], cwd=tmp_path) as mypy:
        assert mypy.wait(timeout=360) == 0, mypy.log
