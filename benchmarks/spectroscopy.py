"""Whole lattice commands: the solver's share of one, and the main job."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, cluster, main
from benchmarks.ops.ways import command
from hpcflow import qcd
from hpcflow.workflow import plan_workflow

MOMENTA = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]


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
    sections = {"share": share, "pion": pion}
    main(sections, on_gpu=sections)
