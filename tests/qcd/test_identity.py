"""A quark field knows what it is, and only quarks that belong together make a hadron."""

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.ops import find_op
from hpcflow.program import job, redistribute
from hpcflow.qcd.gamma import GAMMA5
from hpcflow.workflow import WorkflowError, check_workflow, plan_workflow, run_workflow
from tests.qcd import twins

DIMS, AT = [2, 2, 2, 4], [1, 0, 1, 3]
MOMENTUM = [1, 0, 0]


def solved(seed=1, source=None, **action):
    gauge = qcd.generate(DIMS, seed, "weak")
    return qcd.propagator(gauge, qcd.source(gauge, AT, **source or {}), qcd.Action(kappa=0.1, **action))


def flow(**steps):
    gauge = {"op": "qcd.generate", "dims": DIMS, "seed": 1, "start": "weak"}
    return {"hpcflow": 1, "steps": {"gauge": gauge, **steps}}


def solving(name, seed=1, source=None, **action):
    """The steps that do what `solved` does."""
    gauge = f"${name}_gauge"
    return {
        f"{name}_gauge": {"op": "qcd.generate", "dims": DIMS, "seed": seed, "start": "weak"},
        f"{name}_source": {"op": "qcd.source", "gauge": gauge, "at": AT, **(source or {})},
        name: {"op": "qcd.propagator", "gauge": gauge, "source": f"${name}_source", "kappa": 0.1, **action},
    }


@pytest.mark.parametrize(
    "wrap",
    [np.asarray, Field.from_numpy, da.from_array, xr.DataArray, lambda links: xr.DataArray(links).chunk({"dim_0": 2})],
)
def test_a_gauge_field_from_an_array_is_a_configuration(wrap):
    def solved_on(gauge):
        return qcd.propagator(gauge, qcd.source(gauge, AT), qcd.Action(kappa=0.1))

    one, other = (qcd.generate(DIMS, seed, "weak") for seed in (1, 2))
    quark, changed = solved_on(one), wrap(np.asarray(other))
    assert_allclose(qcd.meson(quark, antiquark=solved_on(qcd.Gauge(wrap(np.asarray(one))))), qcd.meson(quark))
    with pytest.raises(InputError, match="different gauge configurations"):
        qcd.meson(quark, antiquark=solved_on(qcd.Gauge(changed)))
    assert solved_on(qcd.Gauge(changed, one.configuration)).configuration == quark.configuration


def test_a_bare_array_gets_no_origin_and_no_boundary():
    values = np.asarray(solved())
    with pytest.raises(InputError, match="does not know where"):
        qcd.meson(qcd.Propagator(values))
    with pytest.raises(InputError, match="depends on the time boundary"):
        qcd.nucleon(qcd.Propagator(values, AT))
    assert qcd.meson(qcd.Propagator(values, AT)).real.argmax() == 0


def test_facts_follow_an_array_only_while_its_sites_stay_in_place():
    quark = solved(time_boundary="periodic")
    array = np.asanyarray(quark)
    scaled = array.copy()
    scaled *= 2
    for same in (quark, array.view(), scaled, 2 * array + array.conj(), np.eye(3) @ array):
        again = qcd.Propagator(same)
        assert (again.origin, again.action, again.source) == (tuple(AT), quark.action, "point")
    elsewhere = np.asanyarray(qcd.Propagator(quark, origin=(0, 0, 0, 1)))
    for moved in (np.roll(array, 1, 0), array[::-1], array.swapaxes(1, 2), array[[1, 2, 3, 0]], array + elsewhere):
        assert qcd.Propagator(moved).origin is None
    assert type(abs(array).sum()) is np.float64
    with pytest.raises(InputError, match="action has periodic"):
        qcd.Propagator(array, AT, "antiperiodic")


def test_a_propagator_comes_back_from_its_outputs(client, tmp_path):
    action = {"csw": {"spatial": 1.0, "temporal": 0.5}, "time_boundary": "periodic"}
    steps = solving("quark", **action) | solving("swept", source={"at": [1, 0, 1, "$t0"]}, **action)
    outputs = {"quark.h5": "$quark", "quark.zarr": "$quark", "swept.h5": "$swept"}
    run_workflow(flow(**steps) | {"sweep": {"t0": [2, 3]}, "outputs": outputs}, out=tmp_path, client=client)
    expected = solved(**action)
    with (
        h5py.File(tmp_path / "quark.h5") as file,
        xr.open_dataset(tmp_path / "swept.h5", auto_complex=True) as swept,
        xr.open_zarr(tmp_path / "quark.zarr") as zarr,
    ):
        for array in (file["quark"], swept["swept"].sel(t0=3), zarr["quark"]):
            found = qcd.Propagator(array)
            assert (found.facts, found.iterations) == (expected.facts, expected.iterations)
            assert_allclose(qcd.nucleon(found, MOMENTUM), qcd.nucleon(expected, MOMENTUM), atol=1e-12)


