import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from hpcflow import qcd
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import get_device
from hpcflow.kernel.llvm import cpu
from hpcflow.program import Checkpoint, Restore, Survey, run
from hpcflow.program.driver.in_process import run_inline
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering import gang_member
from hpcflow.program.observer import Observer
from hpcflow.qcd.action import Action
from hpcflow.qcd.argument_rules import POLICIES
from hpcflow.qcd.fermions import operator
from hpcflow.qcd.fermions.dslash import tuning
from hpcflow.qcd.fermions.dslash.simd_layout import SimdLayout
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.fields import Gauge, Propagator, Source
from hpcflow.qcd.gamma import GAMMA
from hpcflow.qcd.solvers import batch, solve
from hpcflow.qcd.solvers.batch import solve_bytes
from hpcflow.qcd.solvers.bicgstab import BICGSTAB
from hpcflow.qcd.solvers.progress import Progress, layout_signature
from hpcflow.qcd.solvers.solve import least_solve_bytes, propagator
from tests.qcd.fermions import twin
from tests.qcd.fermions.test_operator import EVERYTHING, WILSON

SHAPE = (4, 2, 2, 4)
CLOVER = WILSON | {"csw": 1.0}
LINKS = twin.random_su3(np.random.default_rng(0), (*SHAPE, 4), spread=0.3)


def point(shape, time=1):
    values = np.zeros((1, *shape[1:], 4, 4, 3, 3), complex)
    values[0, 0, 0, 0] = np.einsum("ab,ij->abij", np.eye(4), np.eye(3))
    return Source(Field.from_numpy(values, Distribution.even(values.shape[:4])), (time,), shape[::-1], (0, 0, 0, time))


def solving(source=None, action=WILSON, links=LINKS, **options):
    return propagator.job(Gauge(links), source or point(links.shape[:4]), Action(**action), **options)


def check(found, source, action=WILSON, links=LINKS, tolerance=1e-10):
    worst = twin.residuals(links, np.asarray(found), np.asarray(source), **action).max()
    assert worst <= tolerance
    assert found.residual == pytest.approx(worst, rel=1e-3, abs=1e-15)


@pytest.mark.parametrize(("solver", "action"), [("cg", EVERYTHING), ("bicgstab", WILSON)], ids=["cg", "bicgstab"])
def test_true_residual(device, solver, action):
    check(run_inline(solving(action=action, solver=solver), device), point(SHAPE), action)


@pytest.fixture
def precisions(monkeypatch):
    """Lets even a tiny lattice start in 16 bits, and lists the storage of each program of a solve."""
    found, collect = [], batch._collect
    monkeypatch.setattr(operator, "_SMALLEST_IN_HALF", 0)
    monkeypatch.setattr(batch, "_collect", lambda *args: found.append(args[1].sloppy) or collect(*args))
    monkeypatch.setattr(get_device(), "vector_bytes", 32)
    return found


@pytest.mark.parametrize(
    ("solver", "action", "rhs_count"), [("cg", EVERYTHING, 12), ("bicgstab", WILSON, 2)], ids=["cg", "bicgstab"]
)
def test_16_bits_reach_the_tolerance_in_few_more_iterations(precisions, monkeypatch, solver, action, rhs_count):
    monkeypatch.setattr(solve, "BATCHES", [rhs_count])
    found = run_inline(solving(action=action, solver=solver, blocks=(1, 1, 1, 2)), get_device())
    check(found, point(SHAPE), action)
    assert set(precisions) == {"float16"}
    monkeypatch.undo()
    assert found.iterations < 1.3 * run_inline(solving(action=action, solver=solver)).iterations


@pytest.mark.parametrize("action", [{"kappa": 5e-5}, {"kappa": 1e5, "twisted_mass": 0.01}], ids=["heavy", "no mass"])
def test_a_solve_that_overflows_16_bits_goes_on_in_32(precisions, action):
    found = run_inline(solving(action=action, solver="cg", tolerance=1e-8), get_device())
    assert twin.residuals(LINKS, np.asarray(found), np.asarray(point(SHAPE)), **action).max() <= 1e-8
    assert precisions == ["float16", "float32"]


