"""The two message headers."""

import os
from collections.abc import Mapping
from typing import Any, TypedDict, cast

#: Public: one call's `lock=` overrides.
LOCK_HEADER = "redislock"
#: Ours: see `CallHeader`.
CALL_HEADER = "redislock_call"


class CallHeader(TypedDict, total=False):
    #: The task id that this header is about. Applications copy headers from task to task.
    id: str
    #: Names one publish. Copies and deferrals keep it; a retry or a deliberate resend does not.
    message: str
    #: Where the message has a claim or a ticket.
    lock: str
    job: str
    ticket: bool
    #: Other callers may be given this call's result.
    shareable: bool
    #: It must run: it is never skipped, failed or deduplicated because of the lock.
    protected: bool
    #: Another delivery of it, or a claim that was not answered, may still arrive.
    copied: bool
    #: Under "latest", when it was published, in milliseconds on Redis's clock.
    sent: float
    #: How often it has been deferred, and since when, in seconds on Redis's clock.
    tries: int
    blocked_since: float


def call_header(headers: Mapping[str, Any] | None, task_id: str | None) -> CallHeader:
    header: Any = headers.get(CALL_HEADER) if headers else None
    if isinstance(header, dict) and header.get("id") == task_id:
        return cast(CallHeader, dict(header))
    return {}


def new_message() -> str:
    return os.urandom(16).hex()


def new_task_id() -> str:
    """A version 4 UUID, as Celery's are, at a third of the cost of `uuid.uuid4`."""
    text = os.urandom(16).hex()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}"
