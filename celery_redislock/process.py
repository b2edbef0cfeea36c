"""What the library needs to know about its process: threads and greenlets."""

import asyncio
import importlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("celery_redislock")


def process_name() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


def green_library() -> str | None:
    """The name of gevent or eventlet, if one of them has turned threads into greenlets."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        return "gevent"
    if eventlet and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None


def native(module: str, name: str) -> Any:
    """A standard library attribute as it was before any monkey patching."""
    if gevent := sys.modules.get("gevent.monkey"):
        return gevent.get_original(module, name)
    if eventlet := sys.modules.get("eventlet.patcher"):
        return getattr(eventlet.original(module), name)
    return getattr(importlib.import_module(module), name)


#: The same for all greenlets of a thread.
thread_id: Callable[[], int] = native("_thread", "get_ident")


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    """An ordinary thread, which under gevent or eventlet is a greenlet."""
    thread = threading.Thread(target=target, name=f"redislock-{name}", daemon=True)
    thread.start()
    return thread


def start_native_thread(name: str, target: Callable[[], None]) -> None:
    """A thread that runs even while a greenlet keeps the hub busy."""
    if green_library():
        native("_thread", "start_new_thread")(target, ())
    else:
        start_thread(name, target)


def call_in_hub(function: Callable[[], None]) -> None:
    """Runs `function` in the hub, the one place from which a greenlet may be thrown into."""
    if green_library() == "gevent":
        sys.modules["gevent"].get_hub().loop.run_callback(function)
    else:
        sys.modules["eventlet.hubs"].get_hub().schedule_call_global(0, function)


def current_greenlet() -> Any:
    """The running greenlet, or None where the code runs on its thread's own stack."""
    module = sys.modules.get("greenlet")
    if module is None:
        return None
    greenlet = module.getcurrent()
    return None if greenlet.parent is None else greenlet


def has_ended(runner: Any) -> bool:
    """Whether a thread, greenlet or asyncio task is done. None is one that has been collected."""
    if isinstance(runner, asyncio.Task):
        return runner.done()
    return runner is None or getattr(runner, "dead", False)
