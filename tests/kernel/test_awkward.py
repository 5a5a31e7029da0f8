"""Kernels as people write them who know NumPy or CUDA: each gives NumPy's answer, or says why it cannot."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow.kernel import OutOfBounds, TraceError, Var, launch, loop, loop_while, otherwise, par, pick, to_host, when
from hpcflow.kernel.checked_launch import launch_on
from tests.kernel.test_language import run, tabulate


def every_pair(device, values, formulas):
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    found = run(device, tabulate, par(), np.zeros((len(formulas), x.size), x.dtype), x, y, x.size, formulas=formulas)
    with np.errstate(all="ignore"):
        return found, [formula(x, y) for formula in formulas]


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u4"])
def test_integers_at_their_limits(device, dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 7, limits.bits, 70, -1, -3]).astype(dtype)
    formulas = (operator.floordiv, operator.mod, operator.lshift, operator.rshift, lambda a, b: a >> 64)
    assert_array_equal(*every_pair(device, values, formulas))


def test_real_quotients_agree_with_their_remainders(device):
    values = np.array([1, 0.1, -0.1, 0, 6, 0.3, -7.5, np.inf])
    assert_array_equal(*every_pair(device, values, (operator.floordiv, operator.mod)))


def test_complex_quotients_and_sizes(device):
    formulas = (lambda a, b: 2 / a, lambda a, b: a / (1 + 2j), lambda a, b: 1j / b + abs(a))
    assert_allclose(*every_pair(device, np.array([1 + 2j, -0.3j, 4]), formulas), 1e-14)


def test_a_narrow_integer_wraps_before_it_widens(device):
    def scramble(thread, out):
        out[thread.rank] = (thread.rank.astype("i4") * 1103515245).astype("i8")

    assert_array_equal(run(device, scramble, par(16), np.zeros(16, int)), np.arange(16, dtype="i4") * 1103515245)


def test_every_operator_changes_a_var_in_place(device):
    def mix(x, total):
        total <<= 1
        total ^= x
        total |= 4
        total &= 0xFFF
        total **= 2
        total %= 1009
        x >>= 1
        return x, total

    def kernel(thread, out):
        x, total = Var(thread.rank), Var(0)
        for _ in loop_while(lambda x=x: x > 0):
            x, total = mix(x, total)
        out[thread.rank] = total

    def expected(x, total=0):
        return expected(*mix(x, total)) if x else total

    assert run(device, kernel, par(20), np.zeros(20, int)).tolist() == list(map(expected, range(20)))


def test_each_thread_picks_its_own_array(device):
    def deal(thread, out, arrays):
        out[thread.rank] = pick(arrays, thread.rank % 3)[thread.rank]

    out, arrays = device.zeros(9, int), tuple(device.copy(np.full(9, k)) for k in range(3))
    launch_on(device, deal, par(9), out, arrays)
    assert to_host(out).tolist() == [0, 1, 2] * 3


@pytest.mark.parametrize("index", [np.nan, 1e300, np.int64(2**63 - 1)])
def test_a_wild_index_is_caught(index):
    with pytest.raises(OutOfBounds):
        launch(lambda thread, x, at: x.store(at.astype(int), [1.0]), par(1), np.zeros(4), index)


def returns(thread, x):
    with when(thread.rank >= 4):
        return
    x[thread.rank] = 1


def continues(thread, x):
    for i in loop(4):
        with when(i == 2):
            continue
        x[i] = 1


def assigns_a_sign(thread, x):
    with when(x[0] > 0):
        sign = 1
    with otherwise():
        sign = -1
    x[1] = sign


def counts(thread, x):
    count = 0
    for _ in loop(3):
        count += 1
    x[0] = count


def remembers(thread, x):
    last = x[0]
    for i in loop(1, 4):
        x[i] = x[i] - last
        last = x[i]


def replaces_a_var(thread, x):
    n = Var(5)
    for _ in loop_while(lambda n=n: n > 0):
        n = n - 1


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (returns, "in returns, line .* cannot be left"),
        (continues, "cannot be left"),
        (assigns_a_sign, "`sign` is assigned"),
        (counts, "`count` is assigned"),
        (remembers, "`last` is assigned"),
        (replaces_a_var, "`n` is assigned"),
        (lambda thread, x: sum(x), "cannot iterate"),
        (lambda thread, x: x[0, 1], "one flat index"),
        (lambda thread, x: x[1:], "one flat index"),
        (lambda thread, x: operator.setitem(x, 0, 1j), "cannot hold a complex"),
        (lambda thread, x: x[0] * 1j, "Complex of two reals"),
        (lambda thread, x: Var(0, complex), "write Complex"),
        (lambda thread, x: Var(0).set(np.float32(0.5)), "cannot hold a real"),
        (lambda thread, x: math.sqrt(x[0]), "hpcflow.kernel.functions"),
        (lambda thread, x: x[0].astype("u1") + 300, "does not fit"),
    ],
)
def test_what_cannot_be_traced_is_refused(kernel, message):
    with pytest.raises(TraceError, match=message):
        launch(kernel, par(1), np.zeros(4))


def test_a_name_may_be_used_afresh_in_each_block():
    def reuses(thread, x):
        k = y = x[0]
        for i in loop(1, 3):
            y = x[i] + 1
            for k in range(3):
                if k == 1:
                    continue
                x[i] += y
        y = sum(x[k] for k in range(3))
        x[3] = y

    launch(reuses, par(1), x := np.zeros(4))
    assert x.tolist() == [0, 2, 2, 4]


def test_an_array_is_no_keyword():
    with pytest.raises(TraceError, match="pass it by position"):
        launch(counts, par(1), x=np.zeros(4))


SETTINGS = {"step": 1.0}


def test_a_changed_global_or_closure_counts(monkeypatch):
    def step():
        return SETTINGS["step"]

    def advance(thread, x):
        x[0] += step() * speed

    x, speed = np.zeros(1), 1
    launch(advance, par(1), x)
    speed = 10
    launch(advance, par(1), x)
    monkeypatch.setitem(SETTINGS, "step", 10.0)
    launch(advance, par(1), x)
    assert x == 111
