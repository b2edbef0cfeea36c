"""Prometheus metrics, fed by the signals. Needs `celery-redislock[metrics]`."""

from importlib.util import find_spec

if find_spec("prometheus_client") is None:
    raise ModuleNotFoundError(
        "Metrics need prometheus-client: install celery-redislock[metrics].",
        name="prometheus_client",
    )

from .exporter import enable_metrics

__all__ = ["enable_metrics"]
