"""Reliable updates: a Krylov method runs in 16 or 32 bits, between true residuals in double precision.

Each time its residual has fallen far enough, its solution is added to x and its residual is replaced by
b - M x. The search direction is kept unless the two residuals have drifted apart. If a cycle gains little while the
method stores its fields in 16 bits, the loop ends, and the solve goes on in 32.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcflow.kernel import Array, Buffer, Complex, Value, constant, select
from hpcflow.kernel.functions import isfinite, maximum, minimum, sqrt
from hpcflow.program import Block, If, Phase, Repeat, Run, read, update
from hpcflow.qcd.fermions.dslash import layout_conversion, schur
from hpcflow.qcd.fermions.dslash.clover_term import Diagonal
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, EVEN, HALF, ODD, SINGLE
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, Site, Sum, sweep
from hpcflow.qcd.fermions.dslash.temporal_gauge import turned
from hpcflow.qcd.fermions.operator import Operator
from hpcflow.qcd.fields import QUARK_CELL
from hpcflow.qcd.solvers.krylov import PARTIALS, Method, on_even
from hpcflow.qcd.solvers.solver_scalars import STOP_ALL, Column, entry, new_ledger, settle

START = 2.0**6
"""The norm of a cycle's first residual in its own units, which leaves 16-bit reals room both above and below."""
MARGIN = 0.9
"""The share of the tolerance that the iterated residual aims for."""
DRIFT = 2.0
"""The factor between the true and the iterated residual beyond which the method starts afresh."""
STALLS = 3
"""Updates in a row without progress, after which the method has failed."""
SLOW = 0.3
"""The fall of the true residual that a cycle in 16 bits must at least bring."""


class Cycle(NamedTuple):
    """The `fall` of the residual between two updates. Beyond its square, the precision has nothing to add.

    A long cycle gathers more rounding, and an update costs less beside it. So each iteration asks for less of a
    fall, by the factor `easing`.
    """

    fall: float
    easing: float


CYCLES = {HALF: Cycle(3e-3, 1.05), SINGLE: Cycle(1e-3, 1.0)}


def measure_source(first: int) -> Iterator[Phase]:
    source = (read("slices"), read("shifts"), first)
    for parity in (EVEN, ODD):
        yield Run(
            sweep,
            SITES,
            source,
            at_site=layout_conversion.source_norm,
            parity=parity,
            partials=PARTIALS,
            cell=QUARK_CELL,
            label="layout",
        )
        yield from settle(_add_to_source, 2, parity)


def restarted(iterations: NDArray[Any], norms: NDArray[Any]) -> NDArray[np.float64]:
    """The ledger of another round, whose residuals are relative to these norms, or to what `measure_source` adds."""
    ledger = new_ledger()
    entries = {"iterations": iterations, "source": norms**2, "scale": np.where(norms > 0, norms / START, 1)}
    for name, values in entries.items():
        entry(ledger, name)[: len(values)] = values
    return ledger


def solve(
    operator: Operator, method: Method, first: int, tolerance: float, most: int, unrolled: int, partly: bool
) -> Iterator[Phase]:
    """Improve "x 0" and "x 1" until the ledger's true residuals meet the tolerance, or stop falling.

    A pause comes just before a true residual, so the even sites, "p" and the ledger are all that a resumption needs.
    With `partly`, each column's residual counts only on the time slices that "watched" has a one for.
    """
    source, ledger = (read("slices"), read("shifts"), first), read("ledger")
    watched = read("watched") if partly else None

    def residual(parity: int, r: Any) -> list[Phase]:
        frames, x, diagonal = r and operator.frames(parity), read(f"x {parity}"), operator.diagonal(DOUBLE, parity)
        args = r, frames, x, diagonal, source, watched, ledger
        return operator.hop(_residual, parity, f"x {1 - parity}", DOUBLE, *args, partials=PARTIALS)

    odd = update("x 1"), operator.half_inverse(DOUBLE), source
    # A residual that has lost its other slices is no longer the one that the search direction was made for.
    terms = tolerance, most, *CYCLES[operator.inner], 0.0 if partly else DRIFT, operator.inner == HALF
    cycle = [
        *method.resume(),
        Run(_lower, update("done"), label="reduce"),
        Repeat([*method.iterate(operator, most)] * unrolled, until="done", replayable=True),
        on_even(_accumulate, update("x 0"), update("e"), operator.frames(EVEN), ledger, precision=DOUBLE),
        *settle(_rescale, 0, EVEN),
    ]
    yield Repeat(
        [
            *operator.hop(schur.eliminate, ODD, "x 0", DOUBLE, *odd, cell=QUARK_CELL),
            *residual(EVEN, update("r")),
            *settle(_judge, 1, EVEN, *terms, flag="finished"),
            If("finished", otherwise=cycle),
        ],
        until="finished",
        pausable=True,
    )
    # The odd sites' equations hold by construction, unless A is nearly singular. Convergence is claimed on all sites.
    yield from (*residual(ODD, None), *settle(_note_odd, 1, ODD))


