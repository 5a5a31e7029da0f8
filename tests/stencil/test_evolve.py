import math

import dask.array as da
import numpy as np
import pytest

from hpcflow.errors import ConvergenceError, DeviceError, InputError
from hpcflow.program.driver.in_process import run_inline
from hpcflow.stencil import evolve, laplace, stencil
from hpcflow.stencil.frontend.problem_builder import describe
from hpcflow.stencil.schedule import tuning

RNG = np.random.default_rng(0)


def window(radius):
    return "u = " + " + ".join(f"u[{d}]" for d in range(-radius, radius + 1))


@pytest.mark.parametrize(
    ("start", "update", "boundary", "blocks", "expected"),
    [
        (range(5), window(2), 0, [5], [3, 6, 10, 10, 9]),
        ([1, 2], window(3), "periodic", [2], [11, 10]),
        ([1, 2], window(3), "periodic", [1], [11, 10]),
        (range(4), "u = u[0] - u[-1]", "periodic", [2], [-3, 1, 1, 1]),
        (range(6), window(4), 0, [3], [10, 15, 15, 15, 15, 15]),
        (np.diag([0, 1, 0, 0]), "u = u[-1, -1]", 0, [2, 2], np.diag([0, 0, 1, 0])),
    ],
)
def test_halos_that_other_tools_got_wrong(start, update, boundary, blocks, expected):
    fields = {"u": {"init": np.array(start), "boundary": boundary}}
    np.testing.assert_array_equal(evolve(fields=fields, update=update, steps=1, blocks=blocks)["u"], expected)


def test_a_function_is_the_same_as_its_statements():
    @stencil
    def flow(u, c, *, rate=0.5):
        return np.where(u > 0.5, np.minimum(c, rate), np.sqrt(abs(u))) * laplace(u)

    @stencil
    def step(u, old, c, i, n, gain):
        return {"u": u + gain * flow(u, c) + i * n / 64, "old": u}

    common = {"fields": {"u": RNG.random((9, 20)), "old": 0, "c": "j / 20"}, "steps": 4, "params": {"gain": 0.1}}
    text = "u, old = u + gain * ((min(c, 0.5) if u > 0.5 else sqrt(abs(u))) * laplace(u)) + i * n / 64, u"
    for name in ("u", "old"):
        np.testing.assert_array_equal(step.evolve(**common)[name], evolve(update=text, **common)[name])


def test_functions_and_logic_agree_with_numpy(device):
    x = RNG.uniform(0.1, 0.9, 19)
    formulas = {
        "exp(x) + log(x) + log2(x) + log10(x) + x**1.5": np.exp(x) + np.log(x) + np.log2(x) + np.log10(x) + x**1.5,
        "sin(x) + acos(x) + tanh(x) + asinh(x)": np.sin(x) + np.arccos(x) + np.tanh(x) + np.arcsinh(x),
        "atan2(x, -1) + 2**x + x**-1 + x**0.5 + x**3": np.arctan2(x, -1) + 2**x + 1 / x + x**0.5 + x**3,
        "floor(9 * x) + round(9 * x) + sign(x - 0.5)": np.floor(9 * x) + np.round(9 * x) + np.sign(x - 0.5),
        "(x > 0.3) + (x > 0.6 or not i % 2) - x // 0.25": 1.0 * (x > 0.3)
        + ((x > 0.6) | (np.arange(19) % 2 == 0))
        - x // 0.25,
    }
    fields = {f"f{k}": 0 for k in range(len(formulas))} | {"x": x}
    update = [f"f{k} = {text}" for k, text in enumerate(formulas)]
    result = run_inline(evolve.job(fields=fields, update=update, steps=1), device)
    for k, (text, expected) in enumerate(formulas.items()):
        np.testing.assert_allclose(result[f"f{k}"], expected, rtol=1e-14, err_msg=text)


def test_an_init_means_what_a_statement_would():
    text = "(i > 2) + (i > 4) - (not j) + 2**-i + max(i, j, 3) % 3 + ricker(j - 2, 0.2) + (1 if i == j else n)"
    result = evolve(shape=[7, 6], fields={"a": text, "b": 0}, update=f"b = {text}", steps=1)
    np.testing.assert_allclose(result["a"], result["b"], rtol=1e-14)


