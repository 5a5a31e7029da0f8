"""The worker's side of a step that is a plain function: call it, and write its arrays and files to the store."""

from __future__ import annotations

import errno
import io
import logging
import os
import pickle
import shutil
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hpcflow.errors import HpcflowError
from hpcflow.ops import Sketch
from hpcflow.ops.user_code.environment import Environment
from hpcflow.ops.user_code.step_task import TASK, StepError, Task, ending, supervise
from hpcflow.store import Check, Store
from hpcflow.workflow.records.codec import encode
from hpcflow.workflow.records.stored_arrays import Keeping, write_leaf

MAX_WARNINGS = 1000
BATCH_SECONDS = 0.1
"""A task that holds several steps starts no more of them after this long."""


@dataclass(frozen=True)
class Work:
    """`apart` asks for a process of its own, which a timeout can kill."""

    runs: str
    arguments: Mapping[str, Any]
    sketch: Sketch
    keeping: Keeping
    store: Store
    key: str
    run: str
    timeout: float | None
    apart: bool


@dataclass(frozen=True)
class Done:
    """A result's tree, the leaves that were written to `folder` and those that were not; or else the `failure`."""

    start: float
    stop: float
    tree: Any = None
    files: Mapping[int, tuple[Check, ...]] = field(default_factory=dict)
    held: dict[int, Any] = field(default_factory=dict)
    folder: str = ""
    hosts: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    reads: Mapping[str, str] = field(default_factory=dict)
    failure: str | None = None
    crashed: bool = False


class _Crash(StepError):
    pass


def explain(error: BaseException) -> str:
    """What to tell the user. Only a fault in a program comes with a traceback."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. What was finished is kept: make room, as `hpcflow clean` can, and run again"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + f": '{error.filename}'" * bool(error.filename)
    if isinstance(error, UnicodeEncodeError):
        return f"the text {error.object!a:.80} is not valid Unicode, which this format needs; use .json"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}"
    return str(error) if isinstance(error, HpcflowError) else "".join(traceback.format_exception(error)).rstrip()


class _Collector(logging.Handler):
    def __init__(self, messages: list[str], thread: int | None) -> None:
        super().__init__(logging.WARNING)
        self.messages, self.thread = messages, thread

    def emit(self, record: logging.LogRecord) -> None:
        if (
            self.thread in (None, record.thread)
            and len(self.messages) < MAX_WARNINGS
            and (message := record.getMessage()) not in self.messages
        ):
            self.messages.append(message)


@contextmanager
def collecting_warnings(messages: list[str], thread: int | None = None) -> Iterator[None]:
    """Gather what the library warns of, in one thread or in all."""
    log = logging.getLogger("hpcflow")
    log.addHandler(collector := _Collector(messages, thread))
    try:
        yield
    finally:
        log.removeHandler(collector)


def block_number(number: int) -> int:
    """Stands in a parcel for one of its task's blocks."""
    return number


def perform_all(parcels: Sequence[bytes], *blocks: Any) -> list[Done]:
    """The Dask task. Each parcel is a pickled `Work` that refers to `blocks` by number."""

    class Unpacker(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return (lambda number: _on_host(blocks[number])) if found is block_number else found

    start, done = time.monotonic(), []
    for parcel in parcels:
        done.append(perform(Unpacker(io.BytesIO(parcel)).load()))
        if time.monotonic() - start > BATCH_SECONDS:
            break
    return done


def perform(work: Work, folders: Sequence[Path] = ()) -> Done:
    """Each try names its own folders: Dask repeats a task whose worker is lost, and the first may still be writing."""
    folder, scratch = folders = folders or [work.store.data(Store.new_folder(work.key)) for _ in range(2)]
    start, token = time.time(), TASK.set(task := Task(work.run, work.store.base, scratch, work.timeout))
    try:
        if (variables := _missing_variables(work)) or work.apart:
            return _perform_apart(work, task, folders, variables)
        with collecting_warnings(warnings := list[str](), threading.get_ident()):
            tree, leaves = encode(resolve_name(work.runs)(**work.arguments), work.sketch)
        chosen = work.keeping.choose(tree)
        movable = None if _share_files(leaves) else scratch
        files = {number: write_leaf(folder, number, leaves[number], movable) for number in chosen}
        held = {number: leaf for number, leaf in enumerate(leaves) if number not in chosen}
        hosts = (socket.gethostname(),)
        return Done(start, time.time(), tree, files, held, folder.name, hosts, warnings, task.reads)
    except Exception as error:
        shutil.rmtree(folder, ignore_errors=True)
        return Done(start, time.time(), failure=explain(error), crashed=isinstance(error, _Crash))
    finally:
        TASK.reset(token)
        shutil.rmtree(scratch, ignore_errors=True)


def _share_files(leaves: Sequence[Any]) -> bool:
    """Whether moving one of a result's files or folders would take something from another, so that all are copied."""
    if len(paths := [leaf for leaf in leaves if isinstance(leaf, Path)]) < 2:
        return False
    links = (inner for path in paths if path.is_dir() for inner in path.rglob("*") if inner.is_symlink())
    places = sorted(path.resolve() for path in paths)
    return any(links) or any(later.is_relative_to(earlier) for earlier, later in pairwise(places))


def _missing_variables(work: Work) -> dict[str, str]:
    """Those that the step asks for, and that this process has otherwise. Its threads share them, so none is set."""
    asked = (value.native() for value in work.arguments.values() if isinstance(value, Environment))
    return {name: value for env in asked for name, value in env.items() if os.environ.get(name) != value}


def _perform_apart(work: Work, task: Task, folders: Sequence[Path], variables: Mapping[str, str]) -> Done:
    with tempfile.TemporaryFile() as file:
        asked = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        pickle.dump(([*asked, *sys.path], variables), file)
        pickle.dump((replace(work, apart=False), folders), file, protocol=5)
        file.seek(0)
        command = [sys.executable, "-Pc", _CHILD, str(file.fileno())]
        if code := supervise(command, task, pass_fds=[file.fileno()], env={**os.environ, **variables}):
            raise _Crash(f"its process {ending(code)}")
        file.seek(0)
        done = pickle.load(file)
    if not isinstance(done, Done):
        raise _Crash("its process exited before the function returned")
    return done


_CHILD = """
import os, pickle, sys
with open(int(sys.argv[1]), "r+b") as file:
    sys.path[:], variables = pickle.load(file)
    from hpcflow.workflow.execute.task_worker import perform
    arguments = pickle.load(file)
    os.environ.update(variables)  # Python changes some as it starts, such as LC_CTYPE.
    done = perform(*arguments)
    file.seek(0)
    pickle.dump(done, file, protocol=5)
"""


def _on_host(block: Any) -> Any:
    from hpcflow.kernel.arrays import to_host

    return to_host(block)
