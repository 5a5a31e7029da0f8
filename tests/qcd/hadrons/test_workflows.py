"""The hadrons' ops in workflows."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd
from hpcflow.workflow import WorkflowError, check_workflow, plan_workflow, run_workflow
from tests.test_docs import workflows

EXAMPLE = Path(__file__).parents[3] / "workflows/axial_charge.yaml"
SMEAR = {"width": 1.0, "steps": 2, "momentum": [0.3, 0, 0]}
SOLVE = {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", "kappa": 0.1}
SINK = {"op": "qcd.sequential_source", "quarks": {"u": "$u", "s": "$s"}, "hadron": "sigma", "flavour": "s"}
SINK |= {"separation": 2}
THREE = {"op": "qcd.three_point", "forward": "$s", "backward": "$backward"}
STEPS = {
    "gauge": {"op": "qcd.generate", "dims": [4, 2, 2, 4], "start": "weak", "seed": 1},
    "source": {"op": "qcd.source", "gauge": "$gauge", "at": [1, 0, 0, 3], "smear": SMEAR},
    "u": SOLVE | {"kappa": 0.11, "boundary_twist": [0.2, 0, 0]},
    "s": SOLVE,
    "sink": SINK | {"smear": SMEAR, "gauge": "$gauge"},
    "backward": SOLVE | {"source": "$sink"},
}


def test_a_workflow_gives_what_python_does_and_labels_it(client, tmp_path):
    results = {
        "three": THREE | {"current": ["gt", "conserved_x"], "momentum": [[0, 0, 0], [1, 0, 0]], "gauge": "$gauge"},
        "baryons": {"op": "qcd.baryon", "quarks": {"u": "$smeared", "s": "$s"}, "hadron": ["sigma", "xi"]},
        "mesons": {"op": "qcd.meson", "quark": "$u", "antiquark": "$s", "source_gamma": ["g5", "gtg5"]},
    }
    steps = STEPS | results | {"smeared": {"op": "qcd.smear", "gauge": "$gauge", "quark": "$u", **SMEAR}}
    outputs = {f"{name}.{kind}": f"${name}" for name in results for kind in ("npy", "csv")}
    run_workflow({"steps": steps, "outputs": outputs | {"backward.h5": "$backward"}}, out=tmp_path, client=client)
    gauge = qcd.generate((4, 2, 2, 4), 1, "weak")
    source, strange = qcd.source(gauge, (1, 0, 0, 3), SMEAR), qcd.Action(0.1)
    u = qcd.propagator(gauge, source, qcd.Action(0.11, boundary_twist=(0.2, 0, 0)))
    s = qcd.propagator(gauge, source, strange)
    sink = qcd.sequential_source({"u": u, "s": s}, "sigma", "s", 2, smear=SMEAR, gauge=gauge)
    backward = qcd.propagator(gauge, sink, strange)
    expected = {
        "three": qcd.three_point(s, backward, ["gt", "conserved_x"], [[0, 0, 0], [1, 0, 0]], gauge),
        "baryons": qcd.baryon({"u": qcd.smear(gauge, u, **SMEAR), "s": s}, ["sigma", "xi"]),
        "mesons": qcd.meson(u, s, source_gamma=["g5", "gtg5"]),
    }
    for (name, values), axis in zip(expected.items(), ("current", "hadron", "source_gamma"), strict=True):
        assert_allclose(np.load(tmp_path / f"{name}.npy"), values, atol=1e-8 * abs(values).max())
        assert (tmp_path / f"{name}.csv").read_text().startswith(f"{axis},")
    assert qcd.load_propagator(tmp_path / "backward.h5").facts == backward.facts


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (THREE | {"forward": "$backward", "backward": "$s"}, "`forward` was solved from a sequential source"),
        (THREE | {"backward": "$s"}, "so it is a forward one"),
        (THREE | {"forward": "$u"}, "the same parameters"),
        (THREE | {"forward": "$elsewhere"}, "from one site"),
        (THREE | {"forward": "$from_point"}, "source is none, but .* width 1.0 in 2 steps at momentum"),
        (THREE | {"forward": "$on_other"}, "different gauge configurations"),
        (THREE | {"forward": "$on_stout"}, "differently smeared links"),
        (THREE | {"forward": "$smeared"}, "smeared at its sink"),
        (THREE | {"current": "conserved_t"}, "give the `gauge`"),
        (THREE | {"current": "conserved_t", "gauge": "$stout"}, "solved on others"),
        (THREE | {"current": "conserved"}, "unknown current"),
        ({"op": "qcd.meson", "quark": "$backward"}, "backward propagator"),
        ({"op": "qcd.meson", "quark": "$u", "source_gamma": "g6"}, "unknown source_gamma"),
        ({"op": "qcd.nucleon", "quark": "$backward"}, "backward propagator"),
        ({"op": "qcd.baryon", "quarks": {"u": "$u", "d": "$on_other"}}, "different gauge configurations"),
        ({"op": "qcd.baryon", "quarks": {"u": "$u"}, "hadron": ["delta", "omega"]}, "quarks has no s"),
        ({"op": "qcd.baryon", "quarks": {"u": "$source"}}, "expected a propagator"),
        (SOLVE | {"source": "$sink", "kappa": 0.11}, "the same parameters"),
        (SOLVE | {"source": "$sink", "gauge": "$other"}, "another gauge configuration"),
        (SINK | {"quarks": "$smeared"}, "already smeared"),
        (SINK | {"separation": 4}, "up to 3"),
        (SINK | {"flavour": "d"}, "u or s"),
        (SINK | {"hadron": "rho"}, "unknown hadron"),
        (SINK | {"smear": SMEAR}, "give `gauge`"),
    ],
)
def test_a_mistake_is_found_before_anything_is_solved(step, message):
    steps = STEPS | {
        "other": STEPS["gauge"] | {"seed": 2},
        "stout": {"op": "qcd.stout", "gauge": "$gauge", "rho": 0.1},
        "corner": {"op": "qcd.source", "gauge": "$gauge"},
        "elsewhere": SOLVE | {"source": "$corner"},
        "point": STEPS["source"] | {"smear": None},
        "from_point": SOLVE | {"source": "$point"},
        "on_other": SOLVE | {"gauge": "$other"},
        "on_stout": SOLVE | {"gauge": "$stout"},
        "smeared": {"op": "qcd.smear", "gauge": "$gauge", "quark": "$s", **SMEAR},
    }
    with pytest.raises(WorkflowError, match=message):
        check_workflow({"steps": steps | {"wrong": step}, "outputs": {"r.json": "$u.residual"}})


def test_the_manuals_pcac_mass_and_decay_constant_are_positive(client, tmp_path):
    (tmp_path / "flow.yaml").write_text(workflows(EXAMPLE.parents[1] / "docs/hadrons.md")[0])
    run_workflow(tmp_path / "flow.yaml", out=tmp_path, client=client)
    for name in ("pcac", "f_pi"):
        found = json.loads((tmp_path / f"{name}.json").read_text())
        assert found["value"] > 3 * found["error"] > 0


def test_the_axial_charge_example(client, tmp_path):
    """On so heavy a quark it is near the quark model's 5/3."""
    small = {"dims": [4, 4, 4, 12], "kappa": 0.11, "thermalisation": 10, "spacing": 2, "n": list(range(5))}
    run_workflow(EXAMPLE, small | {"separation": 4, "window": [1, 3]}, out=tmp_path, client=client)
    assert json.loads((tmp_path / "axial_charge.json").read_text())["value"] == pytest.approx(1.6, abs=0.15)
    with (tmp_path / "bare_charges.csv").open() as file:
        conserved = [row for row in csv.DictReader(file) if row["current"] == "conserved_t"][:4]
    assert_allclose([float(row["value.re"]) for row in conserved], 1, atol=1e-4)
    assert (tmp_path / "axial_charge.png").stat().st_size


def test_a_plan_counts_one_time_slice_of_a_source(tmp_path):
    nodes = plan_workflow({"steps": STEPS}, out=tmp_path).graph.nodes
    stored = qcd.source(qcd.generate(STEPS["gauge"]["dims"])).values.nbytes
    assert [nodes[name][0].sketch.nbytes for name in ("source", "sink", "u")] == [stored, stored, 4 * stored]
