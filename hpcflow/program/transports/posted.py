"""Arrays as Dask's own messages, for a protocol that is no socket. Over UCX they go from device to device."""

from __future__ import annotations

from collections.abc import Sequence

from hpcflow.kernel import Array, Device
from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.interface import Transport


class Posted(Transport):
    """A message is sent only when the one before it has been taken, so that none pile up at a slow receiver."""

    def __init__(self, device: Device, connections: Connections) -> None:
        self._device, self._connections = device, connections
        self._used: set[tuple[int, int]] = set()
        self._received: dict[tuple[int, int], list[Array]] = {}

    def send(self, peer: int, channel: int, arrays: Sequence[Array]) -> None:
        if (peer, channel) in self._used:
            self._connections.collect(peer, f"taken {channel}")
        self._used.add((peer, channel))
        copies = [array.copy() for array in arrays]
        self._device.synchronize()
        self._connections.post(peer, channel, copies)

    def receive(self, peer: int, channel: int, like: Sequence[Array]) -> Sequence[Array]:
        arrays = self._connections.collect(peer, channel)
        self._connections.post(peer, f"taken {channel}", None)
        self._received[peer, channel] = [self._device.asarray(array) for array in arrays]
        return self._received[peer, channel]

    def release(self, peer: int, channel: int) -> None:
        """On a GPU the next message may take this one's memory at once, on another stream than its reader's."""
        self._device.synchronize()
        del self._received[peer, channel]
