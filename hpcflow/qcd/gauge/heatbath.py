"""Monte Carlo updates for the Wilson gauge action, S = -(beta/3) sum Re tr of the plaquettes.

A link is updated in its three SU(2) subgroups in turn, as Cabibbo and Marinari proposed. An SU(2) matrix, or a
multiple of one, is held as its first row (a, b); the second is (-conj(b), conj(a)).
"""

from __future__ import annotations

from math import tau
from typing import TypeAlias

from hpcflow.kernel import Buffer, Complex, Thread, Value, Var, loop, loop_while, otherwise, select, when
from hpcflow.kernel.functions import cos, expm1, log, log1p, maximum, sin, sqrt
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.philox import Stream
from hpcflow.qcd.plain_layout import PlainSite, each_site, link_at, staples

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


def update_links(
    thread: Thread,
    count: Value,
    links: Buffer,
    sites: Buffer,
    mu: Value,
    beta: Value,
    random_state: Buffer,
    heat: Value,
) -> None:
    """A heatbath step if `heat` holds, or else overrelaxation, for U_mu on sites of one parity.

    `random_state` holds the random key and the number of the sweep.
    """
    for index, own in each_site(thread, count):
        site = PlainSite(sites, index)
        sides, here = (
            su3.MatrixVar(su3.each(Complex.conj, staples(links, site, mu))),
            link_at(links, site.position, mu),
        )
        link = su3.MatrixVar(su3.load(here))
        for subgroup in loop(3):
            # The code always updates the first two rows. The rows are rotated after each subgroup.
            u, s = link.get(), sides.get()
            w = [[su3.dot(u[i], s[j]) for j in range(2)] for i in range(2)]
            a, b = w[0][0].conj() + w[1][1], w[1][0].conj() - w[0][1]
            size = sqrt(a.norm2() + b.norm2())
            scale = select(size > 0, 1 / size, 0)
            best = (a * scale + select(size > 0, 0.0, 1.0), b * scale)
            first = su3.ComplexVar(best[0]), su3.ComplexVar(best[1])
            with when(heat):
                stream = Stream(random_state[0], site.number * 4 + mu, random_state[1])
                for cell, z in zip(first, _draw(stream, subgroup, maximum(beta * size / 3, 1e-30)), strict=True):
                    cell.set(z)
            a, b = _times((first[0].get(), first[1].get()), best)
            upper = [(a * x).plus(b, y) for x, y in zip(u[0], u[1], strict=True)]
            lower = [(a.conj() * y).plus(-b.conj(), x) for x, y in zip(u[0], u[1], strict=True)]
            link.set([lower, u[2], upper])
            sides.set([s[1], s[2], s[0]])
        updated = su3.unitarise(*link.get()[:2])
        with when(own):
            su3.store(here, updated)


def random_links(thread: Thread, count: Value, links: Buffer, sites: Buffer, key: Value, centre: Value) -> None:
    """Links from `centre` times the identity plus Gaussian noise, which for 0 gives the Haar measure."""
    for index, _ in each_site(thread, count):
        number = PlainSite(sites, index).number
        for mu in loop(4):
            stream, rows = Stream(key, number * 4 + mu), su3.MatrixVar()
            for draw in loop(3):
                u, drawn = stream.uniform(draw), rows.get()
                normal = [Complex(cos(tau * v), sin(tau * v)) * sqrt(-log(r)) for r, v in (u[:2], u[2:])]
                rows.set([[*drawn[0][1:], normal[0]], [*drawn[1][1:], normal[1]], drawn[2]])
            noisy = su3.shifted(rows.get(), Complex(centre, centre * 0))
            su3.store(link_at(links, index, mu), su3.unitarise(noisy[0], noisy[1]))
