"""The analysis from YAML: the same numbers as from Python, in every format, and with samples paired rightly."""

import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd, stats
from hpcflow.workflow import RunFailed, WorkflowError, check_workflow, plan_workflow, run_workflow
from tests.stats.synthetic import curve, matrix, noise

PP = curve([0.4, 0.9], [1, 1.5]) * (1 + 0.01 * (noise(0, 30) + noise(1, 30)))
AP = curve([0.4, 0.9], [0.3, -0.2], -1) * (1 + 0.01 * (noise(0, 30) + noise(2, 30)))
MATRIX = matrix() * (1 + 0.01 * noise(3, 30, 3, 3))
JOINT = {"form": {"pp": "cosh", "ap": "sinh"}, "window": [1, 9], "states": 2, "priors": {"gaps": [[0.5, 0.3]]}}
DECAY = "f.amplitude.ap * sqrt(2 / (f.mass * f.amplitude.pp))"
FORMATS = ("json", "csv", "h5", "zarr", "txt", "png")


def derive(formula, over=(), more=None, **given):
    return {"op": "stats.derive", "formula": formula, "with": given, "over": list(over), **(more or {})}


def flow(folder, sweep=None, outputs=None, **steps):
    for name, samples in {"pp": PP, "ap": AP, "matrix": MATRIX}.items():
        np.save(folder / f"{name}.npy", samples)
    loads = {name: {"op": "array.load", "path": str(folder / f"{name}.npy")} for name in ("pp", "ap", "matrix")}
    return {
        "hpcflow": 1,
        "params": {"z": {"a": [1, 2]}},
        "sweep": sweep or {},
        "steps": loads | steps,
        "outputs": outputs or {},
    }


ANALYSIS = {
    "joint": {"op": "stats.fit", "correlator": {"pp": "$pp", "ap": "$ap"}, **JOINT},
    "single": {"op": "stats.fit", "correlator": "$pp", "window": [8, 12], "bin": 2, "method": "bootstrap"},
    "decay": derive(f"z.a[1] * {DECAY} / m.mass", f="$joint", m="$single"),
    "pcac": derive("(roll(ap, 1) - roll(ap, -1)) / (4 * pp)", ap="$ap", pp="$pp"),
    "plateau": {"op": "stats.fit", "correlator": "$pcac", "form": "constant", "window": [5, 7]},
    "gevp": {"op": "stats.gevp", "correlator": "$matrix", "t0": 1},
    "levels": {"op": "stats.fit", "correlator": "$gevp.principal", "window": [2, 5]},
    "gap": derive("f.mass[1] - g.energies[0, 3] + p", f="$levels", g="$gevp", p="$plateau"),
}


@pytest.fixture(scope="module")
def analysed(tmp_path_factory, two_workers):
    folder = tmp_path_factory.mktemp("analysis")
    outputs = {f"{name}.{suffix}": f"${name}" for name in ("joint", "plateau", "gevp", "pcac") for suffix in FORMATS}
    return run_workflow(flow(folder, None, outputs, **ANALYSIS), out=folder / "out", client=two_workers), folder / "out"


def assert_same(found, expected):
    assert_allclose([found["value"], found["error"]], [expected.value, expected.error], rtol=1e-6)


def test_a_workflow_gives_pythons_numbers(analysed):
    joint, single = stats.fit({"pp": PP, "ap": AP}, **JOINT), stats.fit(PP, (8, 12), 2, method="bootstrap")
    assert_same(analysed[0].value("decay"), stats.derive(f"2 * {DECAY} / m.mass", {"f": joint, "m": single}))
    pcac = stats.derive(ANALYSIS["pcac"]["formula"], {"ap": AP, "pp": PP})
    gevp, plateau = stats.gevp(MATRIX, 1), stats.fit(pcac, (5, 7), form="constant")
    inputs = {"f": stats.fit(gevp.principal, (2, 5)), "g": gevp, "p": plateau}
    assert_same(analysed[0].value("gap"), stats.derive(ANALYSIS["gap"]["formula"], inputs))


