"""Cached functions for workers. As a program, it is a crowd of readers."""

import sys
from concurrent.futures import ThreadPoolExecutor

from celery_redislock import cached
from tests.support import Journal, make_app

LEASE = 6

app = make_app()
journal = Journal()


@cached(key="row:{label}", ttl=600, stale_ttl=600, min_age=300, lease=LEASE)
def row(label):
    journal.record("load", label=label)
    journal.wait_at_gate(label)
    if journal.is_open(f"fail {label}"):
        raise ValueError("the database is down")
    return "loaded"


@app.task
def read(label):
    return row(label)


def reader(label):
    journal.record("reading", label=label)
    journal.record("read", label=label, value=row(label))


if __name__ == "__main__":
    label, count = sys.argv[1], int(sys.argv[2])
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(reader, [label] * count))
