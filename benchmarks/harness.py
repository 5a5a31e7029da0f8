"""What every benchmark shares: the yardsticks, interleaved timing, peak memory and the table."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from distributed import Client
from rich.console import Console
from rich.table import Table

from hpcflow.cluster import local_cluster
from hpcflow.kernel import get_device
from hpcflow.program import AllReduce, Block, Program, Repeat, Run, Survey, read, run, update
from hpcflow.program.timing_phase import clock

COPY_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Row:
    """A figure, with the least it should be or, with `at_most`, the most."""

    what: str
    value: float
    unit: str
    target: float | None = None
    at_most: bool = False
    note: str = ""

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        met = self.value <= self.target if self.at_most else self.value >= self.target
        return f"{'<=' if self.at_most else '>='} {self.target:g} {'met' if met else 'MISSED'}"


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def interleaved(
    measures: Mapping[str, Callable[[], float]], repeats: int = 5, warm_up: bool = True
) -> dict[str, float]:
    """The median of what each function returns, taking them in turn, after one round to warm up."""
    rounds = [{name: measure() for name, measure in measures.items()} for _ in range(repeats + warm_up)][warm_up:]
    return {name: statistics.median(each[name] for each in rounds) for name in measures}


def _copy_buffers(block: Block) -> tuple[object, ...]:
    source, target = (block.device.zeros(COPY_BYTES // 8, np.float64) for _ in range(2))
    source += 1
    return source, target, block.device.zeros(1, np.float64)


def _copy(block: Block, target, source) -> None:
    block.device.xp.copyto(target, source)


def copy_bandwidth() -> float:
    """B in GB/s: bytes read plus bytes written, while each worker of the current cluster copies its own 256 MiB."""

    def copying():
        resources = yield Survey()
        copies = 200 if resources.device == "gpu" else 4
        phases = [Run(_copy_buffers, makes=("source", "target", "ready")), AllReduce("ready")]
        phases += timed([Repeat([Run(_copy, update("target"), read("source"))], limit=copies)])
        outcome = yield Program("copy", resources.workers, phases, scalars=["seconds"])
        return 2e-9 * COPY_BYTES * copies * resources.workers / max(outcome.scalars["seconds"])

    return run(copying, "gang")


def timed(phases: Iterable) -> list:
    """The phases, with their time on each block left in the value "seconds"."""
    return [Run(clock, makes="start"), *phases, Run(clock, read("start"), makes="seconds")]


def gemm_rate(device: str = "cpu", n: int = 4096) -> float:
    """G in GFlop/s: the fp64 matrix product of NumPy on all cores, or of CuPy, in this process."""
    where = get_device(device)
    a, b = (where.xp.random.rand(n, n) for _ in range(2))
    out = where.xp.matmul(a, b)
    where.synchronize()
    return 2e-9 * n**3 / seconds(lambda: (where.xp.matmul(a, b, out=out), where.synchronize()))


@cache
def yardsticks() -> tuple[float, float]:
    """B in bytes a second, and G in flops a second."""
    return 1e9 * copy_bandwidth(), 1e9 * gemm_rate(n=3000)


@contextmanager
def peak_memory() -> Iterator[Callable[[], int]]:
    """Gives a function for how far the resident memory of this process and its children has risen, in bytes."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]

    def resident() -> int:
        return sum(process.memory_info().rss for process in processes)

    idle = peak = resident()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, resident())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield lambda: peak - idle
    finally:
        done.set()
        watcher.join()


@contextmanager
def cluster(device: str) -> Iterator[Client]:
    """Two CPU workers, or one GPU."""
    with local_cluster(workers=2 if device == "cpu" else 1, device=device, dashboard=False) as client:
        yield client


def show(rows: Iterable[Row]) -> None:
    table = Table("what", "measured", "target", "note", box=None)
    for row in rows:
        table.add_row(row.what, f"{row.value:.3g} {row.unit}", row.verdict, row.note)
    Console(width=170, markup=False).print(table)


Section = Callable[[str], Iterable[Row]]


def run_each(modules: Iterable[str], *arguments: str) -> tuple[list[Row], list[str]]:
    """Run benchmarks in processes of their own. Gives their rows, and the names of those that broke."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = ["--json", file.name, *arguments]
        broken = [m for m in modules if subprocess.run([sys.executable, "-m", f"benchmarks.{m}", *command]).returncode]
        return [Row(**json.loads(line)) for line in file], broken


def main(sections: Mapping[str, Section], on_gpu: Mapping[str, Section] | None = None) -> None:
    """Run the sections that the command line names, or all of them. Each is called with the device's kind."""
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--json", type=Path, help="append each row to this file as a line, instead of printing a table")
    options = parser.parse_args()
    offered, rows = sections if options.device == "cpu" else on_gpu or {}, []
    try:
        for name in options.sections or offered:
            rows.extend(offered[name](options.device))
    finally:
        if not options.json:
            show(rows)
        else:
            with options.json.open("a") as file:
                file.writelines(json.dumps(asdict(row), default=float) + "\n" for row in rows)
