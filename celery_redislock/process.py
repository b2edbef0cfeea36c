"""What the library needs to know about its process: forks, threads and greenlets."""

import asyncio
import importlib
import logging
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

logger = logging.getLogger("celery_redislock")


class ForkAware(Protocol):
    def reset(self) -> None:
        """Forget every thread, connection and lease: they belong to the parent."""


_fork_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def reset_now_and_after_fork(owner: ForkAware) -> None:
    owner.reset()
    _fork_aware.add(owner)


_pid = os.getpid()
_noticing = threading.Lock()


def _after_fork() -> None:
    global _pid
    for owner in list(_fork_aware):
        owner.reset()
    _pid = os.getpid()


def notice_fork() -> None:
    """uWSGI forks without running Python's hooks."""
    if os.getpid() != _pid:
        with _noticing:
            if os.getpid() != _pid:
                _after_fork()


os.register_at_fork(after_in_child=_after_fork)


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


class _ThreadCaller:
    """Stands for a thread. Only the thread's locals refer to it, so it ends with the thread."""


_thread_locals = threading.local()
_running_loop = asyncio._get_running_loop


def current_caller() -> Any:
    """The innermost of asyncio task, greenlet and thread."""
    notice_fork()
    if (loop := _running_loop()) is not None and (task := asyncio.current_task(loop)) is not None:
        return task
    if "greenlet" in sys.modules and (greenlet := current_greenlet()) is not None:
        return greenlet
    try:
        return _thread_locals.caller
    except AttributeError:
        caller = _thread_locals.caller = _ThreadCaller()
        return caller


def has_ended(caller: Any) -> bool:
    """Whether a caller is done. None is one that has been collected."""
    if isinstance(caller, asyncio.Task):
        return caller.done()
    return caller is None or getattr(caller, "dead", False)
