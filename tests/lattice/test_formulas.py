"""Formulas against NumPy, on lattices with odd extents that are cut in several ways."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm

from hpcflow import lattice, qcd
from hpcflow.errors import InputError
from hpcflow.lattice import adj, coordinate, shift, trace, where
from hpcflow.qcd import gamma
from tests.lattice.twin import CELLS, DIMS, Pair, adjoint, computed, matmul, noise
from tests.qcd import twins

CUTS = [(1, 1, 1, 1), (1, 1, 1, 2), (3, 1, 2, 1), (2, 2, 2, 3)]
LINKS = twins.random_links(DIMS)
T, Z, Y, X = np.indices(DIMS[::-1])


@st.composite
def matrix_formulas(draw):
    """A few colour matrices, each a function of earlier ones, so that parts are shared, shifted and stored."""
    blocks = draw(st.sampled_from(CUTS))
    dims = draw(st.sampled_from([DIMS, (16, 2, 2, 3), (12, 3, 2, 4), (6, 4, 4, 3), (8, 12, 2, 3)]))
    pairs = [noise((3, 3), seed, blocks, dims) for seed in range(2)]
    for _ in range(draw(st.integers(1, 12))):
        a, b = (draw(st.sampled_from(pairs[-4:])) for _ in range(2))
        mu, n = draw(st.integers(0, 3)), draw(st.integers(-5, 5))
        moved = Pair(shift(b.field, mu, n), twins.ahead(b.array, mu, n))
        match draw(st.sampled_from(["sum", "product", "stored"])):
            case "sum":
                pairs.append(Pair(a.field - 0.5 * moved.field, a.array - 0.5 * moved.array))
            case "product":
                pairs.append(Pair(a.field @ moved.field / 4, matmul(a.array, moved.array) / 4))
            case "stored":
                pairs.append(Pair(lattice.stored(moved.field), moved.array))
    return pairs[-3:]


@settings(max_examples=100)
@given(matrix_formulas())
def test_any_formula_of_shifted_matrices_matches_numpy(pairs):
    for pair, found in zip(pairs, computed([pair.field for pair in pairs]), strict=True):
        pair.check(found)


def test_every_product_of_types_matches_numpy_or_is_refused(device):
    fields = [noise(cell, seed, (1, 1, 2, 1), (2, 1, 3, 1)) for seed, cell in enumerate(CELLS)]
    fields += [Pair(adj(pair.field), adjoint(pair.array)) for pair in fields[1:]]
    products, refused = [], 0
    for a, b in itertools.product(fields, repeat=2):
        inner = [(a.array.shape[k : k + 2], b.array.shape[k : k + 2]) for k in (4, 6)]
        if all((1, 1) in pair or pair[0][1] == pair[1][0] for pair in inner):
            products.append(Pair(a.field @ b.field, matmul(a.array, b.array)))
        else:
            with pytest.raises(InputError, match="cannot multiply"):
                a.field @ b.field
            refused += 1
    assert refused > 20
    for pair, found in zip(products, computed([pair.field for pair in products], device), strict=True):
        pair.check(found)


def test_functions_of_matrices_match_scipy(device):
    m = twins.noise((*DIMS[::-1], 3, 3), 1) * np.geomspace(1e-9, 6, DIMS[3])[:, None, None, None, None, None]
    M, skew = lattice.as_expression(m), (m - twins.dagger(m)) / 2
    algebra = skew - np.trace(skew, 0, -1, -2)[..., None, None] * np.eye(3) / 3
    left, _, right = np.linalg.svd(m)
    expected = {
        "exp": (lattice.exp(M), expm(m)),
        "group": (lattice.exp(lattice.traceless_antihermitian(M)), expm(algebra)),
        "det": (lattice.det(M), np.linalg.det(m)),
        "inverse": (lattice.inverse(M), np.linalg.inv(m)),
        "u3": (lattice.project_u3(M), left @ right),
        "su3": (lattice.project_su3(M), twins.project(m)),
    }
    for name, found in computed({name: pair[0] for name, pair in expected.items()}, device).items():
        wanted = expected[name][1].reshape(*DIMS[::-1], -1)
        error = abs(np.reshape(found, wanted.shape) - wanted).max(-1) / abs(wanted).max(-1)
        assert error.max() < 2e-13, name


@pytest.mark.parametrize("singular_values", [(1, 1, 1), (1, 1, 1e-4), (1, 1e-3, 1e-3), (1e20, 1e20, 2e20)])
def test_the_projection_is_unitary_whatever_the_singular_values(singular_values):
    left, _, right = np.linalg.svd(twins.noise((*DIMS[::-1], 3, 3), 1))
    found = np.asarray(lattice.project_su3(left * singular_values @ right))
    assert_allclose(found, twins.project(left @ right), atol=1e-11)
    assert abs(found @ twins.dagger(found) - np.eye(3)).max() < 5e-15


def test_traces_elements_and_epsilon_contractions_match_einsum(device):
    a, b, c = (twins.noise((1, 2, 1, 3, 4, 4, 3, 3), seed) for seed in range(3))
    A, B, C = map(lattice.as_expression, (a, b, c))
    eps = np.fromfunction(lambda i, j, k: (i - j) * (j - k) * (k - i) / 2, (3, 3, 3))
    u, v, w = (x[..., 0, 0, :, 0] for x in (a, b, c))
    expected = [
        (lattice.trace_spin(A), np.einsum("...iiab->...ab", a)),
        (lattice.trace_colour(A @ B + C), np.einsum("...ijab,...jkba->...ik", a, b) + np.einsum("...aa", c)),
        (trace(gamma.x @ lattice.transpose(A)), np.einsum("ij,...ijaa->...", gamma.GAMMA[0], a)),
        (lattice.inner(A, B), np.einsum("...ijab,...ijab", a.conj(), b)),
        (adj(A).spin(1, 2).colour(0, 2), a[..., 2, 1, 2, 0].conj()),
        (lattice.from_spins([A.spin(k, 1) for k in range(4)]), a[..., :, 1, :, :]),
        (lattice.from_colours([[A.colour(j, i) for j in range(3)] for i in range(3)]), a.swapaxes(-1, -2)),
        (lattice.epsilon(u, v) @ w, np.linalg.det(np.stack([u, v, w], -1))),
        ((1 + gamma.t) / 2 - A, (np.eye(4) + gamma.GAMMA[3])[..., None, None] * np.eye(3) / 2 - a),
    ]
    for spins, letters in {(1, 3): "si sj", (1, 4): "si js", (2, 3): "is sj", (2, 4): "is js", (1, 2): "ss ij"}.items():
        first, second = letters.split()
        wanted = np.einsum(f"abc,def,...{first}ad,...{second}be->...ijfc", eps, eps, a, b, optimize=True)
        expected.append((lattice.diquark(A, B, spins), wanted))
    for found, (_, wanted) in zip(computed([field for field, _ in expected], device), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-12)


def test_the_gamma_matrices_have_their_algebra():
    for (mu, a), (nu, b) in itertools.product(enumerate(gamma.directions), repeat=2):
        assert_array_equal(a @ b + b @ a, 2 * (mu == nu) * np.eye(4))
    C = gamma.charge_conjugation
    assert all(np.array_equal(C @ each @ adj(C), -np.asarray(each).T) for each in gamma.directions)
    assert_array_equal(gamma.x @ gamma.y @ gamma.z @ gamma.t, gamma.five)


@pytest.mark.parametrize("blocks", CUTS[::3])
def test_coordinates_masks_and_real_functions(device, blocks):
    f = twins.noise(DIMS[::-1], 2)
    F = lattice.as_expression(twins.cut(f, blocks))
    x, t = coordinate(F, 0), coordinate(F, "t")
    expected = [
        (shift(x + 10 * t, 3, -1), np.roll(X + 10 * T, 1, 0)),
        ((x & 1) + (t | 2), (X & 1) + (T | 2)),
        (lattice.parity(F), (X + Y + Z + T) % 2),
        (where((x > 0) & ~(t == 2), F / x, -1), np.where((X > 0) & (T != 2), f / np.maximum(X, 1), -1)),
        (np.sqrt(abs(F)) + F.imag**2 + 1 / F, np.sqrt(abs(f)) + f.imag**2 + 1 / f),
        (
            lattice.plane_wave(F, [1, 0, 0.5, -1], [2, 0, 1, 0]),
            np.exp(2j * np.pi * ((X - 2) / 3 + (Z - 1) / 10 - T / 4)),
        ),
    ]
    for found, (_, wanted) in zip(computed([field for field, _ in expected], device), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-13)
        assert np.iscomplexobj(found) == np.iscomplexobj(wanted)


@pytest.mark.parametrize("blocks", CUTS[::3])
def test_reductions_and_numpy_on_their_results(device, blocks):
    m = twins.noise((*DIMS[::-1], 3, 3), 3)
    M, traces = lattice.as_expression(twins.cut(m, blocks)), np.trace(m, 0, -1, -2)
    sizes, momenta = lattice.norm2(M).by_time(), [[0, 0, 0], [1, -1, 2]]
    wanted = (abs(m) ** 2).sum((1, 2, 3, 4, 5))
    expected = [
        (M.mean(), m.mean((0, 1, 2, 3))),
        ([trace(M).real.max() - 9, trace(M).imag.min()], [traces.real.max() - 9, traces.imag.min()]),
        (trace(M).by_time(momenta, (1, 0, 2, 3)), [twins.projected(traces, (1, 0, 2, 3), n) for n in momenta]),
        (np.log(sizes[:-1] / np.roll(sizes, -1)[:-1]).sum(), np.log(wanted[0] / wanted[-1])),
        (np.linalg.eigh(M.sum() + M.sum().T.conj())[0], np.linalg.eigvalsh((m + twins.dagger(m)).sum((0, 1, 2, 3)))),
        ((M - M.mean()) / np.sqrt(sizes.sum()), (m - m.mean((0, 1, 2, 3))) / np.sqrt(wanted.sum())),
    ]
    for found, (_, wanted) in zip(computed([lazy for lazy, _ in expected], device), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("dims", "blocks"), [((16, 4, 2, 2), (1, 1, 1, 1)), ((2, 4, 6, 2), (2, 1, 3, 2)), ((10, 6, 2, 2), (2, 2, 1, 1))]
)
def test_an_update_on_one_parity_leaves_the_other_and_its_operands(device, dims, blocks):
    f, odd = twins.noise(dims[::-1], 4), np.indices(dims[::-1]).sum(0) % 2 == 1
    F = lattice.as_expression(twins.cut(f, blocks))
    first = lattice.on_parity(1, shift(F, 1) + 1, F)
    second = lattice.on_parity(0, shift(first, 2) * first, first)
    third = lattice.on_parity(0, shift(second, 1, 2) + shift(second, 0), second)
    a = np.where(odd, twins.ahead(f, 1) + 1, f)
    b = np.where(odd, a, twins.ahead(a, 2) * a)
    c = np.where(odd, b, twins.ahead(b, 1, 2) + twins.ahead(b, 0))
    assert_allclose(computed(third, device), c, atol=1e-13)
    assert_allclose(computed(third - first, device), c - a, atol=1e-13)


def test_time_and_sign_count_from_a_quarks_source():
    values, origin = twins.random_quark(DIMS), (1, 0, 2, 3)
    S, U = twins.quark(values, origin=origin), qcd.Gauge(LINKS)
    traces, before = np.einsum("...iiaa", values), np.where(np.arange(4) > 0, -1, 1)
    assert_allclose(trace(S).by_time([1, 0, 0]).compute(), before * twins.projected(traces, origin, [1, 0, 0]))
    assert_allclose(trace(adj(S) @ S).by_time().compute(), qcd.meson(S).real)
    sign = np.where(T == 3, -1, 1)[..., None, None, None, None]
    forwards = sign * LINKS[..., 3, None, None, :, :] @ twins.ahead(values, 3)
    assert_allclose(moved := lattice.covariant_shift(U, S, 3), forwards, atol=1e-13)
    assert_allclose(lattice.covariant_shift(U, moved, "t", -1), values, atol=1e-12)
    assert (qcd.Propagator(moved).origin, qcd.Propagator(moved).time_boundary) == (origin, "antiperiodic")


def test_a_numpy_constant_on_the_left_keeps_a_quarks_source():
    values, origin, m = twins.random_quark(DIMS), (1, 0, 2, 3), np.arange(16.0).reshape(4, 4)
    S, before = twins.quark(values, origin=origin), np.where(np.arange(4) > 0, -1, 1)
    for field, matrix in (np.sqrt(4) * S, 2 * np.eye(4)), (m @ S, m), (m @ (1 * S).compute(), m):
        wanted = twins.projected(np.einsum("ij,...jiaa", matrix, values), origin, [0, 0, 0])
        assert_allclose(trace(field).by_time().compute(), before * wanted)
    assert_array_equal(np.abs(S), abs(values))
    assert_array_equal(np.subtract(S, S), 0)


def test_numpys_functions_gather_a_computed_field():
    S, source = twins.quark(twins.random_quark(DIMS)), qcd.source(qcd.Gauge(LINKS))
    for field in S, source, (2 * S).compute():
        array = np.asarray(field)
        for function in np.sum, np.max, np.amin, np.imag, np.isreal, np.linalg.norm, np.shape:
            assert_array_equal(function(field), function(array))
        assert_array_equal(np.mean(field, axis=(1, 2, 3)), array.mean((1, 2, 3)))
        assert_array_equal(np.real(field)[0], array.real[0])
    assert isinstance(np.where(coordinate(DIMS, 0).compute(), S, 2 * S), lattice.Expression)


def test_a_computed_field_is_compared_site_by_site():
    x = coordinate(DIMS, 0).compute()
    assert_array_equal(where(x == 1, 5, x) + (x != 2), np.where(X == 1, 5, X) + (X != 2))


def test_extreme_constants_give_what_numpy_gives():
    f = twins.noise(DIMS[::-1], 1)
    F, x = lattice.as_expression(1e6 * f), coordinate(DIMS, 0)
    assert_allclose((F / 1e6) ** 64, f**64, rtol=1e-12)
    assert_array_equal(F**0, np.ones(f.shape))
    assert where(x > 0, x, np.float64("inf")).min().compute() == 1


def test_a_source_stands_in_a_formula():
    source = qcd.source(qcd.Gauge(LINKS), (1, 0, 2, 3), kind="wall")
    assert_allclose(
        lattice.norm2(source + 0 * twins.quark(twins.random_quark(DIMS), (1, 1, 1, 2), origin=source.origin)).by_time(),
        [360, 0, 0, 0],
    )


@pytest.mark.parametrize(
    ("distribution", "moments"),
    [
        ("uniform", [1 / 2, 1 / 3, 1 / 3]),
        ("normal", [0, 1, 1]),
        ("complex normal", [0, 0, 1]),
        ("z2", [0, 1, 1]),
        ("z4", [0, 0, 1]),
    ],
)
def test_random_fields_have_their_moments(distribution, moments):
    x = np.asarray(lattice.random((8, 8, 8, 8), distribution, 1, (3,)))
    assert_allclose([x.mean(), (x**2).mean(), (abs(x) ** 2).mean()], moments, atol=0.04)
    x = x - moments[0]
    assert abs((x[..., 0] * x[..., 1].conj()).mean()) < 0.06 and abs((x * np.roll(x, 1, 0).conj()).mean()) < 0.04


def test_random_matrices_follow_the_haar_measure_and_not_the_blocks(device):
    cut = lattice.as_expression(twins.cut(np.ones((4, 8, 8, 8)), (1, 2, 1, 3)))
    g, other = (lattice.random(cut, "su3", 5, draw=draw) for draw in (0, 1))
    found, traces = computed(g, device), np.asarray(computed(trace(g), device))
    assert_array_equal(computed(cut * g, device), found)
    assert_allclose([traces.mean(), (abs(traces) ** 2).mean(), (traces**3).mean()], [0, 1, 1], atol=0.15)
    assert abs(computed(trace(adj(g) @ other).mean(), device)) < 0.1


def test_a_gauge_field_from_formulas_is_checked():
    U = qcd.Gauge(LINKS)
    g = lattice.random(U, "su3", 1)
    turned = qcd.Gauge([g @ U[mu] @ adj(shift(g, mu)) for mu in range(4)])
    assert_allclose(turned, twins.transformed(LINKS, np.asarray(g)), atol=1e-13)
    assert qcd.Gauge([U[0], U[1], U[2], where(coordinate(U, 3) < 3, U[3])]).open_time and not turned.open_time
    for links in ([U[0], U[1], U[2] + U[1], U[3]], [U[0], U[1], U[2], where(coordinate(U, 0) < 2, U[3])]):
        with pytest.raises(InputError, match="a link of this formula"):
            qcd.Gauge(links)


def test_a_very_deep_formula_is_planned_without_recursion():
    total = F = noise((), 1).field
    for k in range(1500):
        total = F + shift(total, k % 4) / 2 if k % 500 == 0 else F + total / 2
    assert abs(computed(total.sum() - 2 * F.sum())) < 1e-11


U, S = qcd.Gauge(LINKS), twins.quark(twins.random_quark(DIMS), origin=(0, 0, 0, 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: U[0] * U[1], "write @"),
        (lambda: U[0] + noise((3,), 1).field, "cannot add a colour matrix and a colour vector"),
        (lambda: trace(noise((4, 3), 1).field), "a trace needs a matrix"),
        (lambda: U[4], "a direction is"),
        (lambda: shift(U[0], 0, 0.5), "whole number"),
        (lambda: shift(U, 0), r"as in U\[mu\]"),
        (lambda: U[0] @ noise((3, 3), 1, dims=(2, 2, 2, 2)).field, "mixes"),
        (lambda: lattice.exp(S), "exp takes a number or a colour matrix"),
        (lambda: np.sqrt(trace(U[0])), "takes a real number"),
        (lambda: bool(trace(U[0]).real.sum() > 0), "neither true nor false"),
        (lambda: bool(lattice.parity(U).compute()), "neither true nor false"),
        (lambda: np.add(U[0], 1, where=False), "takes no mask"),
        (lambda: np.fill_diagonal(U[0].sum(), 0), "writes into an array"),
        (lambda: lattice.random(U, "z2", 1, 3), "cell is the shape"),
        (lambda: U[0].colour(0), "takes 2 from 0 to 2"),
        (lambda: gamma.five.sum(), "no lattice"),
        (lambda: trace(S + S @ S).by_time(), "sign of this field"),
        (lambda: trace(S @ twins.quark(twins.random_quark(DIMS), origin=(1, 0, 0, 1))).by_time(), "give origin"),
        (lambda: qcd.Propagator(S, configuration=1.0) @ qcd.Propagator(S, configuration=2.0), "different gauge"),
        (lambda: lattice.on_parity(0, U[0], U[1]), "even extents"),
        (lambda: lattice.random(U, "gauss", 1), "a distribution is one of"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_a_quarks_array_keeps_its_source():
    values, origin = twins.random_quark(DIMS), (1, 0, 2, 3)
    array, before = np.asanyarray(twins.quark(values, origin=origin)), np.where(np.arange(4) > 0, -1, 1)
    wanted = before * twins.projected(np.einsum("...iiaa", values), origin, [0, 0, 0])
    for field in array, array @ lattice.identity, lattice.identity @ array:
        assert_allclose(trace(field).by_time().compute(), wanted)
    with pytest.raises(InputError, match="give origin"):
        trace(array[::-1]).by_time()


def test_a_source_is_shifted_in_time_only_with_a_boundary():
    source = qcd.source(U := qcd.Gauge(LINKS))
    with pytest.raises(InputError, match="knows no time boundary"):
        lattice.covariant_shift(U, gamma.t @ source, "t")
    moved = lattice.covariant_shift(U, qcd.Propagator(source, time_boundary="antiperiodic"), "t")
    assert_allclose(np.asarray(moved)[-1, 0, 0, 0, 0, 0], -LINKS[-1, 0, 0, 0, 3])


def test_numpys_functions_stay_lazy_or_name_the_formulas_own():
    U, x, traces = qcd.Gauge(LINKS), coordinate(DIMS, 0), np.einsum("...aa", LINKS[..., 0, :, :])
    lazy = [np.where(x > 0, np.angle(trace(U[0])), x.max()), np.mean(trace(U[0]))]
    assert isinstance(lazy[0], lattice.Expression)
    chosen, mean = lattice.compute(lazy)
    assert_allclose(chosen, np.where(X > 0, np.angle(traces), X.max()))
    assert mean == pytest.approx(traces.mean()) and np.trace(gamma.t @ gamma.t) == 4
    for function, advice in (np.trace, "lattice.trace"), (lambda f: np.roll(f, 1), "shift"), (np.sum, "f.sum"):
        with pytest.raises(InputError, match=advice):
            function(U[0])


def test_a_product_of_reals_may_be_infinite():
    x = coordinate(DIMS, 0)
    with np.errstate(divide="ignore"):
        wanted = np.exp(-(1 / X) * (X + 1) * (X + 2))
    for exponent in -(1 / x) * (x + 1) * (x + 2), -(x + 2) * ((x + 1) * (1 / x)):
        assert_allclose(lattice.exp(exponent), wanted)
        assert_allclose(lattice.exp(exponent + 1j * x), wanted * np.exp(1j * X))


def test_a_determinant_of_a_quark_takes_its_sign():
    values, origin = twins.random_quark(DIMS), (1, 0, 2, 3)
    S, before = twins.quark(values, origin=origin), np.where(np.arange(4) > 0, -1, 1)
    wanted = before * twins.projected(np.linalg.det(values[..., 0, 0, :, :]), origin, [0, 0, 0])
    assert_allclose(lattice.det(S.spin(0, 0)).by_time().compute(), wanted)
    with pytest.raises(InputError, match="neither even nor odd"):
        lattice.exp(trace(S)).by_time()
    with pytest.raises(InputError, match=r"qcd.Propagator\(formula\)"):
        qcd.meson(2 * S)


def test_a_covariant_shift_has_the_links_of_the_dirac_operator():
    U, values = qcd.Gauge(LINKS), twins.random_quark(DIMS)
    S = twins.quark(values, action=qcd.Action(0.1, boundary_twist=(0.3, 0, 0)), configuration=U.configuration)
    plain = LINKS[..., 0, None, None, :, :] @ twins.ahead(values, 0)
    assert_allclose(lattice.covariant_shift(U, S, 0), np.exp(0.6j * np.pi / DIMS[0]) * plain, atol=1e-13)
    assert_allclose(lattice.covariant_shift(list(U), S, 0), plain, atol=1e-13)
    with pytest.raises(InputError, match="another gauge configuration"):
        lattice.covariant_shift(qcd.Gauge(LINKS[::-1]), S, 0)


def test_a_covariant_shift_twists_a_sum_of_quarks_with_different_masses():
    U, values = qcd.Gauge(LINKS), twins.random_quark(DIMS)
    actions = [qcd.Action(mass, boundary_twist=(0.3, y, 0)) for mass, y in ((0.1, 0), (0.4, 0.5))]
    both = sum(twins.quark(values, action=action) for action in actions)
    wanted = 2 * np.exp(0.6j * np.pi / DIMS[0]) * LINKS[..., 0, None, None, :, :] @ twins.ahead(values, 0)
    assert_allclose(lattice.covariant_shift(U, both.compute(), 0), wanted, atol=1e-13)
    with pytest.raises(InputError, match="different boundary twists along y"):
        lattice.covariant_shift(U, both, 1)
    a, b = (twins.quark(values, action=qcd.Action(mass, boundary_twist=(0.3, 0, 0))) for mass in (0.1, 0.4))
    for total in qcd.Propagator(a + b), np.add(a, b):
        assert_allclose(lattice.covariant_shift(U, total, 0), wanted, atol=1e-13)


def test_a_numpy_constant_plus_a_quark_is_refused_as_it_could_mean_two_things():
    array = twins.noise((2, 2, 2, 2, 4, 4, 3, 3), 0)
    quark = qcd.Propagator(array, (0, 0, 0, 0), "periodic")
    with pytest.raises(InputError, match="every element"):
        np.float64(2) + quark
    diagonal = np.eye(4)[:, :, None, None] * np.eye(3)
    assert_allclose(np.float64(2) - lattice.as_expression(quark), 2 * diagonal - array)
    assert_allclose(np.float64(2) * quark, 2 * array)
