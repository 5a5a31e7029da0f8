"""Links between the ranks of one MPI world, as persistent requests.

A gang makes no communicator, because that is a collective call, in which it would hang if a member had failed. Tags
keep its messages apart instead. Nor does it make any other call that blocks.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import dask
from mpi4py import MPI

from hpcflow.cluster import mpi_world
from hpcflow.errors import InputError
from hpcflow.program.transports.connections import Connections
from hpcflow.program.transports.interface import LARGE, Network, Segment, wrong_size
from hpcflow.program.transports.mpi_progress import Progress

_MOST_BYTES = 2**30
"""In one request. Before MPI 4, a count is a 32-bit integer."""
_KEPT_REQUESTS = 64
_SPINS = 50
_YIELDING_SECONDS = 0.02
_SLEEP_SECONDS = 2e-4
_making = threading.Lock()


@cache
def _progress() -> Progress:
    world = mpi_world.current()
    assert world is not None
    return Progress(world.comm)


def takes_device_buffers() -> bool:
    """Whether this MPI can be given a GPU's memory. Open MPI and MPICH say so, and the others are told so."""
    if (chosen := dask.config.get("hpcflow.mpi.device-buffers", None)) is not None:
        return bool(chosen)
    if "1" in map(os.environ.get, ("MPICH_GPU_SUPPORT_ENABLED", "MV2_USE_CUDA")):
        return True
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())


class _Link:
    """Its requests are made once for each set of addresses. They hold no large array between transfers.

    Only a receiver has a `probe`. With it, new requests check their messages' sizes before they start, because Open MPI
    may write a message that is too long beyond the end of its buffer.
    """

    def __init__(
        self,
        network: Mpi,
        peer: int,
        make: Callable[[object], MPI.Prequest],
        probe: Callable[[MPI.Status], bool] | None = None,
    ) -> None:
        self._connections, self._progress, self._peer = network.connections, network.progress, peer
        self._make, self._probe, self._status = make, probe, MPI.Status()
        self._kept: dict[tuple[tuple[int, int], ...], tuple[list[tuple[MPI.Prequest, int]], bool]] = {}
        self._requests: list[tuple[MPI.Prequest, int]] = []
        self._unstarted: list[tuple[MPI.Prequest, int]] = []
        self._active: list[tuple[MPI.Prequest, int]] = []
        self._segments: Sequence[Segment] = ()
        self._large = False
        self._error: Exception | None = None

    def start(self, segments: Sequence[Segment]) -> None:
        with self._progress.calling:
            if segments is not self._segments:
                places = tuple([segment[1:] for segment in segments])
                self._requests, self._large = (kept := self._kept.get(places)) or self._requests_for(places)
                self._segments = segments
                if self._probe and not kept:
                    self._unstarted = self._requests[:]
            if not self._unstarted:
                self._active = self._requests[:]
                for request, _ in self._active:
                    request.Start()
        if self._large:
            self._progress.watch(self)

    def test(self) -> bool:
        with self._progress.calling:
            return self._advance()

    def _advance(self) -> bool:
        active, status, probe = self._active, self._status, self._probe
        try:
            while probe and self._unstarted:
                request, size = self._unstarted[0]
                if not probe(status):
                    return False
                if status.count != size:
                    raise wrong_size(size)
                request.Start()
                active.append(self._unstarted.pop(0))
            while active:
                request, size = active[-1]
                if not request.Test(status if probe else None):
                    return False
                if probe and status.count != size:
                    raise wrong_size(size)
                active.pop()
        except InputError as error:
            self._error = error
        except MPI.Exception as error:
            self._error = wrong_size(size) if error.Get_error_class() == MPI.ERR_TRUNCATE else error
        return True

    def wait(self) -> None:
        if self._large:
            self._progress.unwatch(self)
        if not (self._error or self._ends_soon()):
            self._connections.wait(partial(self._ends_within, time.monotonic()), self._peer)
        if error := self._error:
            raise self._connections.lost(self._peer, error) if isinstance(error, MPI.Exception) else error
        if self._large:
            self._segments = ()

    def close(self) -> None:
        self._progress.unwatch(self)
        for request, _ in self._active:
            with suppress(MPI.Exception):
                if self._probe and request and not request.Get_status():
                    request.Cancel()
        self._free_requests()

    def _ends_soon(self) -> bool:
        with self._progress.calling:
            return self._advance() or any(self._advance() for _ in range(_SPINS))

    def _ends_within(self, began: float, seconds: float) -> bool:
        """Other ranks may share this core, so it is offered to them, and in a long wait left to them."""
        end = time.monotonic() + seconds
        while not self.test():
            if (now := time.monotonic()) > end:
                return False
            if now < began + _YIELDING_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_SLEEP_SECONDS)
        return True

    def _requests_for(self, places: tuple[tuple[int, int], ...]) -> tuple[list[tuple[MPI.Prequest, int]], bool]:
        if len(self._kept) == _KEPT_REQUESTS:
            self._free_requests()
        pieces = [
            (address + offset, min(size - offset, _MOST_BYTES))
            for address, size in places
            for offset in range(0, size, _MOST_BYTES)
        ]
        requests = [(self._make([MPI.buffer.fromaddress(*piece), MPI.BYTE]), piece[1]) for piece in pieces]
        return self._kept.setdefault(places, (requests, sum(size for _, size in places) >= LARGE))

    def _free_requests(self) -> None:
        active = {id(request) for request, _ in self._active}
        while self._kept:
            for request, _ in self._kept.popitem()[1][0]:
                if id(request) in active:
                    self._progress.abandon(request, self._segments)
                elif request:
                    request.Free()
        self._unstarted, self._active, self._segments = [], [], ()


class Mpi(Network):
    """`ranks` has the MPI rank of each member that is in this one's world."""

    def __init__(self, connections: Connections, ranks: Mapping[int, int]) -> None:
        with _making:
            self.progress = _progress()
        self.connections, self._ranks = connections, ranks
        self._links: list[_Link] = []
        self._tags: list[int] = []
        self.progress.gangs.add(self)

    def incoming(self, peer: int, channel: int) -> _Link:
        self._tags.append(tag := self.progress.take_tag())
        self.connections.post(peer, f"tag {channel}", tag)
        comm, source = self.progress.comm, self._ranks[peer]
        make = partial(comm.Recv_init, source=source, tag=tag)
        self._links.append(link := _Link(self, peer, make, probe=partial(comm.Iprobe, source, tag)))
        return link

    def outgoing(self, peer: int, channel: int) -> _Link:
        tag = self.connections.collect(peer, f"tag {channel}")
        make = partial(self.progress.comm.Send_init, dest=self._ranks[peer], tag=tag)
        self._links.append(link := _Link(self, peer, make))
        return link

    def flush(self) -> None:
        """Nothing is ever put off."""

    def retire(self) -> None:
        while self._tags:
            self.progress.give_back(self._tags.pop(), drained=True)

    def close(self) -> None:
        with self.progress.calling:
            while self._links and not MPI.Is_finalized():
                self._links.pop().close()
        while self._tags:
            self.progress.give_back(self._tags.pop(), drained=False)
        self.progress.gangs.discard(self)
