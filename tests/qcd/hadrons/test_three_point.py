"""Sequential sources and three-point functions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.program import Program, footprint
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.gamma import GAMMA5
from tests.qcd import twins
from tests.qcd.hadrons import twin

DIMS, AT, SEPARATION = (4, 2, 2, 4), (3, 1, 0, 3), 2
SHAPE, LINKS = DIMS[::-1], twins.random_links(DIMS)
GAUGE, BLOCKS = twins.gauge(LINKS, (2, 1, 1, 2)), (2, 1, 1, 2)
SMEAR = {"width": 1.1, "steps": 3, "momentum": (0.4, 0, 0.2)}
CLOVER = {"csw": (0.9, 1.2), "anisotropy": (1.7, 1.1)}
KAPPAS = {"u": 0.11, "d": 0.1, "s": 0.09}
SINK, INSERTION = (1, 0, 1), (1, 1, 0)
CURRENTS = {"identity": np.eye(4), "gt": twin.T, "ig5gz": 1j * GAMMA5 @ twin.Z, "gxgt": twin.X @ twin.T}
CONSERVED = [f"conserved_{axis}" for axis in "xyzt"]


def solve(source, flavour, gauge=GAUGE, **more):
    return qcd.propagator(gauge, source, qcd.Action(KAPPAS[flavour], **CLOVER, **more), tolerance=1e-12, blocks=BLOCKS)


@cache
def forward(flavour, **more):
    return solve(qcd.source(GAUGE, AT), flavour, **more)


@cache
def dense(flavour, **more):
    return twin.all_to_all(LINKS, kappa=KAPPAS[flavour], **CLOVER, **more)


def wave(momentum):
    """exp(-i p.(x - x_source)) on the lattice."""
    places = np.indices(SHAPE)[:0:-1]
    return np.exp(-2j * np.pi * sum(n * (x - x0) / L for n, x, x0, L in zip(momentum, places, AT, DIMS, strict=False)))


def to_field(columns):
    return twin.as_quark(columns.reshape(*SHAPE, 12, 12))


def through_current(after, before, matrix, t, momentum=INSERTION):
    """The sum over x at the time t of S(., x) matrix S(x, .) exp(-i q.x), for all pairs of sites."""
    weights = (wave(momentum) * (np.indices(SHAPE)[0] == (AT[3] + t) % DIMS[3])).ravel()
    return np.einsum("yaxb,x,bc,xczd->yazd", after, weights, np.kron(matrix, np.eye(3)), before, optimize=True)


ORIGIN, SINK_TIME = np.ravel_multi_index(AT[::-1], SHAPE), (AT[3] + SEPARATION) % DIMS[3]


def from_source(propagator, sign=1):
    """Smeared at the sink."""
    phases = np.exp(-2j * np.pi * sign * np.divide((*SMEAR["momentum"], 0), DIMS))[:, None, None]
    return twins.smeared(LINKS * phases, to_field(propagator[:, :, ORIGIN]), SMEAR["width"], SMEAR["steps"])


def reversed_line(propagator):
    """g5 S^dagger g5, whose column at the source is what a meson takes as its antiquark."""
    five = np.repeat(GAMMA5.diagonal(), 3)
    return np.einsum("a,ybxa,b->xayb", five, propagator.conj(), five)


@pytest.mark.parametrize(
    ("hadron", "flavour", "projector"),
    [
        ("proton", "u", "polarised_z"),
        ("proton", "d", "unpolarised"),
        ("lambda", "d", "unpolarised"),
        ("sigma_star_plus", "u", "mixed"),
    ],
)
def test_a_baryon_matches_wicks_theorem(device, hadron, flavour, projector):
    quarks = {each: forward(each) for each in "uds"}
    job = qcd.sequential_source.job(quarks, hadron, flavour, SEPARATION, projector, SINK, SMEAR, GAUGE)
    backward = solve(run_inline(job, device), flavour)
    found = run_inline(qcd.three_point.job(quarks[flavour], backward, list(CURRENTS), INSERTION), device)
    lines = {each: from_source(dense(each))[SINK_TIME] for each in "uds"}

    def expected(matrix, t):
        changed = from_source(through_current(dense(flavour), dense(flavour), matrix, t))[SINK_TIME]
        return -(twin.baryon(hadron, projector, lines, (flavour, changed)) * wave(SINK)[0]).sum()

    wanted = [[expected(matrix, t) for t in range(4)] for matrix in CURRENTS.values()]
    assert_allclose(found, wanted, atol=1e-9 * np.abs(wanted).max())


@pytest.mark.parametrize("twisted_mass", [0, 0.3])
@pytest.mark.parametrize("flavour", "ud")
def test_the_pion_matches_wicks_theorem(flavour, twisted_mass):
    more = {"twisted_mass": twisted_mass} if twisted_mass else {}
    quarks = {each: forward(each, **more) for each in "ud"}
    source = qcd.sequential_source(quarks, "pion", flavour, SEPARATION, momentum=SINK, smear=SMEAR, gauge=GAUGE)
    backward = solve(source, flavour, twisted_mass=-twisted_mass)
    found = qcd.three_point(quarks[flavour], backward, [f"twisted_{name}" for name in CURRENTS], INSERTION)
    lines = {"u": dense("u", **more), "d": reversed_line(dense("d", **more))}

    def expected(matrix, t):
        changed = lines | {flavour: through_current(lines[flavour], lines[flavour], matrix, t)}
        density = twins.meson(from_source(changed["u"]), from_source(reversed_line(changed["d"]), -1), GAMMA5)
        return (density * wave(SINK))[SINK_TIME].sum()

    wanted = [[expected(matrix, t) for t in range(4)] for matrix in CURRENTS.values()]
    assert_allclose(found, wanted, atol=1e-9 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("hadron", "flavour", "charge", "more"),
    [
        ("proton", "u", 2, {}),
        ("proton", "d", 1, {"time_boundary": "open"}),
        ("proton", "u", 2, {"time_boundary": "periodic", "boundary_twist": (0.3, 0.1, -0.2)}),
        ("pion", "u", 1, {"twisted_mass": 0.3}),
        ("pion", "d", -1, {"boundary_twist": (0.3, 0.1, -0.2)}),
    ],
)
def test_the_conserved_current_counts_quarks_and_has_no_divergence(device, hadron, flavour, charge, more):
    quarks, projector = {each: forward(each, **more) for each in "ud"}, "unpolarised"
    source = qcd.sequential_source(quarks, hadron, flavour, SEPARATION, projector, SINK)
    backward = solve(source, flavour, **more | {"twisted_mass": -more.get("twisted_mass", 0)})
    job = qcd.three_point.job(quarks[flavour], backward, CONSERVED, [(0, 0, 0), INSERTION], GAUGE)
    at_rest, moving = run_inline(job, device).swapaxes(0, 1)

    def two_point(n):
        found = qcd.meson(*quarks.values(), momentum=n) if hadron == "pion" else qcd.baryon(quarks, momentum=n)
        return found[SEPARATION]

    # What goes around the other way in time is subtracted.
    assert_allclose((at_rest[3] - at_rest[3, -1]) / two_point(SINK), [charge, charge, 0, 0], atol=1e-8)
    divergence = moving[3] - np.roll(moving[3], 1) + 2j * np.sin(np.pi * np.divide(INSERTION, DIMS[:3])) @ moving[:3]
    contacts = [two_point(SINK), 0, -two_point(np.add(SINK, INSERTION)), 0]
    assert_allclose(divergence, np.multiply(charge, contacts), atol=1e-8 * abs(contacts[0]))


def test_a_whole_twist_of_the_backward_quark_is_a_momentum_at_the_sink_and_at_the_current():
    def measured(twist, sink, insertion):
        source = qcd.sequential_source(forward("u"), "pion", "u", SEPARATION, momentum=sink)
        backward = solve(source, "u", boundary_twist=twist)
        return qcd.three_point(forward("u"), backward, ["gx", *CONSERVED], insertion, GAUGE)

    expected = measured(None, (1, 0, 0), (-1, 0, 0))
    assert_allclose(measured((1, 0, 0), (0, 0, 0), (0, 0, 0)), expected, atol=1e-9 * abs(expected).max())


def test_nothing_depends_on_the_gauge_the_cut_or_the_place_of_the_source():
    def measured(gauge, at):
        action = qcd.Action(0.11, **CLOVER, boundary_twist=(0.3, 0, 0.1))
        quark = qcd.propagator(gauge, qcd.source(gauge, at, SMEAR), action)
        source = qcd.sequential_source(quark, "proton", "u", SEPARATION, "polarised_z", SINK, SMEAR, gauge)
        return qcd.three_point(quark, qcd.propagator(gauge, source, action), ["gx", *CONSERVED], INSERTION, gauge)

    moved = np.roll(twins.transformed(LINKS, twins.random_su3(5, SHAPE)), np.negative(AT[::-1]), (0, 1, 2, 3))
    expected = measured(GAUGE, AT)
    assert_allclose(measured(qcd.Gauge(moved), (0, 0, 0, 0)), expected, atol=1e-7 * abs(expected).max())


def test_a_backward_propagator_stays_one_in_arrays_formulas_and_files(tmp_path):
    u, d = (qcd.sequential_source(forward("u"), "proton", flavour, SEPARATION) for flavour in "ud")
    expected = qcd.three_point(forward("u"), solve(u, "u")) - qcd.three_point(forward("u"), solve(d, "u"))
    for difference, name in ((u - d, "b.h5"), (np.asanyarray(u) - np.asanyarray(d), "b.scidac")):
        qcd.save_propagator(solve(qcd.Propagator(difference), "u"), tmp_path / name)
        backward = qcd.load_propagator(tmp_path / name)
        assert_allclose(qcd.three_point(forward("u"), backward), expected, rtol=1e-7)
        with pytest.raises(InputError, match="backward propagator"):
            qcd.meson(backward)


@cache
def pion_sink():
    return qcd.sequential_source(forward("u"), "pion", "u", SEPARATION)


OTHER = qcd.Gauge(twins.random_links(DIMS, 7))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda S, B: qcd.three_point(B, S), "`forward` was solved from a sequential source"),
        (lambda S, B: qcd.three_point(S, S), "so it is a forward one"),
        (lambda S, B: qcd.three_point(S, replace(B, source=None)), "does not know its source"),
        (lambda S, B: qcd.baryon({"u": S, "d": B}), "d quark was solved from a sequential source"),
        (lambda S, B: qcd.sequential_source(B, "pion", "u", 1), "backward propagator"),
        (lambda S, B: qcd.three_point(forward("d"), B), "the same parameters"),
        (lambda S, B: qcd.three_point(replace(S, origin=(0, 0, 0, 0)), B), "from one site"),
        (lambda S, B: qcd.three_point(replace(S, source="wall"), B), "made for one from point"),
        (lambda S, B: qcd.three_point(solve(qcd.source(GAUGE, AT, SMEAR), "u"), B), "made for one with none"),
        (lambda S, B: qcd.three_point(replace(S, configuration=9.0), B), "different gauge configurations"),
        (lambda S, B: qcd.three_point(S, solve(pion_sink(), "u", qcd.stout(GAUGE, 0.1))), "differently smeared"),
        (lambda S, B: qcd.three_point(qcd.smear(GAUGE, S, 1.0, 2), B), "smeared at its sink"),
        (lambda S, B: qcd.three_point(S, B, "conserved_t"), "give the `gauge`"),
        (lambda S, B: qcd.three_point(S, B, "conserved_t", gauge=qcd.stout(GAUGE, 0.1)), "solved on others"),
        (lambda S, B: qcd.meson(S, gamma="conserved_t"), "unknown gamma"),
        (lambda S, B: solve(pion_sink(), "d"), "the same parameters"),
        (lambda S, B: solve(pion_sink(), "u", OTHER), "another gauge configuration"),
        (lambda S, B: solve(pion_sink(), "u", twisted_mass=0.1), "twisted_mass: 0"),
        (lambda S, B: qcd.sequential_source(S, "pion", "s", 1), "u or d"),
        (lambda S, B: qcd.sequential_source(S, "pion", "u", 4), "up to 3"),
        (lambda S, B: qcd.sequential_source(S, "pion", "u", 1, "mixed"), "no spin"),
        (lambda S, B: qcd.sequential_source(S, "pion", "u", 1, smear=SMEAR), "give `gauge`"),
        (lambda S, B: qcd.sequential_source(S, "pion", "u", 1, gauge=OTHER), "another gauge configuration"),
        (lambda S, B: qcd.sequential_source(qcd.smear(GAUGE, S, 1.0, 2), "pion", "u", 1), "already smeared"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(forward("u"), solve(pion_sink(), "u"))


def test_from_a_wall_the_current_must_cancel_the_sinks_momentum():
    quark = solve(qcd.source(GAUGE, AT, kind="z2", seed=1), "u")
    backward = solve(qcd.sequential_source(quark, "pion", "u", 1, momentum=(1, 0, 0)), "u")
    assert qcd.three_point(quark, backward, momentum=(-1, 0, 0)).any()
    with pytest.raises(InputError, match=r"write momentum: \[-1, 0, 0\]"):
        qcd.three_point(quark, backward)


def peak_of(job):
    """The most that any of a job's programs holds on a block, beyond its inputs."""
    peaks = []

    def watched():
        answer = None
        try:
            while True:
                request = job.send(answer)
                peaks.extend([footprint(request).peak] if isinstance(request, Program) else [])
                answer = yield request
        except StopIteration:
            return None

    run_inline(watched())
    return max(peaks)


@pytest.mark.parametrize(
    ("measure", "quarks"),
    [
        (lambda U, S, B: qcd.baryon.job(S, "sigma_star_zero", "mixed", [SINK, INSERTION]), 1),
        (lambda U, S, B: qcd.meson.job(S, None, ["g5", "gtg5"], SINK, ["g5", "gtg5"]), 1),
        (lambda U, S, B: qcd.sequential_source.job(S, "proton", "u", 5, "polarised_z", SINK, SMEAR, U), 1),
        (lambda U, S, B: qcd.three_point.job(S, B, ["gx", *CONSERVED], INSERTION, U), 2),
    ],
)
def test_a_measurement_takes_at_most_twice_its_inputs(measure, quarks):
    dims, blocks = (2, 2, 2, 32), (1, 1, 1, 2)
    S = twins.quark(twins.random_quark(dims), blocks, origin=(0, 0, 0, 0), action=qcd.Action(0.1))
    job = measure(twins.gauge(twins.random_links(dims), blocks), S, replace(S, source="sequential"))
    assert 2 * peak_of(job) <= quarks * S.values.nbytes
