from functools import partial

import numpy as np
import pytest

from hpcflow import tensor
from hpcflow.errors import ConvergenceError, DeviceError, InputError
from hpcflow.program import Repeat, Start
from hpcflow.program.driver.in_process import run_inline
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering import gang_member
from hpcflow.program.observer import Observer
from hpcflow.tensor import operands
from hpcflow.tensor.equation_systems import program_builder, solving
from hpcflow.tensor.equation_systems.dataflow import LoopStage
from hpcflow.tensor.equation_systems.system import System
from tests.tensor.specs import ragged_field

RNG = np.random.default_rng(3)
A, B, C = RNG.normal(size=(3, 7, 7))
x, y = RNG.normal(size=(2, 7))
GIVEN = {"A": A, "B": B, "C": C, "x": x, "y": y, "s": 1.5, "Z": A + 1j * B, "N": (A > 0), "w": np.arange(4)}

MEANINGS = {
    "R[i,j] = A[i,k] * B[k,j]": A @ B,
    "R[i,j] = C[j,i] - 0.5 * A[i,k] * B[j,k] / s + x[i]": C.T - A @ B.T / 3 + x[:, None],
    "R[i,l] = (A[i,k] * B[k,j] + C[i,j]) * A[j,l]": (A @ B + C) @ A,
    "R[i,j] = A[i,j] - A[i,k] * x[k]": A - (A @ x)[:, None],
    "R[i] = A[i,i] * -(x[j] + y[k]) * B[j,k]": -A.diagonal() * ((x[:, None] + y) * B).sum(),
    "R = x[i] + 1": x.sum() + 1,
    "R = (x[i] - y[i]) ** 2": ((x - y) ** 2).sum(),
    "R = sqrt(sum(x[i] * x[i])) / sum(y[i])": np.linalg.norm(x) / y.sum(),
    "R = sum(abs(x[i]) + 1)": (abs(x) + 1).sum(),
    "R = (sum(A[i,k] * x[k]) - y[i]) ** 2": ((A @ x - y) ** 2).sum(),
    "R[i] = exp(A[i,k]) * x[k] / y[k]": np.exp(A) @ (x / y),
    "R[i] = x[i] / sum(abs(x[j]))": x / abs(x).sum(),
    "R[i,j] = min(A[i,k] + B[k,j])": (A[..., None] + B).min(axis=1),
    "R[j] = max(A[i,j] * x[i]) + max(x[j], 0)": (A * x[:, None]).max(axis=0) + x.clip(0),
    "R[i] = min(A[i,k] + y[i])": A.min(axis=1) + y,
    "R = sum((x + 1) / 2)": (x + 1).sum() / 2,
    "R = sum(2 * (x[i] + y[j]))": 2 * (x[:, None] + y).sum(),
    "R[i] = sum(x[i] * (A[i,j] - y[i]))": x * (A - y[:, None]).sum(axis=1),
    "R = sum((x[i] - s) * (y[i] - s))": (x - 1.5) @ (y - 1.5),
    "R = sum((x * y - 1) ** 2)": ((x * y - 1) ** 2).sum(),
    "R = x / sqrt(sum((x - sum(x) / 7) ** 2))": x / np.linalg.norm(x - x.mean()),
    "R = max(abs(A - B))": abs(A - B).max(),
    "R = A * B - 2 * s": A * B - 3,
    "R[i,j] = conj(Z[k,i]) * Z[k,j] * 1j": 1j * GIVEN["Z"].conj().T @ GIVEN["Z"],
    "R[i,j] = N[i,k] * N[k,j] + (A[i,j] > 0) + (B[i,j] > 0)": (A > 0) * 1.0 @ (A > 0) + (A > 0) + (B > 0),
    "R[p] = w[p] / 2 * scale": np.arange(4) * 5.0,
}


@pytest.fixture(params=[1, 3], ids=["alone", "distributed"])
def solve(request, monkeypatch):
    """With three workers even these small tensors are cut, and arrive in ragged blocks."""
    if request.param == 1:
        return tensor.equations
    for module in (program_builder, operands):
        monkeypatch.setattr(module, "SMALL_BYTES", 16)

    def distributed(tensors, **system):
        fields = {name: ragged_field(RNG, value) if np.ndim(value) else value for name, value in tensors.items()}
        return tensor.equations(fields, workers=3, **system)

    return distributed


@pytest.mark.parametrize("statement", MEANINGS)
def test_what_a_statement_means(solve, statement):
    found = solve(GIVEN, statements=[statement], scope={"scale": 10})["R"]
    np.testing.assert_allclose(found, MEANINGS[statement], rtol=1e-12, atol=1e-13, strict=True)


def test_numpys_numbers_are_constants():
    assert tensor.equations({}, statements=["R = a * b"], scope={"a": np.int64(3), "b": np.float32(0.5)})["R"] == 1.5


