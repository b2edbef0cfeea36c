"""An app whose `redislock_client` connects, as a cluster's client does when it is made."""

import redis

from celery_redislock import current_lock, singleton_task
from tests.support import make_app


def connect():
    client = redis.Redis.from_url(app.conf.locks_url)
    client.ping()
    return client


app = make_app(redislock_client=connect, redislock_backoff=0.1)


@singleton_task(app=app, name="token")
def token():
    return current_lock().token


@singleton_task(app=app, name="regardless", on_unavailable="run")
def regardless():
    return "ran"


@singleton_task(app=app, name="queued", key="a", on_locked="queue")
def queued():
    return "ran"
