"""Transfers through memory that two workers on one Linux host both map.

A mailbox is a memfd, opened through /proc: it has no name, only its user can reach it, and it vanishes with its
holders. Two process-shared semaphores hand it back and forth.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpcflow.contexts import GangAborted
from hpcflow.kernel import Array
from hpcflow.program.transports.connections import POLL_SECONDS, Connections
from hpcflow.program.transports.interface import Transport, wrong_size
from hpcflow.program.transports.packing import bytes_for, parts_of

_NAME = "hpcflow-mailbox"
_LINE = 64
_HEADER = mmap.PAGESIZE
_SPINS = 200
_libc = ctypes.CDLL(None)


def _reopened(process: int, descriptor: int, inode: int) -> int:
    """A descriptor of another process's mailbox. If its gang has failed, the number may stand for anything by now."""
    with suppress(FileNotFoundError, ProcessLookupError):
        handle = os.open(f"/proc/{process}/fd/{descriptor}", os.O_PATH)  # which holds the file without opening it
        try:
            path = Path(f"/proc/self/fd/{handle}")
            if os.fstat(handle).st_ino == inode and _NAME in path.readlink().name:
                return os.open(path, os.O_RDWR)
        finally:
            os.close(handle)
    raise GangAborted(f"the member in process {process} has left the gang")


class Mailbox:
    """The shared memory of one channel from one member to another, with a semaphore for `full` and one for `free`."""

    def __init__(self, descriptor: int, capacity: int) -> None:
        self.descriptor, self.capacity = descriptor, capacity
        memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        self.full, self.free = (ctypes.c_void_p(memory.ctypes.data + k * _LINE) for k in range(2))
        self.shared = memory[_HEADER:]
        self._like: list[Any] = []
        self._parts: list[Array] = []

    def parts(self, arrays: Sequence[Array]) -> list[Array]:
        if (like := [(array.shape, array.dtype) for array in arrays]) != self._like:
            self._like, self._parts = like, parts_of(self.shared, arrays)
        return self._parts

    def close(self) -> None:
        """The memory is unmapped with its last view."""
        os.close(self.descriptor)
        del self.shared, self._parts, self.full, self.free


class SharedMemory(Transport):
    """The transport between CPU workers on one host.

    Both ends see the same sizes in the same order, so they agree on when a mailbox is replaced by a larger one.
    """

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self._outgoing: dict[tuple[int, int], Mailbox] = {}
        self._incoming: dict[tuple[int, int], Mailbox] = {}

    def send(self, peer: int, channel: int, arrays: Sequence[Array]) -> None:
        box, size = self._outgoing.get((peer, channel)), bytes_for(arrays)
        if box:
            self._wait(box.free)
        if not box or box.capacity < size:
            old, box = box, self._create(size)
            self._outgoing[peer, channel] = box
            where = os.getpid(), box.descriptor, os.fstat(box.descriptor).st_ino
            self.connections.post(peer, f"mailbox {channel}", (*where, self.export(box), size))
            if old:
                self.discard(old)
        self.write(box, arrays)

    def receive(self, peer: int, channel: int, like: Sequence[Array]) -> Sequence[Array]:
        box, size = self._incoming.get((peer, channel)), bytes_for(like)
        if not box or box.capacity < size:
            self.flush()
            *where, capacity = self.connections.collect(peer, f"mailbox {channel}")
            if capacity != size:
                raise wrong_size(size)
            old, box = box, self._open(capacity, *where)
            self._incoming[peer, channel] = box
            if old:
                self.discard(old)
        self._wait(box.full)
        return self.read(box, like)

    def release(self, peer: int, channel: int) -> None:
        self.signal(self._incoming[peer, channel].free)

    def close(self) -> None:
        for boxes in (self._incoming, self._outgoing):
            while boxes:
                self.discard(boxes.popitem()[1])

    # What the GPU transports do differently.

    def shared_bytes(self, capacity: int) -> int:
        return capacity

    def export(self, box: Mailbox) -> Any:
        """Prepare a new mailbox, and give what its receiver needs for `attach`."""

    def attach(self, box: Mailbox, exported: Any) -> None:
        """Prepare a mailbox that another member made."""

    def write(self, box: Mailbox, arrays: Sequence[Array]) -> None:
        for part, array in zip(box.parts(arrays), arrays, strict=True):
            part[...] = array
        self.signal(box.full)

    def read(self, box: Mailbox, like: Sequence[Array]) -> Sequence[Array]:
        return box.parts(like)

    def signal(self, semaphore: ctypes.c_void_p) -> None:
        _libc.sem_post(semaphore)

    def discard(self, box: Mailbox) -> None:
        box.close()

    def _create(self, capacity: int) -> Mailbox:
        descriptor = os.memfd_create(_NAME)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _HEADER + self.shared_bytes(capacity))
        box = Mailbox(descriptor, capacity)
        for semaphore in (box.full, box.free):
            _libc.sem_init(semaphore, 1, 0)
        return box

    def _open(self, capacity: int, process: int, descriptor: int, inode: int, exported: Any) -> Mailbox:
        box = Mailbox(_reopened(process, descriptor, inode), capacity)
        try:
            self.attach(box, exported)
        except BaseException:
            box.close()
            raise
        return box

    def _wait(self, semaphore: ctypes.c_void_p) -> None:
        for _ in range(_SPINS):
            if _libc.sem_trywait(semaphore) == 0:
                return
            self.flush()
            _libc.sched_yield()
        while _libc.sem_timedwait(
            semaphore, (ctypes.c_long * 2)(*divmod(int((time.time() + POLL_SECONDS) * 1e9), 10**9))
        ):
            self.connections.check()
