"""Keeping one test's apps and tasks away from the next test's."""

import importlib.util
import inspect
import os
import sys
from contextlib import contextmanager
from unittest import mock

from celery import _state
from celery import signals as celery_signals
from celery.utils.dispatch import Signal

from celery_redislock import signals as lock_signals


@contextmanager
def current_app_restored():
    current, default = _state._tls.current_app, _state.default_app
    try:
        yield
    finally:
        _state._set_current_app(current)
        _state.set_default_app(default)


def _shared_test_tasks():
    # Celery remembers every declared task, in a closure, and adds it to every later app.
    def declared_by_a_test(finalizer):
        cells = getattr(finalizer, "__closure__", None) or ()
        modules = (str(getattr(cell.cell_contents, "__module__", "")) for cell in cells)
        return any(module.startswith(("tests.", "test_")) for module in modules)

    return set(filter(declared_by_a_test, _state._on_app_finalizers))


@contextmanager
def new_tasks_forgotten():
    before = _shared_test_tasks()
    try:
        yield
    finally:
        _state._on_app_finalizers -= _shared_test_tasks() - before


def load_tasks(name, env):
    """A new copy of a tasks module, run under `env`, whose app has only that module's tasks."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"no tasks module {name!r}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    others = _shared_test_tasks()
    _state._on_app_finalizers -= others
    try:
        with mock.patch.dict(os.environ, env), new_tasks_forgotten():
            spec.loader.exec_module(module)
            module.app.finalize()
    finally:
        _state._on_app_finalizers |= others
    return module


def disconnect_receivers(module):
    """Those of a copy from `load_tasks`, which would go on to hear other tests' signals."""
    signals = [*vars(celery_signals).values(), *vars(lock_signals).values()]
    own = [
        value
        for value in vars(module).values()
        if inspect.isfunction(value) and value.__globals__ is vars(module)
    ]
    for signal in signals:
        if isinstance(signal, Signal):
            for receiver in own:
                signal.disconnect(receiver)
