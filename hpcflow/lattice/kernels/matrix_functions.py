"""The exponential of a colour matrix and its nearest unitary matrix, inside kernels.

By Cayley and Hamilton, a function of a 3 x 3 matrix is a polynomial of the second degree in it. So both need only a few
numbers to be iterated, and two products of matrices at most.
"""

from __future__ import annotations

import math

from hpcflow.kernel import Complex, Value, Var, constant, fma, loop, loop_while, select
from hpcflow.kernel.functions import sqrt
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.su3 import Matrix

_TAYLOR_TERMS, _TAYLOR_NORM = 17, 0.9
"""For a matrix of that norm, the first term that the exponential's series leaves out is below 1e-16."""
_WELL_CONDITIONED = 0.02
"""The polar formula loses at most a digit if its denominator is this share of the cubed sum of the singular values."""


def exp_of_traceless(x: Matrix) -> Matrix:
    square = su3.multiply(x, x)
    factors = _exp_factors(su3.trace(square) / 2, su3.dot(x[0], su3.cross(x[1], x[2])), 1, su3.real_inner(x, x))
    return _polynomial(factors, x, square)


def exp_in_algebra(x: Matrix) -> Matrix:
    """The same for a matrix that is also antihermitian. It takes half the work, as only one triangle counts."""
    a, b, c, (i, j, k) = x[0][1], x[0][2], x[1][2], (x[n][n].im for n in range(3))
    aa, bb, cc, ac = a.norm2(), b.norm2(), c.norm2(), a * c
    diagonal = -fma(i, i, aa + bb), -fma(j, j, aa + cc), -fma(k, k, bb + cc)
    upper = (-b * c.conj()).plus(-k, a * 1j), ac.plus(-j, b * 1j), (-a.conj() * b).plus(-i, c * 1j)
    norm2 = -(diagonal[0] + diagonal[1] + diagonal[2])
    determinant_over_i = fma(i, cc - j * k, fma(j, bb, k * aa)) - 2 * (ac * b.conj()).im
    first, second, third = (Complex(each, constant(0, each.dtype)) for each in diagonal)
    square = [[first, *upper[:2]], [upper[0].conj(), second, upper[2]], [upper[1].conj(), upper[2].conj(), third]]
    return _polynomial(_exp_factors(norm2 * -0.5, determinant_over_i, 1j, norm2), x, square)


def _exp_factors(p: Complex | Value, q: Complex | Value, turn: complex, norm2: Value) -> list[Complex]:
    """The factors of 1, X and X^2 in exp(X), where X^3 = p X + `turn` q.

    Horner's rule finds them for X halved until it is small, and they are then squared as often.
    """
    scale, halvings = Var(1.0), Var(0)
    for _ in loop_while(lambda: norm2 * scale * scale > _TAYLOR_NORM**2):
        scale.set(scale / 2)
        halvings += 1
    shrink = scale.get()
    p, q = p * shrink**2, q * shrink**3

    def term(k: int) -> Complex:
        return Complex(constant(1 / math.factorial(k), shrink.dtype), constant(0, shrink.dtype))

    f0, f1, f2 = map(term, range(_TAYLOR_TERMS - 3, _TAYLOR_TERMS))
    for k in reversed(range(_TAYLOR_TERMS - 3)):
        f0, f1, f2 = term(k).plus(q, f2 * turn), f0.plus(p, f2), f1
    factors = su3.ComplexVar(f0), su3.ComplexVar(f1), su3.ComplexVar(f2)
    for _ in loop(halvings.get()):
        a, b, c = (each.get() for each in factors)
        cubic, quartic = b * c * 2, c * c
        factors[0].set((a * a).plus(q, cubic * turn))
        factors[1].set((a * b * 2).plus(p, cubic).plus(q, quartic * turn))
        factors[2].set((a * c * 2).plus(b, b).plus(p, quartic))
    return [factors[0].get(), factors[1].get() * shrink, factors[2].get() * shrink**2]


