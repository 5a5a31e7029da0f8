"""What every transport offers. To add one, implement `Transport` in this folder, and list it in `__init__.py`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hpcflow.kernel import Array
from hpcflow.program.transports.connections import Connections


class Transport(Protocol):
    """Ordered channels to other members, numbered alike at both ends."""

    @property
    def connections(self) -> Connections:
        """The member's way to send small messages that are no part of a channel."""

    def send(self, peer: int, channel: int, arrays: Sequence[Array]) -> None:
        """The arrays must stay as they are until the next `flush`."""

    def receive(self, peer: int, channel: int, like: Sequence[Array]) -> Sequence[Array]:
        """The next arrays, which have the shapes and types of `like` and are valid until `release`."""

    def release(self, peer: int, channel: int) -> None:
        """Say that the arrays which were last received on a channel are no longer needed."""

    def flush(self) -> None:
        """Complete the sends that were put off, so that no peer is left waiting for this member."""

    def settle(self) -> None:
        """Flush, and wait for what is still on its way out."""

    def close(self) -> None:
        """Free whatever the transport holds. The gang has ended, perhaps with an error."""
