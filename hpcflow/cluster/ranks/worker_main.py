"""The MPI process of one rank: it joins the world, learns its part of its host, and runs a Dask worker.

Rank 0's parent directs it. Each of its messages goes to all ranks, and None tells them to end.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from hpcflow.cluster import mpi_world
from hpcflow.cluster.ranks.rank_process import LEAVING, MPI_LOG
from hpcflow.cluster.signals import die_with_parent, outlast_warnings
from hpcflow.errors import InputError

POLL = 0.02  # seconds


def main(descriptor: int, size: int, folder: str) -> None:
    die_with_parent()
    outlast_warnings(signal.SIGINT, signal.SIGTERM)
    os.set_inheritable(descriptor, False)
    parent = Connection(descriptor)
    os.dup2(2, 1)  # Prints go to standard error, as the command's own output may be JSON.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        with _errors_to(Path(folder, MPI_LOG)):
            world = mpi_world.start(size)
    except InputError as error:
        parent.send(error)
        return
    parent.send(len(set(world.comm.allgather(parent.recv()))))
    while (order := _next_order(parent, world)) is not None:
        if isinstance(order, str):
            from hpcflow.cluster.ranks.rank_specs import survey_rank

            found = world.comm.gather(survey_rank(order))
            if world.rank == 0:
                parent.send(found)
        else:
            from hpcflow.cluster.ranks.encrypted_scatter import encrypted_scatter
            from hpcflow.cluster.workers.process import serve

            spec, options = encrypted_scatter(world.comm, order)
            serve(spec, replace(options, folder=folder), on_close=lambda: _leave(parent))
    _leave(parent)


def _next_order(parent: Connection, world: mpi_world.World) -> Any:
    """A device to survey the rank for, or None, or else a list, which on rank 0 has each rank's spec and options."""
    order = parent.recv() if world.rank == 0 else None
    arrived = world.comm.Ibarrier()
    while not arrived.Test():  # A blocking call would keep a core busy while the command plans.
        time.sleep(POLL)
    heard = world.comm.bcast([] if isinstance(order, list) else order)
    return order if world.rank == 0 else heard


def _leave(parent: Connection) -> NoReturn:
    from mpi4py import MPI

    parent.send(LEAVING)
    MPI.Finalize()
    os._exit(0)


@contextmanager
def _errors_to(path: Path) -> Iterator[None]:
    """An MPI that cannot start aborts the process, with a page of text from each rank. Rank 0's parent quotes it."""
    original = os.dup(2)
    with path.open("w") as log:
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
    sys.stderr.write(path.read_text(errors="replace"))
