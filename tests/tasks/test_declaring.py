"""However a task is declared, it runs under its lock or is refused."""

import functools
import subprocess
import sys
from datetime import timedelta

import flask
import pytest
from celery import Task, shared_task
from celery.contrib.django.task import DjangoTask
from pydantic import BaseModel

from celery_redislock import (
    LockConfigError,
    SingletonTask,
    current_lock,
    singleton_task,
    was_skipped,
)


@pytest.fixture
def locks_every_call(is_locked):
    """For a task of one argument whose body returns `current_lock().name`."""

    def check(task, name):
        assert task(7) == task.run(7) == task.apply([7]).get() == name
        assert not is_locked(name)

    return check


def test_the_bare_decorator_shares_the_task_like_shared_task(new_app, is_locked):
    @singleton_task
    def job(x):
        """Its own words."""
        return is_locked(current_lock().name)

    for app in (new_app(), new_app()):
        app.set_current()
        assert job.app is app
        assert job(1) is True
    assert (job.name, job.__doc__) == (f"{__name__}.job", "Its own words.")


def test_app_binds_to_one_app_and_celerys_options_pass_through(new_app):
    app, other = new_app(), new_app()

    @singleton_task(app=app, name="mine", bind=True, max_retries=9, acks_late=True, key="k:{x}")
    def job(self, x):
        return self.name, current_lock().name

    assert (job.app, job.max_retries, job.acks_late, job(1)) == (app, 9, True, ("mine", "k:1"))
    assert "mine" not in other.tasks


@pytest.mark.parametrize("bind", [False, True])
@pytest.mark.parametrize("key", ["k:{x}", lambda x: f"k:{x}"], ids=["template", "function"])
def test_base_takes_the_same_options(app, locks_every_call, key, bind):
    def plain(x):
        return current_lock().name

    def bound(self, x):
        return current_lock().name

    locks_every_call(
        app.task(base=SingletonTask, key=key, bind=bind)(bound if bind else plain), "k:7"
    )


def test_options_are_inherited_from_a_subclass_and_can_be_overridden(app, locks_every_call):
    class PerUser(SingletonTask):
        key = "user:{x}"
        once_per = timedelta(hours=1)

    @app.task(base=PerUser)
    def hourly(x):
        return current_lock().name

    @singleton_task(app=app, base=PerUser, once_per=None)
    def always(x):
        return current_lock().name

    assert hourly(7) == "user:7"
    assert was_skipped(hourly(7))
    locks_every_call(always, "user:7")


@pytest.mark.parametrize(
    "key",
    [
        "k:{x}",
        lambda self, x: f"{self.start}:{x}",
        staticmethod(lambda x: f"k:{x}"),
        classmethod(lambda cls, x: f"{cls.start}:{x}"),
        property(lambda self: self.start + ":{x}"),
    ],
    ids=["template", "method", "staticmethod", "classmethod", "property"],
)
@pytest.mark.parametrize("name", [None, "named"])
def test_a_class_based_task(app, locks_every_call, key, name):
    class Parent(SingletonTask):
        def run(self, x):
            return current_lock().name

    class Job(Parent):
        start = "k"

        def run(self, x):
            return super().run(x)

    Job.key, Job.name = key, name
    locks_every_call(app.register_task(Job), "k:7")


class KeyIsAProperty(SingletonTask):
    limit, on_locked = 2, "retry"

    @property
    def key(self):
        return "k:{x}"


class KeyIsSetLater(SingletonTask):
    limit = 2

    def __init__(self):
        self.key, self.on_locked = "k:{x}", "retry"


@pytest.mark.parametrize("base", [KeyIsAProperty, KeyIsSetLater])
def test_options_that_only_the_instance_has_count(app, locks_every_call, base):
    class Job(base):
        name = "job"

        def run(self, x):
            return current_lock().name

    locks_every_call(app.register_task(Job), "k:7")
    locks_every_call(singleton_task(app=app, base=base, bind=True)(Job.run), "k:7")


@pytest.mark.parametrize("name", [None, "named"])
def test_a_class_based_task_is_checked_when_it_is_registered(app, name):
    class Job(SingletonTask):
        def __init__(self):
            self.name, self.lease = name, "soon"

        def run(self): ...

    with pytest.raises(LockConfigError, match="lease='soon'"):
        app.register_task(Job)


