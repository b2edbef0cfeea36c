"""pytest-celery's nodes and setup, over local processes in place of Docker containers."""

import gc
import signal as signals
import tempfile
from contextlib import ExitStack, contextmanager

from celery.result import AsyncResult
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestNode,
    CeleryTestSetup,
    CeleryTestWorker,
    CeleryWorkerCluster,
    RabbitMQTestBroker,
    RedisTestBackend,
    RedisTestBroker,
)
from pytest_docker_tools.exceptions import TimeoutError as LogTimeout

from testbed import Beat, RedisServer, Worker
from tests.support.app import config_env
from tests.support.isolation import current_app_restored, disconnect_receivers, load_tasks
from tests.support.journal import Journal

live_setups = []


class LocalContainer:
    """What pytest-celery's nodes ask of a container, answered by a testbed process."""

    id = "testbed"  # The host part of a worker's node name.

    def __init__(self, process, name, url=None):
        self.process = process
        self.name = name
        self.celeryconfig = {"url": url, "host_url": url}

    @property
    def status(self):
        return "running" if self.process.running else "exited"

    def ready(self):
        return self.process.running and bool(self.process.wait_ready())

    def logs(self):
        return self.process.log

    def kill(self, signal="SIGKILL"):
        signum = signals.Signals[signal] if isinstance(signal, str) else signal
        if signum == signals.SIGKILL:
            self.process.kill()
        else:
            self.process.send_signal(signum)

    def restart(self, timeout=None):
        self.process.kill()
        self.process.start()

    def reload(self):
        """Nothing is cached."""

    def teardown(self):
        self.process.kill()

    def worker_name(self):
        return self.name

    def worker_queue(self):
        return "celery"


class LocalNode(CeleryTestNode):
    @property
    def process(self):
        return self.container.process

    def wait_for_log(self, log, message="", timeout=30):
        # pytest-celery's own sleeps a whole second between looks.
        try:
            self.process.wait_for_log(log, timeout)
        except (TimeoutError, RuntimeError) as error:
            raise LogTimeout(message or str(error)) from None


class LocalWorker(LocalNode, CeleryTestWorker):
    pass


class LocalRedisBroker(LocalNode, RedisTestBroker):
    pass


class LocalRabbitMQBroker(LocalNode, RabbitMQTestBroker):
    pass


class LocalRedisBackend(LocalNode, RedisTestBackend):
    def teardown(self):
        # A result that is collected later would try to unsubscribe from a server that is gone.
        # pytest-celery's own teardown also disables the results of setups that are still in use.
        for candidate in gc.get_objects():
            if issubclass(type(candidate), AsyncResult) and vars(candidate).get("app") is self.app:
                candidate.backend = None


class LocalSetup(CeleryTestSetup):
    """See tests/conftest.py."""

    def __init__(self, cleanup, module, broker, redis, config, worker_options):
        self.redis = redis
        self.journal = Journal(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.beats = []
        self._cleanup = cleanup
        self._module = module
        self._worker_options = worker_options
        self._config = {
            "broker_url": broker.config()["host_url"],
            "result_backend": redis.url,
            **config,
        }
        cleanup.enter_context(current_app_restored())
        self._tasks = load_tasks(module, self.env)
        cleanup.callback(disconnect_receivers, self._tasks)
        app = cleanup.enter_context(self.tasks.app)
        backend = LocalRedisBackend(LocalContainer(redis, "redis", redis.url), app)
        cleanup.callback(backend.teardown)
        super().__init__(None, CeleryBrokerCluster(broker), CeleryBackendCluster(backend), app)

    @property
    def tasks(self):
        # Shared tasks belong to whichever app is current, and several setups can be live.
        self._tasks.app.set_current()
        self._tasks.app.set_default()
        return self._tasks

    @property
    def env(self):
        """What a process needs in its environment to join this setup by importing the module."""
        return {**config_env(self._config), **self.journal.env}

    @property
    def workers(self):
        return list(self.worker_cluster or ())

    def add_worker(self, **options):
        """Start a worker like the first ones, but for `config` and `testbed.Worker`'s options."""
        process = self._start(Worker, **{**self._worker_options, **options})
        worker = LocalWorker(LocalContainer(process, process.name), self.app)
        self._worker_cluster = CeleryWorkerCluster(*self.workers, worker)
        return worker

    def add_beat(self, **options):
        """Start a beat, with `config` (such as `beat_schedule`) and `testbed.Beat`'s options."""
        process = self._start(Beat, **options)
        beat = LocalNode(LocalContainer(process, f"beat{len(self.beats) + 1}"), self.app)
        self.beats.append(beat)
        return beat

    def _start(self, kind, *, module=None, config=None, env=None, **options):
        env = {**self.env, **config_env({**self._config, **(config or {})}), **(env or {})}
        return self._cleanup.enter_context(kind(module or self._module, env=env, **options))


@contextmanager
def local_setup(tasks, *, rabbitmq=None, redis=None, workers=1, config=None, **worker_options):
    with ExitStack() as cleanup:
        redis = redis or cleanup.enter_context(RedisServer())
        if rabbitmq:
            url = rabbitmq.url_for(vhost=rabbitmq.add_vhost())
            broker = LocalRabbitMQBroker(LocalContainer(rabbitmq, "rabbitmq", url))
        else:
            broker = LocalRedisBroker(LocalContainer(redis, "redis", redis.url))
        module = getattr(tasks, "__name__", tasks)
        setup = LocalSetup(cleanup, module, broker, redis, config or {}, worker_options)
        live_setups.append(setup)
        cleanup.callback(live_setups.remove, setup)
        for _ in range(workers):
            setup.add_worker(wait=False)
        assert setup.ready()
        yield setup
