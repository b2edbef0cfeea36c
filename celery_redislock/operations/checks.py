"""Whether this Redis is a safe place for locks."""

import re
import secrets
import statistics
import time
from collections.abc import Iterator
from typing import Any

from ..locks.locks import Locks
from ..storage.server import Server
from ..timing.lease import MARGIN
from ..values.errors import LockError, LockUnavailable
from ..values.text import decode
from .findings import Finding
from .permissions import check_permissions
from .targets import declarations_of, locks_of

_OLDEST_REDIS = (6, 2)
_PINGS = 5
_SLOW = 0.1
_NEARLY_FULL = 0.9
_NO_EVICTION = "Set maxmemory-policy to noeviction, or point redislock_url at a Redis that has it."


def check_locks(target: Any) -> list[Finding]:
    """Checks each server, then takes a real lock. It needs no `CONFIG`, and leaves no lock."""
    locks = locks_of(target)
    store = locks.keeper.store
    leases = [task.options.lease for task in declarations_of(target).values()]
    shortest_lease = min([locks._defaults.lease, *leases])
    findings: list[Finding] = []
    for link in store.links:
        if link.address.startswith("memory"):
            message = "memory:// keeps locks inside one process, so it excludes no other."
            fix = "Outside unit tests, set redislock_url to a Redis server."
            findings.append(Finding("error", "connection", link.address, message, fix))
            continue
        try:
            for server in link.servers():
                findings.append(_latency(server, shortest_lease))
                findings += _settings(server)
                findings += check_permissions(server, store.layout)
        except LockUnavailable as error:
            fix = "Check that it runs, and the address, credentials and TLS settings."
            findings.append(Finding("error", "connection", link.address, str(error), fix))
    return [*findings, _trial(locks)]


def _latency(server: Server, lease: float) -> Finding:
    times = []
    for _ in range(_PINGS):
        started = time.perf_counter()
        (reply,) = server.pipeline([(b"PING",)])
        times.append(time.perf_counter() - started)
        if str(reply).startswith("NOAUTH"):
            raise LockUnavailable(f"Redis at {server.address} wants a password.")
    trip = statistics.median(times)
    message = f"A round trip takes {trip * 1000:.1f} ms."
    if trip > lease * MARGIN:
        message += f" That is too slow to renew a lease of {lease:g} s reliably."
        fix = f"Move Redis closer, or use leases of at least {2 * trip / MARGIN:.1f} s."
        return Finding("error", "latency", server.address, message, fix)
    if trip > _SLOW:
        message += " Each locked task pays that at least twice."
        fix = "Move Redis closer, or look in its SLOWLOG for what keeps it busy."
        return Finding("warning", "latency", server.address, message, fix)
    return Finding("ok", "latency", server.address, message)


def _settings(server: Server) -> Iterator[Finding]:
    address = server.address
    (reply,) = server.pipeline([(b"INFO",)])
    text = decode(reply) if isinstance(reply, bytes) else ""
    info = dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))

    if version := info.get("redis_version"):
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_REDIS:
            fix = "Upgrade to Redis {}.{} or later.".format(*_OLDEST_REDIS)
            yield Finding("error", "version", address, f"Redis {version} is too old.", fix)
        else:
            product = f"Valkey {info['valkey_version']}" if "valkey_version" in info else None
            yield Finding("ok", "version", address, f"{product or f'Redis {version}'}.")

    policy, most = info.get("maxmemory_policy"), int(info.get("maxmemory", 0))
    if policy is None:
        message = "The eviction policy is unknown, because INFO does not tell it."
        fix = "Allow INFO, or see in your host's console that maxmemory-policy is noeviction."
        yield Finding("warning", "eviction", address, message, fix)
    elif policy == "noeviction":
        yield Finding("ok", "eviction", address, "Keys are never evicted.")
    else:
        when = "when memory is full" if most else "once a memory limit is set"
        message = f"maxmemory-policy is {policy}: {when}, Redis deletes locks that are held."
        yield Finding("error" if most else "warning", "eviction", address, message, _NO_EVICTION)

    if most and (share := int(info.get("used_memory", 0)) / most) >= _NEARLY_FULL:
        message = f"{share:.0%} of maxmemory is used. A full Redis refuses or evicts locks."
        yield Finding("warning", "memory", address, message, "Raise maxmemory, or delete keys.")


def _trial(locks: Locks) -> Finding:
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
    fix = "Mend the errors above, if any. The server must be a primary that accepts writes."
    return Finding("error", "lock", None, f"A real lock failed. {problem}", fix)
