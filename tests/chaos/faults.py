"""Carrying out the planned faults on one node: a worker, or the caller."""

import os
import signal
from contextlib import suppress
from time import monotonic

from tests.chaos.plan import LEASE, LINK_FAULTS
from tests.chaos.recording import record
from tests.support.processes import is_dead

_AIM_FOR = LEASE
_LONG = LEASE / 4


class Node:
    def __init__(self, name, proxy, worker, history, stopping):
        self._name, self._proxy, self._worker = name, proxy, worker
        self._history, self._stopping = history, stopping

    def suffer(self, faults, start):
        for fault in faults:
            if self._stopping.wait(start + fault.at - monotonic()):
                return
            holder = self._take_aim(fault.after_body) if self._worker else None
            if fault.kind in LINK_FAULTS:
                pids = []
            elif "child" in fault.kind:
                pids = [holder] if holder else self._live_children()[:1]
            else:
                pids = [self._worker.pid, *self._live_children()]
            began = monotonic()
            getattr(self, f"_{fault.kind}")(fault.seconds, pids)
            self._proxy.heal()
            record("fault", node=self._name, kind=fault.kind, pids=pids, began=began)

    def _take_aim(self, after_body):
        """Returns a holder's pid at the moment to strike. A fault that hits none shows little."""
        give_up = monotonic() + _AIM_FOR
        while monotonic() < give_up and not self._stopping.wait(0.01):
            for body in self._history.running(self._name):
                left = body.until - monotonic()
                if after_body is None and left > _LONG and not is_dead(body.pid):
                    return body.pid
                if after_body is not None and 0 < left < _LONG:
                    self._stopping.wait(left + after_body)
                    return body.pid
        return None

    def _live_children(self):
        return [pid for pid in self._worker.children if not is_dead(pid)]

    def _kill_child(self, seconds, pids):
        _signal(pids, signal.SIGKILL)

    def _kill_worker(self, seconds, pids):
        self._worker.kill()
        self._worker.start()

    def _pause_child(self, seconds, pids):
        _signal(pids, signal.SIGSTOP)
        self._stopping.wait(seconds)
        _signal(pids, signal.SIGCONT)

    _pause_worker = _pause_child

    def _cut(self, seconds, pids):
        self._proxy.cut()
        self._stopping.wait(seconds)

    def _black_hole(self, seconds, pids):
        self._proxy.freeze()
        self._stopping.wait(seconds)

    def _slow_link(self, seconds, pids):
        self._proxy.delay = seconds / 8
        self._stopping.wait(seconds)

    def _lose_replies(self, seconds, pids):
        until = monotonic() + seconds
        while monotonic() < until and not self._stopping.wait(0.05):
            self._proxy.drop_reply(b"EVAL")


def _signal(pids, signum):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signum)
