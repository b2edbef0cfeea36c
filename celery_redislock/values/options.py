"""Options: their defaults, and how the forms that people type become values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, get_args

from celery.schedules import crontab, schedule
from celery.utils.serialization import strtobool

from .errors import LockConfigError
from .periods import Cron, Every, Period
from .text import closest, did_you_mean, quoted

Duration = float | timedelta
OnLocked = Literal["auto", "skip", "retry", "wait", "raise", "queue", "latest", "join"]
OnLost = Literal["interrupt", "continue"]
OnUnavailable = Literal["retry", "raise", "run"]

#: How long a caller blocks in place when it names no `max_wait`.
DEFAULT_WAIT = 10.0
MAX_LIMIT = 1000
_SHORTEST_LEASE = 0.1
_LONGEST = 10 * 365 * 86400.0


def milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)


@dataclass(frozen=True, slots=True)
class LockOptions:
    lease: float = 30.0
    renew: bool = True
    max_hold: float | None = None
    max_wait: float | None = None
    limit: int = 1
    stripes: int | None = None
    #: The lease in milliseconds, and the limit. As bytes they cost a bid less than as numbers.
    terms: tuple[bytes, bytes] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", (b"%d" % self.lease_ms, b"%d" % self.limit))

    @property
    def lease_ms(self) -> int:
        return milliseconds(self.lease)


@dataclass(frozen=True, slots=True)
class TaskOptions(LockOptions):
    on_locked: OnLocked = "auto"
    on_lost: OnLost = "interrupt"
    on_unavailable: OnUnavailable = "retry"
    backoff: float = 1.0
    once_per: Period | None = None
    dedupe: bool = True
    debounce: float | None = None
    ignore_period: bool = False


Parser = Callable[[Any], Any]


def seconds(least: float, most: float = _LONGEST) -> Parser:
    def parse(value: Any) -> float:
        number = math.nan
        if isinstance(value, timedelta):
            number = value.total_seconds()
        elif isinstance(value, int | float | Decimal | str) and not isinstance(value, bool):
            number = _number(value)
        if not least <= number <= most:
            at_most = " and at most ten years" if number > most else ""
            raise ValueError(f"Give seconds or a timedelta, at least {least:g} s{at_most}.")
        return number

    return parse


def count(least: int, most: int) -> Parser:
    def parse(value: Any) -> int:
        number = math.nan if isinstance(value, bool) else _number(value)
        if not (least <= number <= most and number.is_integer()):
            raise ValueError(f"Give a whole number from {least} to {most:,}.")
        return int(number)

    return parse


def flag(value: Any) -> bool:
    try:
        return bool(strtobool(str(value).strip()))
    except TypeError:
        raise ValueError("Give True or False.") from None


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _choice(literal: Any) -> Parser:
    choices: tuple[str, ...] = get_args(literal)

    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            listed = ", ".join(map(quoted, choices))
            raise ValueError(f"Give one of {listed}.{did_you_mean(word, choices)}")
        return word

    return parse


def _period(value: Any) -> Period:
    if isinstance(value, crontab):
        return Cron(value)
    try:
        return Every(seconds(0.01)(value.run_every if isinstance(value, schedule) else value))
    except ValueError as problem:
        raise ValueError(f"{problem} A crontab works too.") from None


LOCK_PARSERS: dict[str, Parser] = {
    "lease": seconds(_SHORTEST_LEASE),
    "renew": flag,
    "max_hold": seconds(_SHORTEST_LEASE),
    "max_wait": seconds(0, math.inf),
    "limit": count(1, MAX_LIMIT),
    "stripes": count(1, 2**31),
}
TASK_PARSERS: dict[str, Parser] = LOCK_PARSERS | {
    "on_locked": _choice(OnLocked),
    "on_lost": _choice(OnLost),
    "on_unavailable": _choice(OnUnavailable),
    "backoff": seconds(0.001),
    "once_per": _period,
    "dedupe": flag,
    "debounce": seconds(0.001),
}
CALL_PARSERS: dict[str, Parser] = {
    "on_locked": TASK_PARSERS["on_locked"],
    "max_wait": TASK_PARSERS["max_wait"],
    "ignore_period": flag,
}


def parse(subject: str, given: Mapping[str, Any], parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """Clean values for the given options. None stands for an option's default."""
    clean = {}
    for option, value in given.items():
        if option not in parsers:
            match = closest(str(option), parsers)
            fix = f"Did you mean {quoted(match)}?" if match else f"Use {', '.join(parsers)}."
            raise LockConfigError(f"{subject}: there is no option {quoted(option)}. {fix}")
        if value is not None:
            try:
                clean[option] = parsers[option](value)
            except ValueError as problem:
                raise LockConfigError(
                    f"{subject}: {option}={value!r} is not valid. {problem}"
                ) from None
    return clean


def check_combination(subject: str, options: TaskOptions) -> None:
    if options.once_per and options.on_locked in ("queue", "latest"):
        raise LockConfigError(
            f"{subject}: once_per skips calls, and on_locked={quoted(options.on_locked)} keeps "
            'them. Remove once_per, or use on_locked="auto" or "retry".'
        )
    if options.once_per and options.limit > 1:
        raise LockConfigError(
            f"{subject}: once_per allows one run per period, and limit={options.limit} allows "
            "several at once. Remove one of them."
        )
