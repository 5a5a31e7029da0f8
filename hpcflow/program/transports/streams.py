"""A socket that carries messages one way between two workers, in TLS if the cluster uses it.

TLS works on buffers in memory here. On the socket itself it would make three system calls for each record of 16 kB.
"""

from __future__ import annotations

import asyncio
import select
import socket
import ssl
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress

from hpcflow.program.transports.interface import Segment, wrong_size

_HEADER = 8
_RECORD = 2**14
_CHUNK = 2**18
"""So many bytes go through the cipher and the socket at a time, which keeps them in a core's cache in between."""


class Stream:
    """`write` and `read` never block: they yield whenever the caller should wait until the stream is `ready`.

    The socket closes with the stream's last reference, and so never under a thread that is still using it.
    """

    def __init__(self, connected: socket.socket, context: ssl.SSLContext | None, sends: bool) -> None:
        self._socket, self._sends = connected, sends
        weakref.finalize(self, connected.close)
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Dask's limit would also end a connection whose reader is just slow.
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        self._arrived, self._leaving = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context and context.wrap_bio(self._arrived, self._leaving, server_side=sends)
        self._ciphertext = memoryview(bytearray(0 if sends else _CHUNK))
        self._wake_at = 1
        self._poll = select.poll()
        self._poll.register(connected, select.POLLOUT if sends else select.POLLIN)

    async def shake_hands(self) -> None:
        loop = asyncio.get_running_loop()
        while self._tls:
            with suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                await loop.sock_sendall(self._socket, self._leaving.read())
                return
            await loop.sock_sendall(self._socket, self._leaving.read())
            if not (data := await loop.sock_recv(self._socket, _RECORD)):
                raise ConnectionResetError("the connection was closed")
            self._arrived.write(data)

    def ready(self, seconds: float | None) -> bool:
        return bool(self._poll.poll(None if seconds is None else 1000 * seconds))

    def has_ended(self) -> bool:
        """Whether the other end has closed a stream that carries no message at present."""
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def interrupt(self) -> None:
        """End the connection. Transfers at both of its ends fail."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def write(self, segments: Sequence[Segment], size: int) -> Iterator[None]:
        header, buffers = size.to_bytes(_HEADER), [segment.array.data for segment in segments]
        for buffer in [memoryview(b"".join([header, *buffers]))] if size < _RECORD else [memoryview(header), *buffers]:
            while buffer:
                if self._tls:
                    buffer, data = buffer[self._tls.write(buffer[:_CHUNK]) :], memoryview(self._leaving.read())
                else:
                    buffer, data = buffer[:0], buffer
                while data:
                    try:
                        data = data[self._socket.send(data) :]
                    except BlockingIOError:
                        yield

    def read(self, segments: Sequence[Segment], size: int) -> Iterator[None]:
        yield from self._fill(header := memoryview(bytearray(_HEADER)))
        if int.from_bytes(header) != size:
            raise wrong_size(size)
        for segment in segments:
            yield from self._fill(segment.array.data)
        self._wake_for(1)

    def _fill(self, buffer: memoryview) -> Iterator[None]:
        while buffer := self._decrypt(buffer):
            try:
                count = self._socket.recv_into(self._ciphertext if self._tls else buffer)
            except BlockingIOError:
                # Each waking interrupts a kernel. Up to a record of what is missing may already be inside TLS.
                self._wake_for(max(1, min(len(buffer) - 2 * _RECORD, _CHUNK)))
                yield
                continue
            if not count:
                raise ConnectionResetError("the connection was closed")
            if self._tls:
                self._arrived.write(self._ciphertext[:count])
            else:
                buffer = buffer[count:]

    def _decrypt(self, buffer: memoryview) -> memoryview:
        """Fill the buffer from the records that have arrived, and give the rest of it."""
        if (tls := self._tls) and (self._arrived.pending or tls.pending()):
            done, size, read = 0, len(buffer), tls.read
            try:
                while done < size:
                    if not (count := read(_RECORD, buffer[done:])):
                        raise ConnectionResetError("the connection was closed")
                    done += count  # type: ignore[operator]
            except ssl.SSLWantReadError:
                pass
            return buffer[done:]
        return buffer

    def _wake_for(self, size: int) -> None:
        if size != self._wake_at:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
            self._wake_at = size