def _lower(block: Block, flag: Array) -> None:
    flag.fill(False)


def _residual(
    site: Site,
    inputs: schur.Inputs,
    r: Buffer | None,
    frames: Buffer | None,
    x: Buffer,
    diagonal: Diagonal,
    source: Sequence[Any],
    watched: Buffer | None,
    ledger: Buffer,
    *,
    links: Links,
    dagger: bool,
) -> list[Sum]:
    """r = g (b - M x) / scale."""
    norm, inverse = Sum(), 1 / Column(ledger, site.column)["scale"]
    if watched is not None:
        inverse *= watched[site.time() * site.layout.columns + site.column]
    applied = schur.applied(site, inputs, x, diagonal, links, dagger)
    values = [
        (b - z) * inverse for b, z in zip(layout_conversion.read_source(site, source, QUARK_CELL), applied, strict=True)
    ]
    for value in values:
        norm.add_real_part(value, value)
    if r is not None:
        site.spinor(r).overwrite(turned(site, frames, values))
    return [norm]


def _usable(column: Column) -> Value:
    """Whether the last cycle left a correction worth adding. A method that broke down did not."""
    return column["norm"] < column["start"] * 1e4


def _accumulate(site: Site, x: Buffer, e: Buffer, frames: Buffer | None, ledger: Buffer) -> None:
    column, total, correction = Column(ledger, site.column), site.spinor(x), site.spinor(e)
    usable, scale, zero = _usable(column), column["scale"], constant(0, e.dtype)
    for k, z in enumerate(turned(site, frames, correction, back=True)):
        # A column at rest adds zero times its fields, which is not a number where they have overflowed 16 bits.
        sound = usable & isfinite(z.re + z.im)
        total[k] = total[k].plus(scale, Complex(select(sound, z.re, 0), select(sound, z.im, 0)))
        correction[k] = Complex(zero, zero)


def _add_to_source(column: Column, sums: Sequence[Value]) -> None:
    column["source"] += sums[0]
    column["entries"] += sums[1]
    column["scale"] = select(column["source"] > 0, sqrt(column["source"]) / START, 1.0)


def _rescale(column: Column, sums: Sequence[Value]) -> None:
    """Choose the next cycle's units, in which its residual is expected to start at `START`."""
    usable = _usable(column) & (column["norm"] > 0)
    shrink = select(usable, sqrt(maximum(column["norm"], column["start"] * 1e-24)) / START, 1.0)
    column["scale"] *= shrink
    column["keep"] = select(usable & column.moving, 1 / shrink, 0.0)
    column["norm"] /= shrink * shrink


def _judge(
    column: Column,
    sums: Sequence[Value],
    tolerance: Value,
    most: Value,
    fall: Value,
    easing: Value,
    drift: Value,
    half: Value,
) -> Value:
    """Take a true residual, and set the next cycle's goals."""
    norm, unit = sums[0], column["source"] / (column["scale"] * column["scale"])
    true = select(norm == 0, 0.0, sqrt(norm / unit))
    column["stalls"] = select(true < MARGIN * column["best"], 0.0, column["stalls"] + 1)
    slow = ~(true < SLOW * column["best"]) & (~(true < 10 * tolerance) | (column["stalls"] > 0))
    column["true"], column["best"] = true, minimum(true, column["best"])
    column["keep"] = select(norm < drift * drift * column["norm"], column["keep"], 0.0)
    column["final"] = (MARGIN * tolerance) ** 2 * unit
    column["goal"], column["floor"] = norm * fall**2, maximum(norm * fall**4, column["final"])
    column["norm"] = column["start"] = column["lowest"] = norm
    column["idle"], column["easing"] = 0.0, easing * easing
    column["moving"] = (
        (true > (1 + MARGIN) / 2 * tolerance) & (column["stalls"] < STALLS) & (column["iterations"] < most)
    )
    column["coarse"] = coarse = half & column.moving & slow
    return select(coarse, STOP_ALL, column.moving)


def _note_odd(column: Column, sums: Sequence[Value]) -> None:
    column["odd"] = select(sums[0] == 0, 0.0, sqrt(sums[0] / column["source"]) * column["scale"])
