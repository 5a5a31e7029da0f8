"""A worker's streams, which last from gang to gang.

A stream begins as a connection to the worker's own Dask port, so nothing else listens, and a firewall needs no new
rule. Once Dask has checked both certificates, the two ends take the socket from it and start a TLS session of their
own, with the same certificates. The receiver makes a stream, and alone decides which gang uses it.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import threading
import uuid
from concurrent.futures import Future
from functools import cached_property
from typing import Any, NamedTuple

from distributed import Worker
from distributed.comm import connect
from distributed.core import Status

from hpcflow.program.transports.streams import Stream

_OPERATION = "hpcflow_stream"
_MOST_IDLE = 128
_RETRY_SECONDS = 0.1


class Incoming(NamedTuple):
    """The receiving end of a stream from the worker at `address`, which knows its own end by `name`."""

    address: str
    name: str
    stream: Stream


def _taken_over(comm: Any) -> socket.socket:
    taken = socket.socket(fileno=os.dup(comm.stream.socket.fileno()))
    comm.abort()
    return taken


class StreamPool:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._idle: list[Incoming] = []
        self._outgoing: dict[str, Future[Stream]] = {}
        worker.handlers[_OPERATION] = self._accept

    def take_idle(self, address: str) -> Incoming | None:
        with self._lock:
            for idle in [each for each in self._idle if each.address == address]:
                self._idle.remove(idle)
                if not idle.stream.has_ended():
                    return idle
        return None

    def give_back(self, incoming: Incoming) -> None:
        """Only for a stream from which all that was sent has been read."""
        with self._lock:
            self._idle.append(incoming)
            del self._idle[:-_MOST_IDLE]

    async def connect(self, address: str) -> Incoming:
        """It tries until it is cancelled, because the other worker may only be holding the GIL."""
        arguments = self._worker.connection_args
        while True:
            try:
                comm, name = await connect(address, **arguments), uuid.uuid4().hex
                try:
                    await comm.write({"op": _OPERATION, "name": name})
                    await comm.read()
                    context = arguments["ssl_context"] if address.startswith("tls:") else None
                    stream = Stream(_taken_over(comm), context, sends=False)
                finally:
                    comm.abort()
                await stream.shake_hands()
                return Incoming(address, name, stream)
            except OSError:
                await asyncio.sleep(_RETRY_SECONDS)

    def outgoing(self, name: str) -> Future[Stream]:
        """The sending end of a stream, which comes a moment after the receiving one. It fails if that has gone."""
        if (found := self._outgoing.get(name)) is None:
            (found := Future()).set_exception(ConnectionResetError("the connection was closed"))
        return found

    async def _accept(self, comm: Any, name: str) -> Status:
        context = self._server_context if isinstance(comm.stream.socket, ssl.SSLSocket) else None
        future = self._outgoing[name] = Future()
        try:
            # This does not suspend, so Dask cannot read what the other end sends next.
            await comm.write("OK")
            stream = Stream(watched := _taken_over(comm), context, sends=True)
            await stream.shake_hands()
        except OSError as error:
            self._outgoing.pop(name).set_exception(error)
        else:
            future.set_result(stream)
            asyncio.get_running_loop().add_reader(watched, self._forget, name, watched)
        return Status.dont_reply

    def _forget(self, name: str, watched: socket.socket) -> None:
        """A receiver sends nothing, so it has closed the stream. This end closes when no gang holds it any more."""
        asyncio.get_running_loop().remove_reader(watched)
        del self._outgoing[name]

    @cached_property
    def _server_context(self) -> ssl.SSLContext:
        context: ssl.SSLContext = self._worker.security.get_listen_args("worker")["ssl_context"]
        context.num_tickets = 0  # A ticket would arrive as unread bytes on a stream that is idle.
        return context