def test_outputs_have_the_parts_and_not_the_samples(analysed):
    out = analysed[1]
    assert json.loads((out / "pcac.json").read_text()).keys() == {"value", "error", "samples", "tau_int"}
    assert json.loads((out / "joint.json").read_text())["amplitudes"].keys() == {"pp", "ap"}
    rows = {name: len((out / f"{name}.csv").read_text().splitlines()) - 1 for name in ("gevp", "joint")}
    assert rows == {"gevp": 3 * 3 * 24, "joint": 2 * 12}
    with h5py.File(out / "gevp.h5") as file:
        assert [axis.label for axis in file["vectors.value"].dims] == ["state", "operator", "t"]


def test_new_arguments_at_their_defaults_leave_a_key_alone(tmp_path):
    samples = [[4, 2, 1, 2], [5, 2, 1, 3], [4, 3, 1, 2]]
    steps = {
        "mean": {"op": "stats.mean", "values": samples},
        "masses": {"op": "stats.effective_mass", "correlator": samples},
        "fit": {"op": "stats.fit", "correlator": samples, "method": "jackknife"},
    }
    nodes = plan_workflow({"hpcflow": 1, "steps": steps}, out=tmp_path).graph.nodes
    assert [nodes[name][0].key[:12] for name in steps] == ["09eaea2cd8e2", "105d04c73959", "a8cde66b2c23"]


def test_a_matrix_may_be_a_list_or_two_axes_of_a_sweep(tmp_path, client):
    steps = {
        "entry": {"op": "stats.gevp", "correlator": "$(matrix[cfg, i, j])", "over": ["cfg", "i", "j"], "t0": 1},
        "listed": {
            "op": "stats.gevp",
            "correlator": [[f"$(matrix[cfg, {i}, {j}])" for j in range(2)] for i in range(2)],
            "over": "cfg",
            "t0": 1,
        },
    }
    run = run_workflow(
        flow(tmp_path, {"cfg": [*range(30)], "i": [0, 1], "j": [0, 1]}, **steps), out=tmp_path, client=client
    )
    for name in steps:
        assert_same(run.value(f"{name}.principal"), stats.gevp(MATRIX[:, :2, :2], 1).principal)


def test_gauge_fields_tell_which_results_are_correlated(tmp_path, client):
    def at(start):
        return {"from": "$mean", "at": {"start": start}}

    steps = {
        "gauge": {"op": "qcd.generate", "dims": [2, 2, 2, 2], "seed": "$cfg", "start": "$start"},
        "plaquette": {"op": "qcd.plaquette", "gauge": "$gauge"},
        "mean": {"op": "stats.mean", "values": "$plaquette.mean", "over": "cfg"},
        "paired": derive("a - b", a=at("hot"), b=at("weak")),
        "gathered": derive("m[0] - m[1]", ["start"], m="$mean"),
        "turned": {"op": "stats.mean", "values": [{"from": "$plaquette.mean", "at": {"cfg": k}} for k in (3, 1, 2)]},
        "apart": derive("m[0] - m[1]", ["start"], m="$turned"),
        "same": derive("a - b", a="$mean", b="$turned"),
        "direct": derive("a - b", ["cfg"], a="$mean", b="$plaquette.mean"),
    }
    sweep = {"start": ["hot", "weak"], "cfg": [1, 2, 3]}
    run = run_workflow({"hpcflow": 1, "sweep": sweep, "steps": steps}, out=tmp_path, client=client)
    values = [[qcd.plaquette(qcd.generate([2] * 4, k, start)).mean for k in (1, 2, 3)] for start in sweep["start"]]
    assert run.value("apart.error") == pytest.approx(np.sqrt(np.var(values, axis=1, ddof=1).sum() / 3))
    for name in ("paired", "gathered"):  # The two starts share their random numbers.
        assert run.value(name)["error"] == pytest.approx(np.std(np.subtract(*values), ddof=1) / np.sqrt(3))
    assert_allclose([run.value("same.error"), run.value("direct.error")], 0, atol=1e-14)