def _polynomial(factors: list[Complex], x: Matrix, square: Matrix) -> Matrix:
    return su3.shifted(su3.each(lambda a, b: (factors[1] * a).plus(factors[2], b), x, square), factors[0])


def nearest_unitary(m: Matrix, is_special: bool) -> Matrix:
    """M (M^dagger M)^(-1/2). If it `is_special`, the principal cube root of its determinant is divided out.

    Rounding leaves the result for an ill-conditioned matrix slightly off unitary, so it is then projected again.
    """
    unitary, again = su3.MatrixVar(m), Var(True)
    for _ in loop_while(again.get):
        projected, condition = _polar_factor(unitary.get(), is_special)
        unitary.set(projected)
        again.set(condition < _WELL_CONDITIONED)
    return unitary.get()


def _polar_factor(m: Matrix, is_special: bool) -> tuple[Matrix, Value]:
    """((|M|^2 + e2) M - M M^dagger M + e1 e3 M^(-dagger)) / (e1 e2 - e3), and that denominator over e1^3.

    e1, e2 and e3 are the elementary symmetric polynomials of the singular values.
    """
    cofactors = su3.cofactors(m)
    det, norm2 = su3.dot(m[0], cofactors[0]), su3.real_inner(m, m)
    e3 = sqrt(det.norm2())
    e1, e2 = _symmetric_polynomials(norm2, su3.real_inner(cofactors, cofactors), e3)
    phase, denominator = det * (1 / e3), fma(e1, e2, -e3)
    # The upper triangle of M M^dagger gives the lower one.
    gram = {(a, b): su3.dot(m[a], [z.conj() for z in m[b]]) for a in range(3) for b in range(a, 3)}
    left = [[-gram[a, b] if a <= b else -gram[b, a].conj() for b in range(3)] for a in range(3)]
    product = su3.multiply(su3.shifted(left, Complex(norm2 + e2, constant(0, e2.dtype))), m)
    scale, inverse_part = 1 / denominator, phase * e1
    factor = _inverse_cube_root(phase) * scale if is_special else scale
    unitary = su3.each(lambda z, cofactor: z.plus(inverse_part, cofactor.conj()) * factor, product, cofactors)
    return unitary, denominator / e1**3


def _symmetric_polynomials(norm2: Value, cofactor_norm2: Value, e3: Value) -> tuple[Value, Value]:
    """e1 and e2, which solve e1^2 = |M|^2 + 2 e2 and e2^2 = |cofactors|^2 + 2 e1 e3.

    Newton's method for e2 starts from its upper bound. Its error is about the square of its last step.
    """
    e2, step = Var(sqrt(3 * cofactor_norm2)), Var(math.inf)
    for _ in loop_while(lambda: step > 1e-8 * e2):
        e1 = sqrt(fma(2, e2, norm2))
        step.set(e1 * fma(e2, e2, -fma(2 * e1, e3, cofactor_norm2)) / (2 * fma(e1, e2, -e3)))
        e2.set(e2 - step)
    return sqrt(fma(2, e2, norm2)), e2.get()


def _inverse_cube_root(w: Complex) -> Complex:
    """exp(-i angle / 3) for w = exp(i angle), with no trigonometric function, which a CPU would call for each lane."""

    def normalised(z: Complex) -> Complex:
        return z * (1 / sqrt(z.norm2()))

    on_right = w.re > 0
    upwards = select(w.im < 0, w.re - 1, 1 - w.re)
    half = normalised(Complex(select(on_right, 1 + w.re, abs(w.im)), select(on_right, w.im, upwards)))
    # This start is within 0.06 of the root, and each step cubes the error.
    root = normalised(half * 2 + 1).conj()
    for _ in range(3):
        error = 1 - (w * root) * (root * root)
        root = root.plus(root * error, error * (2 / 9) + 1 / 3)
    return root
