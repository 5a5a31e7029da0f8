"""A transport over a network's links: it turns the arrays of a message into contiguous segments, and back.

Small arrays are packed together into one segment. A large one is a segment of its own, and is copied only if it is not
contiguous, or if it cannot land where it belongs. So the sizes alone fix the segments, and both ends agree on them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from hpcflow.kernel import Array, Device
from hpcflow.program.transports.interface import LARGE, Link, Network, Segment, Transport

_LINE = 64


def padded(size: int) -> int:
    return -(-size // _LINE) * _LINE


def bytes_for(arrays: Sequence[Array]) -> int:
    return sum(padded(array.nbytes) for array in arrays)


def parts_of(data: Array, like: Sequence[Array]) -> list[Array]:
    """Bytes as arrays, each starting on a cache line."""
    parts, start = [], 0
    for array in like:
        parts.append(data[start : start + array.nbytes].view(array.dtype).reshape(array.shape))
        start += padded(array.nbytes)
    return parts


def segment_of(array: Array) -> Segment:
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
    return Segment(array.reshape(-1).view(np.uint8), address, array.nbytes)


class _Layout:
    """For arrays of some shapes and types: the `parts` of the small ones' segment, and the places of the `large`."""

    def __init__(self, device: Device, like: Sequence[Array]) -> None:
        self.large = [place for place, array in enumerate(like) if array.nbytes >= LARGE]
        small = [array for array in like if array.nbytes < LARGE]
        packed = device.zeros(bytes_for(small), np.uint8)
        parts = iter(parts_of(packed, small))
        self.parts: list[Any] = [next(parts) if array.nbytes < LARGE else None for array in like]
        self.segments = [segment_of(packed)] if packed.size else []


class _End:
    """One end of a channel, with its buffers. While a message travels, `parts` has the memory of each of its arrays."""

    def __init__(self, device: Device, link: Link) -> None:
        self.device, self.link = device, link
        self.parts: Sequence[Array] | None = None
        self._layouts: dict[Hashable, _Layout] = {}
        self._buffers: dict[int, Array] = {}

    def arrange(self, arrays: Sequence[Array], in_place: Callable[[int], bool]) -> tuple[list[Array], list[Segment]]:
        """The memory for each array, which may be the array itself, and the same memory as segments."""
        form = tuple([(array.shape, array.dtype) for array in arrays])
        layout = self._layouts.get(form) or self._layouts.setdefault(form, _Layout(self.device, arrays))
        if not layout.large:
            return layout.parts, layout.segments
        parts = list(layout.parts)
        for number, place in enumerate(layout.large):
            array = arrays[place]
            parts[place] = array if array.flags.c_contiguous and in_place(place) else self._buffer(number, array)
        return parts, layout.segments + [segment_of(parts[place]) for place in layout.large]

    def _buffer(self, number: int, like: Array) -> Array:
        if number not in self._buffers or self._buffers[number].size < like.nbytes:
            self._buffers[number] = self.device.empty(like.nbytes, np.uint8)
        return parts_of(self._buffers[number], [like])[0]


def _always(place: int) -> bool:
    return True


def _never(place: int) -> bool:
    return False


class Packing(Transport):
    def __init__(self, device: Device, network: Network) -> None:
        self._device, self._network = device, network
        self._outgoing: dict[tuple[int, int], _End] = {}
        self._incoming: dict[tuple[int, int], _End] = {}

    def open(self, peer: int, channel: int) -> None:
        if (peer, channel) not in self._incoming:
            self._incoming[peer, channel] = _End(self._device, self._network.incoming(peer, channel))

    def expect(self, peer: int, channel: int, targets: Sequence[Array], writable: Callable[[int], bool]) -> None:
        end = self._incoming[peer, channel]
        end.parts, segments = end.arrange(targets, writable)
        end.link.start(segments)

    def send(self, peer: int, channel: int, arrays: Sequence[Array]) -> None:
        if (end := self._outgoing.get((peer, channel))) is None:
            end = self._outgoing[peer, channel] = _End(self._device, self._network.outgoing(peer, channel))
        parts, segments = end.arrange(arrays, _always)
        for place, part in enumerate(parts):
            if part is not arrays[place]:
                part[...] = arrays[place]
        end.link.start(segments)

    def flush(self) -> None:
        self._network.flush()

    def receive(self, peer: int, channel: int, like: Sequence[Array]) -> Sequence[Array]:
        end = self._incoming[peer, channel]
        if end.parts is None:
            self.expect(peer, channel, like, _never)
            self.flush()
        end.link.wait()
        parts, end.parts = end.parts, None
        return parts  # type: ignore[return-value]

    def complete(self, peer: int, channel: int) -> None:
        self._outgoing[peer, channel].link.wait()

    def retire(self) -> None:
        self._network.retire()
        self.close()

    def close(self) -> None:
        self._network.close()
        self._outgoing.clear()
        self._incoming.clear()
