"""Wilson and Polyakov loops, HYP smearing and gauge fixing, and the memory of all gauge measurements."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.ops.registry import find_op
from hpcflow.program import Program, footprint
from hpcflow.program.driver.in_process import run_inline
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow
from tests.qcd import gauge_twins, twins
from tests.qcd.test_generation import interrupted

DIMS, BLOCKS = (4, 4, 6, 6), (1, 2, 1, 2)
LINKS = twins.random_links(DIMS)
TURN = twins.random_su3(3, DIMS[::-1])


@pytest.fixture(params=["periodic", "open"])
def links(request):
    array = LINKS.copy()
    array[-1, ..., 3, :, :] *= request.param == "periodic"
    return array


def test_wilson_loops(device, links):
    r, t, U = [3, 1], [1, 5, 2], twins.gauge(twins.transformed(links, TURN), BLOCKS)

    def mean(r, t):
        loops = sum(gauge_twins.path(links, gauge_twins.rectangle(mu, 3, r, t)) for mu in range(3))
        return gauge_twins.trace(loops[: -t if U.open_time else None]).real.mean() / 9

    assert_allclose(run_inline(qcd.wilson_loops.job(U, r, t), device), [[mean(a, b) for b in t] for a in r], atol=1e-14)


@pytest.mark.parametrize("blocks", [1, 2])
def test_wilson_loops_that_grow_by_several_links_in_a_pass(blocks):
    links, t = twins.random_links((2, 2, 2, 34), spread=0.1), [1, 4, 5, 10, 11]
    loops = [sum(gauge_twins.path(links, gauge_twins.rectangle(mu, 3, 2, b)) for mu in range(3)) for b in t]
    expected = [gauge_twins.trace(each).real.mean() / 9 for each in loops]
    assert_allclose(qcd.wilson_loops(twins.gauge(links, (1, 1, 1, blocks)), 2, t), [expected], atol=1e-14)


@pytest.mark.parametrize(("direction", "blocks"), [(3, 1), (3, 2), (3, 5), (0, 1), (1, 2)])
def test_the_polyakov_loop(device, direction, blocks):
    links = twins.random_links(dims := (3, 1, 2, 19), spread=0.1)
    U = twins.gauge(twins.transformed(links, twins.random_su3(1, dims[::-1])), (1, 1, 1, blocks))
    expected = gauge_twins.trace(gauge_twins.path(links, [(direction, 1)] * dims[direction])).mean() / 3
    assert run_inline(qcd.polyakov_loop.job(U, "xyzt"[direction]), device) == pytest.approx(expected, abs=1e-13)


def test_hyp(device, links):
    U = qcd.Gauge(twins.cut(twins.transformed(links, TURN), BLOCKS), configuration=1.0)
    found = run_inline(qcd.hyp.job(U), device)
    assert_allclose(found, twins.transformed(gauge_twins.hyp(links, (0.75, 0.6, 0.3)), TURN), atol=1e-11)
    assert (found.configuration, found.open_time) == (U.configuration, U.open_time)


def test_stout_and_ape_keep_a_field_open():
    (links := LINKS.copy())[-1, ..., 3, :, :] = 0
    for smear, twin, weight in (qcd.stout, twins.stout, 0.1), (qcd.ape, twins.ape, 0.4):
        expected = links
        for _ in range(3):
            expected = twin(expected, weight, range(4))
            expected[-1, ..., 3, :, :] = 0
        found = smear(twins.gauge(links, BLOCKS), weight, 3)
        assert_allclose(found, expected, atol=1e-11)
        assert found.open_time and qcd.Gauge(np.asarray(found)).open_time


@pytest.mark.parametrize(("kind", "directions"), [("coulomb", 3), ("landau", 4)])
def test_gauge_fixing_meets_its_condition_and_changes_no_loop(device, links, kind, directions):
    U = twins.gauge(links)
    fixed = np.asarray(found := run_inline(qcd.fix_gauge.job(U, kind, 1e-16), device))
    assert 1e-20 < gauge_twins.gauge_violation(fixed, directions) <= 1e-16
    for mu in range(4):
        for hops in gauge_twins.rectangle(mu, mu - 1, 1, 1)[: 4 * bool(mu)], [(mu, 1)] * DIMS[mu]:
            assert_allclose(*(gauge_twins.trace(gauge_twins.path(u, hops)) for u in (fixed, links)), atol=1e-12)
    assert found.open_time == U.open_time and found.configuration != U.configuration


def test_landau_gauge_undoes_a_transformation_of_a_weak_field():
    weak = twins.random_links((4, 4, 4, 4), spread=0.05)
    turned = twins.transformed(weak, twins.random_su3(1, (4, 4, 4, 4), 0.3))
    traces = (gauge_twins.trace(np.asarray(qcd.fix_gauge(qcd.Gauge(u), "landau", 1e-22))) for u in (weak, turned))
    assert_allclose(*traces, atol=1e-9)


def test_milcs_coulomb_gauge(shared):
    fixed = np.asarray(qcd.fix_gauge(qcd.load(shared / "data/gauge/lat.sample.l4448"), "coulomb", 1e-16))
    assert gauge_twins.trace(fixed[..., :3, :, :]).real.mean() / 3 == pytest.approx(0.862916, abs=5e-7)


def test_gauge_fixing_resumes_on_other_blocks_with_the_same_bits():
    arguments, kept = (qcd.Gauge(LINKS), "landau", 1e-4), []
    expected = qcd.fix_gauge(*arguments)
    assert_array_equal(run_inline(interrupted(qcd.fix_gauge.job(*arguments), None, kept)), expected)
    resumed = run_inline(interrupted(qcd.fix_gauge.job(*arguments, blocks=BLOCKS), kept[-1], later := []))
    assert_array_equal(resumed, expected)
    assert not later


def test_gauge_fixing_that_does_not_converge_is_an_error():
    with pytest.raises(ConvergenceError, match="after 20 sweeps"):
        qcd.fix_gauge(qcd.Gauge(LINKS), "landau", max_sweeps=25)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda U: qcd.wilson_loops(U, [5], [1]), "from 1 to 4"),
        (lambda U: qcd.wilson_loops(U, [1], [6]), "from 1 to 5"),
        (lambda U: qcd.wilson_loops(U, [], [1]), "list of lengths"),
        (qcd.polyakov_loop, "open in time"),
        (lambda U: qcd.hyp(U, 0.5), "three weights"),
        (lambda U: qcd.fix_gauge(U, "landou"), "landau"),
        (lambda U: qcd.fix_gauge(U, "landau", 1e-40), "tolerance"),
    ],
)
def test_senseless_arguments_are_refused(call, message):
    (links := LINKS.copy())[-1, ..., 3, :, :] = 0
    with pytest.raises(InputError, match=message):
        call(qcd.Gauge(links))


STEPS = {
    "gauge": {"op": "qcd.generate", "dims": [4, 4, 4, 4], "seed": "$seed", "start": "weak"},
    "fixed": {"op": "qcd.fix_gauge", "gauge": "$gauge", "kind": "$kind", "tolerance": 1e-6},
}
SWEEP = {"seed": [1, 2, 3], "kind": ["coulomb", "landau"]}


def test_a_fixed_field_is_the_same_sample(tmp_path, client):
    steps = STEPS | {
        "loops": {"op": "qcd.wilson_loops", "gauge": "$fixed", "r": [1, 2], "t": 1},
        "mean": {"op": "stats.mean", "values": "$loops", "over": ["kind", "seed"]},
    }
    run_workflow({"sweep": SWEEP, "steps": steps, "outputs": {"mean.json": "$mean"}}, out=tmp_path, client=client)
    assert json.loads((tmp_path / "mean.json").read_text())["samples"] == 3


def test_quarks_on_a_fixed_field_fit_only_each_other():
    def meson_with_antiquark_on(gauge):
        steps = STEPS | {
            "flow": {"op": "qcd.flow", "gauge": "$fixed", "time": 1},
            "source": {"op": "qcd.source", "gauge": "$gauge"},
            "a": {"op": "qcd.propagator", "gauge": "$fixed", "source": "$source", "kappa": 0.1},
            "b": {"op": "qcd.propagator", "gauge": gauge, "source": "$source", "kappa": 0.1},
            "meson": {"op": "qcd.meson", "quark": "$a", "antiquark": "$b"},
        }
        check_workflow({"sweep": SWEEP, "steps": steps})

    meson_with_antiquark_on("$flow.gauge")
    with pytest.raises(WorkflowError, match="different gauge configurations"):
        meson_with_antiquark_on("$gauge")


@pytest.mark.parametrize(
    ("name", "arguments", "gives_gauge"),
    [
        *(("flow", {"time": 1e-3, "action": action}, True) for action in ("wilson", "symanzik", "zeuthen")),
        ("flow", {"time": 0}, False),
        ("wilson_loops", {"r": [2], "t": [30]}, False),
        ("polyakov_loop", {}, False),
        ("hyp", {}, True),
        ("fix_gauge", {"kind": "landau", "tolerance": 0.5}, True),
        ("plaquette", {}, False),
        ("stout", {"rho": 0.1}, True),
        ("ape", {"alpha": 0.1, "steps": 4}, True),
    ],
)
def test_a_measurement_takes_at_most_twice_its_inputs_and_outputs_as_planned(name, arguments, gives_gauge):
    U = qcd.Gauge(twins.cut(twins.random_links((4, 4, 4, 256)), (1, 1, 1, 2)), configuration=1.0)
    op = find_op(f"qcd.{name}")(
        gauge=U, **arguments, **{"blocks": [1, 1, 1, 2]} if name in ("flow", "fix_gauge") else {}
    )
    job, peaks = getattr(qcd, name).job(**op.arguments()), []

    def watched():
        answer = None
        try:
            while True:
                if isinstance(request := job.send(answer), Program):
                    held = {id(block): block.nbytes for blocks in request.inputs.values() for block in blocks}
                    held |= {id(block): block.nbytes for block in U.links.blocks}
                    peaks.append(sum(held.values()) + 2 * footprint(request).peak)
                answer = yield request
        except StopIteration:
            return

    run_inline(watched())
    assert max(peaks) <= 2 * (1 + gives_gauge) * U.links.nbytes
    assert op.cost(2).memory == pytest.approx(max(peaks), rel=0.4 if name == "hyp" else 0.1)
