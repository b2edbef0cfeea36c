"""The `redislock_*` settings, as people write them."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import redis
from celery import Celery

from celery_redislock import LockConfigError, LockHeld, current_lock, singleton_task, was_skipped


@pytest.fixture
def declare(redis_client):
    """A task that returns its lock's key and lease in seconds, as Redis has them."""

    def declare(app, **options):
        @singleton_task(app=app, name="job", key="k", **options)
        def job():
            [key] = redis_client.keys("*{k}")
            return key.decode(), -(-redis_client.pttl(key) // 10_000) * 10

        return job

    return declare


@pytest.mark.parametrize("where", ["broker", "backend"])
def test_a_redis_broker_or_backend_needs_no_setting(redis_url, declare, where):
    with Celery(**{"broker": "memory://", where: redis_url}) as app:
        assert declare(app)() == ("redislock:{k}", 30)


def test_the_prefix_goes_behind_the_brokers(redis_url, declare):
    with Celery(broker=redis_url) as app:
        app.conf.broker_transport_options = {"global_keyprefix": "shop/"}
        app.conf.redislock_prefix = "locks"
        assert declare(app)()[0] == "shop/locks:{k}"


def test_a_client_or_its_factory(new_app, redis_client, declare):
    for client in (redis_client, lambda: redis_client):
        assert declare(new_app(redislock_url=None, redislock_client=client))()[1] == 30


def test_a_call_is_published_when_the_client_cannot_be_made(new_app, declare):
    def connect():
        raise redis.ConnectionError("refused")

    app = new_app(redislock_client=connect)
    app.control.purge()  # The memory broker is the whole process's.
    assert not declare(app).delay().deduplicated
    assert app.control.purge() == 1


def test_no_redis_names_the_task_and_the_fix(new_app, declare):
    job = declare(new_app(redislock_url=""))
    for call in (job, job.delay, job.lock_status):
        with pytest.raises(LockConfigError, match=r"^job: no Redis is configured.*redislock_url"):
            call()


def test_app_wide_defaults_as_strings_yield_to_the_tasks_own(new_app, declare, redis_client):
    settings = {"redislock_lease": " 60 ", "redislock_on_locked": "Skip", "redislock_backoff": ""}
    inherits = declare(new_app(**settings))
    overrides = declare(new_app(**settings), lease="90", on_locked=" RAISE", renew="false")
    assert (inherits()[1], overrides()[1]) == (60, 90)
    assert overrides._declaration.options.renew is False
    redis_client.set("redislock:{k}", "other", px=60_000)
    assert was_skipped(inherits())
    with pytest.raises(LockHeld):
        overrides()


@pytest.mark.parametrize(
    ("namespace", "start"),
    [
        (None, "redislock_"),
        (None, "REDISLOCK_"),
        (None, "CELERY_REDISLOCK_"),
        ("CELERY", "CELERY_REDISLOCK_"),
        ("CELERY", "REDISLOCK_"),
        ("JOBS", "JOBS_REDISLOCK_"),
    ],
)
def test_every_usual_spelling_is_read(redis_url, declare, namespace, start):
    case = str.upper if start.isupper() else str.lower
    config = {case(f"{start}url"): redis_url, case(f"{start}lease"): "60"}
    with Celery(broker="memory://") as app:
        app.config_from_object(SimpleNamespace(**config), namespace=namespace)
        assert declare(app)() == ("redislock:{k}", 60)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"redislock_lease": "soon"}, "redislock_lease='soon' is not valid. Give seconds"),
        ({"redislock_on_locked": "drop"}, "redislock_on_locked='drop' is not valid"),
        ({"redislock_leese": 5}, 'no setting "redislock_leese". Did you mean "redislock_lease"'),
        ({"redis_lock_url": "x"}, 'no setting "redis_lock_url". Did you mean "redislock_url"'),
        ({"Redislock_Lease": 5}, 'Did you mean "redislock_lease"'),
        ({"redislock_on_locked": "queue"}, "Remove once_per"),
    ],
)
def test_a_bad_setting_is_refused_before_any_message(new_app, declare, settings, message):
    app = new_app(**settings)
    declare(app, once_per=5)
    with pytest.raises(LockConfigError, match=f"^job: .*{message}"):
        app.finalize()


def test_parking_is_refused_under_message_protocol_1(new_app, declare):
    app = new_app(task_protocol=1)
    declare(app, on_locked="queue")
    with pytest.raises(LockConfigError, match=r"^job: .*Set task_protocol=2"):
        app.finalize()


def test_two_apps_in_one_process_stay_apart(new_app, redis_server):
    first, second = new_app(), new_app(redislock_url=redis_server.url_for(db=1))

    @singleton_task(key="k", once_per=3600, on_locked="raise")
    def job(inner_app=None):
        own = current_lock().token
        inner = inner_app and inner_app.tasks[job.name]()
        return own, inner, current_lock().token

    own, (inner, _, _), again = first.tasks[job.name](second)
    assert own == again != inner
    assert all(was_skipped(app.tasks[job.name]()) for app in (first, second))


def test_djangos_settings_and_delay_on_commit(redis_url, redis_client, tmp_path):
    (tmp_path / "site_settings.py").write_text(
        f"CELERY_REDISLOCK_URL = {redis_url!r}\n"
        "CELERY_REDISLOCK_PREFIX = 'site'\n"
        "CELERY_TASK_ALWAYS_EAGER = True\n"
        "REDIS_LOCK_URL = 'belongs to another package'\n"
        "SECRET_KEY = 'test'\n"
        "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3', 'NAME': ':memory:'}}\n"
    )
    code = """if True:
        import celery, django
        from django.db import transaction
        from celery_redislock import current_lock, singleton_task

        @singleton_task(key="user:{id}", once_per=60)
        def welcome(id):
            print(current_lock().name)

        app = celery.Celery("site", broker="memory://")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        django.setup()
        with transaction.atomic():
            welcome.delay_on_commit(7)
            print("committing")
    """
    env = {**os.environ, "DJANGO_SETTINGS_MODULE": "site_settings"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=tmp_path)
    assert printed.split() == [b"committing", b"user:7"]
    assert redis_client.keys("site:{user:7}:period:*")