def test_a_right_hand_side_that_is_done_survives_an_overflow_of_its_residual(precisions):
    shape, action, rng = (32, 2, 2, 2), {"kappa": 0.001}, np.random.default_rng(0)
    links, b = twin.random_su3(rng, (*shape, 4), spread=0.3), np.array(point(shape, 0))
    b[..., 1, :, 1] = twin.random_quark(rng, shape)[..., 1, :, 1]
    found = run_inline(solving(Propagator(b), action, links, solver="bicgstab", tolerance=1e-4), get_device())
    check(found, b, action, links, 1e-4)


def test_links_that_are_barely_unitary_are_solved_as_given():
    links = LINKS + 1e-5 * np.random.default_rng(2).standard_normal(LINKS.shape)
    check(run_inline(solving(links=links)), point(SHAPE), links=links)


@pytest.mark.parametrize(("solver", "blocks"), [("bicgstab", None), ("cg", (1, 1, 1, 2))])
def test_a_heavy_quark_is_right_far_from_its_source(solver, blocks):
    """The hopping expansion is right to rounding on every slice, however small."""
    shape, action = (48, 2, 2, 2), {"kappa": 0.05}
    links, source = twin.random_su3(np.random.default_rng(3), (*shape, 4), spread=0.3), point(shape, 5)
    expected = np.zeros(source.shape, complex)
    for _ in range(70):
        expected += 2 * action["kappa"] * (np.asarray(source) - twin.dirac(links, expected, **action))
    found = run_inline(solving(source, action, links, solver=solver, blocks=blocks))
    check(found, source, action, links)
    errors, sizes = (np.linalg.norm(x.reshape(48, -1), axis=1) for x in (np.asarray(found) - expected, expected))
    assert sizes.min() < 1e-20
    assert (errors < 1e-3 * sizes).all()


@pytest.mark.parametrize("solver", ["cg", "bicgstab"])
def test_slices_on_which_the_hops_cancel_do_not_hold_up_a_solve(precisions, solver):
    """In a free field, nothing goes backwards from a projected wall."""
    shape, action = (32, 2, 2, 2), {"kappa": 0.11, "time_boundary": "open"}
    links, wall = np.broadcast_to(np.eye(3), (*shape, 4, 3, 3)), np.zeros((*shape, 4, 4, 3, 3), complex)
    wall[16] = 0.37 * np.multiply.outer(np.eye(4) + GAMMA[3], np.eye(3))
    found = run_inline(solving(Propagator(wall), action, links, solver=solver, max_iterations=400), get_device())
    check(found, wall, action, links)


def test_free_field():
    shape, kappa = (8, 4, 2, 4), 0.12
    found = run_inline(solving(point(shape, 0), {"kappa": kappa}, np.broadcast_to(np.eye(3), (*shape, 4, 3, 3))))
    t, z, y, x = np.meshgrid(*(2 * np.pi * np.arange(n) / n for n in shape), indexing="ij")
    momenta = (x, y, z, t + np.pi / shape[0])
    m = sum(
        np.multiply.outer(1j * np.sin(p), GAMMA[mu]) - np.multiply.outer(np.cos(p), np.eye(4))
        for mu, p in enumerate(momenta)
    )
    expected = np.fft.ifftn(np.linalg.inv(m + np.eye(4) / (2 * kappa)), axes=range(4))
    expected *= np.exp(1j * np.pi * np.arange(shape[0]) / shape[0]).reshape(-1, 1, 1, 1, 1, 1)
    np.testing.assert_allclose(np.asarray(found), np.multiply.outer(expected, np.eye(3)), atol=1e-10)


@pytest.mark.parametrize("solver", ["cg", "bicgstab"])
def test_right_hand_sides_of_any_size_and_zero(solver):
    b = twin.random_quark(np.random.default_rng(1), SHAPE) * np.array([1e-60, 1, 1e60])
    check(run_inline(solving(Propagator(b), solver=solver, tolerance=1e-13)), b, tolerance=1e-13)
    b[..., 2, :, 1] = 0
    assert not np.asarray(run_inline(solving(Propagator(b), solver=solver)))[..., 2, :, 1].any()


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_a_source_whose_norm_cannot_be_taken_is_refused(scale):
    with pytest.raises(InputError, match="rescale the source"):
        run_inline(solving(Propagator(np.asarray(point(SHAPE)) * scale)))


