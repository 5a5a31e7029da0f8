"""Whole workflows: Chroma's regression tests, and the campaigns that ship."""

import csv
import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd, stats
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow
from tests.qcd import twins

WORKFLOWS = Path(__file__).parents[2] / "workflows"
CHROMA = {  # The outputs of its tests bb-deriv, in fp64, and prec_clover, in fp32, and how well they are known.
    "wilson": (
        "0.195116545587354 0.0165409060130105 0.000171809638534064 0.000420969105594192 "
        "0.00103332200151086 0.0025387939070557 0.00626143806225583 0.01651517863739",
        1e-8,
    ),
    "clover": (
        "0.588734367199896 0.0440054663488397 0.0154934281038289 0.00913658310242971 "
        "0.00757904288702887 0.00913718577511021 0.015501454298906 0.0440099963469373",
        2e-6,
    ),
}


def command(file, out, *options):
    arguments = [sys.executable, "-m", "hpcflow_cli", "run", file, "--out", out, "--device", "cpu", *options]
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False)


def assert_is_chromas(action, out):
    values, tolerance = CHROMA[action]
    assert_allclose(np.load(out / "pion.npy"), np.array(values.split(), float), tolerance)


def split_example(shared, folder, action, blocks):
    """The example, with the file and the solve cut as given."""
    text = (shared / f"examples/{action}_pion.yaml").read_text().replace("../data", str(shared / "data"))
    text = text.replace("op: qcd.load,", f"op: qcd.load, blocks: {blocks},")
    (folder / "split.yaml").write_text(text.replace("    kappa:", f"    blocks: {blocks}\n    kappa:"))
    return folder / "split.yaml"


@pytest.mark.parametrize(("action", "workers", "lowering"), [("wilson", 1, "graph"), ("clover", 2, "auto")])
def test_the_examples_give_chromas_pions(shared, tmp_path, action, workers, lowering):
    done = command(shared / f"examples/{action}_pion.yaml", tmp_path, "--workers", workers, "--lowering", lowering)
    assert done.returncode == 0, done.stderr
    assert_is_chromas(action, tmp_path)


@pytest.mark.parametrize(
    ("action", "workers", "lowering", "blocks"),
    [("wilson", 1, "gang", [1, 1, 1, 2]), ("wilson", 4, "gang", [2, 1, 2, 1]), ("wilson", 4, "graph", [1, 2, 1, 1])],
)
def test_the_command_splits_the_examples(shared, tmp_path, action, workers, lowering, blocks):
    file = split_example(shared, tmp_path, action, blocks)
    done = command(file, tmp_path, "--workers", workers, "--lowering", lowering)
    assert done.returncode == 0, done.stderr
    assert_is_chromas(action, tmp_path)


@pytest.mark.parametrize(
    ("action", "lowering", "axis"),
    # A solve as a graph is slow. The command's test splits y that way, and the operator's own tests z and t.
    [*product(CHROMA, ["gang"], range(4)), ("clover", "graph", 0)],
)
def test_the_pion_does_not_depend_on_the_axis_that_is_split(shared, client, tmp_path, action, lowering, axis):
    file = split_example(shared, tmp_path, action, [1 + (mu == axis) for mu in range(4)])
    run_workflow(file, out=tmp_path, client=client, lowering=lowering)
    assert_is_chromas(action, tmp_path)


@pytest.mark.filterwarnings("ignore:.*has no checksum")
def test_a_workflow_loads_every_gauge_file(shared, client, tmp_path):
    other_formats = ("openqcd", "lat.sample.inst")
    files = sorted(file for file in (shared / "data/gauge").iterdir() if not file.name.startswith(other_formats))
    dims = [[4, 4, 4, 4] if file.name.startswith("wilson") else None for file in files]
    steps = {
        "gauge": {"op": "qcd.load", "path": "$file.path", "dims": "$file.dims"},
        "plaquette": {"op": "qcd.plaquette", "gauge": "$gauge"},
    }
    sweep = {"file": [{"path": str(file), "dims": extents} for file, extents in zip(files, dims, strict=True)]}
    outputs = {"plaquettes.npy": "$plaquette.mean"}
    run_workflow({"hpcflow": 1, "sweep": sweep, "steps": steps, "outputs": outputs}, out=tmp_path, client=client)
    expected = [np.mean(twins.plaquettes(np.asarray(qcd.load(*each)))) for each in zip(files, dims, strict=True)]
    assert len(files) == 10
    assert_allclose(np.load(tmp_path / "plaquettes.npy"), expected, 1e-12)


