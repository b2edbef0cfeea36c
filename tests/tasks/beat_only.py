"""A beat's app that imports neither the tasks nor this library."""

from celery.signals import after_task_publish

from tests.support import Journal, make_app

app = make_app()


@after_task_publish.connect
def record_tick(**_):
    Journal().record("tick")
