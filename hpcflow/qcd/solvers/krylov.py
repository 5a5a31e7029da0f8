"""What the Krylov methods share.

Each solves S e = r for the Schur complement S on the even sites, from one reliable update to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hpcflow.kernel import Buffer, Complex, Value, select
from hpcflow.kernel.functions import isfinite, maximum
from hpcflow.program import Phase, Run, read, update
from hpcflow.qcd.fermions.dslash import schur
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, ODD
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, Site, SiteFunction, launch_site_kernel
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.solvers.solver_scalars import RhsScalars

PARTIALS = update("partials")


@dataclass(frozen=True)
class KrylovMethod:
    """A Krylov method for S e = r, as three functions that give phases.

    It works on the values "e" (the correction), "r" (the residual), "p" (the search direction) and "t" (a field on the
    odd sites). `prepare` makes any others that it needs. `resume` runs after each reliable update. `iterate` is one
    iteration, and sets the flag "done" when the next update is due.
    """

    name: str
    prepare: Callable[[DiracOperator], Iterator[Phase]]
    resume: Callable[[], Iterator[Phase]]
    iterate: Callable[[DiracOperator, int], Iterator[Phase]]


def on_even(at_site: SiteFunction, *args: Any, **more: Any) -> Phase:
    """A phase of vector arithmetic on the even sites."""
    return Run(launch_site_kernel, SITES, *args, at_site=at_site, parity=EVEN, label="vectors", **more)


def apply_schur(
    operator: DiracOperator, at_site: SiteFunction, x: str, *args: Any, dagger: bool = False
) -> Iterator[Phase]:
    """The two Dslashes of S x. The second runs `at_site(site, inputs, diagonal, scalars, *args)` for its sums."""
    sloppy = operator.sloppy
    yield from operator.dslash(
        schur.eliminate_odd, ODD, x, sloppy, update("t"), operator.half_inverse(sloppy), None, dagger=dagger
    )
    first = operator.diagonal(sloppy, EVEN), read("scalars")
    yield from operator.dslash(at_site, EVEN, "t", sloppy, *first, *args, dagger=dagger, partials=PARTIALS)


def direction_after_update(site: Site, scalars: Buffer, direction: Complex, afresh: Complex) -> Complex:
    """A component of the search direction after a reliable update: the old one rescaled, or else `afresh`."""
    keep = RhsScalars(scalars, site.rhs)["direction_factor"].astype(direction.re.dtype)
    return Complex(select(keep == 0, afresh.re, keep * direction.re), select(keep == 0, afresh.im, keep * direction.im))


def count_iteration(rhs: RhsScalars, norm: Value, max_iterations: Value) -> Value:
    """Record an iteration and its |r|^2, and say whether this right-hand side needs more before the next update."""
    active = rhs.active
    rhs["r2"] = norm = select(active, norm, rhs["r2"])
    rhs["iterations"] += active
    rhs["active"] = active & (norm > rhs["r2_floor"]) & isfinite(norm) & (rhs["iterations"] < max_iterations)
    rhs["r2_next_update"] *= rhs["relaxation"]
    return rhs.active & (norm > maximum(rhs["r2_next_update"], rhs["r2_target"]))
