"""Loops on the workers, and the memory that formulas take."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import lattice, qcd
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.lattice import iterate, norm2, shift
from hpcflow.program import Program, footprint, run
from hpcflow.program.driver.in_process import run_inline
from tests.lattice.twin import DIMS, computed, noise
from tests.qcd import twins

BLOCKS = (1, 1, 2, 2)


def hops(f, move):
    return sum(move(f, mu, n) for mu in range(4) for n in (1, -1))


def conjugate_gradient(b):
    """Solves (9 - hops) x = b."""

    def step(state):
        x, r, p, rr = state.values()
        q = 9 * p - hops(p, shift)
        alpha = rr / lattice.inner(p, q).real.sum()
        r = r - alpha * q
        new = norm2(r).sum()
        return {"x": x + alpha * p, "r": r, "p": r + new / rr * p, "rr": new}

    start = {"x": 0, "r": b, "p": b, "rr": norm2(b).sum()}
    return iterate(step, start, 200, until=lambda state: state["rr"] < 1e-22, record=lambda state: state["rr"])


def test_a_solver_runs_to_its_end_as_one_program(device):
    b = noise((3,), 1, BLOCKS)
    job, programs = lattice.compute.job(conjugate_gradient(b.field)), []

    def counted():
        answer = None
        try:
            while True:
                programs.append(request := job.send(answer))
                answer = yield request
        except StopIteration as stop:
            return stop.value

    last, history = run_inline(counted(), device)
    x = np.asarray(last["x"])
    b.check(9 * x - hops(x, twins.ahead))
    assert len(programs) == 1 and programs[0].watch == ["rr"]
    assert history[0] == pytest.approx((abs(b.array) ** 2).sum()) and history[-2] >= 1e-22 > history[-1] == last["rr"]


@pytest.mark.parametrize("lowering", ["graph", "gang"])
def test_workers_give_the_same_bits(client, lowering):
    def formula():
        def step(state):
            f, count = state
            return f + hops(f, shift) / norm2(f).max() + lattice.random(f, "z2", 1, draw=count), count + 1

        return iterate(step, (noise((), 1, BLOCKS).field, 0), 2, record=lambda state: state[0].by_time())

    (found, _), history = run(lambda: lattice.compute.job(formula()), lowering)
    (expected, _), wanted = computed(formula())
    assert_array_equal(found, expected)
    assert_array_equal(history, wanted)


def test_states_may_swap_stay_and_change_their_type(device):
    a, b, c = (noise((3, 3), seed, BLOCKS) for seed in range(3))
    fixed = c.field @ c.field @ shift(c.field @ c.field, 3) / 50

    def step(state):
        x, y, same, _, total = state
        new = shift(fixed, 2) @ shift(y, 3) - x
        return y, new, same, new, total + x

    found = computed(iterate(step, (a.field, b.field, c.field, 0 * lattice.ones(DIMS), 0), 5), device)
    x, y, total, m = a.array, b.array, 0, c.array @ c.array
    for _ in range(5):
        x, y, total = y, twins.ahead(m @ twins.ahead(m, 3) / 50, 2) @ twins.ahead(y, 3) - x, total + x
    for field, expected in zip(found, (x, y, c.array, y, total), strict=True):
        assert_allclose(field, expected.reshape(field.shape), atol=1e-11)


@pytest.mark.parametrize("times", [1, 3])
def test_vectors_may_start_as_zero(times):
    b = noise((4, 3), 1, BLOCKS)

    def step(state, source):
        x, y, count = state
        return x / 2 + source, y - x, count + 1

    expected = 0, 0, 0
    for _ in range(times):
        expected = step(expected, b.array[..., 0, :, 0])
    x, y, count = iterate(lambda state: step(state, b.field), (0, 0, 0), times)
    assert_allclose(computed(count * (x + y)), times * (expected[0] + expected[1]), atol=1e-14)


def test_loops_nest_and_follow_each_other(device):
    f = noise((), 1, BLOCKS)

    def twice(loop, move):
        def outer(x):
            return loop(lambda y: move(y, 3) / 2 + move(x, 2), x, 3) - x

        return loop(lambda x: move(x, 2) + 1, loop(outer, f.field if move is shift else f.array, 2), 4)

    def plain(step, state, times):
        for _ in range(times):
            state = step(state)
        return state

    assert_allclose(computed(twice(iterate, shift), device), twice(plain, twins.ahead).reshape(DIMS[::-1]), atol=1e-12)


def test_an_inner_loop_starts_anew_from_a_constant():
    f = noise((), 1, BLOCKS)
    found = computed(iterate(lambda x: iterate(lambda y: y * x + 1, lattice.ones(DIMS), 2), f.field, 2))
    once = f.array**2 + f.array + 1
    assert_allclose(found, (once**2 + once + 1).reshape(DIMS[::-1]))


def test_no_pass_leaves_the_start():
    f = noise((), 1)
    last, history = computed(iterate(lambda x: x * 2, f.field, 0, record=lambda x: x.sum()))
    f.check(last)
    assert_allclose(history, [f.array.sum()])


def test_a_loop_that_never_meets_its_goal_is_an_error():
    with pytest.raises(ConvergenceError, match="still false after 3 passes"):
        iterate(lambda x: x * 2, noise((), 1).field, 3, until=lambda x: norm2(x).sum() < 1).compute()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": lambda x: [x, x]}, "expected one value, but got a list of 2"),
        ({"times": -1}, "whole number of passes"),
        ({"record": lambda x: x}, "numbers, not fields"),
        ({"until": lambda x: norm2(x).by_time() > 0}, "one truth value"),
    ],
)
def test_a_senseless_loop_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        iterate(**{"step": lambda x: x, "start": noise((), 1).field, "times": 2} | options)


def test_a_state_cannot_be_computed_inside_its_loop():
    with pytest.raises(InputError, match="inside the step of `iterate`"):
        iterate(lambda x: x / float(norm2(x).sum()), noise((), 1).field, 2)


def program_of(job):
    return next(request for request in job if isinstance(request, Program))


def test_a_loop_in_python_keeps_only_a_few_fields_alive():
    U = qcd.generate((8, 8, 8, 4))
    f, sizes = U[0], []
    for _ in range(30):
        f = sum(lattice.covariant_shift(U, f, mu, n) for mu in range(4) for n in (1, -1))
        sizes.append(norm2(f).sum())
    assert footprint(program_of(lattice.compute.job(sizes))).peak < 2.1 * U.links.nbytes / 4


@pytest.mark.parametrize(
    "measure",
    [
        lambda U, S: (qcd.plaquette.job(U), U.links.nbytes, 0),
        lambda U, S: (qcd.stout.job(U, 0.1, 9), U.links.nbytes, U.links.nbytes),
        lambda U, S: (qcd.smear.job(U, S, 1.0, 9), U.links.nbytes + S.values.nbytes, S.values.nbytes),
        lambda U, S: (qcd.nucleon.job(S), S.values.nbytes, 0),
    ],
)
def test_a_measurement_takes_at_most_twice_its_inputs_and_outputs(measure):
    dims = (4, 4, 2, 32)
    U = qcd.Gauge(twins.cut(twins.random_links(dims), (1, 1, 1, 2)), configuration=1.0)
    job, inputs, outputs = measure(U, twins.quark(twins.random_quark(dims), (1, 1, 1, 2), origin=(0, 0, 0, 0)))
    assert inputs + 2 * footprint(program_of(job)).peak <= 2 * (inputs + outputs)


def test_only_zero_takes_further_indices():
    m = noise((3, 3), 1)

    def step(x):
        return lattice.trace(x) * m.field

    for arguments in (step, 1), (lattice.trace, m.field):
        with pytest.raises(InputError, match=r"lattice\.identity"):
            iterate(*arguments, 2)
    assert_allclose(computed(iterate(step, lattice.identity, 2)), computed(step(3 * m.field)))


def test_a_history_that_may_end_early_has_no_length_yet():
    _, history = iterate(lambda n: n + 1, 0, 9, until=lambda n: n > 1, record=lambda n: n)
    for ask in len, list, lambda h: h.shape, lambda h: (2 * h[1:]).size:
        with pytest.raises(InputError, match="length of a history"):
            ask(history)
    assert lattice.compute([history[-1], history.sum()]) == [2, 3]
    assert len(iterate(lambda n: n + 1, 0, 9, record=lambda n: n)[1]) == 10
