"""Transfers between GPUs on one host. Copies run on a stream of their own, beside the kernels.

A contiguous face is copied from where it lies. Any other is packed first.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import threading
from collections import deque
from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from hpcflow.contexts import GangAborted
from hpcflow.kernel import Array
from hpcflow.kernel.cuda.gpu import checked
from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.packing import padded, parts_of
from hpcflow.program.transports.shared_memory import Mailbox, SharedMemory


@cache
def copy_stream() -> Any:
    """One for all gangs of this process, because CuPy's pool reuses memory only within a stream."""
    return cupy.cuda.Stream(non_blocking=True)


def make_context_current() -> None:
    """Give this thread the device's context, which CUDA's driver and MPI expect to find."""
    runtime.free(0)


class _CudaMailboxes(SharedMemory):
    """What the two GPU transports share.

    A mailbox may be signalled only after the copy into or out of it has ended. Waiting for that at once would stall the
    host, so signals are queued with a CUDA event each, and `flush` sends them when the host has to wait anyway.
    """

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._stream = copy_stream()
        self._signals: deque[tuple[Any, ctypes.c_void_p]] = deque()
        self._landing: dict[Mailbox, Array] = {}
        self.addresses: dict[Mailbox, int] = {}

    def write(self, box: Mailbox, arrays: Sequence[Array]) -> None:
        self._stream.wait_event(cupy.cuda.get_current_stream().record())
        with self._stream:
            offset = 0
            for array in arrays:
                packed = cupy.ascontiguousarray(array)
                self._copy(self.addresses[box] + offset, packed.data.ptr, array.nbytes)
                offset += padded(array.nbytes)
            self.signal(box.full)

    def read(self, box: Mailbox, like: Sequence[Array]) -> Sequence[Array]:
        if box not in self._landing:
            with self._stream:
                self._landing[box] = cupy.empty(box.capacity, cupy.uint8)
        self._copy(self._landing[box].data.ptr, self.addresses[box], sum(padded(array.nbytes) for array in like))
        cupy.cuda.get_current_stream().wait_event(self._stream.record())
        return parts_of(self._landing[box], like)

    def signal(self, semaphore: ctypes.c_void_p) -> None:
        self._signals.append((cupy.cuda.get_current_stream().record(), semaphore))

    def flush(self) -> None:
        while self._signals:
            event, semaphore = self._signals.popleft()
            event.synchronize()
            super().signal(semaphore)

    def discard(self, box: Mailbox) -> None:
        self.flush()
        self._stream.synchronize()
        self._landing.pop(box, None)
        if box in self.addresses:  # It is not if the card ran out of memory for it.
            self.give_back(box, self.addresses.pop(box))
        super().discard(box)

    def give_back(self, box: Mailbox, address: int) -> None:
        raise NotImplementedError

    def _copy(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)


class Staged(_CudaMailboxes):
    """Through pinned host memory, which works between any two GPUs."""

    def shared_bytes(self, capacity: int) -> int:
        return max(capacity, 1)

    def export(self, box: Mailbox) -> None:
        runtime.hostRegister(box.shared.ctypes.data, box.shared.nbytes, 0)
        self.addresses[box] = box.shared.ctypes.data

    def attach(self, box: Mailbox, exported: None) -> None:
        self.export(box)

    def give_back(self, box: Mailbox, address: int) -> None:
        runtime.hostUnregister(address)


class DeviceToDevice(_CudaMailboxes):
    """Through the sender's device memory, which the receiver maps by CUDA IPC.

    CUDA does not allow that memory to be freed while it is mapped. So the receiver holds a lock on the mailbox for as
    long, which also ends with its process. The sender marks the mailbox withdrawn, and frees it when it has the lock.
    """

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._lent: dict[Mailbox, Array] = {}
        self._mapped: dict[Mailbox, int] = {}

    def shared_bytes(self, capacity: int) -> int:
        return 1  # the mark

    def export(self, box: Mailbox) -> tuple[bytes, int]:
        """A handle stands for the whole allocation of which CuPy's pool gave us a part."""
        with self._stream:
            memory = cupy.get_default_memory_pool().malloc(max(box.capacity, 1))
        self._lent[box], self.addresses[box] = memory, memory.ptr
        make_context_current()
        start = int(checked(driver.cuMemGetAddressRange(memory.ptr)[:2]))
        return bytes(runtime.ipcGetMemHandle(start)), memory.ptr - start

    def attach(self, box: Mailbox, exported: tuple[bytes, int]) -> None:
        fcntl.flock(box.descriptor, fcntl.LOCK_SH)
        try:
            if box.shared[0]:
                raise GangAborted("another member of the gang stopped")
            self._mapped[box] = runtime.ipcOpenMemHandle(exported[0])
        except BaseException:
            fcntl.flock(box.descriptor, fcntl.LOCK_UN)
            raise
        self.addresses[box] = self._mapped[box] + exported[1]

    def give_back(self, box: Mailbox, address: int) -> None:
        if box in self._mapped:
            runtime.ipcCloseMemHandle(self._mapped.pop(box))
            fcntl.flock(box.descriptor, fcntl.LOCK_UN)
        else:
            box.shared[0] = 1
            arguments = os.dup(box.descriptor), self._lent.pop(box)
            threading.Thread(target=_hold_while_mapped, args=arguments, daemon=True).start()


def _hold_while_mapped(descriptor: int, memory: object) -> None:
    """The memory goes back to the pool as this returns."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
