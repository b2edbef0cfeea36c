"""One task body, guarded in each of the ways that are compared."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import celery_once.backends.redis
import celery_singleton.backends
from celery import Celery

from benchmarks.bare_task import bare_task
from benchmarks.harness import OURS, Bench
from benchmarks.journal import Journal
from benchmarks.peers import CELERY_ONCE, CELERY_SINGLETON, REDIS_LOCK, lock_makers
from celery_redislock import SingletonTask
from celery_redislock.values.options import OnLocked
from testbed import Worker

APP = "benchmarks.worker"
PLAIN, BARE = "plain task", "bare scripts"
RETRY_RECIPE = "self.retry(countdown=1)"
ONCE_PER = "once_per"
#: "auto" is the default, which goes by OURS.
POLICIES = [policy for policy in get_args(OnLocked) if policy != "auto"]


class Tasks:
    """Each task takes `(key, number, seconds=0, data="")`, and notes its run in the journal.

    Those in `by_arguments` have each library's default key. Those in `by_key` lock `key` alone.
    """

    def __init__(self, broker_url: str, locks_url: str, journal: Journal) -> None:
        self.journal = journal
        self.broker_url, self.locks_url = broker_url, locks_url
        self.app = Celery("bench", broker=broker_url)
        self.app.conf.update(
            redislock_url=locks_url,
            singleton_backend_url=locks_url,
            ONCE={"backend": "celery_once.backends.Redis", "settings": {"url": locks_url}},
        )
        # Both plugins keep the first Redis that they were given in a global.
        celery_once.backends.redis.redis = celery_singleton.backends._backend = None
        new_lock = lock_makers(locks_url)[REDIS_LOCK]

        def body(key: str, number: int, seconds: float = 0, data: str = "") -> None:
            journal.work(number, seconds)

        def blocking(key: str, number: int, seconds: float = 0, data: str = "") -> None:
            with new_lock(key):
                journal.work(number, seconds)

        def retrying(task: Any, key: str, number: int, seconds: float = 0) -> None:
            lock = new_lock(key)
            if not lock.acquire(blocking=False):
                raise task.retry(countdown=1)
            try:
                journal.work(number, seconds)
            finally:
                lock.release()

        bare_body, bare_base = bare_task(locks_url, body)
        self.by_arguments = {
            PLAIN: self.declare(body),
            BARE: self.declare(bare_body, base=bare_base, bind=True),
            OURS: self.declare(body, base=SingletonTask),
            CELERY_ONCE: self.declare(body, base=celery_once.QueueOnce, once={"graceful": True}),
            CELERY_SINGLETON: self.declare(body, base=celery_singleton.Singleton),
            ONCE_PER: self.declare(body, base=SingletonTask, once_per=3600),
        } | {name: self.declare(body, base=SingletonTask, on_locked=name) for name in POLICIES}
        self.by_key = {
            OURS: self.declare(body, base=SingletonTask, key="{key}", on_locked="queue"),
            REDIS_LOCK: self.declare(blocking),
            RETRY_RECIPE: self.declare(retrying, bind=True, max_retries=None),
        }

    def declare(self, body: Callable[..., object], **options: Any) -> Any:
        name = f"bench.task{len(self.app._tasks)}"
        return self.app.task(body, name=name, shared=False, lazy=False, **options)

    def environment(self, locks_url: str | None = None) -> dict[str, str]:
        """What `APP` needs to declare the same tasks in another process."""
        return {
            "BENCH_BROKER_URL": self.broker_url,
            "BENCH_LOCKS_URL": locks_url or self.locks_url,
            "BENCH_JOURNAL": str(self.journal.path),
        }

    def worker(
        self,
        pool: str = "prefork",
        args: Sequence[str] = (),
        locks_url: str | None = None,
        without_us: bool = False,
    ) -> Worker:
        env = self.environment(locks_url) | ({"BENCH_WITHOUT_US": "1"} if without_us else {})
        return Worker(APP, pool=pool, concurrency=4, args=args, env=env)

    def close(self) -> None:
        self.app.close()


@contextmanager
def open_tasks(bench: Bench, broker_url: str = "", locks_url: str = "") -> Iterator[Tasks]:
    url = bench.redis.url
    with TemporaryDirectory(prefix="bench-") as directory:
        journal = Journal(Path(directory, "journal"))
        with closing(Tasks(broker_url or url, locks_url or url, journal)) as tasks:
            yield tasks
