"""A case for each op. Nothing was tuned on these sizes, which are odd wherever the op allows it."""

import math
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np

import hpcflow
from benchmarks.ops import inputs, own_code
from benchmarks.ops.case import Case, Limit
from benchmarks.ops.peers import arrays, gauge_measurements, links, quarks
from benchmarks.ops.peers import chem as chem_peers
from benchmarks.ops.peers import stats as stats_peers
from hpcflow import chem, halo, kernel, qcd, stats, stencil, tensor
from hpcflow.field import Field
from hpcflow.ops.array_files import jobs as array_jobs

BOXES = (13, 17, 19), (163, 173, 181), (353, 373, 389)
LINKS = (6, 4, 6, 10), (12, 10, 14, 20), (20, 18, 22, 44)
QUARKS = (6, 4, 6, 10), (12, 10, 10, 20), (20, 18, 22, 28)
MOMENTA = [[0, 0, 0], [1, 0, 0], [1, -1, 0], [1, 1, 2]]
SMEARING = {"width": 1.9, "steps": 7}
PION_SINK = {"hadron": "pion", "flavour": "u", "smear": SMEARING}
HEAT_STEPS = 13
RATIO = "log(c / roll(c, -1))"
SPEC = "iak,kjb->ijab"

PRODUCT, HOP = 198, 1320
"""The flops of a product of colour matrices, and of the hopping term on one column at one site."""
PROJECTION = 6
"""The products that a projection to SU(3) is worth in closed form."""
GAUGE, QUARK = 576, 2304
"""The bytes of a site."""


def heat(u, steps):
    return {"fields": {"u": u}, "update": ["u = u + 0.1 * laplace(u)"], "steps": steps}


def iteration(m, b, times):
    repeat = ["x[i] = b[i] + M[i,j] * x[j] / n"]
    tensors = {"M": m, "b": b}
    return {"tensors": tensors, "statements": ["n = sum(b ** 0)", "x = b"], "repeat": repeat, "times": times}


def iterate_on_dask(m, b, times):
    return da.asarray(tensor.equations(**iteration(Field.from_dask(m), Field.from_dask(b), times))["x"])


def smooth(x, n):
    kernel.launch(own_code.smooth, kernel.par(), x, n, y := np.empty(n))
    return {"y": y}


ARRAYS = {
    "array.load": Case(
        BOXES,
        lambda shape: {"path": inputs.hdf5_file(shape)},
        lambda path: array_jobs.load(path=Path(path)),
        arrays.load,
        "h5py",
    ),
    "array.random": Case(BOXES, lambda shape: {"shape": shape, "seed": 7}, array_jobs.random, arrays.random),
    "halo.reflect": Case(
        BOXES,
        lambda shape: {"array": inputs.field(*shape), "shadow": 2, "periodic": True},
        halo.reflect,
        arrays.reflect,
        lazily=(lambda **given: halo.reflect(**given).padded.to_dask(), arrays.reflect_lazily),
    ),
    "stencil.evolve": Case(
        ((13, 17, 19), (131, 149, 167), (283, 317, 359)),
        lambda shape: {"u": inputs.field(*shape), "steps": HEAT_STEPS},
        lambda **given: stencil.evolve(**heat(**given)),
        arrays.heat,
        step=heat,
        part="u",
        lazily=(lambda **given: stencil.evolve(**heat(**given))["u"].to_dask(), arrays.heat_lazily),
        limit=Limit(8 * HEAT_STEPS, 16 * HEAT_STEPS),
    ),
    "tensor.contract": Case(
        ((7, 5, 37, 11, 3), (47, 41, 1901, 43, 37), (71, 59, 4099, 61, 57)),
        lambda lengths: {"a": inputs.field(*lengths[:3]), "b": inputs.field(*lengths[2:])},
        lambda a, b: hpcflow.contract(SPEC, a, b),
        arrays.contract,
        step=lambda a, b: {"spec": SPEC, "operands": [a, b]},
        lazily=(lambda a, b: hpcflow.contract(SPEC, a, b), arrays.contract),
    ),
    "tensor.equations": Case(
        (53, 2503, 7919),
        lambda n: {"m": inputs.field(n, n), "b": inputs.field(n), "times": 29},
        lambda **given: tensor.equations(**iteration(**given)),
        arrays.iterate,
        step=iteration,
        part="x",
        lazily=(iterate_on_dask, arrays.iterate),
        work=lambda n: n**2,
    ),
}

