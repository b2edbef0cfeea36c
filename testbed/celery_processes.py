"""Celery workers and beats as subprocesses. `app` is what `celery -A` takes."""

import itertools
import signal
import sys
from collections.abc import Sequence
from typing import Any

from testbed.process import Process

_worker_numbers = itertools.count(1)


def _celery(app: str, subcommand: str) -> list[str]:
    return [sys.executable, "-m", "celery", "-A", app, subcommand, "--loglevel=INFO"]


class Worker(Process):
    """A worker whose node name is `name@testbed`. Other options are those of `Process`.

    `children` are a prefork pool's processes. Leaving the `with` block kills it.
    """

    def __init__(
        self,
        app: str,
        *,
        pool: str = "prefork",
        concurrency: int = 2,
        name: str | None = None,
        args: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.name = name or f"worker{next(_worker_numbers)}"
        self.hostname = f"{self.name}@testbed"
        command = [*_celery(app, "worker"), "--pool", pool, f"--concurrency={concurrency}"]
        command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        super().__init__([*command, f"--hostname={self.hostname}", *args], **options)

    def _prepare(self) -> None:
        self.env.setdefault("C_FORCE_ROOT", "1")  # Or root could not try the pickle serializer.

    def _is_ready(self) -> bool:
        return f"{self.hostname} ready." in self._log_since_start

    def warm_shutdown(self) -> None:
        """Ask it to finish its running tasks and exit. `wait()` waits for that."""
        self.send_signal(signal.SIGTERM)


class Beat(Process):
    """A beat with a schedule file of its own. Other options are those of `Process`."""

    def __init__(self, app: str, *, args: Sequence[str] = (), **options: Any) -> None:
        super().__init__([*_celery(app, "beat"), *args], **options)

    def _prepare(self) -> None:
        self.command.append(f"--schedule={self.directory / 'schedule'}")

    def _is_ready(self) -> bool:
        return "beat: Starting..." in self._log_since_start
