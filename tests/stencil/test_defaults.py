"""What a step takes for granted: the values outside the grid, and the field of a source or a receiver."""

import numpy as np
import pytest
import xarray

from hpcflow.errors import InputError
from hpcflow.stencil import evolve, laplace
from hpcflow.stencil.frontend.problem_builder import describe
from hpcflow.workflow import run_workflow

RNG = np.random.default_rng(7)
START, VARYING = RNG.random(12), RNG.uniform(0.1, 0.3, 12)
DIFFUSION = ["flux = (D + D[1]) / 2 * (u[1] - u)", "u += flux - flux[-1]"]
PADDING = {"periodic": "wrap", "symmetric": "symmetric", "edge": "edge"}


def padded(values, boundary, width=1):
    if isinstance(boundary, str):
        return np.pad(values, width, PADDING[boundary])
    return np.pad(values, width, constant_values=boundary)


@pytest.mark.parametrize(
    ("boundary", "init", "around"),
    [
        ("periodic", 0.2, np.full(14, 0.2)),
        ("periodic", VARYING, padded(VARYING, "periodic")),
        ("periodic", "0.1 + i / 100", padded(0.1 + np.arange(12) / 100, "periodic")),
        ("symmetric", VARYING, padded(VARYING, "symmetric")),
        (1.0, 0.2, np.full(14, 0.2)),
        (0.0, "1 / 5", np.full(14, 0.2)),
    ],
)
def test_a_coefficient_goes_on_outside_the_grid(boundary, init, around):
    fields, u = {"D": init, "u": {"init": START, "boundary": boundary}}, START
    for _ in range(30):
        u = u + np.diff((around[1:] + around[:-1]) / 2 * np.diff(padded(u, boundary)))
    for blocks in ([1], [3]):
        np.testing.assert_allclose(evolve(fields=fields, update=DIFFUSION, steps=30, blocks=blocks)["u"], u, rtol=1e-12)


def test_a_coefficient_follows_each_axis_apart():
    u, speed = RNG.random((5, 6)), 1 + np.arange(6.0)
    fields = {"u": {"init": u, "boundary": [2, "periodic"]}, "c": "1 + j"}
    found = evolve(fields=fields, update=["t = c * u", "u += t[-1, 1]"], steps=1)["u"]
    np.testing.assert_array_equal(found, u + np.roll(np.vstack([np.full(6, 2), u[:-1]]) * speed, -1, 1))


def test_the_second_field_of_a_periodic_wave_is_periodic_too():
    e, h = START, np.zeros(12)
    fields = {"e": {"init": e, "boundary": "periodic"}, "h": 0}
    found = evolve(fields=fields, update=["h += (e[1] - e) / 2", "e += (h - h[-1]) / 2"], steps=9)
    for _ in range(9):
        h = h + (np.roll(e, -1) - e) / 2
        e = e + (h - np.roll(h, 1)) / 2
    np.testing.assert_array_equal(found["e"], e)


def test_the_operand_of_a_plain_operator_is_zero_outside():
    found = evolve(fields={"f": START, "g": 0}, update="g = f[1] - f[-1]", steps=1)["g"]
    np.testing.assert_array_equal(found, padded(START, 0)[2:] - padded(START, 0)[:-2])


@pytest.mark.parametrize(
    ("fields", "update", "name"),
    [
        ({"u": START, "D": VARYING}, DIFFUSION, "D"),
        ({"u": START, "D": {"init": VARYING, "boundary": "periodic"}}, DIFFUSION, "u"),
        ({"u": {"boundary": "symmetric"}, "r": 0}, ["r = laplace(u)", "u += laplace(u + r / 2)"], "r"),
        ({"u": {"boundary": 3}, "old": 0}, "u, old = u + laplace(u - old) / 9, u", "old"),
    ],
)
def test_a_boundary_that_is_in_doubt_must_be_given(fields, update, name):
    with pytest.raises(InputError, match=f"'{name}' is read beyond .* give it a boundary"):
        describe(shape=[12], fields=fields, update=update, steps=1)


def runge_kutta(rate):
    stages = ["u", "u + k1 / 2", "u + k2 / 2", "u + k3"]
    lines = [line for k, stage in enumerate(stages, 1) for line in (f"s{k} = {stage}", f"k{k} = {rate(f's{k}')}")]
    return [*lines, "u += (k1 + 2 * k2 + 2 * k3 + k4) / 6"]


HEAT = runge_kutta("0.3 * laplace({})".format)
ADVECTION = runge_kutta("({0}[-1] - {0}[1]) / 4".format)