@pytest.mark.parametrize("autoretry_for", [(), (OSError,)])
@pytest.mark.parametrize("bind", [False, True])
def test_an_annotation_wraps_the_body_inside_the_lock(
    new_app, locks_every_call, bind, autoretry_for
):
    seen = []

    def around(body):
        def run(task, x):
            seen.append(current_lock().name)
            return body(task, x) if bind else body(x)

        return run

    def plain(x):
        return current_lock().name

    def bound(self, x):
        return current_lock().name

    app = new_app(task_annotations={"job": {"@run": around, "key": "k:{x}"}})
    declare = singleton_task(app=app, name="job", bind=bind, autoretry_for=autoretry_for)
    locks_every_call(declare(bound if bind else plain), "k:7")
    assert seen == ["k:7"] * 3


def test_the_apps_own_task_class_is_kept_even_if_it_is_set_later(app):
    @singleton_task(app=app)
    def job(): ...

    app.Task = app.subclass_with_self(DjangoTask, attribute="_app")
    assert isinstance(job._get_current_object(), DjangoTask)
    assert isinstance(job._get_current_object(), SingletonTask)


@pytest.mark.parametrize("how", ["app's class", "base=", "in front", "behind"])
def test_a_base_that_calls_run_itself_cannot_bypass_the_lock(app, how):
    site = flask.Flask("site")

    class InContext(Task):
        def __call__(self, *args, **kwargs):
            with site.app_context():
                return self.run(*args, **kwargs)

    if how == "app's class":
        app.Task = InContext
    declare = {
        "app's class": functools.partial(singleton_task, app=app),
        "base=": functools.partial(singleton_task, app=app, base=InContext),
        "in front": functools.partial(app.task, base=type("B", (InContext, SingletonTask), {})),
        "behind": functools.partial(app.task, base=type("B", (SingletonTask, InContext), {})),
    }[how]

    @declare(key=lambda x: f"{flask.current_app.name}:{x}")
    def job(x):
        return current_lock().name

    assert job(7) == job.apply([7]).get() == "site:7"


def wrapped(function, calls=None):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if calls is not None:
            calls.append(args)
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize("between", [lambda task: task, wrapped], ids=["directly", "over another"])
@pytest.mark.parametrize("shared", [False, True])
def test_on_top_of_a_task_it_is_refused(app, shared, between):
    task = (shared_task if shared else app.task)(report)
    with pytest.raises(LockConfigError, match=r"already a task.*remove the other decorator"):
        singleton_task(key="k")(between(task))


@pytest.mark.filterwarnings("ignore:Task name")
@pytest.mark.parametrize("renamed", [False, True])
def test_under_app_task_it_still_locks(app, locks_every_call, label, renamed):
    def job(x):
        return current_lock().name

    job.__name__ = label  # A shared task also reaches the apps that other tests have left.
    stacked = app.task(name="outer" if renamed else None)(singleton_task(key="k:{x}")(job))
    locks_every_call(stacked, "k:7")


def test_a_tracer_that_wraps_run_does_not_make_a_call_count_twice(app):
    asked, traced = [], []

    @singleton_task(app=app, once_per=3600, only_if=lambda x: not asked.append(x))
    def job(x):
        return current_lock().token

    untraced = job.run
    job.run = wrapped(job.run, traced)
    first = job(1)
    assert job.apply([1], lock={"ignore_period": True}).get() > first
    assert (asked, traced) == ([1, 1], [(1,), (1,)])
    assert was_skipped(untraced(1))


def test_autoretry_is_sent_while_the_lock_is_held(app, is_locked):
    held = []

    class Watched(Task):
        def retry(self, *args, **kwargs):
            held.append(is_locked("k"))
            return super().retry(*args, **kwargs)

    @singleton_task(app=app, base=Watched, bind=True, key="k", autoretry_for=(OSError,))
    def flaky(self):
        if self.request.retries < 2:
            raise OSError
        return "done"

    assert (flaky.apply().get(), held) == ("done", [True, True])


class Order(BaseModel):
    id: int
    region: str = "eu"


@pytest.mark.parametrize("key", [None, "{order.region}:{order.id}", lambda order: order.id])
def test_a_pydantic_task_has_one_lock_for_the_model_and_its_dict(app, key):
    @singleton_task(app=app, key=key, pydantic=True, pydantic_strict=False, bind=True)
    def ship(self, order: Order):
        return current_lock().name, order

    expected = (ship.lock_status(Order(id=1)).name, Order(id=1))
    assert ship(Order(id=1)) == ship.apply([{"id": 1}]).get() == expected


