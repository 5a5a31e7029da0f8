"""Transfers between GPUs on one host. Copies run on a stream of their own, beside the kernels.

A contiguous face is copied from where it lies. Any other is packed first.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import runtime

from hpcflow.kernel import Array
from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.shared_memory import Mailbox, SharedMemory, padded, parts_of


class _CudaMailboxes(SharedMemory):
    """A semaphore is posted once the copy before it is done, which the host looks at only when it must wait anyway."""

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._signals: deque[tuple[Any, ctypes.c_void_p]] = deque()
        self._landing: dict[Mailbox, Array] = {}
        self.addresses: dict[Mailbox, int] = {}

    def write(self, box: Mailbox, arrays: Sequence[Array]) -> None:
        self._stream.wait_event(cupy.cuda.get_current_stream().record())
        with self._stream:
            offset = 0
            for array in arrays:
                self._copy(self.addresses[box] + offset, cupy.ascontiguousarray(array).data.ptr, array.nbytes)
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
        self.addresses[box] = box.shared.ctypes.data
        runtime.hostRegister(self.addresses[box], box.shared.nbytes, 0)

    def attach(self, box: Mailbox, exported: None) -> None:
        self.export(box)

    def give_back(self, box: Mailbox, address: int) -> None:
        runtime.hostUnregister(address)


class DeviceToDevice(_CudaMailboxes):
    """Through the sender's device memory, which the receiver maps by CUDA IPC."""

    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._own: set[Mailbox] = set()

    def shared_bytes(self, capacity: int) -> int:
        return 0

    def export(self, box: Mailbox) -> bytes:
        self._own.add(box)
        self.addresses[box] = runtime.malloc(max(box.capacity, 1))
        return bytes(runtime.ipcGetMemHandle(self.addresses[box]))

    def attach(self, box: Mailbox, exported: bytes) -> None:
        self.addresses[box] = runtime.ipcOpenMemHandle(exported)

    def give_back(self, box: Mailbox, address: int) -> None:
        (runtime.free if box in self._own else runtime.ipcCloseMemHandle)(address)
        self._own.discard(box)
