"""Transfers over Dask's own connections, and so over TLS or UCX, between any two workers."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from distributed import Worker
from distributed.core import send_recv
from distributed.protocol import to_serialize

from hpcflow.contexts import GangAborted, WorkerLost, current_member, protocol
from hpcflow.kernel import Array, Device

POLL_SECONDS = 0.1
_BROKEN_CONNECTIONS = 3


class _Inbox:
    """A worker's messages by gang. One may arrive before its gang starts here, or after it has ended."""

    def __init__(self) -> None:
        self.messages: dict[str, dict[str, futures.Future[Any]]] = defaultdict(dict)
        self.closed: deque[str] = deque(maxlen=1024)

    def message(self, gang: str, key: str) -> futures.Future[Any]:
        return self.messages[gang].setdefault(key, futures.Future())

    def deliver(self, gang: str, key: str, contents: Any) -> None:
        """A message comes twice if its connection broke before the sender had heard that it arrived."""
        if gang not in self.closed and not (message := self.message(gang, key)).done():
            message.set_result(contents)


def listen(worker: Worker) -> None:
    """Let a worker receive the messages of gangs."""
    if "hpcflow_deliver" not in worker.handlers:
        worker.extensions["hpcflow-post"] = inbox = _Inbox()
        worker.handlers["hpcflow_deliver"] = inbox.deliver


class Connections:
    """A member's transport to all the others. `while_waiting` is called now and then while it is kept waiting."""

    def __init__(self, worker: Worker, gang: str, device: Device) -> None:
        self.device, self._worker, self._gang = device, worker, gang
        self._loop: asyncio.AbstractEventLoop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
        self._inbox: _Inbox = worker.extensions["hpcflow-post"]
        self._rank, self._addresses = current_member().rank, current_member().workers
        self._serial: Counter[tuple[int, int, object]] = Counter()
        self._sending: deque[futures.Future[None]] = deque()
        self._received: dict[tuple[int, int], list[Array]] = {}
        self._awaited: dict[object, str] = worker.plugins[protocol.PLUGIN].awaited  # type: ignore[attr-defined]
        self.while_waiting: Callable[[], None] = lambda: None

    @property
    def connections(self) -> Connections:
        return self

    def post(self, peer: int, topic: object, contents: Any) -> None:
        """Send anything that Dask can serialise, without waiting. The peer takes it with `collect`."""
        delivery = self._deliver(self._addresses[peer], self._key(self._rank, peer, topic), contents)
        self._sending.append(asyncio.run_coroutine_threadsafe(delivery, self._loop))

    async def _deliver(self, address: str, key: str, contents: Any) -> None:
        """It tries to connect for as long as the gang lasts. The peer may only be holding the GIL, and if it is dead
        or cut off, the scheduler learns through `awaited` that it should look, and ends the gang."""
        pool, broken = self._worker.rpc, 0
        self._awaited[self._gang, key, address] = address
        try:
            while True:
                try:
                    comm = await pool.connect(address)
                except OSError:
                    await asyncio.sleep(POLL_SECONDS)
                    continue
                try:
                    await send_recv(
                        comm, op="hpcflow_deliver", gang=self._gang, key=key, contents=to_serialize(contents)
                    )
                    return
                except OSError as error:
                    if (broken := broken + 1) > _BROKEN_CONNECTIONS:
                        raise WorkerLost(f"worker {address} cannot be reached: {error}") from None
                finally:
                    pool.reuse(address, comm)
        finally:
            del self._awaited[self._gang, key, address]

    def has_arrived(self, peer: int, topic: object) -> bool:
        """Whether `collect` would return at once."""
        message = self._inbox.messages[self._gang].get(self._key(peer, self._rank, topic, peek=True))
        return message is not None and message.done()

    def collect(self, peer: int, topic: object) -> Any:
        key = self._key(peer, self._rank, topic)
        contents = self._wait(self._inbox.message(self._gang, key))
        self._inbox.messages[self._gang].pop(key, None)
        return contents

    def check(self) -> None:
        """Raise if there is no point in waiting any longer."""
        if current_member().aborted.is_set():
            raise GangAborted("another member of the gang stopped")
        self.flush()
        self.while_waiting()

    def send(self, peer: int, channel: int, arrays: Sequence[Array]) -> None:
        copies = [array.copy() for array in arrays]
        self.device.synchronize()
        self.post(peer, channel, copies)

    def receive(self, peer: int, channel: int, like: Sequence[Array]) -> Sequence[Array]:
        self._received[peer, channel] = [self.device.asarray(array) for array in self.collect(peer, channel)]
        return self._received[peer, channel]

    def release(self, peer: int, channel: int) -> None:
        """On a GPU the next message may take this one's memory at once, on another stream than its reader's."""
        self.device.synchronize()
        del self._received[peer, channel]

    def flush(self) -> None:
        while self._sending and self._sending[0].done():
            self._sending.popleft().result()

    def settle(self) -> None:
        while self._sending:
            self._wait(self._sending[0])
            self.flush()

    def close(self) -> None:
        while self._sending:
            self._sending.pop().cancel()
        self._inbox.closed.append(self._gang)
        self._inbox.messages.pop(self._gang, None)

    def _key(self, source: int, target: int, topic: object, peek: bool = False) -> str:
        """The name of the next message on a topic."""
        serial = self._serial[source, target, topic]
        self._serial[source, target, topic] += not peek
        return f"{source} {topic} {serial}"

    def _wait(self, future: futures.Future[Any]) -> Any:
        while not futures.wait([future], POLL_SECONDS).done:
            self.check()
        return future.result()
