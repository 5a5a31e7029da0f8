"""The gradient flow, and the scales t0 and w0."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline

from hpcflow import qcd, stats
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.ops.registry import find_op
from hpcflow.program import run
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.gauge.flow import step_sizes
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow
from tests.qcd import gauge_twins, twins
from tests.qcd.test_generation import interrupted

DIMS = (4, 3, 5, 6)
LINKS = twins.random_links(DIMS)
PARTS = ("time", "energy", "charge", "plaquette", "energy_by_time", "charge_by_time")


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("action", ["wilson", "symanzik", "zeuthen"])
def test_a_flow_matches_its_twin(device, action, is_open):
    fields = [LINKS.copy()]
    fields[0][-1, ..., 3, :, :] *= not is_open
    found = run_inline(qcd.flow.job(twins.gauge(fields[0]), 0.08, 0.05, action, (1, 1, 2, 2)), device)
    for h in 0.05, 0.03:
        fields.append(gauge_twins.flow_step(fields[-1], h, action, is_open))
    energy, charge = np.stack([gauge_twins.energy_and_charge(u) for u in fields], 1)
    for each in energy, charge:
        each[:, [0, -1]] *= not is_open
    assert found.time.tolist() == [0, 0.05, 0.08] and found.gauge.open_time == is_open
    assert_allclose(found.gauge, fields[-1], atol=1e-13)
    assert_allclose([found.energy_by_time, found.charge_by_time], [energy, charge], atol=1e-11)
    assert_allclose([found.energy, found.charge], [energy.sum(1) / np.prod(DIMS), charge.sum(1)], atol=1e-12)
    assert_allclose(found.plaquette, [np.mean(twins.plaquettes(u)) for u in fields], atol=1e-13)


def test_milcs_flows(shared):
    U = qcd.load(shared / "data/gauge/lat.sample.l4448")
    wilson, symanzik = qcd.flow(U, 0.5, 0.0625), qcd.flow(U, 1, 0.1, "symanzik")
    assert_allclose(wilson.energy[[0, -1]], [2.088800931149363, 0.2782426612903175], atol=1e-7)
    assert_allclose(wilson.charge[[0, -1]], [0.09554287095824406, 0.005695719209967151], atol=1e-7)
    assert_allclose(symanzik.energy[[1, -1]], [1.382480, 0.0693618], rtol=1e-6)
    assert_allclose(symanzik.charge[[1, -1]], [0.0318912, 0.000108379], rtol=2e-5)


def test_openqcds_flows(shared):
    """Its runs took Euler steps of 0.0008 on the open field, which limits the agreement at the end."""
    periodic = qcd.flow(qcd.load(shared / "data/gauge/openqcd_periodic"), 0.2, 0.01)
    assert_allclose(4096 * periodic.energy[[0, -1]], [8273.978, 11225.13], rtol=2e-6)
    opened = qcd.flow(qcd.load(shared / "data/gauge/openqcd_open"), 2, 0.05)
    assert opened.energy_by_time[0].sum() == pytest.approx(3667.4332869487, abs=1e-9)
    assert opened.charge[0] == pytest.approx(-0.3206654992653421, abs=1e-12)
    assert_allclose(opened.energy_by_time[-1], [0, 35.5496, 66.1362, 90.5743, 89.8086, 70.7768, 51.5414, 0], rtol=3e-4)


def wave(modes):
    """An abelian field, in which each weak wave decays by itself."""
    links = np.tile(np.eye(3, dtype=complex), (2, 2, 2, 8, 4, 1, 1))
    angle = sum(size * np.cos(2 * np.pi * n * np.arange(8) / 8) for n, size in modes.items())
    links[..., 1, 0, 0], links[..., 1, 1, 1] = np.exp(1j * angle), np.exp(-1j * angle)
    return qcd.Gauge(links)


@pytest.mark.parametrize("modes", [{2: 1e-4}, {1: 1e-4, 3: 2e-5}])
def test_adaptive_steps_follow_the_decay_of_waves(modes):
    found, p = qcd.flow(wave(modes), 1.7), 2 * np.pi * np.array(list(modes)) / 8
    exact = np.exp(-8 * np.outer(found.time, np.sin(p / 2) ** 2)) @ (np.sin(p) * list(modes.values())) ** 2
    assert found.time[-1] == 1.7 and len(found.time) < 250
    assert_allclose(found.energy, exact, rtol=1e-5)


def test_adaptive_steps_keep_the_energy_of_a_rough_field():
    U = qcd.generate((4, 4, 4, 4), 1, "hot", 5.5, 3)
    found, fine = qcd.flow(U, 1), qcd.flow(U, 1, 0.004)
    assert len(found.time) < 150
    assert_allclose(found.energy, CubicSpline(fine.time, fine.energy)(found.time), rtol=1e-5)


def test_a_flow_that_magnifies_its_errors_is_repeated_with_shorter_steps():
    """A single pass misses this field's energy by 2e-5."""
    U = qcd.generate((4, 4, 4, 4), 2, "hot")
    found, fine = qcd.flow(U, 6), qcd.flow(U, 6, 0.002)
    assert_allclose(found.energy, CubicSpline(fine.time, fine.energy)(found.time), rtol=1e-5)


