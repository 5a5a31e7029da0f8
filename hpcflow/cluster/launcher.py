"""What a launcher tells the processes that it starts, through their environment."""

from __future__ import annotations

import ctypes
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

# The variables for a process's rank and for the number of ranks. SLURM's come last, because `mpirun` inside an
# allocation starts its daemons with `srun`, and its ranks inherit their variables. An `sbatch` script has a
# SLURM_PROCID too, but it is no step.
_RANK_AND_SIZE = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
# These describe one launch. The variables that describe the allocation, and the user's settings of MPI, are not here.
_OF_ONE_LAUNCH = re.compile(
    r"OMPI_(COMM_WORLD_|UNIVERSE_SIZE|APP_CTX_|NUM_APP_CTX|FIRST_RANKS|FILE_LOCATION|COMMAND|ARGV)"
    r"|OMPI_MCA_(ess|pmix|initial_wdir|shmem_RUNTIME|hwloc_base_binding_policy|orte_(?!tmpdir_base))"
    r"|PMIX_(?!MCA_|INSTALL_PREFIX)|PMI_(RANK|SIZE|FD|PORT|ID|JOBID)$|MV2_COMM_WORLD_|MPI_LOCAL|HYDI_"
    r"|SLURM_(STEP|PROCID|LOCALID|GTIDS|TASK_PID|CPU_BIND|SRUN_COMM|PMIX_)"
)


@dataclass(frozen=True)
class Launch:
    """This process is number `rank` of the `size` that a launcher has started."""

    rank: int
    size: int


def find_launch() -> Launch | None:
    """How this process was launched, or None if it is alone or is to act as if it were."""
    launch = _described_launch()
    alone = launch is None or launch.size == 1 or _is_interactive_step() or os.environ.get("HPCFLOW_RANKS") == "apart"
    return None if alone else launch


def _described_launch() -> Launch | None:
    for names in _RANK_AND_SIZE:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return Launch(int(rank), int(size))
    return None


def forget_launch() -> None:
    """Remove the launcher's variables, so that a program which this process starts does not take itself for a rank."""
    if _described_launch():
        for name in list(filter(_OF_ONE_LAUNCH.match, _variables())):
            os.environ.pop(name, None)
            os.unsetenv(name)


def _is_interactive_step() -> bool:
    """Whether this is the shell of `srun --pty bash`, or a command in it. Its other tasks have ended long ago."""
    return "SLURM_PTY_PORT" in os.environ and not {"OMPI_COMM_WORLD_RANK", "HYDI_CONTROL_FD"} & os.environ.keys()


def _variables() -> Iterator[str]:
    """The names in the C library's environment, to which MPI adds some that `os.environ` never sees."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    for entry in itertools.takewhile(bool, map(entries.__getitem__, itertools.count())):
        yield os.fsdecode(entry).partition("=")[0]