def test_propagators_from_files_are_paired_with_each_other_and_with_their_fields(tmp_path, client):
    """Their fingerprints are alike in many digits, and say nothing of which gauge file is theirs."""
    plaquettes = []
    for n in range(5):
        qcd.save(gauge := qcd.generate([2] * 4, n, "weak"), tmp_path / f"{n}.ildg")
        plaquettes.append(qcd.plaquette(gauge).mean)
        values = np.full((2, 2, 2, 2, 4, 4, 3, 3), np.sqrt(plaquettes[-1] / (8 * 144)))
        qcd.save_propagator(
            qcd.Propagator(values, [0] * 4, "periodic", configuration=1 + n / 1e6), tmp_path / f"{n}.h5"
        )
    steps = {
        "gauge": {"op": "qcd.load", "path": f"{tmp_path}/${{n}}.ildg"},
        "quark": {"op": "qcd.load_propagator", "path": f"{tmp_path}/${{n}}.h5"},
        "plaquette": {"op": "qcd.plaquette", "gauge": "$gauge"},
        "pion": {"op": "qcd.meson", "quark": "$quark"},
        "twice": derive("a[0] + b[0]", ["n"], a="$pion", b="$pion"),
        "nothing": derive("a[0] - b", ["n"], a="$pion", b="$plaquette.mean"),
    }
    run = run_workflow({"hpcflow": 1, "sweep": {"n": [*range(5)]}, "steps": steps}, out=tmp_path, client=client)
    errors = [run.value(f"{name}.error") for name in ("twice", "nothing")]
    assert_allclose(errors, [2 * stats.mean(plaquettes).error, 0], atol=1e-13)


@pytest.mark.filterwarnings("ignore")
def test_points_that_drop_out_do_not_shift_the_pairing(tmp_path, client):
    (tmp_path / "own.py").write_text("def pick(c, k, bad):\n    assert k not in bad\n    return c[k, 3]\n")
    steps = {
        "one": {"op": "python", "call": f"{tmp_path}/own.py:pick", "with": {"c": "$pp", "k": "$cfg", "bad": "$bad"}},
        "mean": {"op": "stats.mean", "values": "$one", "over": "cfg", "allow_missing": 1},
    }
    sweep, means = (
        {"cfg": [*range(6)], "bad": [[], [0], [5]]},
        [{"from": "$mean", "at": {"bad": k}} for k in ([], [0], [5])],
    )
    run = run_workflow(
        flow(tmp_path, sweep, **steps, d=derive("a - b", a=means[0], b=means[1])), out=tmp_path, client=client
    )
    a, b = (stats.mean(PP[k:6, 3], configurations=range(k, 6)) for k in (0, 1))
    assert_same(run.value("d"), stats.derive("a - b", {"a": a, "b": b}))
    with pytest.raises(RunFailed, match="share 4 of their 5 and 5"):
        run_workflow(
            flow(tmp_path, sweep, **steps, d=derive("a - b", a=means[1], b=means[2])), out=tmp_path, client=client
        )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (derive("a / b", a="$single.mass", b="$joint"), "give the whole result"),
        (derive("a[0]", a=["$single.mass", "$joint.mass"]), "give the whole result"),
        (derive("a * b", a="$(2 * single.mass)", b="$joint"), "give the whole result"),
        (derive("a", a="$pcac.value"), "give the whole result"),
        (derive("a.amplitude", a="$joint"), "a.amplitude.pp"),
        (derive("g.energies[3, 0]", g="$gevp"), "out of bounds"),
        (derive("sqr(a)", a="$single"), "did you mean 'sqrt'"),
        (derive("a", a="single"), "but found text"),
        (derive("a", more={"seed": 1}, a="$single"), "method: bootstrap"),
        ({"op": "stats.fit", "correlator": "$gevp"}, "name one of its parts: principal"),
        ({"op": "stats.fit", "correlator": "$gevp.principal.value"}, "without `.value`"),
        ({"op": "stats.fit", "correlator": "$pcac", "form": "constant"}, "no default window"),
        (ANALYSIS["joint"] | {"window": {"pp": [1, 9], "ap": [1, 12]}}, "'ap': a window"),
        (ANALYSIS["joint"] | {"states": 6, "priors": None, "window": [1, 8]}, "cannot determine"),
        ({"op": "stats.gevp", "correlator": "$pp", "t0": 1}, "square matrix"),
    ],
)
def test_mistakes_are_found_before_anything_runs(tmp_path, step, message):
    with pytest.raises(WorkflowError, match=message):
        check_workflow(flow(tmp_path, **ANALYSIS, wrong=step))
