"""The MPI world of a worker that a launcher, such as `srun` or `mpirun`, has started."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpcflow.errors import InputError

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


@dataclass(frozen=True)
class World:
    """`id` is the same on all ranks of a world, and differs between worlds.

    `comm` holds all of the ranks, and is reserved for transports. Any thread may call MPI.
    """

    id: str
    rank: int
    size: int
    comm: Intracomm


_current: World | None = None


def current() -> World | None:
    """The world of this process, or None unless it is the worker of a rank."""
    return _current


def start(size: int) -> World:
    """Start MPI in this process, together with the others of the `size` ranks that the launcher has started."""
    global _current
    try:
        import mpi4py

        mpi4py.rc(initialize=True, thread_level="multiple", finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(f"mpi4py cannot be loaded: {str(error).splitlines()[0]}") from None
    library = " ".join(MPI.Get_library_version().split(",")[0].split()[:4])
    if MPI.COMM_WORLD.size != size:
        raise InputError(f"mpi4py uses {library}, which counts {MPI.COMM_WORLD.size} of them")
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise InputError(f"mpi4py uses {library}, which was built without MPI_THREAD_MULTIPLE")
    comm = MPI.COMM_WORLD.Dup()
    _current = World(comm.bcast(secrets.token_hex(8)), comm.rank, size, comm)
    return _current