Z2, WALL = {"kind": "z2", "seed": 1}, {"kind": "wall"}


@pytest.mark.parametrize(
    ("quark", "antiquark", "arguments", "message"),
    [
        ({"source": Z2}, {"source": Z2 | {"seed": 2}}, {}, "noise would not cancel"),
        ({"source": Z2}, {}, {}, "noise would not cancel"),
        ({}, {"seed": 2}, {}, "different gauge configurations"),
        ({}, {"time_boundary": "open"}, {}, "open to both or to neither"),
        ({"source": Z2}, {"source": Z2}, {"momentum": MOMENTUM}, "z2 source has zero momentum"),
        ({"source": WALL}, {"source": WALL}, {"momentum": MOMENTUM}, "wall source has zero momentum"),
        ({"twisted_mass": 0.1}, {"twisted_mass": 0.1}, {"gamma": ["g5", "gi"]}, "Write twisted_gi"),
        ({"twisted_mass": 0.1}, {"twisted_mass": 0.1}, {"gamma": "all"}, "Write twisted_all"),
        ({"twisted_mass": 0.1}, {"twisted_mass": -0.1}, {}, "Write twisted_g5"),
        ({"twisted_mass": 0.1}, {}, {}, "Write twisted_g5"),
        ({"source": Z2}, None, {}, "three quarks"),
        ({"twisted_mass": 0.1}, None, {}, "opposite twisted masses"),
        ({"source": WALL}, None, {"momentum": MOMENTUM}, "zero momentum"),
    ],
)
def test_quarks_that_make_no_hadron_are_refused_before_they_are_solved(quark, antiquark, arguments, message):
    quarks = {"quark": quark} if antiquark is None else {"quark": quark, "antiquark": antiquark}
    name = "nucleon" if antiquark is None else "meson"
    with pytest.raises(InputError, match=message):
        getattr(qcd, name)(**{role: solved(**how) for role, how in quarks.items()}, **arguments)
    steps = solving("u", **quark) | solving("d", **antiquark or {})
    steps["tuned"] = {"op": "qcd.plaquette", "gauge": "$gauge"}
    steps["u"]["kappa"] = "$tuned.mean"
    steps["smeared"] = {"op": "qcd.smear", "gauge": "$gauge", "quark": "$u", "width": 1, "steps": 2}
    steps["hadron"] = {"op": f"qcd.{name}", **dict(zip(quarks, ["$smeared", "$d"], strict=False)), **arguments}
    with pytest.raises(WorkflowError, match=message):
        check_workflow(flow(**steps))


def test_quarks_on_smeared_and_saved_copies_of_one_field_make_a_meson(tmp_path):
    gauge = qcd.generate(DIMS, 1, "weak", 5.7, 1)
    qcd.save(gauge, tmp_path / "cfg", precision=32)
    fields = gauge, qcd.stout(qcd.load(tmp_path / "cfg", blocks=(1, 1, 1, 2)), 0.1)
    u, s = (qcd.propagator(each, qcd.source(each, AT, **Z2), qcd.Action(kappa=0.1)) for each in fields)
    assert_allclose(qcd.meson(u, s), twins.projected(twins.meson(np.asarray(u), np.asarray(s), GAMMA5), AT, [0] * 3))


def test_at_maximal_twist_the_names_mean_what_the_refusal_says():
    """The physical quark is exp(i g5 pi/4) S exp(i g5 pi/4), and its antiquark follows from it as without a twist."""
    cold = qcd.generate(DIMS)
    quark = qcd.propagator(cold, qcd.source(cold), qcd.Action(mass=0, twisted_mass=0.3))
    turn = (np.eye(4) + 1j * GAMMA5) / 2**0.5
    physical = qcd.Propagator(np.einsum("ij,...jkab,kl->...ilab", turn, np.asarray(quark), turn), (0, 0, 0, 0))
    twisted = qcd.meson(quark, gamma=["g5", "identity", "gigt", "twisted_gig5", "twisted_gi", "twisted_gt"])
    expected = qcd.meson(physical, gamma=["g5", "identity", "gigt", "gi", "gig5", "gtg5"])
    assert_allclose(abs(twisted), abs(expected), atol=1e-12)
    assert qcd.meson(quark, gamma="twisted_all").shape == (16, 4)


