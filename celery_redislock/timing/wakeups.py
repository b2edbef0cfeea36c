"""Wakes this process's waiters when Redis says that it is their turn, over one subscription."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from ..forks import reset_now_and_after_fork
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
        #: Counts the wake-ups that may have been for a bell that was not up yet.
        self.unheard = 0
        self._listeners: dict[int, _Listener] = {}
        self.last_wait = 0.0

    @contextmanager
    def bell(self, owner: bytes, unheard: int) -> Iterator[Any]:
        """`unheard` is the count from before the owner joined the line."""
        bell = threading.Lock()
        bell.acquire()
        try:
            self.bells[owner] = bell
            if self.unheard != unheard:
                self.ring(owner)
            yield bell
        finally:
            self.bells.pop(owner, None)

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
        if owner not in self.bells:
            self.unheard += 1
        if (bell := self.bells.get(owner)) is not None:
            with suppress(RuntimeError):  # It has already been rung.
                bell.release()

    def ring_all(self) -> None:
        self.unheard += 1
        for owner in self.bells.copy():
            self.ring(owner)

    def stop(self) -> None:
        self.last_wait = -IDLE_EXIT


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