def test_auto_falls_back_on_cg_where_bicgstab_fails():
    beyond_critical = {"kappa": 0.3}
    links = twin.random_su3(np.random.default_rng(0), (4, 4, 4, 4, 4), spread=0.3)
    with pytest.raises(ConvergenceError, match="try solver: cg"):
        run_inline(solving(action=beyond_critical, links=links, solver="bicgstab"))
    check(run_inline(solving(action=beyond_critical, links=links)), point((4, 4, 4, 4)), beyond_critical, links)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_iterations": 3}, "after 3 iterations.*raise max_iterations"), ({"tolerance": 1e-18}, "double precision")],
)
def test_no_result_without_convergence(options, message):
    with pytest.raises(ConvergenceError, match=message):
        run_inline(solving(**options))


def squeezed(job, batches, action=WILSON):
    """The job on a worker with little memory. Its solver's programs are added to `batches`."""
    answer = None
    try:
        while True:
            answer = yield (request := job.send(answer))
            batches += [request] * (getattr(request, "name", "") == "bicgstab")
            if isinstance(request, Survey):
                answer = replace(answer, memory=1.4 * least_solve_bytes(SHAPE[::-1], Action(**action), "auto"))
    except StopIteration as stop:
        return stop.value


def test_short_memory_takes_smaller_batches():
    batches = []
    check(run_inline(squeezed(solving(), batches), get_device()), point(SHAPE))
    assert len(batches) > 1


def test_lowerings_give_the_same_bits(client):
    start = partial(solving, blocks=(1, 1, 1, 2), tolerance=1e-5)
    expected = run_inline(start())
    check(expected, point(SHAPE), tolerance=1e-5)
    for lowering in ("graph", "gang"):
        np.testing.assert_array_equal(np.asarray(run(start, lowering)), np.asarray(expected))


@pytest.mark.parametrize("workers", ["two_workers", pytest.param("two_gpu_workers", marks=pytest.mark.gpu)])
def test_policies_give_the_same_bits(request, workers):
    driver, start = Driver(request.getfixturevalue(workers)), partial(solving, blocks=(2, 1, 1, 2))
    policies = [policy for policy in POLICIES if "/" in policy and ("cuda" not in policy or "gpu" in workers)]
    policies = [policy for policy in policies if "mpi" not in policy]
    first, *others = (driver.run_blocking(partial(start, policy=policy, tolerance=1e-4)) for policy in policies)
    check(first, point(SHAPE), tolerance=1e-4)
    for other in others:
        np.testing.assert_array_equal(np.asarray(other), np.asarray(first))


def test_solves_on_two_threads_do_not_mix():
    expected = np.asarray(run_inline(solving()))
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: run_inline(solving()), range(6)):
            np.testing.assert_array_equal(np.asarray(found), expected)


def test_bits_do_not_depend_on_the_schedule(device, monkeypatch):
    def solved(schedule):
        monkeypatch.setattr(tuning, "candidates", lambda *_: [schedule])
        tuning.tuned_sites.cache_clear()
        return np.asarray(run_inline(solving(tolerance=1e-4), device))

    usual = tuning.candidates(device.kind, SimdLayout((2, 1, 1, 1), (False,) * 4, 12, False, 4), SHAPE)[0]
    tuned = replace(usual, tiles=((1, 0, 1, 0),), prefetch=device.kind == "cpu", stream=device.kind == "cpu")
    np.testing.assert_array_equal(solved(tuned), solved(usual))


class Pauser(Observer):
    def __init__(self, state=None):
        self.states, self.state = [], state

    def checkpoint_due(self):
        return True

    async def save(self, state):
        self.states.append(state)

    async def load(self):
        return self.state


def set_burst(seconds):
    gang_member.BURST_SECONDS, old = seconds, gang_member.BURST_SECONDS
    return old


