"""What a formula can do with the colour matrices at one site. A vector or a number is a matrix with a short side."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from hpcflow.kernel import Complex, Value, constant, functions, select
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.matrix_functions import exp_in_algebra, exp_of_traceless, nearest_unitary
from hpcflow.lattice.kernels.philox import Stream
from hpcflow.lattice.kernels.su3 import Matrix, Vector

Dot: TypeAlias = tuple[Vector, Vector]
"""Two lists of factors, whose products add up to one element of a result."""


@dataclass(frozen=True)
class Operation:
    """`function(*operands, *static)` gives the rows of the result. `cost` counts products of two colour matrices.

    A `bilinear` one gives a `Dot` for each element, so that a sum of such results is one chain of multiply-adds.
    """

    function: Callable[..., Any]
    cost: float
    bilinear: bool = False
    static: tuple[Hashable, ...] = ()

    def given(self, *static: Hashable) -> Operation:
        return replace(self, static=static)


def operation(cost: float, bilinear: bool = False) -> Callable[[Callable[..., Any]], Operation]:
    """Declares an operation, which must stand at the top level of its module under the function's name."""

    def declare(function: Callable[..., Any]) -> Operation:
        function.__qualname__ += ".function"  # Pickle finds it there, on its way to the workers.
        return Operation(function, cost, bilinear)

    return declare


def number(value: Value | float) -> Complex:
    real = value.astype(np.float64) if isinstance(value, Value) else constant(value, np.float64)
    return Complex(real, constant(0, np.float64))


def key_in(halves: Matrix) -> Value:
    """The key of some random numbers, from the number that `philox.halves` makes of it."""
    return halves[0][0].re.astype(np.int64) | (halves[0][0].im.astype(np.int64) << 32)


def integer_in(whole: Matrix) -> Value:
    return whole[0][0].re.astype(np.int64)


@operation(1, bilinear=True)
def product(a: Matrix, b: Matrix) -> Iterator[list[Dot]]:
    for row in map(list, a):
        yield [(row, [b[k][column] for k in range(len(b))]) for column in range(len(b[0]))]


@operation(0.3, bilinear=True)
def scaled(factor: Matrix, m: Matrix) -> Iterator[list[Dot]]:
    for row in m:
        yield [([factor[0][0]], [z]) for z in row]


@operation(0.3, bilinear=True)
def scaled_by_real(factor: Matrix, m: Matrix) -> Iterator[list[tuple[list[Value], Vector]]]:
    """The factor's imaginary part stays out, since that zero times an infinity would be NaN."""
    for row in m:
        yield [([factor[0][0].re], [z]) for z in row]


@operation(0.3, bilinear=True)
def product_of_reals(a: Matrix, b: Matrix) -> Iterator[list[tuple[list[Value], Vector]]]:
    """Its imaginary part is zero even if a factor is infinite."""
    yield [([constant(1, np.float64)], [number(a[0][0].re * b[0][0].re)])]


@operation(0.4, bilinear=True)
def trace_of_product(a: Matrix, b: Matrix) -> Iterator[list[Dot]]:
    pairs = [(i, j) for i in range(len(a)) for j in range(len(b))]
    yield [([a[i][j] for i, j in pairs], [b[j][i] for i, j in pairs])]


@operation(1.3, bilinear=True)
def epsilon_of_matrices(a: Matrix, b: Matrix) -> Iterator[list[Dot]]:
    """The element [f][c] is epsilon_abc epsilon_def a[a][d] b[b][e]."""
    cyclic = (1, 2), (2, 0), (0, 1)
    for k, m in cyclic:
        yield [([a[i][k], a[j][m], -a[i][m], -a[j][k]], [b[j][m], b[i][k], b[j][k], b[i][m]]) for i, j in cyclic]


@operation(0.3, bilinear=True)
def epsilon_of_vectors(u: Matrix, v: Matrix) -> Iterator[list[Dot]]:
    """The cross product of two columns, as a row."""
    yield [([u[i][0], -u[j][0]], [v[j][0], v[i][0]]) for i, j in ((1, 2), (2, 0), (0, 1))]


@operation(0.1)
def trace(m: Matrix) -> Matrix:
    return [[su3.trace(m)]]


@operation(0.1)
def element(m: Matrix, row: int, column: int) -> Matrix:
    return [[m[row][column]]]


@operation(0.3)
def assembled(*elements: Any) -> Matrix:
    """The last argument is the length of a row."""
    *numbers, columns = elements
    return [[each[0][0] for each in numbers[first : first + columns]] for first in range(0, len(numbers), columns)]


@operation(0.4)
def determinant(m: Matrix) -> Matrix:
    return [[su3.dot(m[0], su3.cross(m[1], m[2]))]]


@operation(1.5)
def inverse(m: Matrix) -> Matrix:
    if len(m) == 1:
        return [[1 / m[0][0]]]
    cofactors = su3.cofactors(m)
    factor = 1 / su3.dot(m[0], cofactors[0])
    return [[z * factor for z in column] for column in zip(*cofactors, strict=True)]


@operation(0.3)
def traceless_antihermitian(m: Matrix) -> Matrix:
    x = su3.antihermitian(m, 0.5)
    return su3.shifted(x, su3.trace(x) * (-1 / 3))


def _exp(z: Complex) -> Complex:
    return Complex(functions.cos(z.im), functions.sin(z.im)) * functions.exp(z.re)


@operation(4)
def exponential(m: Matrix, in_algebra: bool) -> Matrix:
    if len(m) == 1:
        return [[_exp(m[0][0])]]
    if in_algebra:
        return exp_in_algebra(m)
    factor = _exp(mean := su3.trace(m) * (1 / 3))
    return su3.each(lambda z: z * factor, exp_of_traceless(su3.shifted(m, -mean)))


@operation(15)
def unitary_factor(m: Matrix, is_special: bool) -> Matrix:
    return nearest_unitary(m, is_special)


@operation(1.5)
def gram_schmidt(m: Matrix) -> Matrix:
    return su3.unitarise(m[0], m[1])


@operation(0.2)
def chosen(condition: Matrix, if_true: Matrix, if_false: Matrix) -> Matrix:
    holds = condition[0][0].re != 0
    return su3.each(lambda a, b: Complex(select(holds, a.re, b.re), select(holds, a.im, b.im)), if_true, if_false)


@operation(0.1)
def real_part(z: Matrix) -> Matrix:
    return su3.each(lambda each: number(each.re), z)


@operation(1)
def real_function(*arguments: Any) -> Matrix:
    """The last argument is a function of traced reals, or its name in `kernel.functions`."""
    *operands, function = arguments
    function = getattr(functions, function) if isinstance(function, str) else function
    return [[number(function(*(each[0][0].re for each in operands)))]]


@operation(2)
def two_uniform(key: Matrix, place: Matrix, time: Matrix, draw: Matrix) -> Matrix:
    """Two random numbers between 0 and 1, as one complex number."""
    return [[Complex(*Stream(key_in(key), integer_in(place), integer_in(time)).uniform(integer_in(draw))[:2])]]
