"""Every op of the registry gives on two GPU workers what it gives on two CPU workers. A new op needs a case here."""

import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest

from hpcflow import qcd
from hpcflow.ops import all_ops
from hpcflow.workflow import run_workflow
from tests.chem import twins
from tests.qcd.test_workflows import assert_is_chromas, split_example

HALVES = [1, 1, 1, 2]
OWN_CODE = """
import numpy
from hpcflow import lattice

def trace(matrix):
    return float(numpy.trace(matrix).real.round(8))

def smoothed(U):
    f = lattice.iterate(lambda f: lattice.covariant_shift(U, f, 3) + f / lattice.norm2(f).max(), U[0], 2)
    return {"field": f, "sums": lattice.trace(f).by_time([1, 0, 0])}
"""
STEPS = {
    "array.load": {"path": "correlators.npy", "blocks": [2, 1]},
    "array.random": {"shape": [12, 12], "seed": 1, "distribution": "normal", "dtype": "complex128", "blocks": [2, 1]},
    "chem.fcidump": {"path": "integrals.fcidump"},
    "chem.hubbard": {"sites": 4, "u": 2.0},
    "chem.mp2": {"integrals": "$chem_fcidump", "workers": 2},
    "chem.ccsd": {"integrals": "$chem_hubbard", "tolerance": 1e-11, "workers": 2},
    "halo.reflect": {"array": "$array_load", "shadow": 2, "periodic": [True, False], "boundary": "symmetric"},
    "kernel.launch": {
        "call": "reduction.py:sum_of_squares",
        "threads": "con(2, con(32, mem(256)), mem(16))",
        "with": {"x": "$array_load", "n": 160},
        "out": {"total": {}},
    },
    "python": {"call": "own.py:trace", "with": {"matrix": "$array_random"}},
    "qcd.load": {"path": "gauge.lime", "blocks": HALVES},
    "qcd.load_propagator": {"path": "quark.scidac", "blocks": HALVES},
    "qcd.generate": {"dims": [4, 4, 4, 8], "seed": 1, "start": "hot", "beta": 5.7, "sweeps": 1, "blocks": HALVES},
    "qcd.plaquette": {"gauge": "$qcd_load"},
    "qcd.stout": {"gauge": "$qcd_load", "rho": 0.1},
    "qcd.ape": {"gauge": "$qcd_load", "alpha": 0.5},
    "qcd.hyp": {"gauge": "$qcd_load"},
    "qcd.flow": {"gauge": "$qcd_load", "time": 0.08, "step": 0.02, "blocks": HALVES},
    "qcd.scales": {"flow": ["$qcd_flow", "$qcd_flow"], "reference": 1e-4, "independent": True},
    "qcd.wilson_loops": {"gauge": "$qcd_load", "r": [1, 2], "t": [2]},
    "qcd.polyakov_loop": {"gauge": "$qcd_load"},
    "qcd.fix_gauge": {"gauge": "$qcd_load", "kind": "coulomb", "tolerance": 0.01},
    "qcd.source": {"gauge": "$qcd_load", "at": [1, 0, 2, 3], "smear": {"width": 1.0, "steps": 2}},
    "qcd.propagator": {"gauge": "$qcd_load", "source": "$qcd_source", "kappa": 0.08, "csw": 1.0, "blocks": HALVES},
    "qcd.dslash": {"gauge": "$qcd_load", "quark": "$qcd_source", "kappa": 0.1, "twisted_mass": 0.1, "blocks": HALVES},
    "qcd.smear": {"gauge": "$qcd_load", "quark": "$qcd_propagator", "width": 1.0, "steps": 2},
    "qcd.meson": {"quark": "$qcd_propagator", "gamma": ["g5", "gx"], "momentum": [1, 0, 0]},
    "qcd.measure": {"call": "own.py:smoothed", "with": {"U": "$qcd_load"}},
    "qcd.nucleon": {"quark": "$qcd_propagator"},
    "qcd.baryon": {"quarks": {"u": "$qcd_propagator", "s": "$qcd_smear"}, "hadron": ["xi", "omega"]},
    "qcd.sequential_source": {"quarks": "$qcd_propagator", "hadron": "nucleon", "flavour": "u", "separation": 3},
    "qcd.three_point": {
        "forward": "$qcd_propagator",
        "backward": "$backward",
        "current": ["ig5gz", "conserved_t"],
        "gauge": "$qcd_load",
    },
    "shell": {"run": ["echo", "$python"]},
    "stats.mean": {"values": "$array_load"},
    "stats.effective_mass": {"correlator": "$array_load"},
    "stats.fit": {"correlator": "$array_load", "window": [1, 3]},
    "stats.derive": {"formula": "fit.mass * c", "with": {"fit": "$stats_fit", "c": "$array_load"}},
    "stats.gevp": {"correlator": "$matrix", "t0": 1},
    "stencil.evolve": {
        "fields": {"u": {"init": "$array_load", "boundary": "periodic"}},
        "update": ["u = u + 0.1 * laplace(u)"],
        "reduce": {"peak": "max(u)"},
        "steps": 5,
        "blocks": [2, 1],
    },
    "tensor.contract": {"spec": "ik,kj->ij", "operands": ["$array_random", "$array_random"], "alpha": 2},
    "tensor.equations": {
        "tensors": {"A": "$array_random"},
        "statements": ["B[i,j] = A[i,k] * A[k,j] + A[j,i]", "size = max(abs(B[i,j]))"],
        "workers": 2,
    },
}
COUNTS = {"iterations", "residual"}
"""Parts that say how a result was reached, which rounding may change."""


