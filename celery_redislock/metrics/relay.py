"""Carries prefork children's observations to the parent, which is the one that is scraped.

So counts outlive a child, and there is no directory of files to set up and clean.
"""

import json
import os
import time
from collections import deque
from collections.abc import Sequence

from ..process import start_thread
from ..values.text import compact_json
from .series import Sink

_MOST_UNSENT = 100_000
_READ_SIZE = 1 << 16
#: Reading in batches keeps this thread out of the way of the parent's event loop.
_READ_PAUSE = 0.02


class Relay:
    """Made in the parent before it forks."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        self._unsent: deque[bytes] = deque(maxlen=_MOST_UNSENT)
        start_thread("metrics", self._receive)

    def send(self, name: str, labels: Sequence[str], amount: float) -> None:
        """Never blocks. What does not fit in the pipe goes with the next observation."""
        self._unsent.append(compact_json((name, labels, amount)).encode() + b"\n")
        self.flush()

    def flush(self) -> None:
        while True:
            try:
                line = self._unsent.popleft()
                os.write(self._writing, line)  # A short line is written whole or not at all.
            except IndexError:
                return
            except BlockingIOError:
                self._unsent.appendleft(line)
                return

    def _receive(self) -> None:
        rest = b""
        while data := os.read(self._reading, _READ_SIZE):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                self._sink(*json.loads(line))
            if len(data) < _READ_SIZE // 2:
                time.sleep(_READ_PAUSE)
