"""Under prefork, the parent stands in for its children.

A child that holds the GIL cannot renew, and a killed one cannot release. So each child notes its
leases in memory that it shares with the parent, which costs no system call. The parent renews
them while the child lives, and releases them once it is dead.
"""

import marshal
import math
import mmap
import os
import socket
import struct
import tempfile
import zlib
from contextlib import suppress
from time import monotonic
from typing import IO, Any

from ..forks import reset_now_and_after_fork
from ..storage.store import RENEWED, Store
from ..values.errors import LockUnavailable
from ..values.options import LockOptions
from .lease import RENEW_AFTER, Lease
from .ticker import Ticker
from .watchdog import renew

_SLOTS, _SLOT_SIZE = 255, 4096
# A slot has three frames, each with one writer: the parent's latest renewal, the owner that the
# child's watchdog has given up on, and the child's note.
_DISMISSAL, _NOTE = 128, 256
_FRAME = struct.Struct("II")
_EMPTY = _FRAME.pack(0, 0)
_TICK = 0.05
_RELEASE_TIMEOUT = 0.25


def _write(memory: mmap.mmap, offset: int, value: Any) -> None:
    data = marshal.dumps(value)
    framed = _FRAME.pack(len(data), zlib.crc32(data)) + data
    memory[offset : offset + len(framed)] = framed


def _read(memory: mmap.mmap, offset: int) -> Any:
    """None for an empty frame, and for one that is being written at this moment."""
    length, checksum = _FRAME.unpack_from(memory, offset)
    data = memory[offset + _FRAME.size : offset + _FRAME.size + min(length, _SLOT_SIZE)]
    return marshal.loads(data) if length and zlib.crc32(data) == checksum else None


def _nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # A container may have no directory to write to.
        return open(os.memfd_create("redislock"), "r+b")
    return tempfile.TemporaryFile()


class Notes:
    """The child's side. Byte 0 counts the slots that have been used; slot 0 has nothing else."""

    def __init__(self, to_parent: socket.socket) -> None:
        with _nameless_file() as file:
            file.truncate((_SLOTS + 1) * _SLOT_SIZE)
            self._memory = mmap.mmap(file.fileno(), 0)
            socket.send_fds(to_parent, [b"%d" % os.getpid()], [file.fileno()])
        self._free = list(range(_SLOTS, 0, -1))
        self._slots: dict[Lease, int] = {}

    def write(self, lease: Lease) -> None:
        """Called before the bid is sent. A lease that finds no slot has no backup."""
        memory = self._memory
        if (slot := self._slots.get(lease)) is None:
            if len(lease.keys[0]) + len(lease.keys[1]) > _SLOT_SIZE - 512 or not self._free:
                return
            # No call in these lines, so neither another thread nor a time limit comes between.
            lease.backup = self
            slot = self._slots[lease] = self._free[-1]
            del self._free[-1]
            if slot > memory[0]:
                memory[0] = slot
        options = lease.options
        terms = (options.lease, options.renew, options.max_hold, options.limit)
        note = (lease.owner, lease.keys, lease.channel, lease.granted_at, terms)
        _write(memory, slot * _SLOT_SIZE + _NOTE, note)

    def erase(self, lease: Lease) -> None:
        if lease in self._slots:
            slot = self._slots[lease]
            offset = slot * _SLOT_SIZE + _NOTE
            self._memory[offset : offset + _FRAME.size] = _EMPTY
            del self._slots[lease]
            self._free.append(slot)

    def dismiss(self, lease: Lease) -> None:
        if (slot := self._slots.get(lease)) is not None:
            _write(self._memory, slot * _SLOT_SIZE + _DISMISSAL, lease.owner)

    def deadline(self, lease: Lease) -> float:
        offset = self._slots.get(lease, 0) * _SLOT_SIZE
        for _ in range(3 if offset else 0):
            if (renewal := _read(self._memory, offset)) and renewal[0] == lease.owner:
                return float(renewal[1])
        return 0.0


