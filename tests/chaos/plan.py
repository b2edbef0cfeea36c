"""The calls and faults of a run, drawn from its seed."""

import random
from itertools import cycle, islice
from typing import NamedTuple

LEASE = 2.0
VISIBILITY_TIMEOUT = 2.5 * LEASE
CALLER = "caller"
#: Each worker's pool.
WORKERS = {"w1": "prefork", "w2": "prefork", "w3": "prefork", "w4": "threads"}


class Kind(NamedTuple):
    """A task. Kinds with the same `family` share their locks."""

    policy: str
    acks_late: bool
    family: str
    limit: int = 1


def _kinds():
    for acks_late in (True, False):
        ack = "late" if acks_late else "early"
        for policy in ("auto", "skip", "retry", "wait", "raise"):
            yield f"{policy}-{ack}", Kind(policy, acks_late, "mixed")
        for policy in ("queue", "latest", "join"):
            yield f"{policy}-{ack}", Kind(policy, acks_late, policy)
        for policy in ("retry", "queue"):
            yield f"{policy}3-{ack}", Kind(policy, acks_late, "three", limit=3)


KINDS = dict(_kinds())
KEYS_PER_FAMILY = {"mixed": 6, "queue": 3, "latest": 2, "join": 2, "three": 1}

KILLS = ("kill_child", "kill_worker")
PAUSES = ("pause_child", "pause_worker")
OUTAGES = ("cut", "black_hole", "slow_link")
LINK_FAULTS = (*OUTAGES, "lose_replies")
FAULTS = (*KILLS, *PAUSES, *LINK_FAULTS)


class PlannedCall(NamedTuple):
    at: float
    number: int
    kind: str
    key: str
    seconds: float
    #: "return", "raise", or "retry" for one `self.retry()`.
    ending: str
    #: With an id of its own, a call is not deduplicated, and is not parked at publish.
    own_id: bool


class PlannedFault(NamedTuple):
    at: float
    kind: str
    target: str
    seconds: float
    #: Strike this long after a body's end, at its release and hand-off. None: inside a long body.
    after_body: float | None


def plan_calls(seed, count, duration, kinds, long_share):
    """Calls come in bursts on one key, so that they meet."""
    chance, calls = random.Random(f"calls {seed}"), []
    while len(calls) < count:
        kind = chance.choice(kinds)
        family = KINDS[kind].family
        key = f"{family}:{chance.randrange(KEYS_PER_FAMILY[family])}"
        at = duration * len(calls) / count
        for _ in range(chance.randint(1, 6)):
            is_long = chance.random() < long_share
            seconds = chance.uniform(0.5, 2) * LEASE if is_long else chance.uniform(0, 0.03)
            [ending] = chance.choices(("return", "raise", "retry"), (94, 3, 3))
            own_id = chance.random() < 0.25
            calls.append(PlannedCall(at, len(calls), kind, key, round(seconds, 3), ending, own_id))
            at += chance.uniform(0, 0.5) * duration / count
    return calls[:count]


def plan_faults(seed, count, duration, kinds):
    """The kinds take turns, so that a short run has them all."""
    chance, faults = random.Random(f"faults {seed}"), []
    turns = list(islice(cycle(kinds), count))
    chance.shuffle(turns)
    for index, kind in enumerate(turns):
        targets = [w for w, pool in WORKERS.items() if pool == "prefork" or "child" not in kind]
        targets += [CALLER] if kind in LINK_FAULTS else []
        recent = [fault.target for fault in faults[-2:]]
        target = chance.choice([target for target in targets if target not in recent])
        leases = chance.uniform(0.1, 0.4) if chance.random() < 0.25 else chance.uniform(1.1, 2.6)
        at = duration * (index + chance.random()) / count
        after_body = chance.uniform(0, 0.005) if chance.random() < 0.4 else None
        faults.append(PlannedFault(at, kind, target, round(leases * LEASE, 3), after_body))
    return faults
