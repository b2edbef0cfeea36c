"""What happened in a run, put together from its events."""

import json
import math
import threading
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

from tests.chaos.plan import KILLS, LINK_FAULTS, PAUSES


@dataclass
class Attempt:
    """One delivery of a message to a worker slot. Only some get to run the body."""

    name: str
    id: str
    node: str
    pid: int
    retries: int
    taken: float
    kind: str | None = None
    key: str | None = None
    number: int | None = None
    token: int | None = None
    entered: float | None = None
    #: What it wrote to the fenced counter.
    count: int | None = None
    refused: bool = False
    left: float | None = None
    worked: bool = False
    ended: float | None = None
    state: str | None = None
    error: str | None = None

    def __str__(self):
        return f"{self.kind}[{self.id}] (attempt {self.name}, {self.node}, pid {self.pid})"


class History:
    def __init__(self, events=()):
        self.events = defaultdict(list)
        self.attempts = {}
        self.attempts_of = defaultdict(list)
        for event in events:
            self.add(event)

    def add(self, fields):
        event = SimpleNamespace(**fields)
        self.events[event.event].append(event)
        if event.event == "taken":
            new = Attempt(event.attempt, event.id, event.node, event.pid, event.retries, event.time)
            self.attempts[new.name] = new
            self.attempts_of[new.id].append(new)
        attempt = self.attempts.get(fields.get("attempt"))
        if event.event == "entered":
            attempt.kind, attempt.key, attempt.number = event.kind, event.key, event.number
            attempt.token, attempt.entered = event.token, event.time
        elif event.event == "wrote":
            attempt.count, attempt.refused = event.count, event.count is None
        elif event.event == "left":
            attempt.left, attempt.worked = event.time, event.worked
        elif event.event == "ended":
            attempt.ended, attempt.state, attempt.error = event.time, event.state, event.error

    @property
    def bodies(self):
        """The attempts that ran the body, in the order in which they began it."""
        return sorted((a for a in self.attempts.values() if a.entered), key=lambda a: a.entered)

    def faults(self, kinds):
        return [fault for fault in self.events["fault"] if fault.kind in kinds]

    def death(self, pid, after):
        """When the process was killed; infinity if it never was."""
        kills = (f for f in self.faults(KILLS) if pid in f.pids and f.time > after)
        return min((kill.began for kill in kills), default=math.inf)

    def end_of(self, body):
        return body.left or body.ended or self.death(body.pid, body.taken)

    def stopped(self, pid, start, end):
        """For how many seconds of this time the process was paused, or got no CPU."""
        return _covered(self._stops(pid), start, end)

    def hindered(self, node, pid, start, end):
        """For how many seconds of this time the process was stopped, or could not rely on Redis."""
        outages = [fault for fault in self.faults(LINK_FAULTS) if fault.node == node]
        return _covered(self._stops(pid) + outages + self.events["machine_stalled"], start, end)

    def _stops(self, pid):
        pauses = [fault for fault in self.faults(PAUSES) if pid in fault.pids]
        return pauses + [stall for stall in self.events["stalled"] if stall.pid == pid]


def _covered(spans, start, end):
    total = 0.0
    for span in sorted((s for s in spans if s.time > start), key=lambda span: span.began):
        if (length := min(span.time, end) - max(span.began, start)) > 0:
            total, start = total + length, span.time
    return total


class LiveHistory(History):
    """Follows a file that is still being written."""

    def __init__(self, file):
        super().__init__()
        self._file, self._unfinished_line = file, b""
        self._running = {}
        self._reading = threading.Lock()

    def catch_up(self):
        """Returns how many events are new."""
        with self._reading:
            *lines, self._unfinished_line = (self._unfinished_line + self._file.read()).split(b"\n")
            for fields in map(json.loads, lines):
                self.add(fields)
                if fields["event"] == "entered":
                    self._running[fields["attempt"]] = self.events["entered"][-1]
                elif fields["event"] in ("left", "ended"):
                    self._running.pop(fields["attempt"], None)
            return len(lines)

    def running(self, node):
        """The "entered" events of the bodies on a node that have not been seen to end."""
        self.catch_up()
        return [body for body in self._running.copy().values() if body.node == node]
