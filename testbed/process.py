"""A subprocess that cannot outlive its owner."""

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from typing_extensions import Self

from testbed.resource import PROJECT_ROOT, Resource
from testbed.waiting import wait_until

START_TIMEOUT = 240

# Leaves a guard in the new process group, then becomes the command. The guard's read returns
# when the owner's end of the pipe closes, however the owner died, and it kills the group.
GUARDED_EXEC = """
exec 3<&0 </dev/null
( (trap '' HUP INT QUIT TERM; read -r _ <&3; kill -s KILL 0) & )
exec "$@" 3<&-
"""


class Process(Resource):
    """Runs `command` in a process group of its own, with its output in `log`.

    `env` adds to the owner's environment. With `wait=False` the `with` block is entered before
    the process is ready, so that several can start together: call `wait_ready()` on each.
    """

    def __init__(
        self,
        command: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: Path = PROJECT_ROOT,
        wait: bool = True,
    ) -> None:
        self.command = list(command)
        self.env = dict(env or {})
        self._cwd = cwd
        self._wait = wait
        self._popen: subprocess.Popen[bytes] | None = None
        self._final_log: str | None = None

    def _open(self) -> None:
        self.directory = self._make_directory()
        self._log_path = self.directory / "output.log"
        self._log_path.touch()
        self._cleanup.callback(self._close)
        self._prepare()
        self.start(wait=self._wait)

    def _prepare(self) -> None:
        """Reserve ports, write files and complete the command, once `directory` exists."""

    def _is_ready(self) -> bool:
        return True

    def _close(self) -> None:
        self.kill()
        self._final_log = self.log

    def start(self, *, wait: bool = True) -> None:
        """Start again after `kill()` or an exit."""
        if self.running:
            raise RuntimeError(f"{self} is already running")
        self.kill()
        self._log_start = len(self.log)
        # Celery prefers CELERY_BROKER_URL and its like to the throwaway servers in an app's config.
        inherited = {
            key: value for key, value in os.environ.items() if not key.startswith("CELERY_")
        }
        with self._log_path.open("ab") as log:
            self._popen = subprocess.Popen(
                ["sh", "-c", GUARDED_EXEC, "testbed", *self.command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._cwd,
                env={**inherited, "PYTHONUNBUFFERED": "1", **self.env},
                start_new_session=True,
            )
        if wait:
            self.wait_ready()

    def wait_ready(self) -> Self:
        self._wait_while_running(self._is_ready, START_TIMEOUT, "be ready")
        return self

    def wait_for_log(self, text: str, timeout: float = 30) -> None:
        self._wait_while_running(lambda: text in self.log, timeout, f"log {text!r}")

    def _wait_while_running(self, done: Callable[[], bool], timeout: float, goal: str) -> None:
        def check() -> bool:
            exited = not self.running
            if done():
                return True
            if exited:
                raise RuntimeError(f"{self} exited before it could {goal}:\n{self.log}")
            return False

        wait_until(check, timeout, lambda: f"{self} to {goal}:\n{self.log}")

    @property
    def log(self) -> str:
        """All output, over all starts. Still readable after the `with` block."""
        if self._final_log is not None:
            return self._final_log
        return self._log_path.read_text(errors="replace")

    @property
    def _log_since_start(self) -> str:
        return self.log[self._log_start :]

    @property
    def _started(self) -> "subprocess.Popen[bytes]":
        if self._popen is None:
            raise RuntimeError(f"{self} has not been started: use it in a `with` block")
        return self._popen

    @property
    def pid(self) -> int:
        return self._started.pid

    @property
    def running(self) -> bool:
        return self._popen is not None and self._popen.poll() is None

    @property
    def children(self) -> list[int]:
        """The pids of its descendants."""
        if not self.running:
            return []
        return [child.pid for child in psutil.Process(self.pid).children(recursive=True)]

    def send_signal(self, signum: int) -> None:
        """Signal the main process only."""
        self._started.send_signal(signum)

    def wait(self, timeout: float = 30) -> int:
        """Wait for the main process to exit, and return its exit status."""
        wait_until(lambda: not self.running, timeout, lambda: f"{self} to exit:\n{self.log}")
        return self._started.returncode

    def freeze(self) -> None:
        """Stop it and its descendants with SIGSTOP. Its connections stay open."""
        self._signal_tree(signal.SIGSTOP)
        main = psutil.Process(self.pid)
        wait_until(lambda: main.status() == psutil.STATUS_STOPPED, message=f"{self} to freeze")

    def thaw(self) -> None:
        self._signal_tree(signal.SIGCONT)

    def _signal_tree(self, signum: int) -> None:
        # Not the whole group: a frozen guard would guard nothing.
        self.send_signal(signum)
        for pid in self.children:
            with suppress(ProcessLookupError):
                os.kill(pid, signum)

    def kill(self) -> None:
        """SIGKILL the whole process group."""
        if self._popen is None or self._popen.stdin is None or self._popen.stdin.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._popen.stdin.close()
        self._popen.wait()

    def __str__(self) -> str:
        return f"`{shlex.join(self.command)}`"