def test_each_statement_reads_the_values_before_it(solve):
    statements = [
        "K = A",
        "A[i,j] += A[j,k] * A[k,i]",
        "A, B = B, A",
        "B[i,j] *= x[k] * C[k,j]",
        "B /= 2",
        "x[i] -= x[j]",
        "y[i] = 0",
    ]
    before, found = A.copy(), solve(GIVEN, statements=statements)
    expected = {"K": A, "A": B, "B": (A + (A @ A).T) * (x @ C) / 2, "x": x - x.sum(), "y": 0 * y}
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value)
    np.testing.assert_array_equal(A, before)


def test_a_loop_carries_swaps_and_widens_its_variables(solve):
    found = solve(
        GIVEN,
        statements=["n = 0"],
        repeat=["x, y = y, x", "old = x", "x[i] = 1j * A[i,k] * x[k]", "n += 1"],
        times=3,
        finish=["m = n * x[i]"],
    )
    p, q = x, y
    for _ in range(3):
        old, q = q, p
        p = 1j * A @ old
    for name, value in {"x": p, "y": q, "old": old, "n": 3, "m": 3 * p.sum(), "iterations": 3}.items():
        np.testing.assert_allclose(found[name], value)


def jacobi(size=30, **more):
    """x = b + M x, which converges slowly."""
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    matrix, b = rotation * np.linspace(-0.9, 0.9, size) @ rotation.T, np.arange(size) / size
    repeat = ["new[i] = b[i] + M[i,j] * x[j]", "change = max(abs(new - x))", "x = new"]
    system = {"statements": ["x = b"], "repeat": repeat, "until": "change < 1e-11", "max_iterations": 400}
    return {"M": matrix, "b": b}, system | more, np.linalg.solve(np.eye(size) - matrix, b)


def test_diis_converges_in_fewer_passes(solve):
    tensors, system, expected = jacobi()
    plain, fast = solve(tensors, **system), solve(tensors, **system, diis=["x"], history=12)
    for found in (plain, fast):
        np.testing.assert_allclose(found["x"], expected, atol=1e-9)
    assert fast["iterations"] < plain["iterations"] / 2


def test_a_loop_on_each_device(device):
    tensors, system, expected = jacobi(diis=["x"])
    np.testing.assert_allclose(run_inline(tensor.equations.job(tensors, **system), device)["x"], expected, atol=1e-9)


def test_a_loop_that_does_not_converge_fails():
    tensors, system, _ = jacobi(max_iterations=5)
    with pytest.raises(ConvergenceError, match="still false after max_iterations = 5; change is"):
        tensor.equations(tensors, **system)
    with pytest.raises(ConvergenceError, match="NaN in pass 2"):
        tensor.equations({"s": 0.5}, repeat=["s = log(s)"], until="not s < 5")


def outlines(**shapes):
    return {name: (shape, np.dtype(float)) for name, shape in shapes.items()}


def test_constants_are_computed_before_the_loop():
    repeat = [
        "T[i,j] = (2 * V[i,k] - V[k,i]) * T[k,j] + V[i,k] * V[k,l] * T[l,j]",
        "T[i,j] = T[i,j] / (exp(e[i]) + f[j])",
    ]
    system = System(repeat=repeat, times=2)
    compiled = system.compile(outlines(V=(90, 90), T=(90, 4), e=(90,), f=(4,)), {})
    assert len(solving.estimate(system, compiled, tensor.Machine()).strategies[LoopStage.LOOP]) == 3


def test_a_constant_operand_travels_once():
    system = System(repeat=["T[i,j] = V[k,i] * T[k,j]"], times=2)
    compiled = system.compile(outlines(V=(900, 900), T=(900, 900)), {})
    phases = solving.estimate(system, compiled, tensor.Machine(2)).phases
    (loop,) = (phase for phase in phases if isinstance(phase, Repeat))

    def sent(phases):
        return {name for phase in phases if isinstance(phase, Start) for name in phase.exchange.source_names}

    assert ("given:V.0" in sent(phases), "given:V.0" in sent(loop.body)) == (True, False)


def test_equations_that_cannot_fit_are_refused():
    system = System(statements=["R[a,b,c] = x[a] * x[b] * x[c]"])
    with pytest.raises(DeviceError, match="bytes"):
        solving.estimate(system, system.compile(outlines(x=(1000,)), {}), tensor.Machine(2, 10**9))