@pytest.mark.parametrize("order", [2, 4, 8, 12])
def test_laplace_is_exact_on_polynomials_of_its_order(order):
    x, y = np.ix_(np.arange(20) * 0.1, np.arange(18) * 0.05)
    fields = {"u": x ** (order + 1) + y**3 * x}
    result = evolve(fields=fields, update=f"u = laplace(u, order={order}, spacing=[0.1, 0.05])", interior=True, steps=1)
    inside = (slice(order // 2, -order // 2),) * 2
    expected = (order + 1) * order * x ** (order - 1) + 6 * y * x
    np.testing.assert_allclose(np.asarray(result["u"])[inside], expected[inside], rtol=1e-9)


def test_a_temporary_is_its_formula_in_other_cells_too():
    u = RNG.random(12)
    fields, update = {"u": {"init": u, "boundary": "periodic"}}, ["t = i * u[1]", "u = u + 1", "u = u[-1] + t[-2]"]
    for blocks in ([1], [2]):
        found = evolve(fields=fields, update=update, steps=1, blocks=blocks)["u"]
        np.testing.assert_array_equal(found, np.roll(u + 1, 1) + np.roll(np.arange(12) * np.roll(u, -1), 2))


@pytest.mark.parametrize(
    ("fields", "update", "buffers", "stages"),
    [
        ("u", ["t = laplace(u)", "u = u + t", "u *= 2"], 2, 1),
        ("uoc", ["u, o = 2 * u - o + c * laplace(u, order=8), u"], 3, 1),
        ("uo", ["t = u[1] - o", "o = u", "u = t"], 2, 1),
        ("eh", ["h = h + e[1] - e", "e = e + h - h[-1]"], 2, 2),
    ],
)
def test_statements_fuse_and_share_buffers(fields, update, buffers, stages):
    scheme = describe(shape=[9], fields=dict.fromkeys(fields, 0), update=update, steps=1).problem.scheme
    assert (len(scheme.models), len(scheme.stages)) == (buffers, stages)
    assert all(len(stage.writes) == 1 for stage in scheme.stages)


HALVING = {"shape": [6, 5], "fields": {"u": 1}, "update": "u = u / 2", "reduce": {"top": "max(u)"}}


@pytest.mark.parametrize(("every", "steps"), [(1, 10), (4, 12)])
def test_until_is_tested_every_so_many_steps(every, steps):
    result = evolve(**HALVING, until="top < 1e-3", every=every, blocks=[2, 1])
    assert (result["steps"], result["top"]) == (steps, 0.5**steps)


def test_until_that_never_holds_is_an_error_that_names_the_way_out():
    with pytest.raises(ConvergenceError, match=r"after 3 steps, with top = 0.125.*or n >= 3"):
        evolve(**HALVING, until="top < 1e-3", steps=3)
    assert evolve(**HALVING, until="mean(u) < 1e-3 or n >= 3", steps=3)["steps"] == 3


def test_until_on_a_nan_stops_at_once():
    with pytest.raises(ConvergenceError, match="'top' is NaN after 1 steps"):
        evolve(**HALVING | {"reduce": {"top": "sqrt(-max(u))"}}, until="top < 1")


def test_reductions_are_in_double_precision():
    u = RNG.random((50, 5000), np.float32) * np.float32(1e-25)
    reduce = {"norm": "sqrt(sum(u * u))", "scaled": "mean(u) / norm"}
    result = evolve(fields={"u": u}, update="u = u * 1", reduce=reduce, steps=1)
    assert result["u"].dtype == np.float32
    assert result["norm"] == pytest.approx(np.linalg.norm(u.astype(float)), rel=1e-12, abs=0)
    assert result["scaled"] == pytest.approx(u.mean(dtype=float) / result["norm"], rel=1e-12)


def test_points_between_cells_are_interpolated():
    sources = [{"at": [1.25, 2], "signal": "n + 1"}, {"at": [[1, 2], [3, 3]], "signal": [[1, 2], [3, 4], [9, 9]]}]
    receivers = {"one": {"at": [1.5, 2]}, "line": {"at": {"from": [3, 2], "to": [3, 3], "count": 3}}}
    result = evolve(
        shape=[4, 4], fields={"u": 0}, update="u = u * 1", sources=sources, receivers=receivers, steps=2, blocks=[2, 2]
    )
    assert np.asarray(result["u"])[1:3, 2].tolist() == [0.75 * 3 + 4, 0.25 * 3]
    assert result["one"].tolist() == [1, 3.5]
    assert result["line"].tolist() == [[0, 1, 2], [0, 3, 6]]


def test_snapshots_are_series_and_slices(device):
    u = RNG.random((6, 5, 7))
    snapshots = {"film": {"every": 2}, "slices": {"every": 3, "at": [4, None, None]}, "end": {"at": [None, 1, 6]}}
    job = evolve.job(fields={"u": u}, update="u = 2 * u", snapshots=snapshots, steps=7, blocks=[2, 1, 2])
    result = run_inline(job, device)
    np.testing.assert_array_equal(result["film"], [4 * u, 16 * u, 64 * u])
    np.testing.assert_array_equal(result["slices"], [8 * u[4], 64 * u[4]])
    np.testing.assert_array_equal(result["end"], 128 * u[:, 1, 6])


@pytest.mark.parametrize("blocks", [[1, 1], [2, 2]])
def test_a_field_that_overflows_names_its_first_bad_step(blocks, device):
    fields = {"a": 1, "u": "(i == 7) * (j == 3) + 1e-9"}
    job = evolve.job(
        shape=[9, 21], dtype="float32", fields=fields, update=["a = a[1, 0]", "u = 16 * u"], steps=99, blocks=blocks
    )
    with pytest.raises(ConvergenceError, match=r"'u' turned NaN or infinite in time step 32 \(n = 31\)"):
        run_inline(job, device)


def test_a_nan_is_caught_even_if_the_next_step_hides_it():
    with pytest.raises(ConvergenceError, match="n = 5"):
        evolve(shape=[40], fields={"u": 0}, update="u = sqrt(abs(n - 5) + abs(i - 17) - 0.5)", steps=20)


def test_a_function_may_square_and_round():
    u = 3 * RNG.random(9)
    found = evolve(fields={"u": u}, update=lambda u: np.square(u) - round(u), steps=1)
    np.testing.assert_array_equal(found["u"], u * u - u.round())


def test_a_decaying_field_skips_the_denormals():
    problem = {"shape": [40], "dtype": "float32", "fields": {"u": 1}, "update": "u = u / 2"}
    assert [np.asarray(evolve(**problem, steps=steps)["u"]).max() for steps in (126, 127)] == [2.0**-126, 0]


def test_arrays_are_never_written_and_may_be_lazy_or_earlier_results(client):
    u = RNG.random((12, 10))
    once = evolve(fields={"u": da.from_array(u, (5, 4))}, update="u = u[1, 0]", steps=1)
    twice = evolve(fields={"u": once["u"]}, update="u = u[1, 0]", steps=1, blocks=[2, 1])
    np.testing.assert_array_equal(once["u"], np.pad(u[1:], [(0, 1), (0, 0)]))
    np.testing.assert_array_equal(twice["u"], np.pad(u[2:], [(0, 2), (0, 0)]))


def test_a_run_that_lasts_tries_tilings_once_and_keeps_its_bits(monkeypatch, tmp_path):
    problem = {"fields": {"u": RNG.random((9, 10, 11))}, "update": "u = u + 0.1 * laplace(u)", "steps": 4000}
    untuned, chosen, remember = run_inline(evolve.job(**problem))["u"], [], tuning.remember
    monkeypatch.setenv("HPCFLOW_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "SECONDS_BEFORE_TUNING", 0)
    monkeypatch.setattr(tuning, "_MAX_DEPTH", 16)
    monkeypatch.setattr(tuning, "remember", lambda *args: chosen.append(remember(*args)))
    for _ in range(2):
        np.testing.assert_array_equal(run_inline(evolve.job(**problem))["u"], untuned)
        assert len(chosen) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"update": "u = u[1]"}, r"update\[0\]: expected 2 offsets"),
        ({"update": "u = u[0.5, 0]"}, "whole number"),
        ({"update": "u = u[i, j]"}, "whole number"),
        ({"update": "u = u[40, 0]"}, "offset of 40 on axis 0"),
        ({"update": "u = uu"}, "unknown name 'uu'; did you mean 'u'"),
        ({"update": "u = k"}, "unknown name 'k'"),
        ({"update": "uu = u"}, "'uu' is no field, and nothing reads it; did you mean 'u'"),
        ({"update": ["t = u", "t = 1", "u = t"]}, "assigned again"),
        ({"update": "u[1, 0] = u"}, "without an offset"),
        ({"update": "i = u"}, "an index"),
        ({"update": "u = u - mean(u)"}, "belongs in 'reduce'"),
        ({"update": "u = max(u)"}, "belongs in 'reduce'"),
        ({"update": "u = __import__('os')"}, "expected a name"),
        ({"update": "u = 1j * u"}, "real number"),
        ({"update": "u = laplace(u, order=3)"}, "even number"),
        ({"update": "u = laplace(u, spacing=[1])"}, "a list of 2"),
        ({"update": []}, "one or more statements"),
        ({"update": lambda u: max(u, 0)}, "neither true nor false"),
        ({"update": lambda u: np.roll(u, 1)}, "one cell at a time"),
        ({"update": lambda u: u - u.mean()}, "no 'mean' in it; .* belongs in 'reduce'"),
        ({"update": lambda u: u / sum(u)}, "belongs in 'reduce'"),
        ({"update": lambda u: float(u)}, "NumPy's functions"),
        ({"reduce": {"total": "sum(u)"}, "until": "foo"}, "expected one of total, n$"),
        ({"reduce": "sum(u)"}, "reduce: expected a mapping"),
        ({"sources": {"at": [0, 0], "signal": 1}}, "sources: expected a list"),
        ({"update": lambda v: v}, "takes 'v'"),
        ({"update": lambda u: None}, "must return"),
        ({"update": "u = u * n", "params": {"n": 3}}, "named like an index"),
        ({"fields": {"u": np.zeros((4, 6))}}, r"shape \[4, 6\], but the fields have \[4, 5\]"),
        ({"fields": {"u": np.zeros((4, 5), complex)}}, "array of complex128"),
        ({"fields": {"u": "x"}}, "fields.u.init: unknown name 'x'"),
        ({"fields": {"u": {"boundry": 0}}}, "did you mean 'boundary'"),
        ({"fields": {"u": {"boundary": ["edge"]}}}, "a list of 2"),
        ({"fields": {"u": 0, "n": 0}}, "already the name of an index"),
        ({"shape": [2] * 5}, "1 to 4"),
        ({"dtype": "int32"}, "'float32' or 'float64'"),
        ({"step": 3}, "did you mean 'steps'"),
        ({"blocks": 2}, "a list with a count"),
        ({"interior": "false"}, "true or false"),
        ({"update": lambda u: (u, u)}, "a dict of new values"),
        ({"fields": {"u": np.ma.masked_less(np.zeros((4, 5)), 1)}}, "masked"),
        ({"steps": None}, "how many steps"),
        ({"steps": 2.5}, "whole number"),
        ({"blocks": [2]}, "each of the 2 axes"),
        ({"reduce": {"r": "u"}}, "differs by cell"),
        ({"reduce": {"u": "sum(u)"}}, "already the name"),
        ({"until": "small < 1"}, "until: unknown name 'small'"),
        ({"update": "u = u[4, 0]", "interior": True}, "none is interior"),
        ({"interior": True, "sources": [{"at": [3, 0], "signal": 1}]}, "outside the updated cells"),
        ({"interior": True, "receivers": {"r": {"at": [2.5, 0]}}}, "outside the updated cells"),
        ({"sources": [{"at": [1, 1], "signal": [1.0]}]}, "each of the 2 steps"),
        ({"sources": [{"at": [1, 1], "signal": "1 / (n - 1)"}]}, "not finite at n = 1"),
        ({"sources": [{"at": [1], "signal": 1}]}, "a position of 2 numbers"),
        ({"receivers": {"r": {"field": "v", "at": [1, 1]}}}, "unknown field 'v'"),
        ({"snapshots": {"s": {"at": [4, None]}}}, "outside the shape"),
        ({"snapshots": {"s": {"every": 3}}}, "at least that"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        evolve(**{"shape": [4, 5], "fields": {"u": 0}, "update": "u = u[1, 0]", "steps": 2} | change)


def test_every_mistake_is_named_at_once():
    with pytest.raises(InputError) as caught:
        evolve(shape=[4], fields={"u": {"boundary": "wall"}}, update=["t = v", "u = t[0, 0]", "u = t"], steps=1)
    assert [each.at for each in caught.value.mistakes] == [("fields", "u", "boundary"), ("update", 0), ("update", 1)]


def test_what_cannot_fit_is_refused_before_it_is_allocated():
    with pytest.raises(DeviceError, match=f"need {2 * 8 * math.prod([100_000] * 3) / 1e9:,.1f} GB"):
        evolve(shape=[100_000] * 3, fields={"u": 0}, update="u = u[1, 0, 0]", steps=1)
