"""What every transport offers. To add one, implement `Transport` or `Network` here, and list it in `__init__.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hpcflow.errors import InputError
from hpcflow.kernel import Array

LARGE = 2**15
"""From this many bytes on, a copy or a wait for the network costs more than the Python that avoids it."""


class Transport:
    """Ordered channels to other members, numbered alike at both ends. A channel carries one message at a time.

    Each member calls `open` and `expect` for all that it will receive in an exchange, then `send`, and later `flush`,
    `receive`, `release` and `complete`. Only `send` and `receive` must be written.
    """

    def open(self, peer: int, channel: int) -> None:
        """Get ready to receive on a channel. The peer's first `send` on it may wait for this."""

    def expect(self, peer: int, channel: int, targets: Sequence[Array], writable: Callable[[int], bool]) -> None:
        """Let the next arrays start to arrive. Array `k` may be written straight into its target if `writable(k)`."""

    def send(self, peer: int, channel: int, arrays: Sequence[Array]) -> None:
        """The arrays must stay as they are until `complete`."""
        raise NotImplementedError

    def flush(self) -> None:
        """Start what was put off, so that no peer is left waiting for this member."""

    def receive(self, peer: int, channel: int, like: Sequence[Array]) -> Sequence[Array]:
        """The next arrays, which have the shapes and types of `like` and are valid until `release`.

        In the place of one that was written straight into its target stands that target.
        """
        raise NotImplementedError

    def release(self, peer: int, channel: int) -> None:
        """Say that the arrays which were last received on a channel are no longer needed."""

    def complete(self, peer: int, channel: int) -> None:
        """After a `flush`, wait until the arrays that were last sent on a channel may be changed."""

    def retire(self) -> None:
        """The program has ended, and all that was sent to this member has arrived. Other gangs may use its links."""

    def close(self) -> None:
        """Free whatever the transport holds, without waiting for a peer. The gang has ended, perhaps with an error."""


class Segment(NamedTuple):
    """Contiguous bytes, as a flat array of them."""

    array: Array
    address: int
    size: int


class Link(Protocol):
    """One end of a channel between hosts, which either sends or receives."""

    def start(self, segments: Sequence[Segment]) -> None:
        """Start to send the segments, or to fill them. Both ends give the same sizes. It never waits for the peer."""

    def wait(self) -> None:
        """Until the segments are sent or filled."""


class Network(Protocol):
    """One member's links. The last three methods are those of a `Transport`."""

    def incoming(self, peer: int, channel: int) -> Link: ...

    def outgoing(self, peer: int, channel: int) -> Link:
        """It waits until the peer has made the other end."""

    def flush(self) -> None: ...

    def retire(self) -> None: ...

    def close(self) -> None: ...


def wrong_size(expected: int) -> InputError:
    return InputError(
        f"a message does not have the {expected:,} bytes of its target: give both its parts the same shape and type"
    )