@pytest.mark.parametrize(
    ("system", "message"),
    [
        ("R[i] = A[i,k] * w[k]", "index k has length 7 in A, but 4 in w"),
        ("R[i] = A[i]", "A has 2 axes, but 1"),
        ("R[i] = A * x[i]", "A has 2 axes, but 0"),
        ("R = A + x", "differ in their number of axes"),
        ("R[i] += x[i]", "'R' is read before it has a value"),
        ("R[i,q] = x[i]", "length of index q is unknown"),
        ("R[i,i] = x[i]", "index twice"),
        ("R[i] = A[i,0]", "must be names"),
        ("R = sqrt(x[i] * x[i])", "say where with sum"),
        ("R = (x[i] * y[i]) ** 2", "say where with sum"),
        ("R = 1 / x[i]", "say where with sum"),
        ("R = sum((A[i,k] * x[k] - y[i]) ** 2)", "say where with sum"),
        ("R = (x[i] + 1) * (y[i] + 1)", "say where with sum"),
        ("R = sum(2 * (A[i,k] * x[k] - y[i]))", "say where with sum"),
        ("s += x", "s is one number, but the right side is a tensor"),
        ("R[i] = x[i] / sum(x[i])", "no index to reduce"),
        ("R[i] = sqr(x[i])", "did you mean 'sqrt'"),
        ("R[i] = sqrt(x[i], y[i])", "expected 1 arg"),
        ("R = max(Z[i,j])", "real operands"),
        ({"repeat": ["x = y"]}, "either `until` or `times`"),
        ({"repeat": ["x = 0"], "times": 2}, "changes the shape of x"),
        ({"repeat": ["x = 2 * x"], "until": "x < 1"}, "one number"),
        ({"repeat": ["x = 2 * x"], "until": "x[i] < 1"}, "one number"),
        ({"repeat": ["z = 2 * x"], "times": 2, "diis": ["z"]}, "before the loop"),
        ({"statements": ["z = x"], "results": ["q"]}, "no statement assigns 'q'"),
        ({"statements": [3]}, r"statements\[0\]: expected text, but found 3"),
        ({"repeat": ["x = y"], "times": 2.5}, "times: expected a whole number"),
        ({"repeat": ["x = y"], "until": True}, "until: expected text"),
        ({"statements": ["z = x"], "workers": -1}, "workers: expected a number of at least 1"),
        ({"statements": ["z = x"], "history": 1}, "history: expected a number of at least 2"),
        ({"statements": ["z = x"], "history": 65}, "history: expected a number of at most 64"),
        ({"statements": "z = x"}, "expected a list"),
        ({"statements": None}, "expected a list"),
        ({"statments": ["z = x"]}, "did you mean 'statements'"),
        ({"statements": ["z = x"], "max_iterations": None}, "whole number"),
    ],
)
def test_mistakes(system, message):
    with pytest.raises(InputError, match=message):
        tensor.equations(GIVEN, **({"statements": [system]} if isinstance(system, str) else system))


@pytest.mark.parametrize("way", ["gang", "graph"])
def test_large_tensors_on_worker_processes(client, way):
    matrix = RNG.random((400, 400)) / 400
    system = {"statements": ["X = M"], "repeat": ["X[i,j] = M[i,j] + M[k,i] * X[k,j]"], "times": 6, "diis": ["X"]}
    found = Driver(client, way).run_blocking(partial(tensor.equations.job, {"M": matrix}, workers=2, **system))
    assert len(found["X"].blocks) == 2
    np.testing.assert_allclose(found["X"], np.linalg.solve(np.eye(400) - matrix.T, matrix), atol=1e-9)


class CheckpointRecorder(Observer):
    def __init__(self, state=None):
        self.state, self.kept, self.teams = state, [], []

    def checkpoint_due(self):
        return len(self.kept) < 3

    async def save(self, state):
        self.kept.append(state)

    async def load(self):
        return self.state

    def ran(self, program, workers, *times):
        self.teams.append(len(workers))


def set_burst(seconds):
    gang_member.BURST_SECONDS, old = seconds, gang_member.BURST_SECONDS
    return old


def test_a_loop_pauses_and_resumes_on_another_number_of_workers(client, monkeypatch):
    monkeypatch.setattr(program_builder, "SMALL_BYTES", 16)
    tensors, system, _ = jacobi(diis=["x"], finish=["total = x[i]"])
    expected, first = run_inline(tensor.equations.job(tensors, workers=2, **system)), CheckpointRecorder()
    usual = max(client.run(set_burst, 1e-3).values())
    try:
        paused = client.sync(
            Driver(client).run, partial(tensor.equations.job, tensors, workers=2, **system), observer=first
        )
    finally:
        client.run(set_burst, usual)
    assert (paused["total"], paused["iterations"], len(first.kept)) == (expected["total"], expected["iterations"], 3)
    # From this start, only the checkpoint leads to the answer.
    second, system["statements"] = CheckpointRecorder(first.kept[-1]), ["x = b * inf"]
    resumed = client.sync(Driver(client).run, partial(tensor.equations.job, tensors, **system), observer=second)
    assert resumed["total"] == pytest.approx(expected["total"], abs=1e-8)
    assert second.teams == [1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("diis", [[], ["T"]])
def test_a_loop_that_diverges_gives_its_error_and_no_warning(solve, diis):
    repeat = ["T[i,j] = 3 * T[i,k] * T[k,j] + T[i,j] * T[i,j]", "size = T[i,j] * T[i,j]"]
    with pytest.raises(ConvergenceError):
        solve({"T": 1e80 * A}, repeat=repeat, until="size < 1e-8", diis=diis, max_iterations=9)


def test_compiled_equations_are_not_reused_for_other_numbers_or_types():
    for number, vector in [(1, x), (2, x), (2 + 0j, x), (2, x.astype("f4")), (2, x[:3])]:
        found = tensor.equations({"x": vector}, scope={"a": number}, statements=["R[i] = a * x[i]"])["R"]
        np.testing.assert_array_equal(found, number * vector, strict=True)
