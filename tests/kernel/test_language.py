import numpy as np
import pytest

from hpcflow.kernel import (
    TraceError,
    Var,
    con,
    flush_denormals,
    fma,
    functions,
    get_device,
    hw_scope,
    launch,
    loop,
    loop_while,
    mem,
    otherwise,
    par,
    pick,
    select,
    to_host,
    when,
)

RNG = np.random.default_rng(0)


def run(device, kernel, spec, *args, **static):
    moved = [device.copy(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    device.launch(kernel, spec, *moved, **static)
    return to_host(moved[0])


def tabulate(thread, out, x, y, n, *, formulas):
    for i in thread.partition(n):
        for k, formula in enumerate(formulas):
            out[k * n + i] = formula(x[i], y[i])


EXACT = (
    lambda a, b: a + b * 3 - (2 - a),
    lambda a, b: a // b,
    lambda a, b: a % b,
    lambda a, b: a // 3 + a % 3 + a // 4 + a % 8,
    lambda a, b: abs(a) * -b,
    lambda a, b: a / b,
    lambda a, b: (a < b) & ~(a == 1) | (a >= 5) ^ (b != 2),
)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8", "u1"])
def test_arithmetic_is_numpys(device, dtype):
    x, y = (RNG.integers(-30, 30, 37).astype(dtype), RNG.choice([-4, -3, 2, 7], 37).astype(dtype))
    found = run(device, tabulate, par(par()), np.zeros((len(EXACT), 37)), x, y, 37, formulas=EXACT)
    np.testing.assert_array_equal(found, [formula(x, y) for formula in EXACT])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_functions_are_numpys(device, dtype):
    names = ["sqrt", "floor", "ceil", "rint", "exp", "log", "sin", "tanh", "arccos", "isnan", "isfinite"]
    pairs = ["minimum", "maximum", "arctan2"]
    formulas = [lambda a, b, name=name: getattr(functions, name)(a) for name in names]
    formulas += [getattr(functions, name) for name in pairs] + [lambda a, b: a**b, lambda a, b: a**5]
    x, y = RNG.random((2, 19)).astype(dtype)
    x[3] = y[5] = np.nan
    found = run(device, tabulate, par(par()), np.zeros((len(formulas), 19)), x, y, 19, formulas=tuple(formulas))
    expected = [getattr(np, name)(x) for name in names] + [getattr(np, name)(x, y) for name in pairs] + [x**y, x**5]
    np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(dtype).eps)


def test_only_fma_is_fused(device):
    x = np.full(5, 1 + 2.0**-30)
    formulas = (lambda a, b: a * a - b, lambda a, b: fma(a, a, -b))
    found = run(device, tabulate, par(par()), np.ones((2, 5)), x, x * x, 5, formulas=formulas)
    assert found.tolist() == [[0] * 5, [2.0**-60] * 5]


def test_complex_half_and_boolean_arrays(device):
    def mix(thread, out, z, half, flags, scale):
        for i in thread.partition(11):
            half[i] = half[i] * 2
            flags[i] = ~flags[i]
            out[i] = (z[i] * z[10 - i].conj() * 1j).plus(scale, z[i]) / z[0] + select(flags[i], half[i], 0.5)

    z, half, flags = RNG.normal(size=(11, 2)) @ [1, 1j], RNG.random(11).astype("f2"), RNG.random(11) < 0.5
    expected = (z * z[::-1].conj() * 1j + (2 - 3j) * z) / z[0] + np.where(~flags, 2 * half, 0.5)
    np.testing.assert_allclose(run(device, mix, par(), z * 0, z, half, flags, 2 - 3j), expected, rtol=1e-14)


def collatz(thread, out, n):
    for i in thread.partition(n):
        x, steps = Var(i + 1), Var(0)
        for _ in loop_while(lambda x=x: x != 1):
            with when(x % 2 == 0):
                x //= 2
            with otherwise():
                x.set(3 * x + 1)
            steps += 1
        for j in loop(i):
            with when(j % 3 == 0):
                steps += 1000
        out[i] = steps


SPECS = [
    par(),
    par(5),
    con(6),
    par(3, hw_scope.block),
    par(3, par(4)),
    par(2, par(3, con(4))),
    par(2, con(3, con(2))),
    par(hw_scope.device, par(con(64))),
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_threads_go_their_own_ways(device, spec):
    def steps(x):
        return 0 if x == 1 else 1 + steps(3 * x + 1 if x % 2 else x // 2)

    expected = [steps(i + 1) + 1000 * len(range(0, i, 3)) for i in range(41)]
    assert run(device, collatz, spec, np.full(45, -1), 41).tolist() == expected + [-1] * 4


def total(thread, out, x, n):
    """Sums within each block through scratch memory, then across blocks."""
    block, partial = thread.inner, Var(0.0)
    for i in thread.partition(n):
        partial += x[i]
    sums, totals = block.storage(), thread.storage()
    sums[block.rank] = partial
    step = block.size // 2
    while step:
        block.sync()
        with when(block.rank < step):
            sums[block.rank] += sums[block.rank + step]
        step //= 2
    with when(block.rank == 0):
        totals[thread.index()] = sums[0]
    thread.sync()
    with when(thread.rank == 0):
        for k in loop(thread.width()):
            out[0] += totals[k]


@pytest.mark.parametrize("inner", [con(8, mem(64)), con(64, mem(512)), con(2, con(4), mem(64))], ids=repr)
def test_reduction_with_scratch_memory_and_a_cooperative_launch(device, inner):
    x = RNG.integers(100, size=1001).astype(float)
    assert run(device, total, con(3, inner, mem(24)), np.zeros(1), x, x.size) == x.sum()


@pytest.mark.parametrize("inner", [par(3, con(4)), con(3, con(4)), con(32), con(64), con(6)], ids=repr)
def test_lanes_exchange_values(device, inner):
    def rotate_and_sum(thread, out, x):
        row = thread.innermost
        for tile in thread.tiles(5):
            i = tile * row.size + row.rank
            out[i] = row.permute(x[i], (row.rank + 1) % row.size) + 100 * row.reduce(x[i])

    x = RNG.integers(10, size=(5, inner.levels[-1].width)).astype("f4")
    spec = par(5, inner) if inner.depth == 1 or not inner.synchronizable else par(2, inner)
    found = run(device, rotate_and_sum, spec, x * 0, x)
    np.testing.assert_array_equal(found, np.roll(x, -1, 1) + 100 * x.sum(1, keepdims=True))


def test_scatter_packs_and_atomics(device):
    def histogram(thread, counts, pairs, n):
        for i in thread.partition(n):
            bin, weight = pairs.load(2 * i, 2)
            counts.atomic_add(bin, weight)

    pairs = RNG.integers(7, size=(99, 2))
    found = run(device, histogram, par(4, par(8)), np.zeros(7, int), pairs, 99)
    np.testing.assert_array_equal(found, np.bincount(pairs[:, 0], pairs[:, 1]))


def test_an_array_may_be_passed_twice(device):
    def twice(thread, a, b):
        a[thread.rank] = b[thread.rank] + 1
        a[thread.rank] = b[thread.rank] + 1

    x = device.zeros(8, "f4")
    device.launch(twice, par(8), x, x)
    assert to_host(x).tolist() == [2] * 8


def test_recorded_launches_replay(device):
    def double(thread, x):
        x[thread.rank] *= 2

    x = device.copy(np.ones(4))
    with device.recording() as launches:
        device.launch(double, par(4), x)
    replay = device.replayer(launches)
    replay()
    replay()
    assert to_host(x).tolist() == [8] * 4


def test_a_team_shares_the_work():
    expected = run(get_device("cpu"), collatz, par(), np.zeros(99, int), 99)
    np.testing.assert_array_equal(run(get_device("cpu", 3), collatz, par(), np.zeros(99, int), 99), expected)


def test_denormals_are_flushed_only_on_request():
    def halve(thread, x, *, flush):
        if flush:
            flush_denormals()
        x[0] = x[0] / 2

    tiny = np.finfo("f4").smallest_normal
    found = [run(get_device(), halve, par(1), np.array([tiny]), flush=flush)[0] for flush in (True, False)]
    assert found == [0, tiny / 2] and tiny / 2 > 0


def leaks(thread, x):
    with when(x[0] > 0):
        y = x[1]
    x[2] = y


def breaks(thread, x):
    for _ in loop(3):
        break


@pytest.mark.parametrize(
    ("kernel", "spec", "message"),
    [
        (lambda thread, x: thread.sync(), par(con(4)), "par level"),
        (lambda thread, x: thread.storage(), par(), "no scratch memory"),
        (lambda thread, x: thread.reduce(1), par(par(4)), "innermost con"),
        (lambda thread, x: 1 if x[0] else 0, par(), "no truth"),
        (lambda thread, x: range(thread.rank), par(), "use `loop`"),
        (lambda thread, x: x[0.5], par(), "must be an integer"),
        (lambda thread, x: Var(0).set(x[0]), par(), "cannot hold a real"),
        (leaks, par(), "carry it out in a Var"),
        (breaks, par(), "break or return"),
        (leaks, par(con(2048)), "at most 1024"),
        (leaks, par(par(hw_scope.block)), "needs hw_scope.thread"),
        (leaks, par(2, hw_scope.device, par()), "one device"),
    ],
)
def test_mistakes_are_named(kernel, spec, message):
    with pytest.raises(TraceError, match=message):
        launch(kernel, spec, np.zeros(4))


def test_unsuitable_arrays_are_refused():
    with pytest.raises(TraceError, match="not C-contiguous"):
        launch(collatz, par(), np.zeros(8, int)[::2], 4)
    with pytest.raises(TraceError, match="read-only"):
        launch(collatz, par(), np.frombuffer(bytes(32), int), 4)


def test_pick_chooses_among_arrays_as_the_kernel_runs(device):
    def copy(thread, arrays, source, target):
        pick(arrays, target)[thread.rank] = pick(arrays, source)[thread.rank]

    arrays = tuple(device.asarray(np.full(8, float(k))) for k in range(3))
    device.launch(copy, con(8), arrays, 2, 0)
    device.launch(copy, con(8), arrays, 1, 2)
    assert [set(to_host(array)) for array in arrays] == [{2}, {1}, {1}]


@pytest.mark.parametrize(("lanes", "run"), [(8, 2), (8, 1), (16, 4), (6, 3)])
def test_runs_of_lanes_reduce_apart(device, lanes, run):
    def sums(thread, out, x):
        out[thread.rank] = thread.reduce(x[thread.rank], width=run)

    x, out = np.arange(lanes) ** 2.0, device.zeros(lanes, "f8")
    device.launch(sums, con(lanes), out, device.copy(x))
    np.testing.assert_array_equal(to_host(out), x.reshape(-1, run).sum(1).repeat(run))


@pytest.mark.parametrize("mask", [0, 1, 3, 2, 15])
def test_lanes_may_repeat_a_run(device, mask):
    def repeat(thread, out, x, start):
        out[thread.rank] = x[start + (thread.rank & mask) + 1]
        out[8 + start + (thread.rank & mask)] = 1

    x, out = np.arange(20, dtype="f4") ** 2, device.zeros(20, "f4")
    device.launch(repeat, con(8), out, device.copy(x), 3)
    expected = np.r_[x[4 + (np.arange(8) & mask)], np.isin(np.arange(12), 3 + (np.arange(8) & mask))]
    np.testing.assert_array_equal(to_host(out), expected)