def heat_in_numpy(boundary, steps):
    def rate(u):
        return 0.3 * np.diff(padded(u, boundary), 2)

    u = START
    for _ in range(steps):
        k1 = rate(u)
        k2 = rate(u + k1 / 2)
        k3 = rate(u + k2 / 2)
        u = u + (k1 + 2 * k2 + 2 * k3 + rate(u + k3)) / 6
    return u


@pytest.mark.parametrize(
    ("update", "boundary"),
    [
        (HEAT, 0),
        (HEAT, 2),
        (HEAT, "edge"),
        (HEAT, [["symmetric", 0]]),
        (ADVECTION, 0),
        (ADVECTION, "symmetric"),
        (["k1 = 1e-14 * laplace(u)", "u += laplace(k1)"], 0),
        (["k1 = laplace(u) / 9", "s = u + k1", "flux = s[1] - s", "u += (flux - flux[-1]) / 9"], 0),
        (["new = u + (u[1] - u) / 2", "h += new[-1]", "u = new"], 0),
        (["half = h + (u[1] - u) / 2", "u += half - half[-1]", "h += u[1] - u"], 0),
        (["heated = u + 0.1", "u = heated + laplace(heated) / 9"], 0),
        ("u += laplace(u + laplace(u) / 9) / 9", 0),
        (lambda u: u + laplace(u + laplace(u) / 9) / 9, 0),
    ],
)
def test_a_stage_beyond_a_wall_is_refused(update, boundary):
    fields = {name: {"boundary": boundary} for name in "uh"}
    with pytest.raises(InputError, match=r"beyond a wall of axis 0.* Declare it .* in 'fields'"):
        describe(shape=[12], fields=fields, update=update, steps=1)


def test_stages_would_move_the_wall_of_an_interior():
    with pytest.raises(InputError, match="'s2' is read beyond a wall"):
        describe(shape=[12], fields={"u": 0}, update=HEAT, steps=1, interior=True)


@pytest.mark.parametrize("boundary", [0.0, 2.0])
def test_stages_that_are_fields_obey_a_wall(boundary):
    fields = {"u": {"init": START, "boundary": boundary}} | dict.fromkeys(["k1", "k2", "k3", "k4"], 0)
    np.testing.assert_allclose(evolve(fields=fields, update=HEAT, steps=20)["u"], heat_in_numpy(boundary, 20))


@pytest.mark.parametrize("boundary", ["periodic", "symmetric"])
def test_stages_may_be_temporaries_where_that_is_exact(boundary):
    found = evolve(fields={"u": {"init": START, "boundary": boundary}}, update=HEAT, steps=20)["u"]
    np.testing.assert_allclose(found, heat_in_numpy(boundary, 20))


MINMOD = "slope = max(0, min(u[1] - u, u - u[-1])) + min(0, max(u[1] - u, u - u[-1]))"


@pytest.mark.parametrize("boundary", [0, 1, "edge", "symmetric"])
@pytest.mark.parametrize(
    "update",
    [
        ["flux = (6 * u + 3 * u[1] - u[-1]) / 8", "u += (flux[-1] - flux) / 4"],
        ["flux = u + (u[1] - u) / 4", "u += (flux[-1] - flux) / 2"],
        ["g = 27 * (u[1] - u) - (u[2] - u[-1])", "u += (27 * (g - g[-1]) - (g[1] - g[-2])) / 9999"],
        [MINMOD, "flux = (u + slope / 2) ** 2 + (u[1] - slope[1] / 2) ** 2", "u += (flux[-1] - flux) / 9"],
        ["t = u**2", "u += laplace(t) / 9"],
        ["t = u + 3", "u += laplace(t) / 9"],
        ["grown = u + u * (1 - u) / 9", "u = grown + laplace(grown) / 9"],
        ["flux = (u[1] - u) / 4", "u, kept = u + flux - flux[-1], flux"],
        ["f = 0.3 * u", "u -= f - f[-1]"],
        ["f = 0.3 * u", "u = 0.99 * u - (f - f[-1])"],
        ["f = 0.3 * u", "u = (u[1] + u[-1]) / 2 - (f[1] - f[-1]) / 2"],
        ["f = 0.3 * u", "u -= ((i + 1) * f - i * f[-1]) / (i + 0.5)"],
        ["f = (u[1] - u) / 9", "u = 0.99 * u + f - f[-1] + (f + f[-1]) / (2 * i + 1)"],
        ["face = (u + u[1]) / 2", "f = face**2 - (u[1] - u) / 9", "u -= f - f[-1] + u / 9"],
        ["f = -0.3 * u", "u = 0.99 * u - ((i + 1) * f[1] - i * f) / (i + 0.5)"],
    ],
    ids=[
        *("QUICK", "Lax-Wendroff", "staggered", "MUSCL", "porous", "level", "split", "kept"),
        *("upwind", "decay", "Lax-Friedrichs", "radial", "radial diffusion", "faces", "inward"),
    ],
)
def test_fluxes_are_no_stages(update, boundary):
    scheme = describe(
        shape=[12], fields={"u": {"boundary": boundary}, "kept": 0}, update=update, steps=1
    ).problem.scheme
    assert len(scheme.stages) == 1


