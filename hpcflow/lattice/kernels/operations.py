"""What a formula can do with the colour matrices at one site. A vector or a number is a matrix with a short side."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from hpcflow.kernel import Complex, Value, Var, constant, functions, loop, loop_while, select
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.philox import Stream
from hpcflow.lattice.kernels.su3 import Matrix, Vector

Dot: TypeAlias = tuple[Vector, Vector]
"""Two lists of factors, whose products add up to one element of a result."""

_TAYLOR_TERMS, _TAYLOR_NORM = 17, 0.9
"""For a matrix of that norm, the first term that the exponential's series leaves out is below 1e-16."""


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
def exponential(m: Matrix, is_traceless: bool) -> Matrix:
    if len(m) == 1:
        return [[_exp(m[0][0])]]
    if is_traceless:
        return _exp_of_traceless(m)
    factor = _exp(mean := su3.trace(m) * (1 / 3))
    return su3.each(lambda z: z * factor, _exp_of_traceless(su3.shifted(m, -mean)))


def _exp_of_traceless(x: Matrix) -> Matrix:
    """By Cayley and Hamilton X^3 = p X + q, so any series in X needs only the factors of 1, X and X^2.

    Horner's rule finds them for X halved until it is small, and they are then squared as often.
    """
    square, norm2, scale, halvings = su3.multiply(x, x), su3.real_inner(x, x), Var(1.0), Var(0)
    for _ in loop_while(lambda: norm2 * scale * scale > _TAYLOR_NORM**2):
        scale.set(scale / 2)
        halvings += 1
    shrink = scale.get()
    p, q = su3.trace(square) * (shrink**2 / 2), su3.dot(x[0], su3.cross(x[1], x[2])) * shrink**3
    f0, f1, f2 = (number(1 / math.factorial(_TAYLOR_TERMS - 3 + k)) for k in range(3))
    for k in reversed(range(_TAYLOR_TERMS - 3)):
        f0, f1, f2 = number(1 / math.factorial(k)).plus(q, f2), f0.plus(p, f2), f1
    factors = su3.ComplexVar(f0), su3.ComplexVar(f1), su3.ComplexVar(f2)
    for _ in loop(halvings.get()):
        a, b, c = (each.get() for each in factors)
        cubic, quartic = b * c * 2, c * c
        squared = (a * a).plus(q, cubic), (a * b * 2).plus(p, cubic).plus(q, quartic), (a * c * 2).plus(b, b)
        for each, z in zip(factors, (*squared[:2], squared[2].plus(p, quartic)), strict=True):
            each.set(z)
    f0, f1, f2 = factors[0].get(), factors[1].get() * shrink, factors[2].get() * shrink**2
    return su3.shifted(su3.each(lambda a, b: (f1 * a).plus(f2, b), x, square), f0)


def _newton_step(m: Matrix, cofactors: Matrix, det: Complex, scale: Value) -> Matrix:
    """The mean of `scale` M and of the inverse of its adjoint."""
    own, invert = 0.5 * scale, det * (0.5 / (scale * det.norm2()))
    return su3.each(lambda x, c: (x * own).plus(invert, c.conj()), m, cofactors)


@operation(15)
def unitary_factor(m: Matrix, is_special: bool) -> Matrix:
    """Newton's iteration, scaled as Higham does. If the result `is_special`, its determinant is then divided out."""
    unitary, change, last = su3.MatrixVar(m), Var(1.0), su3.ComplexVar()
    for _ in loop_while(lambda: change > 1e-17):  # The error is half the square of the last change.
        old = unitary.get()
        cofactors = su3.cofactors(old)
        last.set(det := su3.dot(old[0], cofactors[0]))
        ratio = su3.real_inner(cofactors, cofactors) / (su3.real_inner(old, old) * det.norm2())
        unitary.set(new := _newton_step(old, cofactors, det, functions.sqrt(functions.sqrt(ratio))))
        difference = su3.each(Complex.__sub__, new, old)
        change.set(su3.real_inner(difference, difference))
    if not is_special:
        return unitary.get()
    angle = functions.arctan2(last.get().im, last.get().re) / 3
    phase = Complex(functions.cos(angle), -functions.sin(angle))
    return su3.each(lambda z: z * phase, unitary.get())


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
