"""Stout and APE smearing of the links."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count as naturals

from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, Var, loop, loop_while, when
from hpcflow.kernel.functions import arctan2, cbrt, cos, sin, sqrt
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Job, Phase, Program, Rename, Repeat, Run, job, read, update
from hpcflow.qcd.argument_rules import ALPHA, RHO, check_counts, smeared_axes
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.plain_layout import Lattice, PlainSite, each_site, launch_on_sites, link, link_at, staples

Rule = Callable[..., su3.Matrix]


def _stout(u: su3.Matrix, around: su3.Matrix, rho: Value, terms: Value) -> su3.Matrix:
    """exp(X) U, where X is the traceless antihermitian part of rho staples U^dagger.

    By Cayley and Hamilton X^3 = p X + q, so Horner's rule for the series needs only the factors of 1, X and X^2.
    """
    x = su3.antihermitian(su3.multiply(around, su3.dagger(u)), rho / 2)
    x = su3.shifted(x, su3.trace(x) * (-1 / 3))
    square = su3.multiply(x, x)
    p, q = su3.trace(square).re / 2, su3.inner(x, square) * (-1 / 3)
    factors = su3.ComplexVar(1 + 0j), su3.ComplexVar(), su3.ComplexVar()
    for k in loop(terms):
        (f0, f1, f2), weight = (cell.get() for cell in factors), 1 / (terms - k)
        for cell, z in zip(factors, (q * f2 * weight + 1, f0.plus(p, f2) * weight, f1 * weight), strict=True):
            cell.set(z)
    f0, f1, f2 = (cell.get() for cell in factors)
    return su3.multiply(su3.shifted(su3.each(lambda a, b: (f1 * a).plus(f2, b), x, square), f0), u)


def _ape(u: su3.Matrix, around: su3.Matrix, own: Value, each: Value) -> su3.Matrix:
    """Project `own` U + `each` times the staples to SU(3).

    Newton's scaled iteration gives the unitary factor, and the phase of its determinant is then divided out.
    """
    unitary = su3.MatrixVar(su3.each(lambda z, s: (z * own).plus(each, s), u, around))
    change, determinant = Var(1.0), su3.ComplexVar()
    for _ in loop_while(lambda: change > 1e-20):
        old = unitary.get()
        cofactors = su3.cofactors(old)
        determinant.set(det := su3.dot(old[0], cofactors[0]))
        size = cbrt(sqrt(det.norm2()))
        shrink, invert = 0.5 / size, det * (0.5 * size / det.norm2())
        unitary.set(new := su3.each(lambda x, c, a=shrink, b=invert: (x * a).plus(b, c.conj()), old, cofactors))
        difference = su3.each(Complex.__sub__, new, old)
        change.set(su3.real_inner(difference, difference))
    angle = arctan2(determinant.get().im, determinant.get().re) / 3
    phase = Complex(cos(angle), -sin(angle))
    return su3.each(lambda z: z * phase, unitary.get())


def smear_links(
    thread: Thread,
    count: Value,
    new: Buffer,
    old: Buffer,
    sites: Buffer,
    axes: Value,
    weights: tuple[Value, ...],
    rule: Rule,
) -> None:
    for index, _ in each_site(thread, count):
        site = PlainSite(sites, index)
        for mu in loop(4):
            with when((axes >> mu) & 1):
                around = staples(old, site, mu, axes)
                su3.store(link_at(new, site.position, mu), rule(link(old, site.position, mu), around, *weights))


def _smear(
    block: Block, new: Array, old: Array, sites: Array, axes: int, weights: tuple[float, ...], rule: Rule
) -> None:
    launch_on_sites(block.device, smear_links, len(sites), new, old, sites, axes, weights, rule=rule)


def _smeared(gauge: Gauge, steps: int, axes: Sequence[int], rule: Rule, *weights: float) -> Job[Gauge]:
    gauge = yield from accept_gauge(gauge)
    check_counts(steps=steps)
    links, lattice = gauge.links, Lattice(gauge.links.distribution)
    mask = sum(1 << mu for mu in axes)
    smear = Run(_smear, update("new"), read("old"), read("sites"), mask, weights, rule)
    phases: list[Phase] = [
        Run(lattice.sites, makes="sites"),
        *(Run(lattice.shadow.pad, read("links"), makes=name) for name in ("old", "new")),
        Repeat([*lattice.reflect("old"), smear, Rename({"old": "new", "new": "old"})], limit=steps),
        Run(lattice.shadow.crop, read("old"), makes="smeared"),
    ]
    outcome = yield Program("smear_links", len(links.blocks), phases, {"links": links.blocks}, outputs=["smeared"])
    return Gauge(replace(links, blocks=outcome.outputs["smeared"]), gauge.configuration, gauge.open_time)


@job
def stout(gauge: Gauge, rho: float, steps: int = 1, directions: str | Sequence[str | int] = "all") -> Job[Gauge]:
    """Morningstar and Peardon's smearing. Links and staples outside `directions` take no part."""
    RHO.check(rho)
    # Each of at most six staples adds at most 2/sqrt(3) to the norm of the exponent.
    terms = next(n for n in naturals(1) if (7 * rho) ** n / math.factorial(n) < 1e-17)
    return (yield from _smeared(gauge, steps, smeared_axes(directions), _stout, float(rho), terms))


@job
def ape(gauge: Gauge, alpha: float, steps: int = 1, directions: str | Sequence[str | int] = "all") -> Job[Gauge]:
    """Replace U by (1 - alpha) U plus alpha times the mean of its staples, projected to SU(3)."""
    ALPHA.check(alpha)
    axes = smeared_axes(directions)
    return (yield from _smeared(gauge, steps, axes, _ape, 1.0 - alpha, alpha / (2 * len(axes) - 2)))