def beside(values, wall):
    return padded(values, wall)[:-2], padded(values, wall)[2:]


def maccormack(u, wall):
    s = u - 0.8 * (beside(u, wall)[1] - u)
    return (u + s - 0.8 * (s - beside(s, wall)[0])) / 2


def burgers(u, wall):
    s = u - (beside(u, wall)[1] ** 2 - u**2) / 4
    return (u + s - (s**2 - beside(s, wall)[0] ** 2) / 4) / 2


def forced_heun(u, wall):
    s = u - (u - beside(u, wall)[0]) / 2 + 0.1
    return (u + s - (s - beside(s, wall)[0]) / 2 + 0.1) / 2


@pytest.mark.parametrize(
    ("update", "wall", "advance"),
    [
        (["s = u - 0.8 * (u[1] - u)", "u = (u + s - 0.8 * (s - s[-1])) / 2"], 0, maccormack),
        (["r = -0.8 * (u[1] - u)", "s = u + r", "u += (r - 0.8 * (s - s[-1])) / 2"], 0, maccormack),
        (["f = u**2", "s = u - (f[1] - f) / 4", "g = s**2", "u = (u + s - (g - g[-1]) / 4) / 2"], 0, burgers),
        (["s = u - (u - u[-1]) / 2 + 0.1", "u = (u + s - (s - s[-1]) / 2 + 0.1) / 2"], 0, forced_heun),
        (["s = 0.9 * u", "u = s - (s - s[-1]) / 2"], 1, lambda u, wall: (0.9 * u + beside(0.9 * u, wall)[0]) / 2),
        (["s = 0.9 * u", "u = s + 0.2 * laplace(s)"], 1, lambda u, wall: 0.54 * u + sum(beside(0.9 * u, wall)) / 5),
        (["s = 0.9 * u", "h = (s[1] + s[-1]) / 2", "u = h"], 1, lambda u, wall: sum(beside(0.9 * u, wall)) / 2),
    ],
)
def test_a_new_estimate_of_a_field_must_be_a_field(update, wall, advance):
    fields, u = {"u": {"init": START, "boundary": wall}, "h": {"boundary": wall}}, START
    with pytest.raises(InputError, match=r"'s' is read beyond a wall of axis 0.* Declare it"):
        describe(fields=fields, update=update, steps=1)
    for _ in range(5):
        u = advance(u, wall)
    found = evolve(fields=fields | {"s": {"boundary": wall}}, update=update, steps=5)["u"]
    np.testing.assert_allclose(found, u, rtol=1e-12)


def test_a_function_has_stages_without_names():
    def step(u):
        s = u - (u[1] ** 2 - u**2) / 4
        return (u + s - (s**2 - (s**2)[-1]) / 4) / 2

    with pytest.raises(InputError, match="a part of the update is read beyond a wall"):
        describe(fields={"u": START}, update=step, steps=1)


@pytest.mark.parametrize("wall", [0, "edge", "periodic"])
def test_an_estimate_that_obeys_the_wall_may_be_a_temporary(wall):
    found = evolve(fields={"u": {"init": START, "boundary": wall}}, update=["s = 0.9 * u", "u = s[-1]"], steps=1)
    np.testing.assert_array_equal(found["u"], beside(0.9 * START, wall)[0])


PROBES = {
    "sources": [{"at": [5], "signal": "n == 0"}],
    "receivers": {"heard": {"at": [6]}},
    "snapshots": {"end": {}},
    "steps": 2,
    "shape": [12],
}


@pytest.mark.parametrize("order", ["c u old new", "old c new u", "u new old c"])
@pytest.mark.parametrize(
    "update",
    [["u, old = 2 * u - old + c * laplace(u), u"], ["new = 2 * u - old + c * laplace(u)", "old = u", "u = new"]],
)
def test_probes_default_to_the_field_that_evolves(order, update):
    found = evolve(fields={name: 0.25 * (name == "c") for name in order.split()}, update=update, **PROBES)
    assert found["heard"].tolist() == [0, 0.25]
    assert np.asarray(found["end"])[4:7].tolist() == [0.25, 1.5, 0.25]
    assert (np.asarray(found["c"]) == 0.25).all()
    assert next(iter(found)) == "u"


