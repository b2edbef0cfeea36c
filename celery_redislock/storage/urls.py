"""The URLs that `redislock_url` takes. No error quotes one: any part may be a password."""

import re
from typing import Any
from urllib.parse import urlsplit

import redis

from ..values.errors import LockConfigError
from ..values.text import quoted
from .cluster import ClusterLink
from .dial import Dial
from .failover import FailoverLink
from .failover_list import FirstPrimary
from .link import Link
from .memory import memory_client
from .sentinel import Sentinels
from .server import DEFAULT_TIMEOUT
from .slots import Place, SlotMap

#: Ours, and what redis-py calls each.
_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "redis+cluster": "redis",
    "rediss+cluster": "rediss",
    "sentinel": "redis",
    "unix": "unix",
    "socket": "unix",
    "redis+socket": "unix",
}
_SENTINEL_PORT = 26379
_NEXT_URL = r"\s*(?=[A-Za-z+]+://)"
#: An @ in the query ends a password that had a ? in it, except in a credential or a file's name.
_STRAY_AT = re.compile(r"(^|&)(?!(\w*(password|username)|ssl_\w+)=)[^&]*@")
_ESCAPE_HINT = "Write / ? # @ in a password as %2F %3F %23 %40."


def quorum_members(text: str) -> list[str]:
    """Commas make a list where only text can be given, as in an environment variable."""
    return re.split("," + _NEXT_URL, text.strip().rstrip(","))


def scheme_of(url: str) -> str:
    scheme, separator, _ = url.strip().partition("://")
    return scheme.lower() if separator else ""


def link_to(text: str, sentinel_options: dict[str, Any] | None = None) -> Link:
    """Semicolons part the Sentinels, a cluster's first contacts, or a failover list."""
    urls = re.split(";" + _NEXT_URL, text.strip().rstrip(";"))
    scheme = scheme_of(urls[0])
    if scheme == "memory":
        return Dial.of(memory_client().connection_pool).server()
    dials = [_dial(url) for url in urls]
    if scheme == "sentinel":
        return FailoverLink(_sentinels(dials, sentinel_options or {}))
    dials = list(map(_checked, dials))
    if scheme.endswith("+cluster"):
        if dials[0].settings.get("db"):
            raise _invalid("A cluster has only database 0.")
        return ClusterLink(SlotMap(dials[0], [_host_and_port(dial) for dial in dials]))
    servers = [dial.server() for dial in dials]
    return servers[0] if len(servers) == 1 else FailoverLink(FirstPrimary(servers))


def _dial(url: str) -> Dial:
    scheme = scheme_of(url)
    if scheme not in _SCHEMES:
        known = ", ".join(f"{name}://" for name in (*_SCHEMES, "memory"))
        raise _invalid(f"It must start with one of {known}.")
    url = f"{_SCHEMES[scheme]}://{url.strip().partition('://')[2]}"
    try:
        parts, settings = urlsplit(url), dict(redis.connection.parse_url(url))
        settings.get("host", "").encode("idna")  # As the resolver will.
    except ValueError:
        raise _invalid(f"Check its host, its port and its options. {_ESCAPE_HINT}") from None
    kind = settings.pop("connection_class", redis.Connection)
    if parts.scheme == "unix":
        settings.setdefault("db", settings.pop("virtual_host", 0))
        if not parts.path or parts.netloc.rpartition("@")[2]:
            raise _invalid(
                f"A socket's path follows three slashes: unix:///run/redis.sock. {_ESCAPE_HINT}"
            )
    elif not re.fullmatch(r"/*\d*/*", parts.path):
        raise _invalid(f"After the host comes the database's number. {_ESCAPE_HINT}")
    else:
        settings.setdefault("host", "localhost")
        settings.setdefault("port", _SENTINEL_PORT if scheme == "sentinel" else 6379)
    if parts.fragment or _STRAY_AT.search(parts.query):
        raise _invalid(_ESCAPE_HINT)
    if parts.scheme == "rediss":
        # Celery also writes CERT_REQUIRED, and redis-py 5 checks no host name unless told to.
        demand = str(settings.get("ssl_cert_reqs", "required")).lower().removeprefix("cert_")
        settings["ssl_cert_reqs"] = demand
        settings.setdefault("ssl_check_hostname", demand != "none")
    for pool_option in ("max_connections", "timeout"):
        settings.pop(pool_option, None)
    return Dial(kind, settings)


def _sentinels(dials: list[Dial], options: dict[str, Any]) -> Sentinels:
    """As for Celery, the URL's credentials and database are the primary's."""
    own = dict(options.get("sentinel_kwargs") or {})
    options = dict(options)
    for dial in dials:
        for name in ("master_name", "min_other_sentinels"):
            if name in dial.settings:
                options[name] = dial.settings.pop(name)
        for name in ("username", "password"):
            if f"sentinel_{name}" in dial.settings:
                own[name] = dial.settings.pop(f"sentinel_{name}")
    if not str(min_others := options.get("min_other_sentinels", 0)).isdecimal():
        raise _invalid("min_other_sentinels must be a whole number.")
    clients = [redis.Redis(*_host_and_port(dial), **own) for dial in dials]
    sentinels = [Dial.of(client.connection_pool).server() for client in clients]
    return Sentinels(options.get("master_name"), sentinels, _checked(dials[0]), int(min_others))


def _host_and_port(dial: Dial) -> Place:
    return dial.settings["host"], dial.settings["port"]


def _checked(dial: Dial) -> Dial:
    try:
        dial.unconnected(DEFAULT_TIMEOUT)
    except (TypeError, ValueError, redis.RedisError) as problem:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(problem))
        raise _invalid(
            f"It cannot have the option {quoted(unknown[1])}."
            if unknown
            else "Check its options; ssl_cert_reqs is required, optional or none."
        ) from None
    return dial


def _invalid(advice: str) -> LockConfigError:
    return LockConfigError(f"The Redis URL is not valid. {advice}")