def test_a_flow_resumes_in_its_second_pass(monkeypatch):
    monkeypatch.setattr(step_sizes, "_SHORT_FLOW", 0)
    U, kept = qcd.generate((4, 4, 4, 4), 2, "hot"), []
    expected = run_inline(interrupted(qcd.flow.job(U, 0.02), None, kept))
    resumed = run_inline(interrupted(qcd.flow.job(U, 0.02), kept[-3], later := []))
    assert len(kept) > len(expected.time) and len(later) == 2
    assert_array_equal(resumed.gauge, expected.gauge)


def test_adaptive_steps_follow_an_instanton_through_the_lattice(shared):
    U = qcd.load(shared / "data/gauge/lat.sample.inst")
    found, fine = qcd.flow(U, 1.2), qcd.flow(U, 1.2, 0.005)
    assert_allclose(found.energy, CubicSpline(fine.time, fine.energy)(found.time), rtol=1e-5)


def test_rounding_errors_of_a_pure_gauge_do_not_shorten_the_steps():
    cold = np.tile(np.eye(3, dtype=complex), (*DIMS[::-1], 4, 1, 1))
    found = qcd.flow(qcd.Gauge(twins.transformed(cold, twins.random_su3(1, DIMS[::-1]))), 1)
    assert len(found.time) < 80 and found.energy.max() < 1e-25


def test_a_flow_is_gauge_covariant():
    g = twins.random_su3(3, DIMS[::-1])
    plain, turned = (qcd.flow(qcd.Gauge(u), 0.01, action="zeuthen") for u in (LINKS, twins.transformed(LINKS, g)))
    assert_allclose(turned.gauge, twins.transformed(np.asarray(plain.gauge), g), atol=1e-13)
    for part in PARTS:
        assert_allclose(getattr(turned, part), getattr(plain, part), atol=1e-11)


@pytest.mark.parametrize("step", [None, 0.004])
def test_a_flow_resumes_from_a_checkpoint_on_other_blocks(step):
    U, kept = qcd.Gauge(LINKS), []
    expected = qcd.flow(U, 0.01, step)
    paused = run_inline(interrupted(qcd.flow.job(U, 0.01, step), None, kept))
    resumed = run_inline(interrupted(qcd.flow.job(U, 0.01, step, blocks=(2, 1, 1, 3)), kept[0], later := []))
    assert len(later) + 1 == len(kept) == len(expected.time) - 2
    assert_array_equal(resumed.gauge, expected.gauge)
    assert resumed.gauge.configuration == U.configuration
    for part in PARTS:
        assert_array_equal(getattr(paused, part), getattr(expected, part))
        assert_allclose(getattr(resumed, part), getattr(expected, part), atol=1e-12)


