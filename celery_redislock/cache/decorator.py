"""`@cached`."""

from collections.abc import Callable
from typing import Any

from celery import Task
from celery.local import Proxy

from ..locks.locks import refuse_deferred_body
from ..values.arguments import Parameters
from ..values.errors import LockConfigError
from ..values.keys import Key
from ..values.options import Duration
from .bloom import BloomFilter
from .codec import Serializer
from .entry import Format
from .function import Cached, P, R
from .options import CacheOptions
from .slot import Source


def cached(
    *,
    ttl: Duration,
    key: Key = None,
    stale_ttl: Duration | None = None,
    none_ttl: Duration | None = None,
    local_ttl: Duration | None = None,
    jitter: float | None = None,
    bloom: BloomFilter | None = None,
    bloom_id: str | None = None,
    min_age: Duration | None = None,
    lease: Duration | None = None,
    serializer: str | Serializer | None = None,
    name: str | None = None,
    app: Any = None,
) -> Callable[[Callable[P, R]], Cached[P, R]]:
    """Keeps a function's values in Redis. However many callers miss one, it is loaded once."""
    given = {
        "ttl": ttl or 0,
        "stale_ttl": stale_ttl,
        "none_ttl": none_ttl,
        "local_ttl": local_ttl,
        "jitter": jitter,
        "min_age": min_age,
        "lease": lease,
        "serializer": serializer,
    }

    def decorate(function: Callable[P, R]) -> Cached[P, R]:
        if isinstance(function, Proxy | Task):
            raise LockConfigError(
                f"{function.name}: @cached is on a task. Put it on a plain function; its .task "
                "is a task that refreshes an entry."
            )
        subject = name or f"{function.__module__}.{function.__qualname__}"
        if subject.endswith("<lambda>"):
            raise LockConfigError(f"{subject}: lambdas would share their entries. Give it a name=.")
        refuse_deferred_body(subject, function)
        parameters = Parameters(subject, function)
        if parameters.names[:1] in (["self"], ["cls"]):
            raise LockConfigError(
                f"{subject}: @cached is on a method, which a worker could not call. Put it on a "
                "function that takes the object's id."
            )
        options = CacheOptions.parse(subject, given)
        id_of = _id_reader(parameters, bloom, bloom_id)
        # One factory's functions have one name, and their keys tell their tasks apart.
        task_name = (
            f"{subject}:{key}" if "<locals>" in subject and isinstance(key, str) else subject
        )
        form = Format(subject, options)
        source = Source(subject, task_name, function, options, form, bloom, id_of)
        return Cached(source, parameters, key, app)

    return decorate


def _id_reader(parameters: Parameters, bloom: Any, chosen: str | None) -> Callable[[Any, Any], Any]:
    subject, names = parameters.subject, parameters.names
    if bloom is None and chosen is None:
        return lambda args, kwargs: None
    if not isinstance(bloom, BloomFilter):
        raise LockConfigError(f"{subject}: bloom={bloom!r} is not valid. Give a BloomFilter.")
    if chosen is None:
        required = [name for name in names if name not in parameters.defaults] or names
        if len(required) != 1:
            raise LockConfigError(
                f"{subject}: bloom= cannot tell which of ({', '.join(names)}) is the id. "
                "Name it with bloom_id=."
            )
        chosen = required[0]
    read = parameters.reader(chosen, "bloom_id")
    return lambda args, kwargs: read(parameters.bind(args, kwargs))
