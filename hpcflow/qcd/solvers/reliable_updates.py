"""Reliable updates: a Krylov method runs in sloppy precision, between true residuals in double precision.

Each time the iterated residual has fallen far enough, the method's correction is added to x, and its residual is
replaced by b - M x. The search direction is kept unless the two residuals have drifted apart. A cycle is the iterations
between two updates. If a cycle in 16 bits gains little, the loop ends, and the solve goes on in 32.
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
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, Site, Sum, launch_site_kernel
from hpcflow.qcd.fermions.dslash.temporal_gauge import transformed
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.fields import QUARK_CELL
from hpcflow.qcd.solvers.krylov import PARTIALS, KrylovMethod, on_even
from hpcflow.qcd.solvers.solver_scalars import STOP_ALL, RhsScalars, new_scalars, reduce_and_update, scalar_row

INITIAL_NORM = 2.0**6
"""Each cycle scales its first residual to this norm, which leaves 16-bit reals room both above and below."""
TARGET_SHARE = 0.9
"""The share of the tolerance that the iterated residual aims for."""
MAX_DRIFT = 2.0
"""If the true residual exceeds the iterated one by this factor, the search direction is dropped."""
MAX_STALLED_UPDATES = 3
"""After this many updates in a row without progress, the method has failed."""
LEAST_HALF_REDUCTION = 0.3
"""A cycle in 16 bits must reduce the true residual by at least this factor."""


class UpdateCriterion(NamedTuple):
    """A reliable update is due once the residual has fallen by the factor `reduction`, which is QUDA's delta.

    A right-hand side that waits for the others stops at the square of that, as the sloppy precision can gain no more. A
    long cycle gathers more rounding errors, and an update costs less beside it. So each iteration loosens the criterion
    by the factor `relaxation`.
    """

    reduction: float
    relaxation: float


UPDATE_CRITERIA = {HALF: UpdateCriterion(3e-3, 1.05), SINGLE: UpdateCriterion(1e-3, 1.0)}


def source_arguments(first: int) -> tuple[Any, ...]:
    """The source of the batch that starts at the right-hand side `first`, as `read_source` takes it in a kernel."""
    return read("slices"), read("shifts"), first


def measure_source(first: int) -> Iterator[Phase]:
    """Phases that add |b|^2 to the solver scalars, for the right-hand sides from `first` on."""
    source = source_arguments(first)
    for parity in (EVEN, ODD):
        yield Run(
            launch_site_kernel,
            SITES,
            source,
            at_site=layout_conversion.source_norm,
            parity=parity,
            partials=PARTIALS,
            cell=QUARK_CELL,
            label="layout",
        )
        yield from reduce_and_update(_add_to_source, 2, parity)


def scalars_for_restart(iterations: NDArray[Any], norms: NDArray[Any]) -> NDArray[np.float64]:
    """Fresh solver scalars, whose residuals are relative to `norms`. Pass zeros if `measure_source` will add those."""
    scalars = new_scalars()
    entries = {"iterations": iterations, "b2": norms**2, "scale": np.where(norms > 0, norms / INITIAL_NORM, 1)}
    for name, values in entries.items():
        scalar_row(scalars, name)[: len(values)] = values
    return scalars


def solve(
    operator: DiracOperator,
    method: KrylovMethod,
    first: int,
    tolerance: float,
    max_iterations: int,
    unrolled: int,
    masked: bool,
) -> Iterator[Phase]:
    """Phases that improve "x 0" and "x 1", the even and odd solution, until the true residuals converge or stall.

    The loop pauses just before a true residual, so "x 0", "p" and the solver scalars are all that it needs to resume.
    If it is `masked`, a residual counts only on the time slices for which the value "slice_mask" has a one.
    """
    source, scalars = source_arguments(first), read("scalars")
    slice_mask = read("slice_mask") if masked else None

    def residual(parity: int, r: Any) -> list[Phase]:
        transform = r and operator.transform(parity)
        x, diagonal = read(f"x {parity}"), operator.diagonal(DOUBLE, parity)
        args = r, transform, x, diagonal, source, slice_mask, scalars
        return operator.dslash(_residual, parity, f"x {1 - parity}", DOUBLE, *args, partials=PARTIALS)

    odd = update("x 1"), operator.half_inverse(DOUBLE), source
    # Masking changes the residual that the search direction was built for, so a drift of 0 always drops the direction.
    drift = 0.0 if masked else MAX_DRIFT
    terms = tolerance, max_iterations, *UPDATE_CRITERIA[operator.sloppy], drift, operator.sloppy == HALF
    cycle = [
        *method.resume(),
        Run(_clear_flag, update("done"), label="reduce"),
        Repeat([*method.iterate(operator, max_iterations)] * unrolled, until="done", replayable=True),
        on_even(_accumulate, update("x 0"), update("e"), operator.transform(EVEN), scalars, precision=DOUBLE),
        *reduce_and_update(_rescale, 0, EVEN),
    ]
    yield Repeat(
        [
            *operator.dslash(schur.eliminate_odd, ODD, "x 0", DOUBLE, *odd, cell=QUARK_CELL),
            *residual(EVEN, update("r")),
            *reduce_and_update(_reliable_update, 1, EVEN, *terms, flag="finished"),
            If("finished", otherwise=cycle),
        ],
        until="finished",
        pausable=True,
    )
    # The odd sites' equations hold by construction, unless A is nearly singular. Convergence is claimed on all sites.
    yield from (*residual(ODD, None), *reduce_and_update(_record_odd_residual, 1, ODD))


def _clear_flag(block: Block, flag: Array) -> None:
    flag.fill(False)


def _residual(
    site: Site,
    inputs: schur.Inputs,
    r: Buffer | None,
    transform: Buffer | None,
    x: Buffer,
    diagonal: Diagonal,
    source: Sequence[Any],
    slice_mask: Buffer | None,
    scalars: Buffer,
    *,
    links: Links,
    dagger: bool,
) -> list[Sum]:
    """r = g (b - M x) / scale, where g is the temporal gauge transform, and the sum |r|^2."""
    norm, inverse = Sum(), 1 / RhsScalars(scalars, site.rhs)["scale"]
    if slice_mask is not None:
        inverse *= slice_mask[site.time() * site.layout.rhs_count + site.rhs]
    mx = schur.dirac_components(site, inputs, x, diagonal, links, dagger)
    values = [
        (b - z) * inverse for b, z in zip(layout_conversion.read_source(site, source, QUARK_CELL), mx, strict=True)
    ]
    for value in values:
        norm.add_real_part(value, value)
    if r is not None:
        site.spinor(r).overwrite(transformed(site, transform, values))
    return [norm]


def _usable(rhs: RhsScalars) -> Value:
    """Whether the last cycle left a correction worth adding. A method that broke down did not."""
    return rhs["r2"] < rhs["r2_at_update"] * 1e4


def _accumulate(site: Site, x: Buffer, e: Buffer, transform: Buffer | None, scalars: Buffer) -> None:
    """x += scale g^dagger e, and then e = 0."""
    rhs, total, correction = RhsScalars(scalars, site.rhs), site.spinor(x), site.spinor(e)
    usable, scale, zero = _usable(rhs), rhs["scale"], constant(0, e.dtype)
    for k, z in enumerate(transformed(site, transform, correction, back=True)):
        # An inactive right-hand side adds zero times its vectors to e. That is NaN where they overflowed 16 bits.
        sound = usable & isfinite(z.re + z.im)
        total[k] = total[k].plus(scale, Complex(select(sound, z.re, 0), select(sound, z.im, 0)))
        correction[k] = Complex(zero, zero)


def _add_to_source(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    rhs["b2"] += sums[0]
    rhs["b_nonzeros"] += sums[1]
    rhs["scale"] = select(rhs["b2"] > 0, sqrt(rhs["b2"]) / INITIAL_NORM, 1.0)


def _rescale(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    """Choose the next cycle's units, in which its residual is expected to start at `INITIAL_NORM`."""
    usable = _usable(rhs) & (rhs["r2"] > 0)
    shrink = select(usable, sqrt(maximum(rhs["r2"], rhs["r2_at_update"] * 1e-24)) / INITIAL_NORM, 1.0)
    rhs["scale"] *= shrink
    rhs["direction_factor"] = select(usable & rhs.active, 1 / shrink, 0.0)
    rhs["r2"] /= shrink * shrink


