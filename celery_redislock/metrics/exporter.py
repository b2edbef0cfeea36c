"""Turning the metrics on, and serving a worker's."""

import os
from collections.abc import Sequence
from typing import Any

from celery import concurrency, signals
from celery.concurrency.prefork import TaskPool as PreforkPool
from prometheus_client import REGISTRY, CollectorRegistry, multiprocess, start_http_server

from ..process import logger
from ..tasks.task import SingletonTask
from ..values.options import count, parse
from . import series
from .relay import Relay


class _Exporter:
    def __init__(self) -> None:
        self.port: int | None = None
        self.address = ""
        self._sink: series.Sink = series.record
        self._relay: Relay | None = None
        for metric in series.METRICS.values():
            REGISTRY.register(metric)
        series.feed(self._observe)
        signals.worker_init.connect(self.on_worker_init)
        # Not worker_process_init, whose earlier receivers may take locks or warm a cache.
        os.register_at_fork(after_in_child=self.on_child_start)
        signals.worker_process_shutdown.connect(self.on_child_exit)

    def on_worker_init(self, sender: Any, **_: Any) -> None:
        tasks = sender.app.tasks.values()
        series.start_at_zero(task.name for task in tasks if isinstance(task, SingletonTask))
        registry = REGISTRY
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        elif issubclass(concurrency.get_implementation(sender.pool_cls), PreforkPool):
            self._relay = Relay(series.record)
            if sender.app.conf.get("worker_pool_start_method") == "spawn":
                logger.error("Spawned children's metrics are lost: set PROMETHEUS_MULTIPROC_DIR.")
        if self.port is not None:
            try:
                start_http_server(self.port, self.address, registry)
            except OSError as error:
                logger.error(
                    "Metrics are not served at %s:%s: %s. Give each worker a port of its own.",
                    *(self.address, self.port, error),
                )

    def on_child_start(self) -> None:
        if self._relay is not None:
            self._sink = self._relay.send

    def on_child_exit(self, **_: Any) -> None:
        if self._relay is not None:
            self._relay.flush()

    def _observe(self, name: str, labels: Sequence[str], amount: float) -> None:
        self._sink(name, labels, amount)


_exporter: _Exporter | None = None


def enable_metrics(port: int | str | None = None, address: str = "127.0.0.1") -> None:
    """Counts this process's lock and cache events in prometheus-client's default registry.

    Call it where the app is made. With `port`, a worker serves them there; no other process does.
    """
    global _exporter
    given = parse("enable_metrics", {"port": port or None}, {"port": count(1, 65535)})
    _exporter = _exporter or _Exporter()
    if "port" in given:
        _exporter.port, _exporter.address = given["port"], address
