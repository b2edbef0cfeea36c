"""What a call does about a held lock. Policies decide, and touch no socket."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..values.options import DEFAULT_WAIT, OnLocked, TaskOptions

Action = Literal["skip", "retry", "wait", "raise", "park"]

HOUR = 3600.0


@dataclass(frozen=True, slots=True)
class Conflict:
    #: A holder is the same task with the same key.
    duplicate: bool
    #: The lock is a stripe, and no holder has this call's key.
    stripe_mate: bool
    #: The call has links or is part of a canvas.
    has_dependents: bool
    #: The call is a retry, a replacement, or the holder's own: it must run.
    protected: bool
    #: There is no broker to go back to.
    inline: bool
    #: It has already blocked for as long as it may.
    waited: bool


@dataclass(frozen=True, slots=True)
class Policy:
    choose: Callable[[Conflict], Action]
    max_wait: float = HOUR
    #: A plain `delay()` shares the result of a duplicate that is queued or running.
    claims: bool = False
    #: Its first bid already stands in line.
    blocks: bool = False
    #: The kind of ticket that park.lua gives it. Its calls go behind those that are parked.
    parks_as: Literal["queue", "latest", "join"] | None = None
    #: A plain `delay()` is parked as it is made, which fixes its place.
    parks_at_publish: bool = False


POLICIES: dict[OnLocked, Policy] = {
    "auto": Policy(
        lambda conflict: "skip" if conflict.duplicate and not conflict.has_dependents else "retry",
        claims=True,
    ),
    "skip": Policy(lambda conflict: "retry" if conflict.stripe_mate else "skip", claims=True),
    "retry": Policy(lambda conflict: "retry"),
    "wait": Policy(lambda conflict: "wait", DEFAULT_WAIT, blocks=True),
    "raise": Policy(lambda conflict: "raise"),
    "queue": Policy(lambda conflict: "park", math.inf, parks_as="queue", parks_at_publish=True),
    "latest": Policy(lambda conflict: "park", math.inf, parks_as="latest", parks_at_publish=True),
    "join": Policy(lambda conflict: "park", math.inf, parks_as="join", claims=True),
}


def decide(policy: Policy, conflict: Conflict) -> Action:
    action = policy.choose(conflict)
    if conflict.waited:
        action = "raise"
    if conflict.protected and action in ("skip", "raise"):
        action = "retry"
    if conflict.inline and action in ("retry", "park"):
        action = "raise" if conflict.waited else "wait"
    return action


def max_wait(options: TaskOptions, inline: bool = False) -> float:
    if options.max_wait is not None:
        return options.max_wait
    return DEFAULT_WAIT if inline else POLICIES[options.on_locked].max_wait
