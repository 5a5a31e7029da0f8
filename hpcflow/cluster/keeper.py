"""The keeper: a small process that forks the workers, replaces those that die, and leaves nothing behind.

It outlives a killed command just long enough to kill the workers and remove their folder. Workers forked from it
start in milliseconds, because it has already imported Dask.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from hpcflow.cluster.worker import Contact, Seat, die_with_parent, serve

SHORTEST_LIFE = 0.5  # seconds between two starts of one worker


class Keeper:
    """The command's end of the keeper. Make it before starting threads, so that it can be a fork of this process."""

    def __init__(self, folder: str) -> None:
        reader, self._writer = os.pipe()
        self._process: subprocess.Popen[bytes] | None = None
        if _can_fork():
            self.pid = _fork(lambda: self._become_keeper(reader, folder))
        else:
            code = (
                f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.keep(int(sys.argv[1]), sys.argv[2])"
            )
            command = [sys.executable, "-c", code, str(reader), folder, *sys.path]
            self._process = subprocess.Popen(command, pass_fds=[reader], start_new_session=True)
            self.pid = self._process.pid
        os.close(reader)

    def start(self, seats: Sequence[Seat], contact: Contact) -> None:
        with os.fdopen(self._writer, "wb", closefd=False) as pipe:
            pickle.dump((seats, contact), pipe)

    def alive(self) -> bool:
        if self._process:
            return self._process.poll() is None
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None

    def stop(self) -> None:
        if self.alive():
            os.kill(self.pid, signal.SIGTERM)
        os.close(self._writer)
        if self._process:
            self._process.wait()
        else:
            os.waitpid(self.pid, 0)

    def _become_keeper(self, reader: int, folder: str) -> None:
        os.close(self._writer)
        os.setsid()  # Ctrl-C is for the command, which then stops the workers in order
        keep(reader, folder)


def keep(reader: int, folder: str) -> NoReturn:
    """Keep the workers alive until the command closes the pipe, sends SIGTERM or dies."""
    parent = os.getppid()
    workers: dict[int, tuple[Seat, float]] = {}
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with os.fdopen(reader, "rb", closefd=False) as pipe:
            seats, contact = pickle.load(pipe)
        gc.freeze()  # the collector would otherwise touch, and so copy, every page that the workers share
        vacant = [(seat, 0.0) for seat in seats]
        while os.getppid() == parent:
            for seat, started in [place for place in vacant if time.monotonic() - place[1] > SHORTEST_LIFE]:
                vacant.remove((seat, started))
                workers[_fork_worker(seat, contact)] = seat, time.monotonic()
            if select.select([reader], [], [], 0.1)[0]:
                break
            for pid in list(workers):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    _kill_group(pid)
                    place = workers.pop(pid)
                    if status:  # one that was retired stays away
                        vacant.append(place)
    except (EOFError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in workers:
            _kill_group(pid)
        for pid in workers:
            os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _can_fork() -> bool:
    """A fork inherits locks that other threads hold, and a CUDA context that it cannot use."""
    return sys.platform == "linux" and threading.active_count() == 1 and not {"cupy", "cuda"} & sys.modules.keys()


def _fork(run: Callable[[], None]) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        run()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _fork_worker(seat: Seat, contact: Contact) -> int:
    keeper = os.getpid()

    def work() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setpgid(0, 0)  # so that the programs that its steps start can be killed with it
        die_with_parent()
        sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        if os.getppid() == keeper:
            serve(seat, contact)

    pid = _fork(work)
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
    return pid


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