OWN_CODE = {
    "kernel.launch": Case(
        (1009, 5_000_011, 50_000_017),
        lambda n: {"x": inputs.array(n + 2), "n": n},
        smooth,
        arrays.smooth,
        step=lambda x, n: {
            "call": f"{own_code.__file__}:smooth",
            "with": {"x": x, "n": n},
            "out": {"y": {"shape": [n]}},
        },
        part="y",
        work=float,
    ),
    "python": Case(
        (3, 71, 709),
        lambda points: {"seed": inputs.axis(points)},
        None,
        arrays.top_eigenvalues,
        "a loop",
        step=lambda seed: {"call": f"{own_code.__file__}:top_eigenvalue", "with": {"seed": seed}},
        work=float,
    ),
    "shell": Case(
        (3, 71, 709),
        lambda points: {"k": inputs.axis(points)},
        None,
        arrays.squares,
        "subprocess",
        step=lambda k: {"run": ["expr", k, "*", k]},
        part="stdout",
        work=float,
        digest=lambda texts: texts.astype(float),
    ),
}

CHEMISTRY = {
    "chem.fcidump": Case(
        (6, 30, 54),
        lambda sites: {"path": inputs.fcidump_file(sites)},
        chem.fcidump,
        chem_peers.fcidump,
        part="ovov",
        work=lambda sites: (sites * (sites + 1)) ** 2,
    ),
    "chem.hubbard": Case(
        (6, 50, 90),
        lambda sites: {"sites": sites, "u": inputs.REPULSION},
        chem.hubbard,
        chem_peers.hubbard,
        part="ovov",
        work=lambda sites: sites**4,
    ),
    "chem.mp2": Case(
        (6, 50, 90),
        lambda sites: {"integrals": inputs.hubbard(sites, chem_peers.hubbard_integrals)},
        chem.mp2,
        chem_peers.mp2,
        part="energy",
        work=lambda sites: sites**4,
    ),
    "chem.ccsd": Case(
        (6, 18, 26),
        lambda sites: {"integrals": inputs.hubbard(sites, chem_peers.hubbard_reference), "tolerance": 1e-7},
        chem.ccsd,
        chem_peers.ccsd,
        "PySCF",
        part="energy",
        work=lambda sites: sites**6,
        tolerance=1e-5,
    ),
}