def test_a_truncated_file_fails_its_step_with_one_message(shared, tmp_path):
    (tmp_path / "cfg").write_bytes((shared / "data/gauge/weak_field.lime").read_bytes()[:100_000])
    done = command(shared / "examples/wilson_pion.yaml", tmp_path / "out", "--set", f"config={tmp_path}/cfg")
    assert done.returncode == 1
    assert "truncated" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert not list((tmp_path / "out").glob("p*"))


def test_the_main_job_gives_what_the_library_does(client, tmp_path):
    small = {"dims": [4, 4, 4, 8], "thermalisation": 5, "separation": 2, "seed": [1, 2, 3], "window": [2, 4]}
    run_workflow(WORKFLOWS / "pion.yaml", small | {"kappa": 0.14}, out=tmp_path, client=client)
    start, pions = qcd.generate((4, 4, 4, 8), 0, "weak", 5.7, 5), []
    for seed in small["seed"]:
        gauge = qcd.generate(None, seed, start, 5.7, 2)
        source = qcd.source(gauge, smear={"width": 3.0, "steps": 30})
        pions.append(qcd.meson(qcd.propagator(gauge, source, qcd.Action(kappa=0.14))))
    found, expected = json.loads((tmp_path / "pion_mass.json").read_text()), stats.fit(pions, (2, 4))
    assert_allclose([found["mass"], found["error"]], [expected.mass, expected.error], 1e-5)
    assert (tmp_path / "pion_mass.png").read_bytes().startswith(b"\x89PNG")


def test_the_campaign_goes_on_without_a_corrupt_file(client, tmp_path):
    for n in range(4):
        qcd.save(qcd.generate((4, 4, 4, 8), n, "weak"), tmp_path / f"cfg.{n}.lime")
    with (tmp_path / "cfg.2.lime").open("r+b") as file:
        file.seek(50_000)
        file.write(b"damage")
    values = {
        "cfg": {"glob": f"{tmp_path}/cfg.{{n}}.lime"},
        "site": [[0, 0, 0, 0], [2, 2, 0, 2], [2, 0, 2, 4], [0, 2, 2, 6]],
        "light": 0.11,
        "strange": 0.10,
        "smear": {"width": 1.0, "steps": 4},
        "meson_window": [2, 4],
        "nucleon_window": [1, 3],
    }
    with pytest.warns(match=r"(?s)dropped out.*cfg\.2\.lime.*checksum"):
        run_workflow(WORKFLOWS / "spectrum.yaml", values, out=tmp_path / "out", client=client)
    fits = {
        name: json.loads((tmp_path / f"out/{name}.json").read_text()) for name in ("pion", "kaon", "rho", "nucleon")
    }
    for fit in fits.values():
        assert fit["samples"] == 3
        assert len(fit["missing"]) == 1
        assert 0 < fit["mass"][0] < fit["mass"][1] < fit["mass"][2]
    assert fits["pion"]["mass"][0] < fits["kaon"]["mass"][0] < fits["nucleon"]["mass"][0]
    assert fits["nucleon"]["amplitude"][0] > 0


def hadrons(gauge, at, **action):
    quark = qcd.propagator(gauge, qcd.source(gauge, at, {"width": 1.0, "steps": 3}), qcd.Action(kappa=0.12, **action))
    momenta = [[0, 0, 0], [1, 0, -1]]
    return np.array([*qcd.meson(quark, None, "all", momenta), qcd.nucleon(quark, momenta)])


def test_moving_or_transforming_the_field_changes_no_hadron():
    """The source moves with the field, so that most of its times lie across the antiperiodic boundary."""
    links = twins.random_links((4, 2, 4, 6))
    g = twins.random_su3(5, links.shape[:4])
    moved = twins.transformed(np.roll(links, (4, 3, 1, 2), range(4)), g)
    expected = hadrons(qcd.Gauge(links), (0, 0, 0, 0), csw=1.2)
    assert_allclose(hadrons(qcd.Gauge(moved), (2, 1, 3, 4), csw=1.2), expected, 1e-6, 1e-12)


