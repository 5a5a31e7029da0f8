"""Links over the cluster's TCP or TLS connections: a stream for each channel, taken from the worker's pool.

Only a receiver that expects a message reads its stream, so TCP itself holds back a sender that runs ahead. A small
message is written and read by the member's own thread. A large one gets a thread that works while the kernels run.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.interface import LARGE, Network, Segment
from hpcflow.program.transports.stream_pool import Incoming, StreamPool
from hpcflow.program.transports.streams import Stream

_SPINS = 100
# With a limit, transfers that wait for their peers could keep out those for which the peers wait.
_threads = ThreadPoolExecutor(sys.maxsize, "hpcflow-link")


def _finish(stream: Stream, steps: Iterator[None]) -> None:
    for _ in steps:
        stream.ready(None)


class _Link:
    def __init__(self, connections: Connections, peer: int, stream: Stream) -> None:
        self.connections, self.peer, self.stream = connections, peer, stream
        self.background: Future[None] | None = None

    def wait(self) -> None:
        if self.background:
            try:
                self.connections.result(self.background, self.peer)
            except OSError as error:
                raise self.connections.lost(self.peer, error) from None
            self.background = None


class _Sender(_Link):
    def start(self, segments: Sequence[Segment]) -> None:
        steps = self.stream.write(segments, size := sum([segment.size for segment in segments]))
        try:
            if size >= LARGE or next(steps, True) is None:
                self.background = _threads.submit(_finish, self.stream, steps)
        except OSError as error:
            raise self.connections.lost(self.peer, error) from None


class _Receiver(_Link):
    _steps: Iterator[None] = iter(())

    def start(self, segments: Sequence[Segment]) -> None:
        steps = self.stream.read(segments, size := sum([segment.size for segment in segments]))
        if size >= LARGE:
            self.background = _threads.submit(_finish, self.stream, steps)
        else:
            self._steps = steps

    def wait(self) -> None:
        try:
            for _ in self._steps:
                self._await_bytes()
        except OSError as error:
            raise self.connections.lost(self.peer, error) from None
        super().wait()

    def _await_bytes(self) -> None:
        """To fall asleep and wake again takes longer than a small message does."""
        for _ in range(_SPINS):
            if self.stream.ready(0):
                return
            os.sched_yield()
        self.connections.wait(self.stream.ready, self.peer)


class Sockets(Network):
    def __init__(self, connections: Connections, pool: StreamPool) -> None:
        self._connections, self._pool = connections, pool
        self._incoming: list[Incoming] = []
        self._senders: list[_Sender] = []

    def incoming(self, peer: int, channel: int) -> _Receiver:
        connections, address = self._connections, self._connections.addresses[peer]
        if (incoming := self._pool.take_idle(address)) is None:
            connecting = connections.on_event_loop(self._pool.connect(address))
            try:
                incoming = connections.result(connecting, peer)
            finally:
                connecting.cancel()
        self._incoming.append(incoming)
        connections.post(peer, f"stream {channel}", incoming.name)
        return _Receiver(connections, peer, incoming.stream)

    def outgoing(self, peer: int, channel: int) -> _Sender:
        name = self._connections.collect(peer, f"stream {channel}")
        try:
            stream = self._connections.result(self._pool.outgoing(name), peer)
        except OSError as error:
            raise self._connections.lost(peer, error) from None
        self._senders.append(sender := _Sender(self._connections, peer, stream))
        return sender

    def flush(self) -> None:
        """Nothing is ever put off."""

    def retire(self) -> None:
        while self._incoming:
            self._pool.give_back(self._incoming.pop())

    def close(self) -> None:
        """A stream that may hold a part of a message ends here, so that no later gang can read that."""
        while self._incoming:
            self._incoming.pop().stream.interrupt()
        while self._senders:
            if (sender := self._senders.pop()).background and not sender.background.done():
                sender.stream.interrupt()