LATTICE = {
    "qcd.load": Case(LINKS, lambda dims: {"path": inputs.gauge_file(dims)}, qcd.load, links.load),
    "qcd.load_propagator": Case(
        QUARKS, lambda dims: {"path": inputs.quark_file(dims)}, qcd.load_propagator, quarks.load, "h5py"
    ),
    "qcd.measure": Case(
        LINKS,
        lambda dims: {"U": inputs.gauge(dims)},
        partial(qcd.measure, own_code.rectangles),
        links.rectangles,
        step=lambda U: {"call": f"{own_code.__file__}:rectangles", "with": {"U": U}},
        limit=Limit(12 * 4 * PRODUCT, GAUGE),
    ),
    # The two chains draw different random numbers, so only their plaquettes agree.
    "qcd.generate": Case(
        ((6, 4, 6, 10), (12, 10, 6, 20), (20, 14, 18, 28)),
        lambda dims: {"dims": dims, "seed": 7, "beta": 5.9, "sweeps": 1},
        qcd.generate,
        links.generate,
        limit=Limit(5 * 4 * 15 * PRODUCT, 5 * 2 * GAUGE),
        digest=links.plaquette,
        tolerance=0.015,
    ),
    "qcd.plaquette": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims)},
        qcd.plaquette,
        links.plaquette,
        part="mean",
        limit=Limit(6 * 2 * PRODUCT, GAUGE),
    ),
    "qcd.stout": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims), "rho": 0.11},
        qcd.stout,
        links.stout,
        limit=Limit(4 * 15 * PRODUCT, 2 * GAUGE),
    ),
    "qcd.ape": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims), "alpha": 0.45},
        qcd.ape,
        links.ape,
        limit=Limit(4 * 15 * PRODUCT, 2 * GAUGE),
    ),
    "qcd.hyp": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims)},
        qcd.hyp,
        gauge_measurements.hyp,
        limit=Limit((12 * 4 + 12 * 8 + 4 * 12 + 28 * PROJECTION) * PRODUCT, 2 * GAUGE),
    ),
    "qcd.flow": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims), "time": 0.06, "step": 0.03},
        qcd.flow,
        gauge_measurements.flow,
        part="energy",
        limit=Limit((2 * 3 * 4 * 15 + 3 * 60) * PRODUCT, (2 * 3 * 2 + 1) * GAUGE),
    ),
    "qcd.scales": Case(
        (11, 101, 1009),
        lambda count: {"flow": inputs.flows(count)},
        qcd.scales,
        gauge_measurements.scales,
        "SciPy",
        part="t0.value",
        work=float,
        tolerance=1e-6,
    ),
    "qcd.wilson_loops": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims), "r": [1, 2, 3], "t": [1, 2, 3, 4, 5]},
        qcd.wilson_loops,
        gauge_measurements.wilson_loops,
        limit=Limit(3 * 3 * (2 + 5 * 2) * PRODUCT, GAUGE),
    ),
    "qcd.polyakov_loop": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims)},
        qcd.polyakov_loop,
        gauge_measurements.polyakov_loop,
        limit=Limit(PRODUCT, GAUGE / 4),
    ),
    "qcd.fix_gauge": Case(
        LINKS,
        lambda dims: {"gauge": inputs.gauge(dims), "kind": "landau", "tolerance": 0.01, "overrelaxation": 1.3},
        qcd.fix_gauge,
        gauge_measurements.fix_gauge,
        limit=Limit((10 * 10 + 2 * 9 + 8) * PRODUCT, (10 + 2 + 2) * GAUGE),  # Ten sweeps reach the tolerance.
    ),
    "qcd.source": Case(
        ((6, 4, 6, 10), (22, 18, 26, 4), (46, 42, 54, 4)),
        lambda dims: {"gauge": inputs.gauge(dims), "width": 3.9, "steps": 37},
        lambda gauge, **smear: qcd.source(gauge, smear=smear),
        quarks.source,
        "SciPy",
        step=lambda gauge, **smear: {"gauge": gauge, "smear": smear},
    ),
    # An iteration hops twice over the lattice, in fp32, whose flops count half.
    "qcd.propagator": Case(
        ((4, 4, 6, 6), (8, 10, 6, 12), (16, 14, 10, 28)),
        lambda dims: {"gauge": inputs.gauge(dims), "source": inputs.point_source(dims), "kappa": 0.103},
        lambda gauge, source, kappa: qcd.propagator(gauge, source, qcd.Action(kappa=kappa)),
        quarks.propagator,
        "SciPy",
        limit=Limit(12 * HOP, 2 * (GAUGE + QUARK)),
        tolerance=1e-8,
    ),
    "qcd.dslash": Case(
        QUARKS,
        lambda dims: {"gauge": inputs.gauge(dims), "quark": inputs.quark(dims), "kappa": 0.103},
        lambda gauge, quark, kappa: qcd.dslash(gauge, quark, qcd.Action(kappa=kappa)),
        quarks.dslash,
        "SciPy",
        limit=Limit(12 * HOP, GAUGE + 2 * QUARK),
    ),
    "qcd.smear": Case(
        QUARKS,
        lambda dims: {"gauge": inputs.gauge(dims), "quark": inputs.quark(dims), **SMEARING},
        qcd.smear,
        quarks.smear,
        "SciPy",
        limit=Limit(SMEARING["steps"] * 16 * 6 * PRODUCT, GAUGE + 2 * QUARK),
    ),
    "qcd.meson": Case(
        QUARKS,
        lambda dims: {"quark": inputs.quark(dims), "momentum": MOMENTA},
        lambda **given: qcd.meson(**given, gamma="all"),
        quarks.meson,
        step=lambda **given: {**given, "gamma": "all"},
        limit=Limit(16 * 144 * 8, QUARK),
    ),
    "qcd.nucleon": Case(
        QUARKS,
        lambda dims: {"quark": inputs.quark(dims), "momentum": MOMENTA},
        qcd.nucleon,
        quarks.nucleon,
        limit=Limit(64 * 36 * 8, QUARK),
    ),
    # With equal quarks the lambda is the nucleon, but it is contracted as its own three terms.
    "qcd.baryon": Case(
        QUARKS,
        lambda dims: {"quarks": inputs.quark(dims), "hadron": "lambda", "momentum": MOMENTA},
        qcd.baryon,
        quarks.equal_quark_octet,
        limit=Limit(64 * 36 * 8, QUARK),
    ),
    "qcd.sequential_source": Case(
        ((6, 4, 6, 10), (22, 18, 26, 4), (46, 42, 54, 2)),
        lambda dims: {"gauge": inputs.gauge(dims), "quarks": inputs.quark(dims), "separation": 1},
        lambda **given: qcd.sequential_source(**given, **PION_SINK),
        partial(quarks.pion_sequential_source, **SMEARING),
        "SciPy",
        step=lambda **given: given | PION_SINK,
        limit=Limit(2 * SMEARING["steps"] * 16 * 6 * PRODUCT, GAUGE + 2 * QUARK),
        work=lambda dims: math.prod(dims[:3]),
    ),
    "qcd.three_point": Case(
        QUARKS,
        lambda dims: {"forward": inputs.quark(dims), "backward": inputs.backward_quark(dims), "momentum": MOMENTA},
        lambda **given: qcd.three_point(**given, current=list(quarks.CURRENTS)),
        quarks.three_point,
        step=lambda **given: {**given, "current": list(quarks.CURRENTS)},
        limit=Limit(4 * 144 * 8, 2 * QUARK),
    ),
}