def test_a_width_of_zero_smears_nothing(client, tmp_path):
    steps = solving("quark", source={"smear": {"width": "$width", "steps": 2}}) | solving("plain")
    steps["bare"] = {"op": "qcd.source", "gauge": "$gauge", "at": AT, "smear": {"width": 0}}
    steps["sink"] = {"op": "qcd.smear", "gauge": "$gauge", "quark": "$quark", "width": 0}
    outputs = {f"{name}.npy": f"${name}" for name in ("bare", "plain_source", "sink", "plain")}
    run_workflow(flow(**steps) | {"sweep": {"width": [0, 1]}, "outputs": outputs}, out=tmp_path, client=client)
    assert_array_equal(np.load(tmp_path / "bare.npy"), np.load(tmp_path / "plain_source.npy"))
    assert_array_equal(np.load(tmp_path / "sink.npy")[0], np.load(tmp_path / "plain.npy"))
    with pytest.raises(InputError, match="needs steps"):
        qcd.source(qcd.generate(DIMS), smear={"width": 1})


@job
def measured_inside_a_job(links, values):
    gauge, quark = qcd.Gauge(links), qcd.Propagator(values, AT, "periodic")
    return (yield from qcd.plaquette.job(gauge)).mean, (yield from qcd.meson.job(quark))


@pytest.mark.parametrize(
    "on_workers",
    [
        lambda array: redistribute(Field.from_numpy(array)),
        lambda array: Field.from_dask(da.from_array(array.astype(np.complex64), (3, 2, 2, 2, 2, *array.shape[5:]))),
    ],
)
def test_a_job_makes_fields_of_blocks_that_are_on_workers(client, on_workers):
    links, values = twins.random_links(DIMS), twins.random_quark(DIMS)
    plaquette, pion = measured_inside_a_job(on_workers(links), on_workers(values))
    assert_allclose(plaquette, np.mean(twins.plaquettes(links)), 1e-6)
    assert_allclose(pion, np.roll((abs(values) ** 2).reshape(4, -1).sum(1), -AT[3]), 1e-6)
    with pytest.raises(InputError, match="from SU"):
        measured_inside_a_job(on_workers(2 * links), on_workers(values))
    with pytest.raises(InputError, match="finite"):
        measured_inside_a_job(on_workers(links), on_workers(values * np.nan))


@pytest.mark.parametrize(
    ("action", "version"),
    [
        ({"csw": 1.0}, 1),
        ({"time_boundary": "open"}, 1),
        ({"time_boundary": "open", "csw": {"spatial": 1.0, "temporal": 0.0}}, 1),
        ({"csw": "$tuned.mean"}, 1),
        ({"time_boundary": "open", "csw": 1.0}, 2),
        ({"time_boundary": "open", "csw": "$tuned.mean"}, 2),
    ],
)
def test_only_open_clover_quarks_are_solved_again(tmp_path, action, version):
    steps = {"tuned": {"op": "qcd.plaquette", "gauge": "$gauge"}, **solving("quark", **action)}
    graph = plan_workflow(flow(**steps), out=tmp_path).graph
    assert graph.recipe(graph.nodes["quark"][0]).content["version"] == version


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("qcd.hmc", "expected one of qcd.load, .*qcd.nucleon"),
        ("qcd.distillation", "expected one of"),
        ("qcd.propogator", r"'qcd.propagator'\?"),
        ("qdc.meson", r"'qcd.meson'\?"),
        ("stat.fit", r"'stats.fit'\?"),
        ("qcd.fit", r"'stats.fit'\?"),
        ("pyhton", r"'python'\?"),
        ("gromacs.run", "`hpcflow ops` lists them"),
    ],
)
def test_an_unknown_op_gets_only_a_likely_suggestion(name, advice):
    with pytest.raises(InputError, match=advice):
        find_op(name)


def test_a_python_step_keeps_what_a_propagator_is(client, tmp_path):
    (tmp_path / "steps.py").write_text("from hpcflow import qcd\ndef double(s): return qcd.Propagator(2 * s)\n")
    steps = solving("quark", time_boundary="periodic")
    steps["doubled"] = {"op": "python", "call": f"{tmp_path}/steps.py:double", "with": {"s": "$quark"}}
    steps["nucleon"] = {"op": "qcd.nucleon", "quark": "$doubled", "momentum": MOMENTUM}
    found = run_workflow(flow(**steps), out=tmp_path / "out", client=client).value("nucleon")
    assert_allclose(found, 8 * qcd.nucleon(solved(time_boundary="periodic"), MOMENTUM), atol=1e-12)


def test_numpy_numbers_and_arrays_stand_for_pythons(tmp_path):
    def correlators(given):
        gauge = qcd.generate(given([2, 2, 2, 4]), seed=1, start="weak", blocks=given([1, 1, 1, 2]))
        qcd.save(gauge, tmp_path / "links.nersc", rows=given([2])[0])
        action = qcd.Action(kappa=0.1, csw=given([1.0, 0.9]), anisotropy=given([2.0, 1.0]))
        quark = qcd.dslash(gauge, qcd.source(gauge), action, blocks=given([1, 1, 1, 2]))
        return qcd.meson(quark, gamma=given(["g5", "gx"]))

    np.testing.assert_array_equal(correlators(np.array), correlators(list))