BAD_OPTIONS = [
    ({"on_locked": "skipp"}, r"on_locked='skipp' is not valid.*Did you mean \"skip\""),
    ({"on_lost": True}, 'Give one of "interrupt", "continue"'),
    ({"on_unavailable": "ignore"}, "on_unavailable='ignore'"),
    ({"lease": 0}, "lease=0 is not valid. Give seconds or a timedelta"),
    ({"lease": "30s"}, "Give seconds or a timedelta"),
    ({"lease": True}, "lease=True"),
    ({"lease": float("nan")}, "lease=nan"),
    ({"lease": float("inf")}, "at most ten years"),
    ({"max_wait": -1}, "max_wait=-1"),
    ({"backoff": 0}, "backoff=0"),
    ({"renew": "maybe"}, "Give True or False"),
    ({"stripes": 1.5}, "whole number"),
    ({"limit": 0}, "whole number from 1 to 1,000"),
    ({"once_per": "0 * * * *"}, "A crontab works too"),
    ({"only_if": False}, "only_if must be a plain function"),
    ({"only_if": lambda a, b: True}, r"only_if takes \(a, b\)"),
    ({"key": "r:{id}"}, r'uses "id", but the parameters are \(report_id\).*"report_id"'),
    ({"on_lock": "skip"}, 'no option "on_lock". Did you mean "on_locked"'),
    ({"onceper": 5}, 'Did you mean "once_per"'),
    ({"Lease": 5}, 'Did you mean "lease"'),
    ({"keys": ["report_id"]}, 'Did you mean "key"'),
    ({"unique_on": ["report_id"]}, 'Did you mean "key"'),
    ({"lock_expiry": 5}, 'Did you mean "lease"'),
    ({"once_per": 5, "on_locked": "queue"}, "Remove once_per"),
    ({"once_per": 5, "on_locked": "latest"}, "Remove once_per"),
    ({"once_per": 5, "limit": 2, "key": "k", "on_locked": "retry"}, "Remove one of them"),
    ({"limit": 2, "key": "k"}, "limit=2 needs a key.*and an on_locked"),
    ({"limit": 2, "on_locked": "retry"}, "limit=2 needs a key"),
    ({"debounce": 1}, 'only with on_locked="latest"'),
]


def report(report_id): ...


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS, ids=[m for _, m in BAD_OPTIONS])
def test_a_bad_option_is_refused_however_it_is_given(new_app, options, message):
    refused = functools.partial(pytest.raises, LockConfigError, match=f"^report: .*{message}")
    with refused():
        singleton_task(name="report", **options)(report)

    for base, given in [(SingletonTask, options), (type("B", (SingletonTask,), options), {})]:
        app = new_app()
        app.task(base=base, name="report", shared=False, **given)(report)
        with refused():
            app.finalize()


def test_celerys_options_and_ones_own_are_not_near_misses(app):
    options = {"time_limit": 9, "rate_limit": "1/s", "retry_backoff": 2, "owner": "me"}
    task = singleton_task(app=app, retry_backoff_max=5, on_retry=print, **options)(report)
    assert {name: getattr(task, name) for name in options} == options


def test_a_key_without_its_name_is_refused():
    with pytest.raises(LockConfigError, match=r"Write @singleton_task\(key='nightly'\)"):
        singleton_task("nightly")


def test_a_body_that_would_run_after_the_release_is_refused():
    async def coroutine(): ...

    def generator():
        yield

    for body in (coroutine, generator):
        with pytest.raises(LockConfigError, match="after the lock is released"):
            singleton_task(body)


def test_importing_and_declaring_start_nothing(redis_url):
    code = """if True:
        import sys, threading
        events = []
        sys.addaudithook(lambda name, args: name == "socket.connect" and events.append(args))
        import celery
        from celery_redislock import SingletonTask, singleton_task

        app = celery.Celery(broker=sys.argv[1])
        def job(): ...
        singleton_task(once_per=5)(job)
        singleton_task(app=app, name="a", key="k", on_locked="queue")(job)
        app.task(base=SingletonTask, name="b")(job)
        assert not app.configured and not app.finalized
        assert not celery.Task.__bound__ and not SingletonTask.__bound__
        app.finalize()
        assert not celery.Task.__bound__ and not SingletonTask.__bound__
        print(events, threading.active_count(), len(sys._current_frames()))
    """
    assert subprocess.check_output([sys.executable, "-c", code, redis_url], text=True) == "[] 1 1\n"
