"""The `redislock_*` settings of a Celery app."""

from contextlib import suppress
from typing import Any

from ..storage.celery_redis import backend_source, broker_source
from ..storage.layout import DEFAULT_PREFIX
from ..storage.sources import is_quorum, with_app_options
from ..values.errors import LockConfigError
from ..values.options import TASK_PARSERS, parse
from ..values.text import did_you_mean, quoted

_START = "redislock_"
_DEFAULTS = ("lease", "on_locked", "on_lost", "on_unavailable", "backoff")
_KNOWN = [_START + name for name in ("url", "client", "prefix", "min_replicas", "cache_url")]
_KNOWN += [_START + name for name in _DEFAULTS]


def setting(app: Any, name: str) -> Any:
    """None if it is not set, or is empty as an unset environment variable may leave it."""
    for spelling in _spellings(_START + name):
        # Not get(): from Python 3.12 it misses whatever Celery has yet to load.
        with suppress(KeyError):
            value = app.conf[spelling]
            return None if isinstance(value, str) and not value.strip() else value
    return None


def app_defaults(app: Any, subject: str) -> dict[str, Any]:
    """The app-wide defaults of task options."""
    _refuse_unknown(app, subject)
    given = {_START + name: setting(app, name) for name in _DEFAULTS}
    clean = parse(subject, given, {_START + name: TASK_PARSERS[name] for name in _DEFAULTS})
    return {name.removeprefix(_START): value for name, value in clean.items()}


def redis_of(app: Any) -> tuple[Any, str]:
    """Where the app's locks live, and their prefix."""
    _refuse_unknown(app, "Celery settings")
    source = with_app_options(_configured_source(app), app)
    key_prefix = (app.conf.broker_transport_options or {}).get("global_keyprefix", "")
    if source is None:
        found = broker_source(app) or backend_source(app)
        if found is None:
            raise LockConfigError(
                "no Redis is configured: neither the broker nor the result backend is Redis. "
                'Set redislock_url to "redis://host:6379/0". In unit tests, set it to '
                '"memory://" and install celery-redislock[testing].'
            )
        source, key_prefix = found[0], key_prefix or found[1]
    return source, key_prefix + str(setting(app, "prefix") or DEFAULT_PREFIX)


def uses_quorum(app: Any) -> bool:
    return is_quorum(_configured_source(app))


def _spellings(name: str) -> tuple[str, ...]:
    """Celery adds the app's namespace. The others are what Django and old-style settings use."""
    return name, name.upper(), f"CELERY_{name.upper()}"


def _refuse_unknown(app: Any, subject: str) -> None:
    namespace = f"{app.namespace or 'celery'}_"
    for name in map(str, app.conf):
        plain = name.lower().removeprefix(namespace.lower()).removeprefix("celery_")
        if plain in _KNOWN and name.removeprefix(namespace) in _spellings(plain):
            continue
        # Outside the namespace, Django's REDIS_LOCK_URL may be another package's.
        is_celerys = not app.namespace or name.startswith(namespace) or name.islower()
        misspelt = is_celerys and plain.replace("redis_lock_", _START) in _KNOWN
        if plain.startswith(_START) or misspelt:
            raise LockConfigError(
                f"{subject}: there is no setting {quoted(name)}.{did_you_mean(plain, _KNOWN)}"
            )


def _configured_source(app: Any) -> Any:
    client = setting(app, "client")
    return setting(app, "url") if client is None else client
