"""Which commands, keys and channels a server denies us."""

import re
import secrets
from collections.abc import Iterator
from importlib import resources
from typing import Literal, NamedTuple

from hiredis import ReplyError

from ..storage.layout import Layout
from ..storage.server import DEFAULT_TIMEOUT, Server
from ..storage.wire import BROKEN, Command, pack_command
from ..values.text import decode
from .facts import Finding

_SCRIPT_CALL = re.compile(r"redis\.p?call\('([A-Z]+)'")
_MOST_ARGUMENTS = 4
_PUB_SUB = {"PUBLISH", "SUBSCRIBE", "PING", "the channels"}


class Need(NamedTuple):
    level: Literal["warning", "error"]
    harm: str
    #: Commands, "the keys" and "the channels".
    names: set[str]


def lock_needs(with_cache: bool) -> list[Need]:
    return [
        Need("error", "Locks fail", _to_run("storage")),
        Need("warning", "Waiters are not woken by a release", _PUB_SUB),
        Need("warning", "The cache fails", _to_cache() if with_cache else set()),
        Need("warning", "`locks list` fails", {"SCAN"}),
    ]


def cache_needs() -> list[Need]:
    return [
        Need("error", "The cache fails", _to_cache()),
        Need("warning", "local_ttl does not work", _PUB_SUB),
    ]


def check_permissions(server: Server, layout: Layout, needs: list[Need]) -> Iterator[Finding]:
    """Each gap is named once, under the first need that it harms."""
    commands = {name for need in needs for name in need.names if name.isupper()}
    denied = _denied(server, commands, layout.lock_key(f"check:{secrets.token_hex(8)}"))
    if not denied:
        yield Finding("ok", "permissions", server.address, "All that is needed is allowed.")
    pattern = decode(layout.root) + "*"
    rules = {"the keys": f"~{pattern}", "the channels": f"&{pattern}"}
    for level, harm, names in needs:
        if gaps := sorted(names & denied):
            denied -= names
            message = f"{harm}: this user is denied {', '.join(gaps)}."
            grant = " ".join(rules.get(gap, f"+{gap.lower()}") for gap in gaps)
            fix = f"ACL SETUSER <user> {grant}"
            yield Finding(level, "permissions", server.address, message, fix)


def _to_run(package: str) -> set[str]:
    scripts = (resources.files("celery_redislock") / package / "lua").iterdir()
    calls = {name for script in scripts for name in _SCRIPT_CALL.findall(script.read_text("utf-8"))}
    return (calls | {"EVAL", "EVALSHA", "the keys"}) - _PUB_SUB


def _to_cache() -> set[str]:
    return _to_run("cache") | {"MGET"}


def _denied(server: Server, commands: set[str], key: bytes) -> set[str]:
    """Tries each command, since a restricted user may not ask ACL.

    Redis counts the arguments before it checks permission, so each number of them is tried. They
    are all the one scratch key, so nothing else can be touched.
    """
    tries: list[Command] = [
        (name, *[key] * count)
        for name in sorted(commands - {"SUBSCRIBE"})
        for count in range(_MOST_ARGUMENTS + 1)
    ]
    cleanup: list[Command] = [("PEXPIRE", key, 1), ("DEL", key)]
    replies = server.pipeline([*tries, *cleanup])
    outcomes = [(str(command[0]), reply) for command, reply in zip(tries, replies, strict=False)]
    outcomes.append(("SUBSCRIBE", _subscribe(server, key)))
    denied = set()
    for name, reply in outcomes:
        error = str(reply) if isinstance(reply, ReplyError) else ""
        if "unknown command" in error or (error.startswith("NOPERM") and "to run" in error):
            denied.add(name)
        elif error.startswith("NOPERM"):
            denied.add("the channels" if name in _PUB_SUB else "the keys")
    return denied


def _subscribe(server: Server, channel: bytes) -> object:
    try:
        wire = server.dedicated_wire()
        try:
            return wire.exchange(pack_command((b"SUBSCRIBE", channel)), 1, DEFAULT_TIMEOUT)[0]
        finally:
            wire.close()
    except BROKEN as error:
        return ReplyError(f"unknown command: {error}")  # Some proxies hang up on it.
