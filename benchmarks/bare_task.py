"""The floor of a locked task: our three scripts on a bare socket, and nothing else.

It publishes with our producer. It has no lease to renew, no interrupt, no policy and no header,
and it handles no failure.
"""

import hashlib
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from celery import Task

from benchmarks.floor import BareSocket
from benchmarks.harness import require
from celery_redislock.storage.calls import CLAIM
from celery_redislock.storage.scripts import Script
from celery_redislock.storage.store import END, START
from celery_redislock.storage.wire import pack_command
from celery_redislock.tasks.producer import BorrowingProducer

_JOB, _LEASE = b"0" * 32, b"30000"


def bare_task(locks_url: str, work: Callable[..., None]) -> tuple[Callable[..., None], type]:
    """A bound task's body, and its base class."""

    # A pool, because threads and greenlets cannot share a socket.
    idle: list[BareSocket] = []

    def connect() -> BareSocket:
        bare = BareSocket(urlsplit(locks_url).port or 0)
        for script in (CLAIM, START, END):
            bare.send(pack_command((b"SCRIPT", b"LOAD", script.source)))
            bare.read()
        return bare

    def run(script: Script, lock: str, *args: bytes | str) -> Any:
        try:
            bare = idle.pop()
        except IndexError:
            bare = connect()
        bare.send(pack_command((b"EVALSHA", script.sha, b"2", lock, b"bare:", *args)))
        reply = bare.read()
        idle.append(bare)
        return reply

    class Claiming(Task):  # type: ignore[misc]
        def apply_async(self, args: Any, kwargs: Any) -> Any:
            task_id = os.urandom(16).hex()
            run(CLAIM, _lock(args, kwargs), _JOB, task_id, _LEASE)
            with BorrowingProducer(self.app) as producer:
                return super().apply_async(args, kwargs, task_id, producer)

    def body(task: Any, *args: Any, **kwargs: Any) -> None:
        lock, owner, message = _lock(args, kwargs), os.urandom(16).hex(), task.request.id
        token = run(START, lock, owner, _LEASE, b"1", b"{}", b"", _JOB, message, b"")
        require(type(token) is int, "the bare task was refused its lock")
        work(*args, **kwargs)
        run(END, lock, owner, b"1", b"", _JOB, message, b"")

    return body, Claiming


def _lock(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    return hashlib.sha256(repr((args, kwargs)).encode()).hexdigest()
