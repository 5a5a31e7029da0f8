"""What the gangs of one MPI rank share: their tags, and a thread that keeps MPI moving while the kernels run.

Most MPI libraries move a large message only inside their own calls, and even a small send that has completed may still
be queued behind a connection that is being made.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from mpi4py import MPI

from hpcflow.errors import HpcflowError

_TRANSFER_SECONDS = 2e-4
"""Between two calls of MPI while a large message travels."""
_GANG_SECONDS = 0.01
"""Between two calls while a gang runs."""
_IDLE_SECONDS = 0.1
_UNUSED_TAG = 0


class Transfer(Protocol):
    def test(self) -> bool:
        """Let MPI work, and say whether the transfer has ended."""


class Progress:
    """A receiver chooses the tag of each of its channels, and uses it again only if all that was sent has arrived.

    The tags of a gang that failed are never used again. What still comes under them is thrown away, which lets its
    senders free their memory: MPI cannot be relied on to cancel a send.

    Whoever calls MPI holds `calling`. So no two threads test one request at once, and none calls MPI after its end.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.gangs = comm, set[object]()
        self._tags = iter(range(_UNUSED_TAG + 1, (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 2**15 - 1) + 1))
        self._free_tags: deque[int] = deque()
        self._failed_tags: deque[int] = deque(maxlen=4096)
        self._watched: set[Transfer] = set()
        self._abandoned: deque[tuple[MPI.Request, object]] = deque()
        self.calling, self._wake = threading.RLock(), threading.Event()
        self.prepare_thread: Callable[[], object] | None = None
        threading.Thread(target=self._run, name="hpcflow-mpi", daemon=True).start()
        # MPI_Finalize begins by deleting this attribute, and no other thread may call MPI from then on.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._stop()), True)

    def _stop(self) -> None:
        self.calling.acquire()

    def take_tag(self) -> int:
        with suppress(IndexError):
            return self._free_tags.pop()
        if (tag := next(self._tags, None)) is None:
            raise HpcflowError("so many gangs have failed that MPI has no tags left: start the run again")
        return tag

    def give_back(self, tag: int, drained: bool) -> None:
        (self._free_tags if drained else self._failed_tags).append(tag)

    def watch(self, transfer: Transfer) -> None:
        self._watched.add(transfer)
        self._wake.set()

    def unwatch(self, transfer: Transfer) -> None:
        with self.calling:
            self._watched.discard(transfer)

    def abandon(self, request: MPI.Request, memory: object) -> None:
        """Free a request when it has ended. MPI may use the memory until then."""
        self._abandoned.append((request, memory))

    def _run(self) -> None:
        tidied = 0.0
        while True:
            if self._watched:
                time.sleep(_TRANSFER_SECONDS)
            else:
                self._wake.wait(_GANG_SECONDS if self.gangs or self._abandoned else _IDLE_SECONDS)
                self._wake.clear()
            with self.calling:
                if prepare := self.prepare_thread:
                    self.prepare_thread = None
                    prepare()
                self._advance()
                if time.monotonic() > tidied + _IDLE_SECONDS:
                    self._tidy()
                    tidied = time.monotonic()

    def _advance(self) -> None:
        if not self._watched:
            self.comm.Iprobe(tag=_UNUSED_TAG)
        for transfer in list(self._watched):
            if transfer.test():
                self._watched.discard(transfer)

    def _tidy(self) -> None:
        status = MPI.Status()
        for tag in list(self._failed_tags):
            while message := self.comm.Improbe(tag=tag, status=status):
                self.abandon(message.Irecv([unwanted := bytearray(status.Get_count()), MPI.BYTE]), unwanted)
        for _ in range(len(self._abandoned)):
            request, memory = self._abandoned.popleft()
            with suppress(MPI.Exception):
                if not request.Test():
                    self.abandon(request, memory)
                elif request:
                    request.Free()
