"""A thread is one caller, whether or not `greenlet` is loaded."""

import subprocess
import sys

SCRIPT = """
import sys, threading
sys.modules["greenlet"] = None  # Celery would import it.
from celery_redislock.locks.callers import current_caller
from celery_redislock.process import has_ended
del sys.modules["greenlet"]

before = current_caller()
import greenlet
print(current_caller() is before, greenlet.greenlet(current_caller).switch() is before)

callers = []
thread = threading.Thread(target=lambda: callers.extend([current_caller(), greenlet.getcurrent()]))
thread.start()
thread.join()
print(has_ended(callers[0].runner()), has_ended(before.runner()))
"""


def test_a_thread_stays_itself_when_greenlet_is_imported_and_ends_when_it_does():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=60)
    assert printed.split() == ["True", "False", "True", "False"]