class _Child:
    def __init__(self, pid: int, memory: mmap.mmap) -> None:
        self.pid, self.memory = pid, memory
        self._known: dict[int, tuple[Any, Lease]] = {}
        self.died_at: float | None = None

    def is_dead(self) -> bool:
        """Once it is, it stays so: a later child may get the same pid."""
        if self.died_at is None and self._has_exited():
            self.died_at = monotonic()
        return self.died_at is not None

    def _has_exited(self) -> bool:
        """Leaves the exit status for the pool to collect."""
        try:
            return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        except ChildProcessError:
            return True

    def leases(self) -> list[tuple[int, Lease]]:
        known, self._known = self._known, {}
        for offset in range(_SLOT_SIZE, (self.memory[0] + 1) * _SLOT_SIZE, _SLOT_SIZE):
            if note := _read(self.memory, offset + _NOTE):
                same = offset in known and known[offset][0] == note
                self._known[offset] = known[offset] if same else (note, _lease_of(*note))
        return [(offset, lease) for offset, (_, lease) in self._known.items()]


def _lease_of(owner: bytes, keys: Any, channel: bytes, granted_at: float, terms: Any) -> Lease:
    length, renews, max_hold, limit = terms
    lease = Lease("", keys, LockOptions(length, renews, max_hold, limit=limit), b"")
    lease.owner, lease.channel = owner, channel
    lease.begin(granted_at)
    return lease


def _is_settled(lease: Lease, now: float) -> bool:
    """A note is written before its bid, so for one lease "gone" may only mean "not yet"."""
    return now > lease.granted_at + lease.options.lease


class Backup:
    """The parent's side. Its thread takes no lock that a forked child would inherit."""

    def __init__(self, store: Store) -> None:
        self._from_children, self.to_parent = socket.socketpair(type=socket.SOCK_DGRAM)
        self._from_children.setblocking(False)
        self._shared_store = store
        reset_now_and_after_fork(self)

    def reset(self) -> None:
        self._store: Store | None = None
        self._children: list[_Child] = []
        self._ticker = Ticker("backup", self.tick, lambda: None)
        self._stopping = False

    def start(self) -> None:
        self._ticker.expect(0)

    def stop(self) -> None:
        """Releases what the last children left behind."""
        self._stopping = True
        self._ticker.stop_when_idle()
        for child in self._children.copy():
            if child.is_dead():  # A copy, because the thread may be reading the same notes.
                self._release(self._shared_store, _Child(child.pid, child.memory))

    def tick(self) -> float:
        store = self._store = self._store or self._shared_store.clone()
        self._meet_new_children()
        now = monotonic()
        due: list[tuple[mmap.mmap, int, Lease]] = []
        for child in self._children.copy():
            if not child.is_dead():
                due += [
                    (child.memory, offset, lease)
                    for offset, lease in child.leases()
                    if lease.renew_at <= now < lease.hold_until
                    and _read(child.memory, offset + _DISMISSAL) != lease.owner
                ]
            elif self._release(store, child):
                self._children.remove(child)
        if due:
            for *_, lease in due:
                # The child decides when to give up; until then, allow a request its time.
                lease.deadline = max(lease.deadline, now + lease.options.lease * RENEW_AFTER / 2)
            earned = [lease.ask_for(now) for *_, lease in due]
            results = renew(store, [lease for *_, lease in due])
            for (memory, offset, lease), deadline, result in zip(due, earned, results, strict=True):
                if result == RENEWED:
                    _write(memory, offset, (lease.owner, deadline))
                elif not isinstance(result, LockUnavailable) and _is_settled(lease, now):
                    lease.renew_at = math.inf
        return math.inf if self._stopping and not self._children else monotonic() + _TICK

    def _meet_new_children(self) -> None:
        with suppress(BlockingIOError):
            while True:
                pid, (descriptor,), _, _ = socket.recv_fds(self._from_children, 32, 1)
                self._children.append(_Child(int(pid), mmap.mmap(descriptor, 0)))
                os.close(descriptor)

    @staticmethod
    def _release(store: Store, child: _Child) -> bool:
        """Whether nothing is left to do. What Redis does not hear in time has expired."""
        dead_for = monotonic() - (child.died_at or math.inf)
        try:
            for _, lease in child.leases():
                if dead_for < lease.options.lease:
                    store.release(lease, timeout=_RELEASE_TIMEOUT)
        except LockUnavailable:
            return False
        return True