@pytest.mark.parametrize(
    ("order", "update"), [("c e h", ["h += e[1] - e", "e += c * (h - h[-1])"]), ("r u", ["r = u[1]", "u += r"])]
)
def test_a_probe_must_name_its_field_where_that_is_in_doubt(order, update):
    with pytest.raises(InputError, match="say which 'field'"):
        describe(fields=dict.fromkeys(order.split(), 0), update=update, **PROBES)


@pytest.mark.parametrize("probe", ["sources", "receivers", "snapshots"])
@pytest.mark.parametrize(
    "update",
    [
        ["a = max(a, abs(u))", "u += laplace(u) / 4"],
        ["u += laplace(u) / 4", "a += u[1]"],
        ["a += abs(u)", "u += (1 - a) * laplace(u) / 4"],
        ["a = a * 0.99", "flux = a * (u[1] - u)", "u += flux - flux[-1]"],
        ["a += u", "w = u", "u = w + laplace(w) / 4"],
    ],
)
def test_a_probe_does_not_default_to_a_field_that_stays_in_its_cells(update, probe):
    fields = {name: {"boundary": 0} for name in "auw"}
    with pytest.raises(InputError, match="say which 'field'"):
        describe(shape=[12], fields=fields, update=update, steps=2, **{probe: PROBES[probe]})


def test_a_running_maximum_after_the_field_leaves_no_doubt():
    found = evolve(fields={"u": 0, "peak": 0}, update=["peak = max(peak, u)", "u += laplace(u) / 4"], **PROBES)
    assert np.asarray(found["end"])[4:7].tolist() == [0.25, 0.5, 0.25]
    assert np.asarray(found["peak"])[4:7].tolist() == [0, 1, 0]


@pytest.mark.parametrize("chunks", [None, 5])
def test_a_field_may_be_a_data_array(chunks):
    given = xarray.DataArray(START, dims="x")
    found = evolve(fields={"u": given.chunk(chunks) if chunks else given}, update="u = u[1]", steps=1)
    np.testing.assert_array_equal(found["u"], padded(START, 0)[2:])


def test_a_workflow_has_the_same_defaults(client, tmp_path):
    step = {"op": "stencil.evolve", "shape": [16], "update": DIFFUSION, "steps": 50, "reduce": {"total": "sum(u)"}}
    step |= {"fields": {"D": 0.2, "u": {"init": "i", "boundary": "periodic"}}, "sources": PROBES["sources"]}
    walled = step | {"fields": {"D": 0.2, "u": {"init": 1, "boundary": 2}}, "sources": [], "steps": 1}
    result = run_workflow({"hpcflow": 1, "steps": {"a": step, "b": walled}}, out=tmp_path, client=client)
    assert (result.value("a.total"), result.value("b.total")) == pytest.approx((121, 16.4), rel=1e-13)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"update": "u += w[n]"}, "cannot be looked up by the step"),
        ({"update": lambda u, w, n: u + w[n]}, "cannot be looked up by the step"),
        ({"update": lambda u, w, n: u + np.array(w)[n]}, "cannot be looked up by the step"),
        ({"sources": [{"at": [1], "signal": "w[n]"}]}, "whole 'signal'"),
        ({"fields": {"u": "w[i]"}}, "whole 'init'"),
        ({"update": "u = u[n - n]"}, "whole number"),
        ({"update": "u = u[n]"}, "no axis for time"),
        ({"update": "u -= u.mean()"}, r"belongs in 'reduce', as mean\(u\)"),
        ({"reduce": {"m": "u.mean()"}}, r"write mean\(u\)"),
    ],
)
def test_the_message_names_the_real_cause(change, message):
    problem = {"shape": [3], "fields": {"u": 0}, "update": "u = u[1]", "steps": 2, "params": {"w": [1, 2, 3]}}
    with pytest.raises(InputError, match=message):
        describe(**problem | change)


@pytest.mark.parametrize("formula", ["0.1 + 0.1 * u**2", "0.1 + 0.05 * sin(n)"])
def test_a_coefficient_that_each_step_computes_is_not_taken_for_0_outside(formula):
    flux = ["flux = min(D, D[1]) * (u[1] - u)", "u += flux - flux[-1]"]
    with pytest.raises(InputError, match=r"'D' is read beyond .* its formula is not 0 there"):
        evolve(fields={"u": np.ones(4), "D": 0}, update=[f"D = {formula}", *flux], steps=1)
    fields = {"u": np.ones(4), "D": {"boundary": 0.1}}
    found = evolve(fields=fields, update=[f"D = {formula}", *flux], steps=1)
    np.testing.assert_allclose(found["u"], [0.9, 1, 1, 0.9])
