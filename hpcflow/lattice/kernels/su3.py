"""Colour algebra inside kernels: a vector is three `Complex` values, and a matrix three rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from hpcflow.kernel import Buffer, Complex, Value, Var, fma
from hpcflow.kernel.functions import sqrt
from hpcflow.kernel.ir.values import Operand

Vector: TypeAlias = Sequence[Complex]
Matrix: TypeAlias = Sequence[Vector]

ELEMENTS = 9
"""The complex numbers of a stored matrix, which lie row by row."""


def load(buffer: Buffer) -> Matrix:
    """The matrix at the start of a complex buffer."""
    return [[buffer[3 * a + b] for b in range(3)] for a in range(3)]


def store(buffer: Buffer, m: Matrix) -> None:
    for a in range(3):
        for b in range(3):
            buffer[3 * a + b] = m[a][b]


def each(function: Callable[..., Complex], *matrices: Matrix) -> Matrix:
    """Apply a function element by element."""
    return [list(map(function, *rows)) for rows in zip(*matrices, strict=True)]


def dagger(m: Matrix) -> Matrix:
    return [[z.conj() for z in column] for column in zip(*m, strict=True)]


def dot(u: Vector, v: Vector, start: Complex | None = None) -> Complex:
    """start + sum_a u_a v_a, with no conjugate."""
    total = u[0] * v[0] if start is None else start.plus(u[0], v[0])
    for a, b in zip(u[1:], v[1:], strict=True):
        total = total.plus(a, b)
    return total


def apply(m: Matrix, v: Vector) -> Vector:
    return [dot(row, v) for row in m]


def multiply(a: Matrix, b: Matrix) -> Matrix:
    columns = list(zip(*b, strict=True))
    return [[dot(row, column) for column in columns] for row in a]


def trace(m: Matrix) -> Complex:
    return m[0][0] + m[1][1] + m[2][2]


def cross(u: Vector, v: Vector) -> Vector:
    return [(u[i] * v[j]).plus(-u[j], v[i]) for i, j in ((1, 2), (2, 0), (0, 1))]


def third_row(row0: Vector, row1: Vector) -> Vector:
    """conj(row0 x row1), which completes an SU(3) matrix."""
    return [z.conj() for z in cross(row0, row1)]


def norm2(v: Vector) -> Value:
    return v[0].norm2() + v[1].norm2() + v[2].norm2()


def unitarise(row0: Vector, row1: Vector) -> Matrix:
    """The SU(3) matrix that Gram-Schmidt makes of two rows."""

    def normalised(v: Vector) -> Vector:
        scale = 1 / sqrt(norm2(v))
        return [z * scale for z in v]

    first = normalised(row0)
    overlap = -dot([z.conj() for z in first], row1)
    second = normalised([z.plus(overlap, u) for z, u in zip(row1, first, strict=True)])
    return [first, second, third_row(first, second)]


def cofactors(m: Matrix) -> Matrix:
    """det(m) times the transpose of its inverse."""
    return [cross(m[1], m[2]), cross(m[2], m[0]), cross(m[0], m[1])]


def inner(a: Matrix, b: Matrix) -> Complex:
    """tr(a^dagger b)."""
    return dot([z.conj() for row in a for z in row], [z for row in b for z in row])


def real_inner(a: Matrix, b: Matrix) -> Value:
    """Re tr(a^dagger b)."""
    pairs = [(x, y) for rows in zip(a, b, strict=True) for x, y in zip(*rows, strict=True)]
    re, im = pairs[0][0].re * pairs[0][1].re, pairs[0][0].im * pairs[0][1].im
    for x, y in pairs[1:]:
        re, im = fma(x.re, y.re, re), fma(x.im, y.im, im)
    return re + im


def antihermitian(m: Matrix, scale: Operand) -> Matrix:
    """scale (m - m^dagger)."""
    return each(lambda a, b: (a - b) * scale, m, dagger(m))


def shifted(m: Matrix, z: Complex) -> Matrix:
    """m plus z times the identity."""
    return [[m[a][b] + z if a == b else m[a][b] for b in range(3)] for a in range(3)]


class ComplexVar:
    """A complex number that is carried through loops and conditions, as a real one is by a `Var`."""

    def __init__(self, initial: Complex | complex = 0j) -> None:
        self._re, self._im = Var(initial.real), Var(initial.imag)

    def get(self) -> Complex:
        return Complex(self._re.get(), self._im.get())

    def set(self, z: Complex) -> None:
        self._re.set(z.re)
        self._im.set(z.im)


class MatrixVar:
    """A matrix that is carried through loops and conditions. It starts as zero unless it is given."""

    def __init__(self, initial: Matrix | None = None) -> None:
        self._elements = [[ComplexVar(initial[a][b] if initial else 0j) for b in range(3)] for a in range(3)]

    def get(self) -> Matrix:
        return [[element.get() for element in row] for row in self._elements]

    def set(self, m: Matrix) -> None:
        for elements, row in zip(self._elements, m, strict=True):
            for element, z in zip(elements, row, strict=True):
                element.set(z)

    def add_product(self, a: Matrix, b: Matrix) -> None:
        columns = list(zip(*b, strict=True))
        for elements, row in zip(self._elements, a, strict=True):
            for element, column in zip(elements, columns, strict=True):
                element.set(dot(row, column, element.get()))
