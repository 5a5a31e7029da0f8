"""The process that a launcher has started, and its handle on the child that is the rank's MPI process and worker.

With MPI in a child, rank 0 is free to run the command and the scheduler, and every rank can clean up after its worker,
say why MPI did not start, and end a worker that waits in MPI for a rank that is gone. This module imports no Dask.
"""

from __future__ import annotations

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, NoReturn

from hpcflow.cluster.launcher import Launch, find_launch, forget_launch
from hpcflow.cluster.signals import outlast_warnings
from hpcflow.errors import HpcflowError, InputError

WORKER_MAIN = "hpcflow.cluster.ranks.worker_main"
START_SECONDS = 300
REPORT_SECONDS = 3  # A launcher ends all ranks once one fails, so a failed rank first lets the command report it.
MPI_LOG = "mpi.log"
LEAVING = "leaving"


class RankProcess:
    """The child first says how many different command lines the ranks have, and last says `LEAVING`.

    It then has `patience` seconds to end MPI, which waits for all ranks, and for ever if one is lost.
    If the ranks `include_command`, they leave SIGTERM to it, as it needs its workers to write checkpoints.
    """

    def __init__(self, launch: Launch, patience: float, include_command: bool) -> None:
        self.launch, self.patience, self.include_command = launch, patience, include_command
        self._require_able_to_join()
        self.folder = tempfile.mkdtemp(prefix="hpcflow-")
        # A launcher that kills this process and its group leaves this shell, whose input then ends.
        sweep = ["sh", "-c", 'trap "" TERM USR1 USR2; read _; rm -rf "$0"', self.folder]
        silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._sweeper = subprocess.Popen(sweep, stdin=subprocess.PIPE, start_new_session=True, **silent)
        self._pipe, far = Pipe()
        os.set_inheritable(far.fileno(), True)
        code = "import sys; _, pipe, size, folder, *sys.path[:] = sys.argv\n"
        code += f"import {WORKER_MAIN} as module; module.main(int(pipe), int(size), folder)"
        command = [sys.executable, "-c", code, str(far.fileno()), str(launch.size), self.folder, *map(str, sys.path)]
        # Some launchers reach MPI through an inherited descriptor. The group holds the programs that steps start.
        self._child = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False, process_group=0)
        far.close()
        forget_launch()

    def wait_for_mpi(self) -> None:
        self.send(tuple(sys.argv[1:]))
        try:
            command_lines = self.receive()
        except HpcflowError as error:
            log = Path(self.folder, MPI_LOG)
            said = log.read_text(errors="replace").replace("-" * 74, "").split() if log.exists() else []
            why = str(error) if isinstance(error, InputError) or not said else f'MPI says "{" ".join(said[:40])} ..."'
            self.kill()
            raise InputError(
                f"The launcher started {self.launch.size} ranks, but they cannot form one MPI world: {why}. "
                "Use the launcher of the MPI that mpi4py was built for, or build mpi4py for this one. "
                "With srun, choose that MPI's interface, as in `srun --mpi=pmix`; `srun --mpi=list` shows them."
            ) from None
        if command_lines > 1:
            self.stop()
            raise InputError(
                f"The launcher's {self.launch.size} ranks would make one run, but their arguments differ. "
                "Give all the same, or set HPCFLOW_RANKS=apart for a separate run on each."
            )

    def send(self, message: object) -> None:
        with suppress(OSError):
            self._pipe.send(message)

    def has_news(self) -> bool:
        return self._pipe.poll()

    def receive(self, seconds: float | None = START_SECONDS) -> Any:
        """The child's next message. If that is an error, it is raised."""
        try:
            if not self._pipe.poll(seconds):
                raise HpcflowError(f"not all of the ranks answered in {seconds} s")
            message = self._pipe.recv()
        except (EOFError, ConnectionError):
            code = self._child.wait()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with the status {code}"
            raise HpcflowError(f"the worker of rank {self.launch.rank} on {socket.gethostname()} {how}") from None
        if isinstance(message, HpcflowError):
            raise message
        return message

    def serve(self) -> int:
        """Wait until the worker has left, and return the exit status of this rank."""
        outlast_warnings(signal.SIGINT, signal.SIGTERM)
        try:
            if not self.include_command:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
            while self.receive(None) != LEAVING:
                pass
            self.stop()
        except KeyboardInterrupt:
            self.kill()
        except HpcflowError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            self.kill()
            time.sleep(REPORT_SECONDS)
            return 1
        return 0

    def stop(self) -> None:
        """Give the child time to end MPI, without which the launcher would count the run as failed."""
        self.send(None)
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(self.patience)
        self.kill()

    def kill(self) -> None:
        """End the child and the programs that it started, and remove its folder."""
        if self._sweeper.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            self._sweeper.communicate()

    def _require_able_to_join(self) -> None:
        started = f"The launcher started {self.launch.size} ranks"
        if not find_spec("mpi4py"):
            raise InputError(
                f"{started}, and to join them hpcflow needs mpi4py. Install dask-hpcflow with its extra `mpi`, "
                "or leave out the launcher to run on this machine."
            )
        if (mpi := sys.modules.get("mpi4py.MPI")) and mpi.Is_initialized():
            raise InputError(
                f"{started}, and this script has started MPI, which their workers must do. "
                "Import mpi4py.MPI only inside the functions that run on workers."
            )
        if threading.current_thread() is not threading.main_thread():  # A worker dies with the thread that started it.
            raise InputError(f"{started}, which only a script's main thread can join. Make its first cluster there.")


_rank_zero: RankProcess | None = None


def join_ranks(patience: float = 20, include_command: bool = True) -> RankProcess | None:
    """Under a launcher, start this rank's MPI process. Only rank 0 returns, and the others serve until it ends.

    Without a launcher, it returns None.
    """
    global _rank_zero
    if _rank_zero or not (launch := find_launch()):
        return _rank_zero
    try:
        process = RankProcess(launch, patience, include_command)
        process.wait_for_mpi()
    except InputError:
        if launch.rank:
            leave(0)  # Rank 0 has the same error to report, and a failure here would have the launcher cut that short.
        raise
    if launch.rank:
        leave(process.serve())
    atexit.register(process.stop)
    _rank_zero = process
    return process


def leave(status: int) -> NoReturn:
    """End this rank at once. An exception would run the script's `finally` blocks and exit handlers on every rank."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
