"""Messages between any two members of a gang, as calls from one Dask worker to another."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine
from concurrent import futures
from typing import Any, TypeVar

from distributed import Worker
from distributed.core import send_recv
from distributed.protocol import to_serialize

from hpcflow.contexts import GangAborted, WorkerLost, current_member, protocol
from hpcflow.contexts.timeouts import timeout
from hpcflow.errors import HpcflowError

POLL_SECONDS = 0.1
_BROKEN_CONNECTIONS = 3

T = TypeVar("T")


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
    """A member's way to send the others small messages, such as those with which a transport sets up its channels.

    Each function in `while_waiting` is called now and then while the member is kept waiting.
    """

    def __init__(self, worker: Worker, gang: str) -> None:
        self._worker, self._gang = worker, gang
        self._loop: asyncio.AbstractEventLoop = worker.loop.asyncio_loop  # type: ignore[attr-defined]
        self._inbox: _Inbox = worker.extensions["hpcflow-post"]
        self._rank, self.addresses = current_member().rank, current_member().workers
        self._serial: Counter[tuple[int, int, object]] = Counter()
        self._sending: deque[futures.Future[None]] = deque()
        self._awaited: dict[object, str] = worker.plugins[protocol.PLUGIN].awaited  # type: ignore[attr-defined]
        self.while_waiting: list[Callable[[], None]] = []

    def post(self, peer: int, topic: object, contents: Any) -> None:
        """Send anything that Dask can serialise, without waiting. The peer takes it with `collect`."""
        self._forget_delivered()
        delivery = self._deliver(self.addresses[peer], self._key(self._rank, peer, topic), contents)
        self._sending.append(self.on_event_loop(delivery))

    def on_event_loop(self, work: Coroutine[Any, Any, T]) -> futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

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

    def await_arrival(self, peer: int, topic: object) -> None:
        """Wait for the next message without taking it, so that a function in `while_waiting` may take it first."""
        self.result(self._inbox.message(self._gang, self._key(peer, self._rank, topic, peek=True)))

    def collect(self, peer: int, topic: object) -> Any:
        key = self._key(peer, self._rank, topic)
        contents = self.result(self._inbox.message(self._gang, key))
        self._inbox.messages[self._gang].pop(key, None)
        return contents

    def check(self) -> None:
        """Raise if there is no point in waiting any longer."""
        if current_member().aborted.is_set():
            raise GangAborted("another member of the gang stopped")
        self._forget_delivered()
        for function in self.while_waiting:
            function()

    def wait(self, ready: Callable[[float], bool], peer: int | None = None) -> None:
        """Wait until `ready(seconds)` is true. If that takes long, the scheduler tests the link to the `peer`."""
        if ready(POLL_SECONDS):
            return
        if peer is not None:
            self._awaited[self._gang, peer] = self.addresses[peer]
        try:
            self.check()
            while not ready(POLL_SECONDS):
                self.check()
        finally:
            self._awaited.pop((self._gang, peer), None)

    def result(self, future: futures.Future[T], peer: int | None = None) -> T:
        if not future.done():
            self.wait(lambda seconds: bool(futures.wait([future], seconds).done), peer)
        return future.result()

    def lost(self, peer: int, error: Exception) -> HpcflowError:
        """The error for a link that broke. Most often its other end has failed, which the scheduler is about to say."""
        if current_member().aborted.wait(timeout("notice")):
            return GangAborted("another member of the gang stopped")
        return WorkerLost(f"the link to worker {self.addresses[peer]} broke: {error}")

    def settle(self) -> None:
        """Wait until all that was posted has arrived."""
        while self._sending:
            self.result(self._sending[0])
            self._forget_delivered()

    def close(self) -> None:
        while self._sending:
            self._sending.pop().cancel()
        self.while_waiting.clear()
        self._inbox.closed.append(self._gang)
        self._inbox.messages.pop(self._gang, None)

    def _key(self, source: int, target: int, topic: object, peek: bool = False) -> str:
        """The name of the next message on a topic."""
        serial = self._serial[source, target, topic]
        self._serial[source, target, topic] += not peek
        return f"{source} {topic} {serial}"

    def _forget_delivered(self) -> None:
        while self._sending and self._sending[0].done():
            self._sending.popleft().result()
