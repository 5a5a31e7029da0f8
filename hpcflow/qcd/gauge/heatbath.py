"""Monte Carlo updates for the Wilson gauge action, S = -(beta/3) sum Re tr of the plaquettes.

A link is updated in its three SU(2) subgroups in turn, as Cabibbo and Marinari proposed. An SU(2) matrix, or a
multiple of one, is held as its first row (a, b); the second is (-conj(b), conj(a)).
"""

from __future__ import annotations

from collections.abc import Callable
from math import tau
from typing import TypeAlias

from hpcflow.kernel import Complex, Value, Var, loop, loop_while, otherwise, select, when
from hpcflow.kernel.functions import cos, expm1, log, log1p, maximum, sin, sqrt
from hpcflow.lattice import Expression, Numbers, iterate, on_parity
from hpcflow.lattice.algebra.matrices import at_each_site
from hpcflow.lattice.algebra.sites import site_number
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.operations import integer_in, key_in, number, operation
from hpcflow.lattice.kernels.philox import Stream, halves
from hpcflow.lattice.kernels.su3 import Matrix
from hpcflow.qcd.gauge.paths import Links, staples

Pair: TypeAlias = tuple[Complex, Complex]


def _times(left: Pair, right: Pair) -> Pair:
    (a, b), (c, d) = left, right
    return (a * c).plus(-b, d.conj()), (a * d).plus(b, c.conj())


def _draw(stream: Stream, subgroup: Value, alpha: Value) -> Pair:
    """An SU(2) matrix with the weight exp(alpha x), where x is half its trace."""
    x, accepted, draw = Var(0.0), Var(False), Var(subgroup + 3)
    for _ in loop_while(lambda: ~accepted):
        u = stream.uniform(draw)
        with when(alpha > 2):  # Kennedy and Pendleton's proposal, which is seldom accepted at small alpha.
            x.set(1 + (log(u[0]) + log(u[1]) * cos(tau * u[2]) ** 2) / alpha)
            accepted.set(u[3] ** 2 <= (1 + x) / 2)
        with otherwise():  # Creutz's. A NaN ends the loop here.
            x.set(1 + log1p(u[0] * expm1(-2 * alpha)) / alpha)
            accepted.set(~(u[3] ** 2 > 1 - x**2))
        draw += 3
    u = stream.uniform(subgroup)
    radius, height = sqrt(maximum(1 - x**2, 0)), 2 * u[0] - 1
    ring = radius * sqrt(1 - height**2)
    return Complex(x.get(), radius * height), Complex(ring * cos(tau * u[1]), ring * sin(tau * u[1]))


def in_subgroups(link: Matrix, around: Matrix, choose: Callable[[Value, Pair, Value], Pair]) -> Matrix:
    """Multiply a link by a matrix of each subgroup: the one with the least action, and then the one that is chosen.

    `choose` gets the subgroup's number, the former matrix, and the size of the link's action in the subgroup.
    """
    sides, updated = su3.MatrixVar(su3.each(Complex.conj, around)), su3.MatrixVar(link)
    for subgroup in loop(3):
        # The code always updates the first two rows. The rows are rotated after each subgroup.
        u, s = updated.get(), sides.get()
        w = [[su3.dot(u[i], s[j]) for j in range(2)] for i in range(2)]
        a, b = w[0][0].conj() + w[1][1], w[1][0].conj() - w[0][1]
        size = sqrt(a.norm2() + b.norm2())
        scale = select(size > 0, 1 / size, 0)
        best = (a * scale + select(size > 0, 0.0, 1.0), b * scale)
        a, b = _times(choose(subgroup, best, size), best)
        upper = [(a * x).plus(b, y) for x, y in zip(u[0], u[1], strict=True)]
        lower = [(a.conj() * y).plus(-b.conj(), x) for x, y in zip(u[0], u[1], strict=True)]
        updated.set([lower, u[2], upper])
        sides.set([s[1], s[2], s[0]])
    return su3.unitarise(*updated.get()[:2])


@operation(8)
def _reflected(link: Matrix, around: Matrix) -> Matrix:
    return in_subgroups(link, around, lambda subgroup, best, size: best)


@operation(60)
def _heated(link: Matrix, around: Matrix, beta: Matrix, key: Matrix, place: Matrix, sweep: Matrix) -> Matrix:
    stream = Stream(key_in(key), integer_in(place), integer_in(sweep))
    return in_subgroups(
        link, around, lambda subgroup, best, size: _draw(stream, subgroup, maximum(beta[0][0].re * size / 3, 1e-30))
    )


@operation(40)
def _noisy(key: Matrix, place: Matrix, centre: Matrix) -> Matrix:
    stream, rows = Stream(key_in(key), integer_in(place)), su3.MatrixVar()
    for draw in loop(3):
        u, drawn = stream.uniform(draw), rows.get()
        normal = [Complex(cos(tau * v), sin(tau * v)) * sqrt(-log(r)) for r, v in (u[:2], u[2:])]
        rows.set([[*drawn[0][1:], normal[0]], [*drawn[1][1:], normal[1]], drawn[2]])
    noisy = su3.shifted(rows.get(), number(centre[0][0].re))
    return su3.unitarise(noisy[0], noisy[1])


def random_links(dims: tuple[int, ...], key: int, centre: float) -> list[Expression]:
    """Links from `centre` times the identity plus Gaussian noise, which for 0 gives the Haar measure."""
    return [at_each_site(_noisy, (3, 3), halves(key), 4 * site_number(dims) + mu, centre) for mu in range(4)]


def _update_all(rule: Callable[[Expression, Expression, int], Expression], links: Links) -> list[Expression]:
    """`rule(link, staples, mu)` for each direction in turn, on the even sites and then on the odd ones."""
    U = list(links)
    for mu in range(4):
        for parity in range(2):
            U[mu] = on_parity(parity, rule(U[mu], staples(U, mu), mu), U[mu])
    return U


def overrelax(U: Links) -> list[Expression]:
    """One reflection of every link, which leaves the action as it is."""
    return _update_all(lambda link, around, mu: at_each_site(_reflected, (3, 3), link, around), U)


def sweep(U: Links, beta: float, reflections: int, key: int, count: Numbers) -> list[Expression]:
    """One heatbath update of every link, with the random numbers of the sweep `count`, and then the reflections."""

    def heated(link: Expression, around: Expression, mu: int) -> Expression:
        return at_each_site(_heated, (3, 3), link, around, beta, halves(key), 4 * site_number(link) + mu, count)

    U = _update_all(heated, U)
    return iterate(overrelax, U, reflections) if reflections else U
