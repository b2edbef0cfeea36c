"""Which commands, keys and channels a server denies us."""

import re
import secrets
from collections.abc import Iterator
from importlib import resources

from hiredis import ReplyError

from ..storage.layout import Layout
from ..storage.server import DEFAULT_TIMEOUT, Server
from ..storage.wire import BROKEN, Command, pack_command
from ..values.text import decode
from .findings import Finding

_SCRIPT_CALL = re.compile(r"redis\.p?call\('([A-Z]+)'")
_MOST_ARGUMENTS = 4
_WAKE_UPS = {"PUBLISH", "SUBSCRIBE", "PING", "the channels"}


def commands_in_scripts(package: str) -> set[str]:
    scripts = (resources.files("celery_redislock") / package / "lua").iterdir()
    return {name for script in scripts for name in _SCRIPT_CALL.findall(script.read_text("utf-8"))}


def check_permissions(server: Server, layout: Layout) -> Iterator[Finding]:
    for_locks = (commands_in_scripts("storage") | {"EVAL", "EVALSHA", "the keys"}) - _WAKE_UPS
    needs = [
        ("error", "Locks fail", for_locks),
        ("warning", "Waiters are not woken by a release", _WAKE_UPS),
        ("warning", "The cache fails", commands_in_scripts("cache") - for_locks - _WAKE_UPS),
        ("warning", "`locks list` fails", {"SCAN"}),
    ]
    commands = {name for *_, names in needs for name in names if name.isupper()}
    denied = _denied(server, commands, layout.lock_key(f"check:{secrets.token_hex(8)}"))
    pattern = decode(layout.root) + "*"
    rules = {"the keys": f"~{pattern}", "the channels": f"&{pattern}"}
    for level, harm, names in needs:
        if gaps := sorted(names & denied):
            grant = " ".join(rules.get(gap, f"+{gap.lower()}") for gap in gaps)
            yield Finding(
                "error" if level == "error" else "warning",
                "permissions",
                server.address,
                f"{harm}: this user is denied {', '.join(gaps)}.",
                f"ACL SETUSER <user> {grant}",
            )
    if not denied:
        yield Finding("ok", "permissions", server.address, "All that locks need is allowed.")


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
            denied.add("the channels" if name in _WAKE_UPS else "the keys")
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