def name_of(op):
    return op.replace(".", "_")


def test_every_op_has_a_case():
    assert set(STEPS) == {name for name, op in all_ops().items() if op.__module__.startswith("hpcflow.")}


@pytest.fixture(scope="module")
def run_on(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    noise = 1 + 0.01 * np.random.default_rng(1).normal(size=(20, 8))
    np.save(folder / "correlators.npy", np.cosh(0.5 * (np.arange(8) - 4)) * noise)
    (folder / "integrals.fcidump").write_text(twins.fcidump_text(*twins.molecule()[:2], electrons=4))
    qcd.save(qcd.generate([4, 4, 4, 8], seed=2, start="weak"), folder / "gauge.lime")
    qcd.save_propagator(qcd.Propagator(np.resize(noise, (2, 2, 2, 2, 4, 4, 3, 3))), folder / "quark.scidac")
    shutil.copy(Path(__file__).parents[2] / "workflows/reduction.py", folder)
    (folder / "own.py").write_text(OWN_CODE)
    steps = {name_of(op): {"op": op, "keep": True, **arguments} for op, arguments in STEPS.items()}
    steps["backward"] = {"op": "qcd.propagator", **STEPS["qcd.propagator"], "source": "$qcd_sequential_source"}
    steps["matrix"] = {"op": "stats.derive", "formula": "[[c, c], [c, c + c**2]]", "with": {"c": "$array_load"}}
    (folder / "flow.yaml").write_text(json.dumps({"hpcflow": 1, "steps": steps}))
    return lambda client, lowering: run_workflow(
        folder / "flow.yaml", out=tmp_path_factory.mktemp("out"), client=client, lowering=lowering
    )


@pytest.fixture(scope="module")
def on_cpus(run_on, two_workers):
    return run_on(two_workers, "auto")


@pytest.fixture(scope="module", params=["gang", "graph"])
def on_gpus(run_on, two_gpu_workers, request):
    return run_on(two_gpu_workers, request.param)


def arrays_of(value, path=""):
    if dataclasses.is_dataclass(value) and not hasattr(value, "blocks"):
        value = {part.name: getattr(value, part.name) for part in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        return {path: np.asarray(value)}
    parts = (arrays_of(part, f"{path}.{name}") for name, part in value.items() if name not in COUNTS)
    return {name: array for part in parts for name, array in part.items()}


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("op", STEPS)
def test_an_op_gives_the_cpus_result(op, on_gpus, on_cpus):
    found, expected = (arrays_of(run.value(name_of(op))) for run in (on_gpus, on_cpus))
    assert expected and found.keys() == expected.keys()
    for name, right in expected.items():
        if right.dtype.kind in "fc":
            np.testing.assert_allclose(found[name], right, 0, 1e-8 * np.nanmax(np.abs(right)) + 1e-14, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], right, err_msg=name)


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("action", ["wilson", "clover"])
def test_the_examples_give_chromas_pions(action, shared, two_gpu_workers, tmp_path):
    run_workflow(split_example(shared, tmp_path, action, HALVES), out=tmp_path, client=two_gpu_workers)
    assert_is_chromas(action, tmp_path)
