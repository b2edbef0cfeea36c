"""Wakes this process's waiters when Redis says that it is their turn, over one subscription."""

import os
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

from ..process import reset_now_and_after_fork
from ..storage.store import Store
from ..storage.subscription import subscribe
from .ticker import IDLE_EXIT

#: How often waiters ask by themselves while no subscription is up.
_DEAF_PAUSE = 0.1


class Wakeups:
    def __init__(self, store: Store) -> None:
        self._store = store
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self.channel = self._store.layout.root + b"wake:" + os.urandom(8).hex().encode()
        #: By owner, a lock that is released to wake its waiter.
        self.bells: dict[bytes, Any] = {}
        self._listeners: dict[int, _Listener] = {}
        self.last_wait = 0.0

    def wait(self, bell: Any, seconds: float) -> None:
        self.last_wait = monotonic()
        servers = self._store.broadcasters()
        hearing = False
        for index, server in enumerate(servers):
            listener = self._listeners.get(index)
            if listener is None:
                new = _Listener(self, self._listeners, index)
                listener = self._listeners.setdefault(index, new)
                if listener is new:
                    subscribe(server, self.channel, new)
            hearing = hearing or listener.active
        bell.acquire(True, max(seconds if hearing else min(seconds, _DEAF_PAUSE), 0.001))

    def ring(self, owner: bytes) -> None:
        if (bell := self.bells.get(owner)) is not None:
            with suppress(RuntimeError):  # It has already been rung.
                bell.release()

    def ring_all(self) -> None:
        for owner in self.bells.copy():
            self.ring(owner)

    def stop(self) -> None:
        self.last_wait = -IDLE_EXIT


def new_bell() -> Any:
    bell = threading.Lock()
    bell.acquire()
    return bell


class _Listener:
    def __init__(self, wakeups: Wakeups, registry: "dict[int, _Listener]", index: int) -> None:
        self._wakeups, self._registry, self._index = wakeups, registry, index
        self.on_message = wakeups.ring
        self.active = False

    def on_subscription(self, active: bool) -> None:
        self.active = active
        self._wakeups.ring_all()

    def keep_listening(self) -> bool:
        wakeups = self._wakeups
        if wakeups.bells or monotonic() < wakeups.last_wait + IDLE_EXIT:
            return True
        del self._registry[self._index]
        return False
