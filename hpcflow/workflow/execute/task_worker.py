"""The worker's side of a step that is a plain function: call it, and write its arrays and files to the store."""

from __future__ import annotations

import io
import os
import pickle
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from hpcflow.cluster.signals import SignalWatch
from hpcflow.ops import Sketch
from hpcflow.ops.user_code.environment import Environment
from hpcflow.ops.user_code.step_task import StepError, StepTask, as_current, describe_exit, supervise
from hpcflow.store import Checksum, Store
from hpcflow.workflow.execute.error_messages import collecting_warnings, explain
from hpcflow.workflow.records.codec import encode
from hpcflow.workflow.records.leaves import KeepPolicy, write_leaf

BATCH_SECONDS = 0.1
"""After this long, a task starts no more calls of its batch. The client sends the rest again."""


@dataclass(frozen=True)
class StepCall:
    """All that a worker needs to run one point of a step. `runs` names the function, as `module:name`.

    `isolated` asks for a process of its own, which can be killed at the timeout and can crash without the worker.
    """

    runs: str
    arguments: Mapping[str, Any]
    sketch: Sketch
    keep_policy: KeepPolicy
    store: Store
    key: str
    run: str
    timeout: float | None
    isolated: bool


@dataclass(frozen=True)
class StepOutcome:
    """What one try of a step gave: a result, or else the message of its `failure`.

    `tree` describes the result. `files` has the leaves that were written to `folder`, and `held` those that are in
    memory. `reads` has the stamps of the undeclared files and variables that the step used. If a `signal`
    came during the try, neither its result nor its failure counts.
    """

    start: float
    stop: float
    tree: Any = None
    files: Mapping[int, tuple[Checksum, ...]] = field(default_factory=dict)
    held: dict[int, Any] = field(default_factory=dict)
    folder: str = ""
    hosts: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    reads: Mapping[str, str] = field(default_factory=dict)
    failure: str | None = None
    crashed: bool = False
    signal: str = ""


class _Crash(StepError):
    pass


def block_number(number: int) -> int:
    """A placeholder in a pickled call, which the worker replaces by that one of the task's blocks."""
    return number


def run_calls(payloads: Sequence[bytes], *blocks: Any) -> list[StepOutcome]:
    """The Dask task. Each payload is a pickled `StepCall` that refers to `blocks` by number."""

    class CallUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return (lambda number: _on_host(blocks[number])) if found is block_number else found

    watch = SignalWatch()
    start, done = time.monotonic(), []
    for payload in payloads:
        done.append(run_call(CallUnpickler(io.BytesIO(payload)).load()))
        if time.monotonic() - start > BATCH_SECONDS:
            break
    signal = watch.end()
    return [replace(outcome, signal=signal) for outcome in done] if signal else done


def run_call(call: StepCall, folders: Sequence[Path] = ()) -> StepOutcome:
    """Call the function, and write the result's leaves to the store.

    Each try has new folders, because Dask repeats a task whose worker is lost, and the first try may still be writing.
    """
    folder, scratch = folders = folders or [call.store.data(Store.new_folder(call.key)) for _ in range(2)]
    start, task = time.time(), StepTask(call.run, call.store.base, scratch, call.timeout)
    try:
        if (variables := _missing_variables(call)) or call.isolated:
            return _run_isolated(call, task, folders, variables)
        with as_current(task), collecting_warnings(warnings := list[str](), threading.get_ident()):
            tree, leaves = encode(resolve_name(call.runs)(**call.arguments), call.sketch)
        chosen = call.keep_policy.choose(tree)
        movable = None if _share_files(leaves) else scratch
        files = {number: write_leaf(folder, number, leaves[number], movable) for number in chosen}
        held = {number: leaf for number, leaf in enumerate(leaves) if number not in chosen}
        hosts = (socket.gethostname(),)
        return StepOutcome(start, time.time(), tree, files, held, folder.name, hosts, warnings, task.reads)
    except Exception as error:
        shutil.rmtree(folder, ignore_errors=True)
        return StepOutcome(start, time.time(), failure=explain(error), crashed=isinstance(error, _Crash))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _share_files(leaves: Sequence[Any]) -> bool:
    """Whether a result's files and folders overlap or hold links.

    Moving one could then break another, so all are copied.
    """
    if len(paths := [leaf for leaf in leaves if isinstance(leaf, Path)]) < 2:
        return False
    links = (inner for path in paths if path.is_dir() for inner in path.rglob("*") if inner.is_symlink())
    places = sorted(path.resolve() for path in paths)
    return any(links) or any(later.is_relative_to(earlier) for earlier, later in pairwise(places))


def _missing_variables(call: StepCall) -> dict[str, str]:
    """The variables in the step's `env` that this process does not have with that value.

    They cannot simply be set, because the worker's other threads share the environment.
    """
    asked = (value.native() for value in call.arguments.values() if isinstance(value, Environment))
    return {name: value for env in asked for name, value in env.items() if os.environ.get(name) != value}


def _run_isolated(call: StepCall, task: StepTask, folders: Sequence[Path], variables: Mapping[str, str]) -> StepOutcome:
    """Run the call in a child process, with these further environment variables."""
    with tempfile.TemporaryFile() as file:
        asked = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
        pickle.dump(([*asked, *sys.path], variables), file)
        pickle.dump((replace(call, isolated=False), folders), file, protocol=5)
        file.seek(0)
        command = [sys.executable, "-Pc", _CHILD, str(file.fileno())]
        if code := supervise(command, task, pass_fds=[file.fileno()], env={**os.environ, **variables}):
            raise _Crash(f"its process {describe_exit(code)}")
        file.seek(0)
        done = pickle.load(file)
    if not isinstance(done, StepOutcome):
        raise _Crash("its process exited before the function returned")
    return done


_CHILD = """
import os, pickle, sys
with open(int(sys.argv[1]), "r+b") as file:
    sys.path[:], variables = pickle.load(file)
    from hpcflow.workflow.execute.task_worker import run_call
    arguments = pickle.load(file)
    os.environ.update(variables)  # Python changes some as it starts, such as LC_CTYPE.
    done = run_call(*arguments)
    file.seek(0)
    pickle.dump(done, file, protocol=5)
"""


def _on_host(block: Any) -> Any:
    from hpcflow.kernel.arrays import to_host

    return to_host(block)