STATISTICS = {
    "stats.mean": Case(
        ((37, 1), (10_007, 7), (100_003, 7)),
        lambda size: {"values": inputs.correlators(*size)},
        stats.mean,
        stats_peers.mean,
        part="error",
    ),
    "stats.effective_mass": Case(
        ((37, 1), (503, 7), (5003, 7)),
        lambda size: {"correlator": inputs.correlators(*size)},
        stats.effective_mass,
        stats_peers.effective_mass,
        part="error",
        tolerance=1e-6,
    ),
    "stats.fit": Case(
        ((37, 1), (67, 3), (673, 3)),
        lambda size: {"correlator": inputs.correlators(*size), "window": [9, 19]},
        stats.fit,
        stats_peers.fit,
        part="error",
        tolerance=1e-4,
    ),
    "stats.gevp": Case(
        ((37, 2), (211, 3), (1009, 4)),
        lambda size: {"correlator": inputs.correlator_matrices(*size), "t0": 1, "form": "exp"},
        stats.gevp,
        stats_peers.gevp,
        part="energies.error",
        tolerance=1e-6,
    ),
    "stats.derive": Case(
        ((37, 1), (1009, 7), (10_007, 7)),
        lambda size: {"c": inputs.correlators(*size)},
        lambda c: stats.derive(RATIO, {"c": c}),
        stats_peers.ratio,
        step=lambda c: {"formula": RATIO, "with": {"c": c}},
        part="error",
        tolerance=1e-6,
    ),
}

CASES = dict(sorted((ARRAYS | OWN_CODE | CHEMISTRY | LATTICE | STATISTICS).items()))