@pytest.mark.parametrize("lowering", ["graph", "gang"])
def test_workers_give_the_same_flow(client, lowering):
    found = run(lambda: qcd.flow.job(qcd.Gauge(LINKS), 0.005, blocks=(1, 1, 1, 2)), lowering)
    assert_array_equal(found.gauge, run_inline(qcd.flow.job(qcd.Gauge(LINKS), 0.005)).gauge)


def test_no_time_only_measures_and_rounding_adds_no_step():
    assert_allclose(qcd.flow(qcd.Gauge(LINKS), 0).energy_by_time, gauge_twins.energy_and_charge(LINKS)[:1])
    assert len(qcd.flow(wave({1: 0.1}), 0.07, 0.01).time) == 8


def test_an_unstable_step_is_an_error():
    with pytest.raises(ConvergenceError, match=r"unstable.*below 0\.15"):
        qcd.flow(qcd.Gauge(LINKS), 6, 0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time": -1}, "time is a finite number"),
        ({"step": 0}, "step is a finite number"),
        ({"step": 1e-9}, "at most 1,000,000 steps"),
        ({"action": "symanzic"}, "symanzik"),
    ],
)
def test_senseless_flows_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        qcd.flow(qcd.Gauge(LINKS), **{"time": 1} | arguments)


def made_up(slopes, end=4.0, profile=(1,) * 8):
    """Flows with t^2 E = slope t^2 / (1 + t) where the profile is 1, each at times of its own."""
    for number, slope in enumerate(slopes):
        time = (end + number / 10) * np.linspace(0, 1, 80 + number) ** 1.5
        by_time = 27 * np.outer(slope / (1 + time), profile)
        yield qcd.Flow(time, by_time.mean(1) / 27, None, None, by_time, None, None)


SLOPES = np.random.default_rng(0).normal(0.2, 0.01, 12)


def exact_t0(slope):
    return (0.3 + np.sqrt(0.09 + 1.2 * slope)) / (2 * slope)


def exact_w0(slope):
    return np.sqrt(np.roots([slope, 2 * slope - 0.3, -0.6, -0.3]).real.max())


@pytest.mark.parametrize("profile", [(1,) * 8, (0, 0.5, 1, 1, 1, 1, 0.6, 0)])
def test_scales_have_the_errors_of_a_jackknife_by_hand(profile):
    found = qcd.scales(list(made_up(SLOPES, profile=profile)), independent=True)
    left_out = (SLOPES.sum() - SLOPES) / 11
    for scale, exact in (found.t0, exact_t0), (found.w0, exact_w0):
        assert scale.value == pytest.approx(exact(SLOPES.mean()), rel=1e-5)
        assert scale.error == pytest.approx(np.std(list(map(exact, left_out))) * np.sqrt(11), rel=1e-3)
    product = stats.derive("m * sqrt(s.t0)", {"m": SLOPES, "s": found}, independent=True)
    assert product.error == pytest.approx(np.std(left_out * np.sqrt(exact_t0(left_out))) * np.sqrt(11), rel=1e-2)


@pytest.mark.parametrize(
    ("flows", "options", "message"),
    [
        (made_up(SLOPES, 1.0), {}, "too short for t0: up to the time 1, .* longer time"),
        (made_up(SLOPES, profile=(0, 1, 1, 0)), {"margin": 0}, "margin is from 1 to 1"),
        (SLOPES, {}, "results of qcd.flow"),
    ],
)
def test_scales_that_cannot_be_found_say_why(flows, options, message):
    with pytest.raises(InputError, match=message):
        qcd.scales(list(flows), **options)