def test_every_op_runs_and_gives_the_shape_that_it_promised(client, tmp_path):
    action = {"gauge": "$stout", "mass": 0.5, "twisted_mass": 0.1, "csw": 1.0, "time_boundary": "periodic"}
    steps = {
        "thin": {"op": "qcd.generate", "dims": [2, 4, 2, 4], "seed": 1, "start": "weak"},
        "ape": {"op": "qcd.ape", "gauge": "$thin", "alpha": 0.5, "directions": ["x", "y", "z"]},
        "stout": {"op": "qcd.stout", "gauge": "$thin", "rho": 0.1, "steps": 2},
        "noise": {"op": "qcd.source", "gauge": "$ape", "at": [0, 0, 0, 3], "kind": "z2", "seed": 4},
        "quark": {"op": "qcd.propagator", "source": "$noise", **action},
        "again": {"op": "qcd.dslash", "quark": "$quark", **action},
        "smeared": {"op": "qcd.smear", "gauge": "$ape", "quark": "$quark", "width": 1.0, "steps": 2},
        "mesons": {"op": "qcd.meson", "quark": "$smeared", "gamma": ["g5", "twisted_gi"], "momentum": [[0, 0, 0]] * 2},
    }
    outputs = {"noise.npy": "$noise", "again.npy": "$again", "mesons.csv": "$mesons", "ape.npy": "$ape"}
    outputs |= {"ape.ildg": "$ape", "ape.nersc": "$ape", "residual.json": "$quark.residual"}
    run_workflow({"hpcflow": 1, "steps": steps, "outputs": outputs}, out=tmp_path, client=client)
    assert_allclose(np.load(tmp_path / "again.npy"), np.load(tmp_path / "noise.npy"), atol=1e-9)
    assert 0 < json.loads((tmp_path / "residual.json").read_text()) <= 1e-10
    assert (tmp_path / "ape.nersc").read_bytes().startswith(b"BEGIN_HEADER")
    for name in ("ape.ildg", "ape.nersc"):
        assert_array_equal(qcd.load(tmp_path / name), np.load(tmp_path / "ape.npy"))
    with (tmp_path / "mesons.csv").open() as file:
        rows = list(csv.reader(file))
    assert (len(rows), rows[0][:3], rows[-1][:3]) == (17, ["gamma", "momentum", "t"], ["twisted_gi", "0 0 0", "3"])


def test_mistakes_are_all_found_before_anything_runs():
    wrong = {
        "needs a seed": {"op": "qcd.generate", "dims": [4, 4, 4, 4], "start": "hot"},
        "no site": {"op": "qcd.source", "gauge": "$gauge", "at": [0, 0, 0, 4]},
        "at least 24 steps": {"op": "qcd.source", "gauge": "$gauge", "smear": {"width": 4, "steps": 5}},
        "kappa or mass": {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source"},
        "even extents": {"op": "qcd.dslash", "gauge": "$odd", "quark": "$source", "mass": 1},
        "one lattice": {"op": "qcd.smear", "gauge": "$odd", "quark": "$quark", "width": 1, "steps": 2},
        "unknown gamma": {"op": "qcd.meson", "quark": "$quark", "gamma": "gamma5"},
        "three integers": {"op": "qcd.nucleon", "quark": "$quark", "momentum": [0, 0, 0, 1]},
        "two or more of": {"op": "qcd.stout", "gauge": "$gauge", "rho": 0.1, "directions": ["t"]},
        "folded": {"op": "stats.fit", "correlator": [[4, 2, 1, 2], [5, 2, 1, 2]], "window": [1, 3]},
    }
    steps = {
        "gauge": {"op": "qcd.generate", "dims": [4, 4, 4, 4]},
        "odd": {"op": "qcd.generate", "dims": [4, 4, 4, 3]},
        "source": {"op": "qcd.source", "gauge": "$gauge"},
        "quark": {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", "kappa": 0.1},
        **{f"wrong{k}": step for k, step in enumerate(wrong.values())},
    }
    with pytest.raises(WorkflowError) as refused:
        check_workflow({"hpcflow": 1, "steps": steps, "outputs": {"r.json": "$quark.residual"}})
    assert [message for message in wrong if message not in str(refused.value)] == []


def test_a_python_step_changes_a_field_and_a_chain_survives_its_checkpoints(client, tmp_path):
    (tmp_path / "steps.py").write_text(
        "from hpcflow.qcd import Gauge\n\ndef conjugate(links):\n    return Gauge(links.conj())\n"
    )
    steps = {
        "start": {"op": "qcd.generate", "dims": [2, 2, 2, 4], "seed": 1, "start": "hot"},
        "turned": {"op": "python", "call": f"{tmp_path}/steps.py:conjugate", "with": {"links": "$start"}},
        "gauge": {"op": "qcd.generate", "start": "$turned", "seed": 2, "beta": 5.7, "sweeps": 600},
    }
    workflow = {"hpcflow": 1, "steps": steps, "outputs": {"gauge.npy": "$gauge"}}
    run_workflow(workflow, out=tmp_path / "out", client=client, checkpoint=0.01)
    start = qcd.Gauge(np.conj(qcd.generate((2, 2, 2, 4), 1, "hot")))
    assert_array_equal(np.load(tmp_path / "out/gauge.npy"), qcd.generate(None, 2, start, 5.7, 600))
