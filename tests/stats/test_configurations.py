"""Samples that come from one gauge field never count as independent."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd, stats
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow

DIMS, SEEDS, SITES = [2, 2, 2, 4], [1, 2, 3], [0, 1, 2, 3]
GAUGE = {"op": "qcd.generate", "dims": DIMS, "seed": "$cfg", "start": "hot"}
MEASURED = "$(plaquette.mean + 1e-4 * site)"


@pytest.fixture(scope="module")
def plaquettes():
    return np.array([qcd.plaquette(qcd.generate(DIMS, seed, "hot")).mean for seed in SEEDS])


def flow(sweep=None, **steps):
    made = {
        "thin": GAUGE,
        "gauge": {"op": "qcd.stout", "gauge": "$thin", "rho": 0.1, "steps": 0},
        "plaquette": {"op": "qcd.plaquette", "gauge": "$gauge"},
    }
    return {"hpcflow": 1, "sweep": sweep or {"cfg": SEEDS, "site": SITES}, "steps": made | steps}


def mean(values, over=(), **more):
    return {"op": "stats.mean", "values": values, "over": list(over), **more}


def assert_is_mean_of(found, samples):
    assert found["samples"] == len(samples)
    assert_allclose([found["value"], found["error"]], [np.mean(samples), np.std(samples, ddof=1) / len(samples) ** 0.5])


def test_the_order_of_over_does_not_matter(client, tmp_path, plaquettes):
    steps = {
        "right": mean(MEASURED, ["cfg", "site"]),
        "turned": mean(MEASURED, ["site", "cfg"]),
        "smeared": {"op": "qcd.stout", "gauge": "$thin", "rho": 0.0, "steps": "$site"},
        "again": {"op": "qcd.plaquette", "gauge": "$smeared"},
        "copies": mean("$again.mean", ["site", "cfg"]),
        "spread": mean("$((plaquette.mean - right.value) ** 2)", ["cfg"]),
        "listed": mean([{"from": MEASURED, "at": {"cfg": cfg, "site": site}} for site in (0, 3) for cfg in SEEDS]),
    }
    run = run_workflow(flow(**steps), out=tmp_path, client=client)
    for name in ("right", "turned", "listed"):
        assert_is_mean_of(run.value(name), plaquettes + 1.5e-4)
    assert_is_mean_of(run.value("copies"), plaquettes)
    assert_is_mean_of(run.value("spread"), (plaquettes - plaquettes.mean() - 1.5e-4) ** 2)


def test_one_axis_may_repeat_its_configurations(client, tmp_path, plaquettes):
    points = [{"cfg": cfg, "site": site} for cfg, site in [(1, 0), (2, 0), (1, 2), (3, 0), (3, 1), (3, 2)]]
    steps = {
        "thin": GAUGE | {"seed": "$point.cfg"},
        "mean": mean("$(plaquette.mean + point.site)", ["point"], allow_missing=1),
    }
    run = run_workflow(flow({"point": points}, **steps), out=tmp_path, client=client)
    assert_is_mean_of(run.value("mean"), np.add(plaquettes, [1, 0, 1]))


def test_a_mean_on_the_same_fields_has_a_value_and_no_error(client, tmp_path, plaquettes):
    steps = {
        "by_site": mean(MEASURED, ["cfg"]),
        "twice": mean("$by_site.value", ["site"]),
        "noise": mean("$by_site.value", ["site"], independent=True),
    }
    run = run_workflow(flow(**steps), out=tmp_path, client=client)
    assert run.value("twice.value") == pytest.approx(plaquettes.mean() + 1.5e-4)
    assert np.isnan(run.value("twice.error"))
    assert_is_mean_of(run.value("noise"), plaquettes.mean() + 1e-4 * np.array(SITES))


def pions(**action):
    return {
        "source": {"op": "qcd.source", "gauge": "$gauge", "at": [0, 0, 0, "$site"]},
        "quark": {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", "kappa": 0.1, **action},
        "pion": {"op": "qcd.meson", "quark": "$quark"},
    }


@pytest.mark.parametrize("op", ["stats.fit", "stats.effective_mass"])
@pytest.mark.parametrize("own_gauge", [False, True])
def test_a_mass_from_one_field_is_refused(tmp_path, op, own_gauge):
    (tmp_path / "steps.py").write_text("def make(seed): ...")
    own = {"thin": {"op": "python", "call": f"{tmp_path}/steps.py:make", "with": {"seed": "$cfg"}}} if own_gauge else {}
    check_workflow(flow(**own, **pions(), mass={"op": op, "correlator": "$pion", "over": ["site", "cfg"]}))
    with pytest.raises(WorkflowError, match="come from the same gauge fields"):
        check_workflow(flow(**own, **pions(), mass={"op": op, "correlator": "$pion", "over": "site"}))


def test_an_open_boundary_gets_no_cosh_by_default():
    steps = pions(time_boundary="open") | {"averaged": mean("$pion", ["site"])}
    fit = {"op": "stats.fit", "correlator": "$averaged.value", "over": "cfg"}
    check_workflow(flow(**steps, mass=fit | {"form": "exp"}))
    with pytest.raises(WorkflowError, match="open time boundary"):
        check_workflow(flow(**steps, mass=fit))


def test_labels_group_samples_in_the_order_of_the_chain():
    values = np.cumsum(np.random.default_rng(0).normal(size=(30, 2)), axis=0)
    labels = [f"cfg.{n}" for n in range(30)]
    found = stats.mean(np.concatenate([values + 1, values - 1]), configurations=labels * 2)
    assert_allclose(found.error, stats.mean(values).error)


def chain(**update):
    start = {"previous": "$thin", "along": "n", "first": "$first"}
    return {"first": GAUGE | {"seed": "$stream"}, "thin": {"op": "qcd.generate", "start": start, **update}}


@pytest.mark.parametrize(("streams", "points"), [(2, 6), (4, 2)])
def test_the_longer_of_a_chain_and_its_streams_counts_samples_in_any_order(client, tmp_path, streams, points):
    orders = {"a": ["stream", "n", "site"], "b": ["n", "site", "stream"], "c": ["site", "n", "stream"]}
    steps = chain(beta=5.7, sweeps=1) | {name: mean(MEASURED, over) for name, over in orders.items()}
    steps["zero"] = {"op": "stats.derive", "formula": "a - b", "with": {"a": "$a", "b": "$b"}}
    if points > streams:
        steps["each"] = mean(MEASURED, ["n", "site"])
        steps["zero"] |= {"formula": "a - mean(e)", "with": {"a": "$a", "e": "$each"}, "over": "stream"}
    sweep = {"n": list(range(points)), "stream": list(range(streams)), "site": [0, 2]}
    run = run_workflow(flow(sweep, **steps), out=tmp_path, client=client)
    table = [
        [qcd.plaquette(qcd.generate(DIMS, s, "hot", 5.7, n + 1)).mean for n in sweep["n"]] for s in sweep["stream"]
    ]
    expected = stats.mean(np.mean(table, axis=0 if points > streams else 1) + 1e-4)
    for found in map(run.value, orders):
        assert_allclose([found["value"], found["error"]], [expected.value, expected.error])
        assert found["samples"] == max(streams, points)
    assert run.value("zero.error") == pytest.approx(0, abs=1e-12)


def test_a_chain_without_sweeps_is_one_sample(client, tmp_path):
    steps = chain() | {"mean": mean("$plaquette.mean", ["n", "stream"])}
    found = run_workflow(flow({"n": [0, 1, 2], "stream": [1]}, **steps), out=tmp_path, client=client).value("mean")
    assert found["samples"] == 1 and np.isnan(found["error"])
