"""Runs tasks side by side under gevent or eventlet, and prints how each ended.

python -m tests.timing.greenlets LIBRARY REDIS_URL
"""

import importlib
import json
import sys
import time


def main(library, url):
    green = importlib.import_module(library)
    if library == "gevent":
        importlib.import_module("gevent.monkey").patch_all()
    else:
        green.monkey_patch()

    from celery import Celery
    from redis import Redis

    from celery_redislock import SingletonTask, signals

    app = Celery(broker="memory://")
    app.conf.redislock_url = url
    client, endings, unwound = Redis.from_url(url), {}, []
    manners = {
        "sleeps": lambda: time.sleep(20),
        "yields": lambda: time.sleep(0),
        "works and waits": lambda: (sum(range(200_000)), time.sleep(0.001)),
    }

    @app.task(base=SingletonTask, key="{name}", lease=5)
    def loser(name, manner):
        client.delete(f"redislock:{{{name}}}")
        end = time.monotonic() + 20
        try:
            while time.monotonic() < end:
                manners[manner]()
            endings[f"{name}, uninterrupted"] = None
        finally:
            unwound.append(name)

    @signals.lock_lost.connect
    def slow_receiver(**_):
        while len(unwound) <= len(manners):
            time.sleep(0.01)

    @app.task(base=SingletonTask, key="{name}")
    def bystander(name):
        while len(endings) <= len(manners):
            sum(range(200_000))
            time.sleep(0.001)
        return "done"

    def call(task, name, *args):
        try:
            endings[name] = task(name, *args)
        except BaseException as error:
            endings[name] = type(error).__name__

    green.spawn(call, bystander, "bystander")
    for manner in manners:
        green.spawn(call, loser, manner, manner)
    call(loser, "main greenlet", "sleeps")
    while "bystander" not in endings:
        time.sleep(0.01)
    print(json.dumps(endings))


if __name__ == "__main__":
    main(*sys.argv[1:])
