"""Everything around the solver: each lattice op beside its NumPy twin, the solver's share, and the main job."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import Row, cluster, interleaved, main, seconds
from hpcflow import qcd, stats
from hpcflow.qcd.field_strength import field_strength
from hpcflow.qcd.gamma import GAMMA5
from hpcflow.workflow import plan_workflow
from tests.qcd import twins

SMALL, LARGE = (6, 6, 6, 12), (14, 14, 14, 28)
MOMENTA = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]
SMEAR = {"width": 2.0, "steps": 10}


def operations(gauge: qcd.Gauge, quark: qcd.Propagator, file: Path) -> dict[str, Callable[[], object]]:
    return {
        "save ILDG": lambda: qcd.save(gauge, file),
        "load ILDG": lambda: qcd.load(file),
        "hot start": lambda: qcd.generate(gauge.dims, 1, "hot"),
        "2 sweeps": lambda: qcd.generate(None, 1, gauge, 6.0, 2),
        "plaquette": lambda: qcd.plaquette(gauge),
        "field strength": lambda: field_strength(gauge),
        "stout": lambda: qcd.stout(gauge, 0.1),
        "APE": lambda: qcd.ape(gauge, 0.5),
        "smeared source": lambda: qcd.source(gauge, smear=SMEAR),
        "sink smearing, 10 steps": lambda: qcd.smear(gauge, quark, **SMEAR),
        "pion": lambda: qcd.meson(quark),
        "16 mesons, 4 momenta": lambda: qcd.meson(quark, None, "all", MOMENTA),
        "nucleon, 4 momenta": lambda: qcd.nucleon(quark, MOMENTA),
    }


def in_numpy(links: np.ndarray, quark: np.ndarray) -> dict[str, Callable[[], object]]:
    return {
        "plaquette": lambda: twins.plaquettes(links),
        "field strength": lambda: twins.field_strength(links),
        "stout": lambda: twins.stout(links, 0.1, range(4)),
        "APE": lambda: twins.ape(links, 0.5, range(4)),
        "sink smearing, 10 steps": lambda: twins.smeared(links, quark, **SMEAR),
        "pion": lambda: twins.meson(quark, quark, GAMMA5),
        "nucleon, 4 momenta": lambda: twins.nucleon(quark),
    }


def timers(functions: dict[str, Callable[[], object]]) -> dict[str, Callable[[], float]]:
    return {name: partial(seconds, function) for name, function in functions.items()}


def ops(device: str, dims: tuple[int, ...]) -> Iterator[Row]:
    """Through the workers, so that a small lattice shows the cost of a call."""
    with cluster(device), tempfile.TemporaryDirectory() as folder:
        gauge = qcd.generate(dims, 1, "weak", 6.0, 1)
        quark = qcd.dslash(gauge, qcd.source(gauge, kind="z2", seed=1), qcd.Action(kappa=0.1))
        ours = interleaved(timers(operations(gauge, quark, Path(folder, "cfg"))), 3)
        theirs = interleaved(timers(in_numpy(np.asarray(gauge), np.asarray(quark))), 1) if dims == SMALL else {}
    for name, time in ours.items():
        note = f"{1e6 * time / math.prod(dims):.2f} us a site"
        note += f"; NumPy takes {theirs[name] / time:.1f} times as long" if name in theirs else ""
        yield Row(f"{name}, {'x'.join(map(str, dims))}", 1e3 * time, "ms", note=note)


def analysis(device: str) -> Iterator[Row]:
    t = np.arange(64)
    for samples in (50, 1000):
        noise = np.random.default_rng(0).normal(1, 0.05, (samples, 64))
        correlators = np.cosh(0.3 * (t - 32)) * noise
        functions = {f.__name__: partial(f, correlators) for f in (stats.mean, stats.effective_mass)}
        for name, time in interleaved(
            timers(functions | {"fit": partial(stats.fit, correlators, (16, 28))}), 3
        ).items():
            yield Row(f"stats.{name}, {samples} correlators", 1e3 * time, "ms")


def command(file: Path, out: Path, device: str, *options: str) -> float:
    arguments = [sys.executable, "-m", "hpcflow_cli", "run", file, "--out", out, "--device", device, *options]
    start, done = perf_counter(), subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return perf_counter() - start


def share(device: str) -> Iterator[Row]:
    """Clover quarks at beta 6.0 with the non-perturbative csw, somewhat heavier than the strange quark."""
    solve = {"kappa": 0.1333, "csw": 1.769, "tolerance": "$tolerance"}
    steps = {
        "gauge": {"op": "qcd.load", "path": "cfg"},
        "source": {"op": "qcd.source", "gauge": "$gauge", "smear": {"width": 4.0, "steps": 40}},
        "quark": {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", **solve},
        "mesons": {"op": "qcd.meson", "quark": "$quark", "gamma": "all", "momentum": MOMENTA},
        "nucleon": {"op": "qcd.nucleon", "quark": "$quark", "momentum": MOMENTA},
    }
    outputs = {"mesons.npy": "$mesons", "nucleon.npy": "$nucleon", "iterations.json": "$quark.iterations"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with cluster(device):
            # A thermalised field of half the extents, repeated, needs only a few sweeps to lose its symmetry.
            half = np.asarray(qcd.generate((8, 8, 8, 16), 1, "weak", 6.0, 60))
            qcd.save(qcd.generate(None, 1, qcd.Gauge(np.tile(half, (2, 2, 2, 2, 1, 1, 1))), 6.0, 6), folder / "cfg")
        file = folder / "hadrons.yaml"
        file.write_text(json.dumps({"hpcflow": 1, "params": {"tolerance": 1e-10}, "steps": steps, "outputs": outputs}))
        command(file, folder / "compiling", device, "--set", "tolerance=0.1")
        whole, plan = command(file, folder / "out", device), plan_workflow(file, out=folder / "out")
        records = {node.step.name: plan.store.read(node.key).provenance for node in plan.graph}
        spent = {step: record["stop"] - record["start"] for step, record in records.items()}
        iterations = json.loads((folder / "out/iterations.json").read_text())
    note = f"{iterations} iterations; of {whole:.1f} s, " + ", ".join(f"{step} {s:.2f}" for step, s in spent.items())
    yield Row("share of a 16^3 x 32 command in qcd.propagator", 100 * spent["quark"] / whole, "%", 80, note=note)


def pion(device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        time = command(Path(__file__).parents[1] / "workflows/pion.yaml", Path(folder), device)
        fit = json.loads(Path(folder, "pion_mass.json").read_text())
    yield Row("workflows/pion.yaml", time, "s", 90, at_most=True, note=f"mass {fit['mass']:.3f} +- {fit['error']:.3f}")


if __name__ == "__main__":
    lattice = {"small": partial(ops, dims=SMALL), "large": partial(ops, dims=LARGE), "share": share, "pion": pion}
    main(lattice | {"analysis": analysis}, on_gpu=lattice)
