"""Events and gates shared by processes through files, so they work while Redis is down."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

from testbed import wait_until

JOURNAL_VARIABLE = "TEST_JOURNAL"


class Event(SimpleNamespace):
    """Has `event` (its name), `pid`, `time` (of `time.time()`) and the recorded fields."""


class Journal:
    def __init__(self, directory=None):
        """Without `directory`, the journal of the setup that is loading the tasks module."""
        self.directory = directory or os.environ.get(JOURNAL_VARIABLE)

    @property
    def env(self):
        """What another process needs in its environment for `Journal()` to be this one."""
        return {JOURNAL_VARIABLE: str(self.directory)}

    @property
    def _events_path(self):
        return Path(self.directory, "events.jsonl")

    def _gate_path(self, gate):
        return Path(self.directory, f"{quote(str(gate), safe='')}.gate")

    def record(self, event, /, **fields):
        entry = {"event": event, "pid": os.getpid(), "time": time.time(), **fields}
        # One appending write, so that lines of different processes never mix.
        with self._events_path.open("ab", buffering=0) as events:
            events.write(json.dumps(entry, default=repr).encode() + b"\n")

    def events(self, event=None, /, **fields):
        """The events so far, oldest first, that have this name and these field values."""
        wanted = fields if event is None else {"event": event, **fields}
        text = self._events_path.read_text() if self._events_path.exists() else ""
        entries = map(json.loads, text.split("\n")[:-1])
        return [Event(**entry) for entry in entries if wanted.items() <= entry.items()]

    def wait_for(self, event, /, *, timeout=30, **fields):
        """The first such event, once there is one."""
        return self.wait_for_count(1, event, timeout=timeout, **fields)[0]

    def wait_for_count(self, count, event, /, *, timeout=30, **fields):
        """All such events, once there are at least `count`."""
        wait_until(
            lambda: len(self.events(event, **fields)) >= count,
            timeout,
            lambda: f"{count} of {event!r} {fields}, and saw {len(self.events(event, **fields))}",
        )
        return self.events(event, **fields)

    def open_gate(self, gate):
        self._gate_path(gate).touch()

    def is_open(self, gate):
        return self._gate_path(gate).exists()

    def wait_at_gate(self, gate, timeout=60):
        """Block a task body, in short sleeps, until the test opens `gate`."""
        wait_until(lambda: self.is_open(gate), timeout, f"gate {gate!r} to open")

    def clear(self):
        """Forget the events. Gates stay open, so that no body is left waiting at one."""
        self._events_path.unlink(missing_ok=True)