@pytest.mark.parametrize("solver", ["cg", "bicgstab"])
def test_pauses_change_no_bits_and_a_checkpoint_resumes_on_other_blocks(client, solver):
    expected, pauser = run_inline(solving(solver=solver)), Pauser()
    usual = max(client.run(set_burst, 1e-3).values())
    try:
        found = client.sync(Driver(client).run, partial(solving, solver=solver), observer=pauser)
    finally:
        client.run(set_burst, usual)
    assert len(pauser.states) >= 2
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected))
    start = partial(solving, solver=solver, blocks=(1, 1, 1, 2))
    resumed = client.sync(Driver(client).run, start, observer=Pauser(pauser.states[-1]))
    check(resumed, point(SHAPE))
    assert resumed.iterations < 1.5 * expected.iterations


def test_a_checkpoint_keeps_the_entries_of_release_0_1_0():
    distribution = Distribution.even(SHAPE, (2, 1, 1, 1))
    layout = SimdLayout((1, 1, 1, 2), (True, False, False, False), 12, False, 4)
    stored = {"first": 3, "iterations": 40, "residual": 1e-11, "solution": "x", "attempt": 1, "needs_single": True}
    stored |= {"columns": 12, "ledger": "scalars", "direction": "p", "watched": "mask", "fall": 1e-3, "clear": True}
    stored["layout"] = (
        "(((2, 2), (2,), (2,), (4,)), Layout(lane_grid=(1, 1, 1, 2), split=(True, False, False, False), "
        "columns=12, interleaved=False, abreast=4))"
    )
    progress = Progress.from_checkpoint(stored)
    assert (progress.rhs_count, progress.scalars, progress.slice_mask) == (12, "scalars", "mask")
    assert (progress.reduction, progress.slices_resolved) == (1e-3, True)
    assert progress.layout == layout_signature(DiracOperator(distribution, layout, Action(**WILSON)))
    assert progress.to_checkpoint() == stored


def test_links_and_clover_term_are_prepared_once_for_all_batches():
    programs = []
    check(run_inline(squeezed(solving(action=CLOVER), programs, CLOVER), get_device()), point(SHAPE), CLOVER)
    assert len(programs) > 1
    assert ["operator/gauge" in program.inputs for program in programs] == [True] + [False] * (len(programs) - 1)


@pytest.mark.parametrize("action", [WILSON, CLOVER])
def test_the_declared_buffers_are_the_memory_that_a_solve_takes(action, monkeypatch):
    monkeypatch.setattr(cpu, "_HUGE_PAGE", 4096)  # The room for aligning an array is never touched.
    dims, device = (8, 8, 8, 8), get_device()
    gauge = qcd.generate(dims, seed=1, start="weak")
    solve = partial(qcd.propagator.job, gauge, qcd.source(gauge, (0, 0, 0, 0)), Action(**action), tolerance=0.1)
    run_inline(solve(), device)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        run_inline(solve(), device)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert solve_bytes(DiracOperator.for_planning(dims, Action(**action), 12), BICGSTAB) == pytest.approx(
        peak, rel=0.05
    )


def resuming(job, state, checkpoints):
    """The job, restored from `state`. The checkpoints that it offers are added to a list."""
    answer = None
    try:
        while True:
            request = job.send(answer)
            checkpoints += [request.state] if isinstance(request, Checkpoint) else []
            answer = state if isinstance(request, Restore) else (yield request)
    except StopIteration as stop:
        return stop.value


@pytest.mark.parametrize("release", ["this", "0.1.0"])
def test_a_checkpoint_between_two_batches_resumes(monkeypatch, release):
    monkeypatch.setattr(solve, "BATCHES", [4])
    offered = []
    expected = np.asarray(run_inline(resuming(solving(), None, offered)))
    state = next(state for state in offered if state["first"] == 8)
    if release == "0.1.0":
        whole = np.where(np.arange(12).reshape(4, 1, 3) < 8, expected, 0)
        del state["solved"]
        state["solution"] = Field.from_numpy(whole, Distribution.even(SHAPE))
    found = run_inline(resuming(solving(), state, offered := []))
    np.testing.assert_array_equal(np.asarray(found), expected)
    assert all(state["first"] >= 8 for state in offered)


def test_smaller_batches_take_less_memory():
    operators = [DiracOperator.for_planning((16,) * 4, Action(**WILSON), count) for count in solve.BATCHES]
    needs = [solve_bytes(operator, BICGSTAB) / (16**4 * 144 * 16) for operator in operators]
    assert needs[0] > needs[1] > needs[2] > needs[3] and 2 <= needs[-1] < 2.1
