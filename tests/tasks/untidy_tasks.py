"""Tasks that leave something for their worker slot to clean up."""

import os
from contextlib import ExitStack

from celery.signals import worker_process_init

from celery_redislock import Locks, SingletonTask
from tests.support import Journal, make_app

app = make_app()
journal = Journal()
for_the_life_of_the_process = ExitStack()


def cut_short(label):
    """As if an exception had landed before the block's `__exit__`."""
    Locks.for_app(app).lock(label).__enter__()
    Locks.for_app(app).lock(f"{label}-kept").acquire()


plain = app.task(cut_short, name="plain")
singleton = app.task(cut_short, name="singleton", base=SingletonTask)


class Refusing(SingletonTask):
    def before_start(self, *_):
        raise PermissionError


@app.task(name="refused", base=Refusing, key="{label}")
def refused(label):
    pass


@worker_process_init.connect
def hold_from_the_start(**_):
    if journal.env.items() <= os.environ.items():  # The test process imports this module too.
        for_the_life_of_the_process.enter_context(Locks.for_app(app).lock("from-the-start"))
