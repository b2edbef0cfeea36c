"""A forked process shares nothing with its parent, also when no fork hook runs, as under uWSGI."""

import subprocess
import sys

import pytest

FORKS = """
import ctypes, os, sys, threading
from celery_redislock import Locks

# A thread that waits for the GIL during a fork without hooks would hang the child's interpreter.
threading.Thread.start = lambda thread: None

fork = os.fork if sys.argv[2] == "python" else ctypes.PyDLL(None).fork
locks = Locks(sys.argv[1])
store = locks.keeper.store
locks.lock("used before the fork", renew=False).acquire()

def connection():
    return store.links[0].command(b"", (b"CLIENT", b"ID"))

def in_child(function):
    if (pid := fork()) == 0:
        print(function(), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)

parents = connection()
in_child(lambda: connection() == parents)
in_child(lambda: locks.lock("used before the fork").held)
for _ in range(2):
    in_child(lambda: locks.lock("a").acquire(blocking=False))
with locks.lock("around the fork", renew=False) as lock:
    in_child(lambda: lock.__exit__(None, None, None))
    print(len(store.inspect(store.keys(lock.name)).holders))
"""


@pytest.mark.parametrize("fork", ["python", "c"])
def test_children_have_their_own_connections_holds_and_owners(redis_url, fork):
    command = [sys.executable, "-c", FORKS, redis_url, fork]
    printed = subprocess.check_output(command, text=True, timeout=60)
    assert printed.split() == ["False", "False", "True", "False", "None", "1"]
