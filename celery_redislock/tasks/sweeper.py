"""Each worker looks after the locks whose holder died, was not a task, or did not hand on."""

import threading
from time import monotonic
from typing import Any

from billiard.exceptions import WorkerLostError
from celery import states
from celery.backends.base import DisabledBackend

from ..process import logger, start_thread
from ..storage.calls import Calls
from ..storage.link import Keys
from ..storage.records import Holder
from ..timing.keeper import Keeper
from ..values.errors import LockUnavailable
from ..values.text import printable, quoted
from .apps import is_ours
from .hand_off import hand_off

_PAUSE = 0.25
#: Asking every slot of a cluster takes longer, so it is done less often.
_PAUSE_PER_SECOND_SPENT = 50
_LONGEST_PAUSE = 3.0


class Sweeper:
    def __init__(self, app: Any, keeper: Keeper, calls: Calls) -> None:
        self._app, self._keeper, self._calls = app, keeper, calls
        self._stopped = threading.Event()
        self._pause = _PAUSE
        #: The locks whose trouble has been logged, so that it is not logged at every sweep.
        self._failing: set[Keys] = set()

    def start(self) -> None:
        start_thread("sweeper", self._run)

    def stop(self) -> None:
        self._stopped.set()

    def sweep(self, producer: Any) -> bool:
        """Returns whether it handed anything on, in which case there may be more."""
        started = monotonic()
        due = self._calls.due(str(self._app.main))
        spent = monotonic() - started
        self._pause = min(max(_PAUSE, spent * _PAUSE_PER_SECOND_SPENT), _LONGEST_PAUSE)
        self._failing.intersection_update(due)
        return sum(self._look_after(keys, producer) for keys in due) > 0

    def _look_after(self, keys: Keys, producer: Any) -> bool:
        try:
            offers, orphans = self._calls.sweep(keys)
            hand_off(self._app, self._keeper, offers, producer)
            for orphan in orphans:
                if is_ours(self._app, orphan.about):
                    self._fail(keys, orphan, producer)
        except Exception:  # One lock's trouble must not hold up the others.
            if keys not in self._failing:
                self._failing.add(keys)
                name = quoted(self._keeper.store.layout.name_of(keys[0]))
                logger.exception("The sweep of the lock %s failed, and will be repeated.", name)
            return False
        return any(is_ours(self._app, offer.ticket) for offer in offers)

    def _run(self) -> None:
        # Not the app's pool: a prefork parent may fork while this thread has the pool's lock.
        with self._app.connection_for_write() as connection:
            producer = self._app.amqp.Producer(connection, auto_declare=False)
            busy = False
            while not self._stopped.wait(0 if busy else self._pause):
                busy = False
                try:
                    busy = self.sweep(producer)
                except LockUnavailable as error:
                    logger.debug("The sweep waits for Redis. %s", error)
                except Exception:
                    logger.exception("The sweep for parked calls failed, and will be repeated.")

    def _fail(self, keys: Keys, orphan: Holder, producer: Any) -> None:
        """Callers were given this run's result in place of their own, so it must not hang."""
        store, about = self._keeper.store, orphan.about
        task = self._app.tasks.get(about["task"])
        backend = task.backend if task else self._app.backend
        name = quoted(store.layout.name_of(keys[0]))
        message = f"{orphan} died while it held the lock {name}."
        stores = not (isinstance(backend, DisabledBackend) or (task and task.ignore_result))
        # One that has its result did not die: only its release was lost.
        if not stores or backend.get_state(about["id"]) not in states.READY_STATES:
            logger.error("%s", printable(message))
            if stores:
                backend.mark_as_failure(about["id"], WorkerLostError(message))
        _, offers = store.settle(keys, about["job"], about["message"], "unwatch")
        hand_off(self._app, self._keeper, offers, producer)
