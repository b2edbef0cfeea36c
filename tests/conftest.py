"""Fixtures: real Redis servers and real worker processes, behind pytest-celery's API.

Without workers, use `redis_url` and `redis_client`, which are empty for each test. To stop, freeze
or configure a server, start your own: see `testbed` (RedisServer, FaultyProxy, SentinelSet,
Cluster, wait_until).

With workers, put the tasks in a module of their own, say tests/reports/tasks.py:

    from tests.support import Journal, make_app

    app = make_app()  # Keyword arguments are Celery settings.
    journal = Journal()

    @app.task
    def build(label):
        journal.record("started", label=label)
        journal.wait_at_gate(label)
        return label

and start them with `start_celery`, or for a whole test module with `start_module_celery`:

    @pytest.fixture(scope="module")
    def setup(start_module_celery, broker_kind):  # Without broker_kind: Redis only.
        return start_module_celery("tests.reports.tasks", broker=broker_kind)

    def test_build(setup, label):  # `label` is unique: use it in keys, events and gates.
        result = setup.tasks.build.delay(label)
        started = setup.journal.wait_for("started", label=label)  # .pid, .time, .label
        setup.journal.open_gate(label)
        assert result.get(timeout=30) == label

Both take `broker` ("redis" or "rabbitmq"), `workers` (1; may be 0), `config` (Celery settings,
over those of `make_app`), `redis` (a RedisServer, by default a new one), and the options of
`testbed.Worker`: `pool` ("prefork"), `concurrency` (2), `args`, `env`. A worker costs about a
second of CPU to start, so share it unless the test harms it.

They return a pytest-celery `CeleryTestSetup`:

    .tasks     This setup's own copy of the module. Call tasks through it, not through an import.
    .app       Its app. Using `.tasks` makes it the current app.
    .redis     Its own RedisServer: result backend, and broker unless that is RabbitMQ.
               .client, .url, .stop(keep_data=), .start(), .freeze(), .thaw()
    .journal   .events(name, **fields), .wait_for(name, **fields), .wait_for_count(n, name,
               **fields), .open_gate(gate). Events are cleared before each test.
    .worker, .workers, .beats, .broker, .backend
               Nodes: .logs(), .assert_log_exists(text), .kill(), .restart(), .hostname(), and
               .process: .pid, .children, .warm_shutdown(), .wait(), .freeze(), .thaw()
    .add_worker(config=, pool=, ...), .add_beat(config={"beat_schedule": ...}, module=)
    .env       The environment for a subprocess of your own that imports the module.

To put the locks behind a proxy: `config={"redislock_url": server.url_for(port=proxy.port)}`.
`make test-all` repeats on Redis 8 and Valkey the tests that use `redis_url` or `redis_client`, and
any others that are marked `shared_redis`.
A failing test shows the journal and what the workers and beats logged during it.

Any process may stall at any point (see tests/support/stalls.py), and two slots may take two
messages in either order. So force the order that a test needs, with a gate or an event.
"""

import os
import secrets
import signal
import socket
import sys
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from celery_redislock.timing.interrupts import LockInterrupt
from testbed import RabbitMQ, RedisServer
from tests.support import Journal
from tests.support.celery_setup import live_setups, local_setup
from tests.support.isolation import current_app_restored, new_tasks_forgotten
from tests.support.stalls import patient_publishing

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")

# A shell starts a background job with Ctrl-C ignored, which the tests' processes would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Celery prefers these to an app's config, which would aim the tests at a developer's own broker.
for variable in [name for name in os.environ if name.startswith("CELERY_")]:
    del os.environ[variable]

REPORTED_LINES = 150
log_offsets = pytest.StashKey[dict]()


def pytest_configure(config):
    config.addinivalue_line("markers", "shared_redis: `make test-all` repeats it on other servers")


def pytest_itemcollected(item):
    if "redis_server" in getattr(item, "fixturenames", ()):
        item.add_marker("shared_redis")


@pytest.fixture(autouse=True)
def _swallowed_interrupts_are_dropped(monkeypatch):
    """As without pytest. It keeps one that lands in a finalizer, so no second would be sent."""
    report = sys.unraisablehook

    def hook(unraisable):
        if not issubclass(unraisable.exc_type, LockInterrupt):
            report(unraisable)

    monkeypatch.setattr(sys, "unraisablehook", hook)


@pytest.fixture(scope="session")
def redis_server():
    """Shared by the tests of one process, and by no setup. Do not stop or reconfigure it."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    redis_server.client.flushall()
    return redis_server.url


@pytest.fixture
def redis_client(redis_server, redis_url):
    """A client of the database at `redis_url`. It returns bytes."""
    with redis_server.connect() as client:
        yield client


@pytest.fixture(scope="session")
def rabbitmq_server():
    """Shared by the tests of one process. Each setup has a virtual host of its own."""
    with RabbitMQ() as server:
        yield server


@pytest.fixture(scope="module", params=["redis", pytest.param("rabbitmq", marks=pytest.mark.slow)])
def broker_kind(request):
    return request.param


@pytest.fixture
def label():
    """A word that no other test uses."""
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
def port():
    """Bound but not listening: the worker can take it, and no other test is given it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@pytest.fixture
def journal(tmp_path):
    """A journal for a test that has no setup. Give `journal.env` to its subprocesses."""
    return Journal(tmp_path)


@pytest.fixture
def patient_caller():
    """This process's calls wait for a slow Redis, until `patient_caller.stop()`."""
    patch = patient_publishing()
    patch.start()
    yield patch
    patch.stop()


def _starter(request):
    with ExitStack() as cleanup:

        def start(tasks, *, broker="redis", **options):
            if broker == "rabbitmq":
                options["rabbitmq"] = request.getfixturevalue("rabbitmq_server")
            elif broker != "redis":
                raise ValueError(f'broker is "redis" or "rabbitmq", not {broker!r}')
            return cleanup.enter_context(local_setup(tasks, **options))

        yield start


start_celery = pytest.fixture(_starter, name="start_celery")
start_module_celery = pytest.fixture(_starter, name="start_module_celery", scope="module")


def _logging_nodes():
    return [node for setup in live_setups for node in (*setup.workers, *setup.beats)]


@pytest.fixture(autouse=True)
def _isolated(request):
    request.node.stash[log_offsets] = {node.process: len(node.logs()) for node in _logging_nodes()}
    for setup in live_setups:
        setup.journal.clear()
    with current_app_restored(), new_tasks_forgotten():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        offsets = item.stash.get(log_offsets, {})
        sections = [("journal", list(map(str, setup.journal.events()))) for setup in live_setups]
        for node in _logging_nodes():
            log = node.logs()[offsets.get(node.process, 0) :]
            sections.append((f"log of {node.name()}", log.splitlines()))
        report.sections += [
            (title, "\n".join(lines[-REPORTED_LINES:])) for title, lines in sections if lines
        ]
    return report
