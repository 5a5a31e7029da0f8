"""One case at one size, timed through each way in. Every function checks the answer, and gives seconds."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from distributed import get_client, wait

from benchmarks.harness import interleaved, seconds
from benchmarks.ops.case import Case, parts_of
from benchmarks.ops.inputs import Input, new_path
from benchmarks.tensor import settled
from hpcflow.workflow import run_workflow

ROOT = Path(__file__).parents[2]
SLOW = 0.4
"""The seconds from which one round after the warm-up has to do."""


def python(*arguments: object, **environment: str) -> float:
    """The seconds of a whole command."""
    command = [sys.executable, *map(str, arguments)]
    run = partial(subprocess.run, command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    done = []
    taken = seconds(lambda: done.append(run()))
    if done[0].returncode:
        raise RuntimeError(done[0].stdout + done[0].stderr)
    return taken


def command(file: Path, out: Path, device: str, *options: str, **environment: str) -> float:
    return python("-m", "hpcflow_cli", "run", file, "--out", out, "--device", device, *options, **environment)


def in_turn(measures: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    warming = sum(measure() for measure in measures.values())
    return interleaved(measures, 3 if warming < SLOW else 1, warm_up=False)


class Trial:
    def __init__(self, op: str, case: Case, size: Any) -> None:
        self.op, self.case, self.size, self.given = op, case, size, case.given(size)
        self.inputs = {name: value for name, value in self.given.items() if isinstance(value, Input)}
        self.reference = ".".join(filter(None, ["$timed", case.part]))
        self.iterations = 1

    @property
    def work(self) -> float:
        return self.case.work(self.size) * self.iterations

    @property
    def workflow(self) -> dict[str, Any]:
        arguments = self.case.step(**self.given | {name: f"${name}" for name in self.inputs})
        flow = {"hpcflow": 1, "steps": {"timed": {"op": self.op, **arguments}}}
        for name, each in self.inputs.items():
            flow.setdefault(each.section, {})[name] = each.entry
        return flow

    def _for_hpcflow(self) -> dict[str, Any]:
        return self.given | {name: each.for_hpcflow() for name, each in self.inputs.items()}

    @cached_property
    def script(self) -> tuple[float, np.ndarray]:
        """The seconds of the peer's script, and its answer."""
        job, answer = new_path(".pickle"), new_path(".npy")
        readers = {name: each.for_peer for name, each in self.inputs.items()}
        values = {name: value for name, value in self.given.items() if name not in readers}
        job.write_bytes(pickle.dumps((partial(self.case.peer, **values), readers)))
        taken = python("-m", "benchmarks.ops.peers", job, answer)
        return taken, np.load(answer)

    def as_command(self, cache: Path) -> float:
        """`hpcflow run` with an empty store, and the kernels in `cache`."""
        file, out = new_path(".yaml"), new_path()
        file.write_text(json.dumps(self.workflow | {"outputs": {"answer.npy": self.reference}}))
        taken = command(file, out, "cpu", "--workers", "2", HPCFLOW_CACHE=str(cache))
        self.case.check(np.load(out / "answer.npy"), self.script[1])
        shutil.rmtree(out)
        return taken

    def as_warm_command(self, cache: Path) -> float:
        """Run again if the first run had anything to compile or tune."""
        before, taken = set(cache.rglob("*")), self.as_command(cache)
        return taken if set(cache.rglob("*")) == before else self.as_command(cache)

    def _in_workflow(self, **_: Any) -> Any:
        answer = run_workflow(self.workflow, out=new_path(), client=get_client()).value(self.reference)
        return {self.case.part: answer} if self.case.part else answer

    def as_call(self, beside_peer: bool, checked: bool = True) -> dict[str, float]:
        """The Python API, on inputs that are already where it works. Its result stays there too."""
        call, given, last = self.case.call or self._in_workflow, self._for_hpcflow(), []

        def ours() -> float:
            last.clear()
            return seconds(lambda: last.append(call(**given)))

        measures = {"ours": ours}
        if beside_peer:
            theirs = self.given | {name: each.for_peer() for name, each in self.inputs.items()}
            measures["peer"] = partial(settled, partial(self.case.peer, **theirs))
        times = in_turn(measures)
        self.iterations = parts_of(last[0]).get("iterations") or 1
        if checked:
            self.case.check(self.case.answer_in(last[0]), self.script[1])
        return times

    def on_dask_arrays(self) -> dict[str, float]:
        """Until the result's chunks are on the workers. Each run has new operands, as Dask would recognise old ones."""
        results = {}

        def measure(name: str, function: Callable[..., Any]) -> float:
            given = self.given | {key: each.for_hpcflow().to_dask().persist() for key, each in self.inputs.items()}
            wait([given[key] for key in self.inputs])

            def compute() -> None:
                results[name] = function(**given).persist()
                wait(results[name])

            return seconds(compute)

        ours, peer = self.case.lazily
        times = in_turn({"ours": partial(measure, "ours", ours), "peer": partial(measure, "peer", peer)})
        self.case.check(results["ours"], results["peer"])
        return times
