"""A network's links for the arrays of a GPU, which runs behind its host.

A transfer may start only when the kernels before it have ended. Waiting for that at once would stall the host before it
has launched the interior kernel, so each start is queued with a CUDA event, and `flush` makes it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from hpcflow.program.transports.cuda import copy_stream
from hpcflow.program.transports.interface import Link, Network, Segment
from hpcflow.program.transports.packing import segment_of

_Starts = deque[tuple[Any, Link, Sequence[Segment]]]


class _DeviceLink:
    """For a network that reads and writes device memory itself."""

    def __init__(self, link: Link, starts: _Starts) -> None:
        self.link, self.starts = link, starts

    def start(self, segments: Sequence[Segment]) -> None:
        self.starts.append((cupy.cuda.get_current_stream().record(), self.link, segments))

    def wait(self) -> None:
        self.link.wait()


class _PinnedLink(_DeviceLink):
    """For one that needs host memory. The copies run on a stream of their own, beside the kernels."""

    def __init__(self, link: Link, starts: _Starts) -> None:
        super().__init__(link, starts)
        self._buffers: dict[int, Any] = {}

    def on_host(self, segments: Sequence[Segment]) -> list[Segment]:
        for number, segment in enumerate(segments):
            if number not in self._buffers or self._buffers[number].size < segment.size:
                copy_stream().synchronize()  # It may still be reading the buffer that is replaced.
                memory = cupy.cuda.alloc_pinned_memory(segment.size)
                self._buffers[number] = np.frombuffer(memory, np.uint8, segment.size)
        return [segment_of(self._buffers[number][: segment.size]) for number, segment in enumerate(segments)]


def _copy(targets: Sequence[Segment], sources: Sequence[Segment]) -> Any:
    """Gives the event at which the copies have ended."""
    for target, source in zip(targets, sources, strict=True):
        runtime.memcpyAsync(target.address, source.address, source.size, runtime.memcpyDefault, copy_stream().ptr)
    return copy_stream().record()


class _PinnedSender(_PinnedLink):
    def start(self, segments: Sequence[Segment]) -> None:
        pinned = self.on_host(segments)
        copy_stream().wait_event(cupy.cuda.get_current_stream().record())
        self.starts.append((_copy(pinned, segments), self.link, pinned))


class _PinnedReceiver(_PinnedLink):
    def start(self, segments: Sequence[Segment]) -> None:
        self._targets, self._pinned = segments, self.on_host(segments)
        super().start(self._pinned)

    def wait(self) -> None:
        super().wait()
        cupy.cuda.get_current_stream().wait_event(_copy(self._targets, self._pinned))
        self._targets = ()


class CudaLinks(Network):
    def __init__(self, network: Network, device_buffers: bool) -> None:
        self._network, self._starts = network, _Starts()
        self._sender = _DeviceLink if device_buffers else _PinnedSender
        self._receiver = _DeviceLink if device_buffers else _PinnedReceiver

    def incoming(self, peer: int, channel: int) -> Link:
        return self._receiver(self._network.incoming(peer, channel), self._starts)

    def outgoing(self, peer: int, channel: int) -> Link:
        return self._sender(self._network.outgoing(peer, channel), self._starts)

    def flush(self) -> None:
        while self._starts:
            event, link, segments = self._starts.popleft()
            event.synchronize()
            link.start(segments)

    def retire(self) -> None:
        self._network.retire()

    def close(self) -> None:
        copy_stream().synchronize()
        self._starts.clear()
        self._network.close()
