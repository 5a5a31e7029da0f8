"""A statement gives what its reader expects, or is refused with advice that works."""

import numpy as np
import pytest

import hpcflow
from hpcflow import tensor
from hpcflow.errors import InputError

RNG = np.random.default_rng(5)
A, B = RNG.uniform(1, 2, (2, 4, 4))
x, y, z = RNG.uniform(1, 2, (3, 4))


def value(statement):
    return tensor.equations({"A": A, "B": B, "x": x, "y": y, "z": z}, statements=[statement])["R"]


@pytest.mark.parametrize(
    "statement",
    [
        "R = x[i] * A[i,j] * x[j] / (x[i] * x[i])",
        "R = x[i] * A[i,j] * x[j] / (x[i] * B[i,j] * x[j])",
        "R = x[i] * A[i,j] * x[j] / x[i] ** 2",
        "R = x[i] * A[i,j] * x[j] * (x[i] * x[i]) ** -1",
        "R = x[i] * y[i] / sqrt(x[i] * x[i]) / sqrt(y[i] * y[i])",
        "R = x[i] * y[i] / (z[i] * z[i] + 1)",
        "R = x[i] * y[i] / -(z[i] * z[i])",
        "R = x[i] * y[i] / A[i,i]",
        "R = x[i] * y[i] * exp(-x[i] * z[i])",
        "R = x[i] * y[i] * where(x[i] * z[i] > 0, 1, 2)",
        "R = x[i] * y[i] / y[i]",
        "R = x[i] ** 2 / abs(y[i]) ** 2",
        "R = (x[i] ** 2) ** 0.5",
        "R = A[i,i] ** 2",
        "R = (x[i] * y[i]) * (x[i] * z[i])",
        "R = (x[i] * y[i]) * x[i] * z[i]",
        "R = (x[i] * y[i] + z[i] * z[i]) * x[i] * x[i]",
        "R = (A[i,k] * x[k] - y[i]) * A[i,k] * x[k]",
        "R = sum(x[i] * A[i,j] * x[j]) * y[i] * y[i]",
        "R[j] = y[j] - x[j] * x[i] * y[i] / (x[i] * x[i])",
        "R[j] = 2 * (y[j] - x[j] * x[i] * y[i] / (z[i] * z[i]))",
        "R[i] = x[i] / sqrt(x[i] * x[i])",
        "R = max(abs(A[i,k] * x[k] - y[i]))",
        "R = max(abs(A[i,k] * x[k] - B[i,k] * y[k]))",
        "R = sqrt(sum((A[i,k] * x[k]) ** 2))",
    ],
)
def test_a_sum_that_could_end_in_two_places_is_refused(statement):
    with pytest.raises(InputError, match=r"index [ijk] .* sum\(\)"):
        value(statement)


CLEAR = {
    "R = x[i] * A[i,j] * x[j] / sum(x[k] * x[k])": x @ A @ x / (x @ x),
    "R = sum(x[i] * A[i,j] * x[j]) / sum(x[i] * x[i])": x @ A @ x / (x @ x),
    "R = sum(x[i] * A[i,j] * x[j] / (x[i] * x[i]))": (A @ x / x).sum(),
    "R = sum(x[i] ** 2 / y[i] ** 2)": (x**2 / y**2).sum(),
    "R = sum(x[i] ** 2) / sum(y[i] ** 2)": x @ x / (y @ y),
    "R = x[i] * y[i] * x[k] * z[k]": (x @ y) * (x @ z),
    "R = x[i] * y[i] * z[i] * x[i]": (x * y * z * x).sum(),
    "R = x[i] * y[i] / z[i]": (x * y / z).sum(),
    "R = A[i,j] ** 2 / (x[i] + y[j]) ** 2": (A**2 / (x[:, None] + y) ** 2).sum(),
    "R = x[i] * log(x[i] / y[i])": x @ np.log(x / y),
    "R = x[i] * exp(-y[i] ** 2)": x @ np.exp(-(y**2)),
    "R = z[i] * (x[i] * x[i] + y[i] * y[i])": z @ (x * x + y * y),
    "R = sum((x[i] * y[i]) ** 2)": ((x * y) ** 2).sum(),
    "R = max(abs(sum(A[i,k] * x[k]) - y[i]))": abs(A @ x - y).max(),
    "R[i] = x[i] / sqrt(sum(x[k] * x[k]))": x / np.linalg.norm(x),
    "R[i] = x[i] / A[i,i] + sqrt(x[i] * x[i] + y[i] * y[i])": x / A.diagonal() + np.hypot(x, y),
    "R[i] = x[i] / (y[i] * y[i]) + x[i] / abs(x[i])": x / y**2 + 1,
    "R[i,j] = min(A[i,k] + B[k,j] + A[i,j])": (A[..., None] + B).min(axis=1) + A,
    "R[i] = min(A[i,k] + x[k] * y[k])": (A + x * y).min(axis=1),
    "R = x * y / (x * x)": y / x,
}


@pytest.mark.parametrize("statement", CLEAR)
def test_a_clear_statement_is_computed(statement):
    np.testing.assert_allclose(value(statement), CLEAR[statement], rtol=1e-12)


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("R = inv(A)", "no inv.*whole matrix"),
        ("R = np.linalg.det(A)", "whole matrix"),
        ("R = trace(A)", r"A\[i,i\]"),
        ("R = A.T", r"A\[j,i\]"),
        ("R = A @ B", r"A\[i,k\] \* B\[k,j\]"),
        ("R = sum(A, 0)", "one argument"),
        ("R = A.max()", r"write max\(A\)"),
        ("R = np.exp(A)", r"write exp\(\.\.\.\)"),
        ("R = bin(A)", "unknown function 'bin'; expected one of"),
    ],
)
def test_numpys_habits_get_advice(statement, advice):
    with pytest.raises(InputError, match=advice):
        value(statement)


@pytest.mark.parametrize("count", [52, 76, 300])
def test_sublists_with_any_number_of_indices(count):
    matrices = RNG.uniform(0, 1, (count, 2, 2))
    chain = [each for k, matrix in enumerate(matrices) for each in (matrix, [k, k + 1])]
    expected = np.linalg.multi_dot(matrices)
    np.testing.assert_allclose(hpcflow.contract(*chain), expected, rtol=1e-12)
    np.testing.assert_allclose(hpcflow.contract(*chain, [count, 0]), expected.T, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["foo", "U3", object, "f8,,"])
def test_a_bad_dtype_is_blamed_and_not_the_operands(dtype):
    with pytest.raises(InputError, match="dtype must be"):
        hpcflow.contract("ij->i", A, dtype=dtype)
