"""Whether an app's Redis servers are a safe place for its locks and its cache."""

import math
import re
import secrets
import statistics
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

from ..cache.apps import store_finder
from ..cache.store import CacheStore
from ..locks.locks import Locks
from ..locks.settings import setting
from ..storage.link import Link
from ..storage.server import Server
from ..timing.lease import MARGIN
from ..values.errors import LockError, LockUnavailable
from ..values.text import decode
from .facts import Finding
from .permissions import cache_needs, check_permissions, lock_needs
from .targets import declarations_of, locks_of

_OLDEST_REDIS = (6, 2)
_PINGS = 5
_SLOW = 0.1
_NEARLY_FULL = 0.9
_NO_EVICTION = "Set maxmemory-policy to noeviction, or point redislock_url at a Redis that has it."
_NO_WRITES = "Mend the errors above, if any. The server must be a primary that accepts writes."

Info = dict[str, str]


def check_locks(target: Any) -> list[Finding]:
    """Checks each server, and writes to it. It needs no `CONFIG`, and leaves no lock."""
    locks = locks_of(target)
    findings = list(_check_lock_servers(target, locks))
    if _has_cache_url(target):
        findings += _check_cache_servers(store_finder(target)())
    return findings


def _has_cache_url(target: Any) -> bool:
    return not isinstance(target, Locks) and setting(target, "cache_url") is not None


def _check_lock_servers(target: Any, locks: Locks) -> Iterator[Finding]:
    store, needs = locks.keeper.store, lock_needs(with_cache=not _has_cache_url(target))
    leases = [task.options.lease for task in declarations_of(target).values()]

    def check(server: Server) -> Iterator[Finding]:
        yield _latency(server, min([locks._defaults.lease, *leases]))
        info = _info(server)
        yield from _version(server.address, info)
        yield _eviction(server.address, info)
        yield from _memory(server.address, info)
        yield from check_permissions(server, store.layout, needs)

    for link in store.links:
        yield from _each_server(link, "redislock_url", check)
    yield _try_lock(locks)


def _check_cache_servers(cache: CacheStore) -> Iterator[Finding]:
    """These may evict, and then being full is their normal state."""

    def check(server: Server) -> Iterator[Finding]:
        yield _latency(server, lease=math.inf)
        info = _info(server)
        yield from _version(server.address, info)
        if info.get("maxmemory_policy") == "noeviction":
            yield from _memory(server.address, info)
        yield from check_permissions(server, cache.locks.keeper.store.layout, cache_needs())

    yield from _each_server(cache.link, "redislock_cache_url", check)
    yield _try_entry(cache)


def _each_server(
    link: Link, named_by: str, check: Callable[[Server], Iterable[Finding]]
) -> Iterator[Finding]:
    if link.address.startswith("memory"):
        message = "memory:// lives inside one process, so no other shares its locks or entries."
        fix = f"Outside unit tests, set {named_by} to a Redis server."
        yield Finding("error", "connection", link.address, message, fix)
        return
    try:
        for server in link.servers():
            yield from check(server)
    except LockUnavailable as error:
        fix = f"Check that it runs, and the address, credentials and TLS settings of {named_by}."
        yield Finding("error", "connection", link.address, str(error), fix)


def _latency(server: Server, lease: float) -> Finding:
    times = []
    for _ in range(_PINGS):
        started = perf_counter()
        (reply,) = server.pipeline([(b"PING",)])
        times.append(perf_counter() - started)
        if str(reply).startswith("NOAUTH"):
            raise LockUnavailable(f"Redis at {server.address} wants a password.")
    trip = statistics.median(times)
    message = f"A round trip takes {trip * 1000:.1f} ms."
    if trip > lease * MARGIN:
        message += f" That is too slow to renew a lease of {lease:g} s reliably."
        fix = f"Move Redis closer, or use leases of at least {2 * trip / MARGIN:.1f} s."
        return Finding("error", "latency", server.address, message, fix)
    if trip > _SLOW:
        message += " A locked task pays that at least twice, and a cache hit once."
        fix = "Move Redis closer, or look in its SLOWLOG for what keeps it busy."
        return Finding("warning", "latency", server.address, message, fix)
    return Finding("ok", "latency", server.address, message)


def _info(server: Server) -> Info:
    """Empty if INFO is denied."""
    (reply,) = server.pipeline([(b"INFO",)])
    text = decode(reply) if isinstance(reply, bytes) else ""
    return dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))


def _version(address: str, info: Info) -> Iterator[Finding]:
    if not (version := info.get("redis_version")):
        return
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_REDIS:
        fix = "Upgrade to Redis {}.{} or later.".format(*_OLDEST_REDIS)
        yield Finding("error", "version", address, f"Redis {version} is too old.", fix)
    elif valkey := info.get("valkey_version"):
        yield Finding("ok", "version", address, f"Valkey {valkey}.")
    else:
        yield Finding("ok", "version", address, f"Redis {version}.")


def _eviction(address: str, info: Info) -> Finding:
    policy, most = info.get("maxmemory_policy"), int(info.get("maxmemory", 0))
    if policy is None:
        message = "The eviction policy is unknown, because INFO does not tell it."
        fix = "Allow INFO, or see in your host's console that maxmemory-policy is noeviction."
        return Finding("warning", "eviction", address, message, fix)
    if policy == "noeviction":
        return Finding("ok", "eviction", address, "Keys are never evicted.")
    when = "when memory is full" if most else "once a memory limit is set"
    message = f"maxmemory-policy is {policy}: {when}, Redis deletes locks that are held."
    return Finding("error" if most else "warning", "eviction", address, message, _NO_EVICTION)


def _memory(address: str, info: Info) -> Iterator[Finding]:
    most = int(info.get("maxmemory", 0))
    if most and (share := int(info.get("used_memory", 0)) / most) >= _NEARLY_FULL:
        message = f"{share:.0%} of maxmemory is used. A full Redis refuses writes, or evicts."
        yield Finding("warning", "memory", address, message, "Raise maxmemory, or delete keys.")


def _try_lock(locks: Locks) -> Finding:
    store = locks.keeper.store
    name = f"check:{secrets.token_hex(8)}"

    def tokens() -> list[int | None]:
        return [holder.token for holder in store.inspect(store.keys(name)).holders]

    try:
        with locks.lock(name, max_wait=0):
            while_held = tokens()
        if len(while_held) == 1 and not tokens():
            return Finding("ok", "lock", None, "A real lock was taken, seen and released.")
        problem = "Redis did not show it as it was written."
    except LockError as error:
        problem = str(error)
    return Finding("error", "lock", None, f"A real lock failed. {problem}", _NO_WRITES)


def _try_entry(cache: CacheStore) -> Finding:
    key, address = cache.entry_key(f"check:{secrets.token_hex(8)}"), cache.link.address
    try:
        cache.link.command(key, (b"SET", key, b"", b"PX", 1))
    except LockUnavailable as error:
        return Finding("error", "cache", address, f"No entry can be stored. {error}", _NO_WRITES)
    return Finding("ok", "cache", address, "redislock_cache_url accepts entries.")