def _reliable_update(
    rhs: RhsScalars,
    sums: Sequence[Value],
    tolerance: Value,
    max_iterations: Value,
    reduction: Value,
    relaxation: Value,
    drift: Value,
    half: Value,
) -> Value:
    """Record the true residual, decide whether to go on, and set the thresholds of the next cycle."""
    norm, unit = sums[0], rhs["b2"] / (rhs["scale"] * rhs["scale"])
    true = select(norm == 0, 0.0, sqrt(norm / unit))
    rhs["stalled_updates"] = select(true < TARGET_SHARE * rhs["best_residual"], 0.0, rhs["stalled_updates"] + 1)
    # Within ten times the tolerance a cycle aims for little, so there only a stall counts as slow.
    slow = ~(true < LEAST_HALF_REDUCTION * rhs["best_residual"]) & (
        ~(true < 10 * tolerance) | (rhs["stalled_updates"] > 0)
    )
    rhs["even_residual"], rhs["best_residual"] = true, minimum(true, rhs["best_residual"])
    rhs["direction_factor"] = select(norm < drift * drift * rhs["r2"], rhs["direction_factor"], 0.0)
    rhs["r2_target"] = (TARGET_SHARE * tolerance) ** 2 * unit
    rhs["r2_next_update"], rhs["r2_floor"] = norm * reduction**2, maximum(norm * reduction**4, rhs["r2_target"])
    rhs["r2"] = rhs["r2_at_update"] = rhs["r2_lowest"] = norm
    rhs["stagnation"], rhs["relaxation"] = 0.0, relaxation * relaxation
    # The iteration aims a little below the tolerance. A true residual halfway between the two is accepted.
    rhs["active"] = (
        (true > (1 + TARGET_SHARE) / 2 * tolerance)
        & (rhs["stalled_updates"] < MAX_STALLED_UPDATES)
        & (rhs["iterations"] < max_iterations)
    )
    rhs["half_too_coarse"] = coarse = half & rhs.active & slow
    return select(coarse, STOP_ALL, rhs.active)


def _record_odd_residual(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    rhs["odd_residual"] = select(sums[0] == 0, 0.0, sqrt(sums[0] / rhs["b2"]) * rhs["scale"])
