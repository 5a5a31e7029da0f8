"""Gauge fields that are open in time: how they are recognised, and what keeps or refuses them."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.workflow import WorkflowError, check_workflow, plan_workflow, run_workflow
from tests.qcd import twins
from tests.qcd.fermions import twin

CLOSED = twins.random_links((2, 2, 2, 4))
OPEN = CLOSED.copy()
OPEN[-1, ..., 3, :, :] = 0


@pytest.mark.parametrize(("links", "is_open"), [(CLOSED, False), (OPEN, True)])
def test_the_boundary_is_found_from_an_array_or_a_field(links, is_open):
    field = Field.from_numpy(links, Distribution.even(links.shape[:4], (2, 1, 1, 2)))
    assert qcd.Gauge(links).open_time is qcd.Gauge(field, 1.0).open_time is is_open
    assert run_inline(accept_gauge(qcd.Gauge(field))).open_time is is_open
    with pytest.raises(InputError, match="leave open_time out"):
        qcd.Gauge(links, open_time=not is_open)


def test_the_boundary_of_links_on_workers_is_found_by_their_job(client):
    converted = qcd.generate(start=qcd.Gauge(da.from_array(OPEN, (2, 2, 2, 1, 2, 3, 3)), configuration=1.0))
    assert converted.open_time
    assert qcd.generate(start=qcd.Gauge(converted.links, configuration=1.0)).open_time


@pytest.mark.parametrize("zeros", [np.s_[-1, 0, 0, 0, 3], np.s_[0, :, :, :, 3], np.s_[-1, :, :, :, 2:]])
def test_other_zero_links_are_refused(zeros):
    links = CLOSED.copy()
    links[zeros] = 0
    with pytest.raises(InputError, match="from SU"):
        qcd.Gauge(links)


@pytest.mark.parametrize(
    "options", [{"format": "ildg"}, {"format": "openqcd"}, {"format": "nersc", "rows": 2, "precision": 32}]
)
def test_every_format_keeps_the_boundary(device, tmp_path, options):
    run_inline(qcd.save.job(qcd.Gauge(OPEN), tmp_path / "cfg", **options), device)
    found = run_inline(qcd.load.job(tmp_path / "cfg", blocks=(2, 1, 1, 2)), device)
    assert found.open_time
    assert_array_equal(np.asarray(found)[-1, ..., 3, :, :], 0)


def test_the_heatbath_refuses_an_open_field():
    with pytest.raises(InputError, match="open in time"):
        qcd.generate(start=qcd.Gauge(OPEN), seed=1, beta=5.7, sweeps=1)


def test_the_pion_between_open_boundaries_is_openqcds(shared, two_workers, tmp_path):
    """The values come from openQCD 2.4.2's own operator, inverted by conjugate gradients."""
    action = {"kappa": 0.12, "csw": 1.3, "time_boundary": "openqcd", "cf": 0.9}
    steps = {
        "gauge": {"op": "qcd.load", "path": str(shared / "data/gauge/openqcd_open")},
        "source": {"op": "qcd.source", "gauge": "$gauge", "at": [1, 0, 3, 2]},
        "quark": {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", **action},
        "pion": {"op": "qcd.meson", "quark": "$quark"},
    }
    run = run_workflow({"steps": steps, "outputs": {"cfg.openqcd": "$gauge"}}, out=tmp_path, client=two_workers)
    by_time = [0, 5.683398256337e-2, 8.596851531317e-1, 5.320752833872e-2, 9.301929643692e-3, 2.599116029744e-3]
    assert_allclose(np.roll(run.value("pion"), 2), [*by_time, 9.566177894168e-4, 0], rtol=1e-8)
    assert (tmp_path / "cfg.openqcd").read_bytes()[24:] == (shared / "data/gauge/openqcd_open").read_bytes()[24:]


@pytest.mark.parametrize("options", [{"format": "openqcd"}, {"format": "nersc", "rows": 2, "precision": 32}, {}])
def test_a_check_refuses_the_default_boundary_on_an_open_file(tmp_path, options):
    steps = {
        "file": {"op": "qcd.load", "path": str(tmp_path / "cfg")},
        "gauge": {"op": "qcd.stout", "gauge": "$file", "rho": 0.1},
        "source": {"op": "qcd.source", "gauge": "$gauge"},
        "quark": {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", "kappa": 0.1},
    }
    qcd.save(qcd.Gauge(CLOSED), tmp_path / "cfg", **options)
    check_workflow({"steps": steps})
    qcd.save(qcd.Gauge(OPEN), tmp_path / "cfg", **options)
    with pytest.raises(WorkflowError, match="open in time"):
        check_workflow({"steps": steps})


@pytest.mark.parametrize(
    ("boundary", "cf", "solver"), [("open", 1, "bicgstab"), ("openqcd", 1, "cg"), ("openqcd", 0.7, "auto")]
)
def test_a_solve_on_an_open_field_meets_the_formula(device, boundary, cf, solver):
    action, noise = {"kappa": 0.11, "time_boundary": boundary, "cf": cf}, twin.random_quark(1, OPEN.shape[:4])
    job = qcd.propagator.job(qcd.Gauge(OPEN), qcd.Propagator(noise), qcd.Action(**action), solver=solver)
    found = np.asarray(run_inline(job, device))
    if boundary == "openqcd":
        noise[[0, -1]] = 0
        assert not found[[0, -1]].any()
    assert twin.residuals(OPEN, found, noise, **action).max() < 1e-10


def test_what_contradicts_a_boundary_is_refused():
    gauge, openqcd = qcd.Gauge(OPEN), qcd.Action(0.1, time_boundary="openqcd")
    source = qcd.source(gauge, (0, 0, 0, 3))
    for message, call in {
        "open in time": lambda: qcd.propagator(gauge, source, qcd.Action(0.1)),
        "or open to keep": lambda: qcd.linear_operator(gauge, qcd.Action(0.1, time_boundary="periodic")),
        "from 1 to 2": lambda: qcd.propagator(gauge, source, openqcd),
        "at least 4 time slices": lambda: qcd.linear_operator(qcd.Gauge(OPEN[2:]), openqcd),
        "leave cf out": lambda: qcd.Action(0.1, time_boundary="open", cf=0.9),
        "in the same way": lambda: qcd.meson(
            *(qcd.Propagator(source, time_boundary=kind) for kind in ("open", "openqcd"))
        ),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_a_workflow_refuses_a_source_on_the_boundary_and_keys_cf_only_when_it_is_not_one(tmp_path):
    def flow(time, **more):
        quark = {"op": "qcd.propagator", "gauge": "$gauge", "source": "$source", "kappa": 0.1}
        steps = {
            "gauge": {"op": "qcd.generate", "dims": [2, 2, 2, 4]},
            "source": {"op": "qcd.source", "gauge": "$gauge", "at": [0, 0, 0, time]},
            "quark": quark | {"time_boundary": "openqcd", **more},
        }
        return {"steps": steps}

    with pytest.raises(WorkflowError, match="where quarks vanish"):
        check_workflow(flow(0))
    for more, is_keyed in [({}, False), ({"cf": 1}, False), ({"cf": 0.9}, True)]:
        graph = plan_workflow(flow(1, **more), out=tmp_path).graph
        assert ("cf" in graph.recipe(graph.nodes["quark"][0]).content["arguments"]) is is_keyed