def test_only_a_flowed_field_that_is_named_is_stored(tmp_path, client):
    steps = {
        "gauge": {"op": "qcd.generate", "dims": [4, 4, 4, 8], "seed": "$seed", "start": "hot"},
        "flow": {"op": "qcd.flow", "gauge": "$gauge", "time": 0.1, "step": 0.02},
        "scales": {"op": "qcd.scales", "flow": "$flow", "over": "seed", "reference": 0.001},
        "flowed": {"op": "qcd.plaquette", "gauge": "$flow.gauge"},
    }
    outputs = {"flow.json": "$flow", "flow.png": "$flow", "scales.json": "$scales", "flowed.json": "$flowed.mean"}
    outputs["cfg.ildg"] = {"from": "$flow.gauge", "at": {"seed": 2}}
    run_workflow({"sweep": {"seed": [1, 2, 3]}, "steps": steps, "outputs": outputs}, out=tmp_path, client=client)
    flows = [qcd.flow(qcd.generate((4, 4, 4, 8), seed, "hot"), 0.1, 0.02) for seed in (1, 2, 3)]
    assert_array_equal(qcd.load(tmp_path / "cfg.ildg"), flows[1].gauge)
    t0 = json.loads((tmp_path / "scales.json").read_text())["t0"]["value"]
    assert t0 == pytest.approx(qcd.scales(flows, 0.001).t0.value)
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*.npy"))
    assert stored // flows[0].gauge.links.nbytes == 3 + 1


@pytest.mark.parametrize(
    ("values", "is_refused"),
    [
        ("$flow.energy", True),
        ("$(flow.time**2 * flow.energy)", True),
        ("$(flow.energy[3])", True),
        (["$flow.energy", "$flow.charge"], True),
        ("$(flow.time[-1]**2 * flow.energy[-1])", False),
        ("$(flow.energy_by_time[-1])", False),
        ("$(max(flow.time**2 * flow.energy))", False),
    ],
)
@pytest.mark.parametrize("op", ["stats.mean", "stats.derive"])
def test_check_refuses_to_average_adaptive_steps(values, is_refused, op):
    def check(**flow):
        given = {"values": values} if op == "stats.mean" else {"formula": "x", "with": {"x": values}}
        steps = {
            "gauge": {"op": "qcd.generate", "dims": [4, 4, 4, 4], "seed": "$seed", "start": "hot"},
            "flow": {"op": "qcd.flow", "gauge": "$gauge", "time": 0.2, **flow},
            "mean": {"op": op, "over": "seed", **given},
        }
        return check_workflow({"sweep": {"seed": [1, 2]}, "steps": steps})

    assert check(step=0.02)["mean"] == 1
    if is_refused:
        with pytest.raises(WorkflowError, match=r"chooses its own times.*fixed `step`"):
            check()
    else:
        assert check()["mean"] == 1


def test_a_plan_counts_no_flowed_field_among_a_flows_numbers():
    sketch = find_op("qcd.flow")(gauge=qcd.Gauge(LINKS), time=1.0, step=0.1).sketch()
    assert sketch.nbytes == 11 * (4 + 2 * DIMS[3]) * 8 and sketch.parts["gauge"].nbytes == LINKS.nbytes


def test_the_scale_example_runs(tmp_path, client):
    values = {"dims": [6, 6, 6, 6], "beta": 5.0, "thermalisation": 4, "separation": 1, "n": [0, 1, 2], "flow_time": 1}
    run_workflow(Path(__file__).parents[2] / "workflows/scale.yaml", values, out=tmp_path, client=client)
    found = json.loads((tmp_path / "scales.json").read_text())
    curves = {}
    with (tmp_path / "flow.csv").open() as file:
        for row in csv.DictReader(file):
            curves.setdefault(row["n"], []).append((float(row["time"]), float(row["energy"])))
    t0 = found["t0"]["value"]
    assert t0**2 * np.mean([np.interp(t0, *np.transpose(x)) for x in curves.values()]) == pytest.approx(0.3, rel=1e-3)
    assert found["spacing"]["error"] / found["spacing"]["value"] == pytest.approx(found["t0"]["error"] / t0 / 2, 0.05)
