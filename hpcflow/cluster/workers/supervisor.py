"""The supervisor: a small process that forks the workers, replaces those that die, and leaves nothing behind.

It does the job of Dask's nannies. If the command is killed, it lives just long enough to kill the workers and remove
their folder. Workers forked from it start in milliseconds, because it has already imported Dask.
"""

from __future__ import annotations

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from hpcflow.cluster.signals import die_with_parent, in_batch_job, outlast_warnings
from hpcflow.cluster.workers.process import WorkerOptions, serve
from hpcflow.cluster.workers.worker_specs import WorkerSpec
from hpcflow.contexts.handshake_terms import own_code

POLL = 0.1  # seconds
FAILED = 113  # The exit status of a worker that raised, as opposed to one that a task or a signal ended.
RETIRED = 114  # This is not 0, because a task may end its worker with 0, as Fortran's STOP does.
MOST_FAILURES = 3


class Supervisor:
    """The command's handle on the supervisor. Make it before starting threads, so that it can fork this process."""

    def __init__(self, folder: str) -> None:
        reader, self._writer = Pipe(duplex=False)
        self._process: subprocess.Popen[bytes] | None = None
        if _can_fork():
            own_code()  # The workers inherit the cached hash, and need not read the files again.
            self.pid = _fork(lambda: self._become_supervisor(reader, folder))
        else:
            code = "import sys; _, pipe, folder, *sys.path[:] = sys.argv\n"
            code += f"import {__name__} as module; module.run_supervisor(module.Connection(int(pipe)), folder)"
            command = [sys.executable, "-c", code, str(reader.fileno()), folder, *map(str, sys.path)]
            self._process = subprocess.Popen(command, pass_fds=[reader.fileno()], start_new_session=True)
            self.pid = self._process.pid
        reader.close()
        self._folder = folder

    def start(self, specs: Sequence[WorkerSpec], options: WorkerOptions) -> None:
        self._send((specs, options))

    def alive(self) -> bool:
        if self._process:
            return self._process.poll() is None
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def stop(self) -> None:
        self._send(None)  # Closing the pipe would not do, since other forks of this process may hold it open.
        self._writer.close()
        if self._process:
            self._process.wait()
        else:
            os.waitpid(self.pid, 0)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._writer.send(message)

    def _become_supervisor(self, reader: Connection, folder: str) -> None:
        self._writer.close()
        os.setsid()  # Ctrl-C is for the command, which then stops the workers in order
        run_supervisor(reader, folder)


def run_supervisor(reader: Connection, folder: str) -> NoReturn:
    """The supervisor's main function: supervise the workers until the command says stop or dies."""
    parent = os.getppid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    terminated = on_sigterm()
    _leave_signals_to_the_command()

    def wanted() -> bool:
        return not reader.poll(POLL) and os.getppid() == parent and not terminated.is_set()

    try:
        if (message := reader.recv()) and supervise(message[0], message[1], wanted):
            while wanted():
                pass
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _leave_signals_to_the_command() -> None:
    """As a batch job ends, the command still needs its workers, to write checkpoints."""
    outlast_warnings(*[signal.SIGTERM] * in_batch_job())


def on_sigterm() -> threading.Event:
    """An event that SIGTERM sets from now on, so that the signal cannot cut a clean-up short."""
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    return terminated


def supervise(specs: Sequence[WorkerSpec], options: WorkerOptions, wanted: Callable[[], bool]) -> bool:
    """Keep a worker running for each spec until it retires. Return False if the workers fail to start.

    It ends early when `wanted()` is false. That function must also sleep a little, as it paces the loop.
    """
    gc.freeze()  # The collector would otherwise touch, and so copy, every page that the workers share.
    workers: dict[int, WorkerSpec] = {}
    failures: Counter[WorkerSpec] = Counter()
    try:
        for spec in specs:
            workers[_fork_worker(spec, options)] = spec
        while workers and wanted():
            for pid in list(workers):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if not ended:
                    continue
                _kill_group(pid)
                spec = workers.pop(pid)
                code = os.waitstatus_to_exitcode(status)
                failures[spec] = failures[spec] + 1 if code == FAILED else 0
                in_time = time.time() < (options.retire_at or float("inf"))
                if code != RETIRED and failures[spec] < MOST_FAILURES and in_time:
                    workers[_fork_worker(spec, options)] = spec
                elif failures[spec] and len(failures) == len(specs) and not workers:
                    return False
        return True
    finally:
        for pid in workers:
            _kill_group(pid)
        for pid in workers:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _can_fork() -> bool:
    """Whether a fork is safe. It would inherit the locks that other threads hold, and an unusable CUDA context."""
    return sys.platform == "linux" and threading.active_count() == 1 and not {"cupy", "cuda"} & sys.modules.keys()


def _fork(run: Callable[[], None]) -> int:
    """Call `run` in a child process, whose exit status says how it ended. Return the child's process id."""
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    status = FAILED
    try:
        run()
        status = RETIRED
    except (KeyboardInterrupt, SystemExit):  # A task raised these, so the worker has not failed.
        status = 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _fork_worker(spec: WorkerSpec, options: WorkerOptions) -> int:
    supervisor = os.getpid()

    def work() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _leave_signals_to_the_command()
        os.setpgid(0, 0)  # The programs that its steps start can then be killed with it.
        die_with_parent()
        os.dup2(2, 1)  # Prints go to standard error, as the command's own output may be JSON.
        sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
        if os.getppid() == supervisor:
            serve(spec, options)

    pid = _fork(work)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
