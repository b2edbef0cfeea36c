import threading

from celery_redislock import cached
from testbed import wait_until

ENTRY = "redislock:cache:{row:1}"
LOCK = "redislock:{cached:row:1}"
#: A load uploads so large a value before it stores it.
LARGE = "x" * 2**19


class Database:
    """A loader that counts. It reads `value` first, and then waits while it is paused."""

    def __init__(self, value="old"):
        self.value = value
        self.loads = []
        self.running = threading.Event()
        self.running.set()

    def cached(self, app, **options):
        def row(row_id):
            value = self.value
            self.loads.append(row_id)
            assert self.running.wait(60)
            if isinstance(value, BaseException):
                raise value
            return value

        return cached(**{"key": "row:{row_id}", "ttl": 600, "app": app} | options)(row)

    def start_load(self, threads, call, *args):
        """A future for a call that has read the value, and is paused until `resume()`."""
        self.running.clear()
        before = len(self.loads)
        future = threads.submit(call, *args)
        wait_until(lambda: len(self.loads) > before)
        return future

    def resume(self):
        self.running.set()


def make_stale(client, key=ENTRY):
    """As if the entry's ttl had just passed."""
    client.pexpire(key, int(client.get(key).split()[2]) - 1)
    client.delete(f"{key}:state")


def wait_until_local(row, tiers, row_id=1):
    def is_local():
        tiers.clear()
        row(row_id)
        return tiers == ["local"]

    wait_until(is_local)
