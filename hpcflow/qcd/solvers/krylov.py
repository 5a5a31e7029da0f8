"""What the Krylov methods share. Each solves S e = r on the even sites, from one reliable update to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hpcflow.kernel import Buffer, Complex, Value, select
from hpcflow.kernel.functions import isfinite, maximum
from hpcflow.program import Phase, Run, read, update
from hpcflow.qcd.fermions.dslash import schur
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, ODD
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, Site, SiteFunction, sweep
from hpcflow.qcd.fermions.operator import Operator
from hpcflow.qcd.solvers.solver_scalars import Column

PARTIALS = update("partials")


@dataclass(frozen=True)
class Method:
    """A Krylov method for S e = r, on the fields "e", "r", "p" and "t" and those that `prepare` makes."""

    name: str
    prepare: Callable[[Operator], Iterator[Phase]]
    resume: Callable[[], Iterator[Phase]]
    iterate: Callable[[Operator, int], Iterator[Phase]]


def on_even(at_site: SiteFunction, *args: Any, **more: Any) -> Phase:
    """A phase of vector arithmetic."""
    return Run(sweep, SITES, *args, at_site=at_site, parity=EVEN, label="vectors", **more)


def apply_schur(operator: Operator, at_site: SiteFunction, x: str, *args: Any, dagger: bool = False) -> Iterator[Phase]:
    """The two hops of S x. The second runs `at_site(site, inputs, diagonal, ledger, *args)`, which returns sums."""
    inner = operator.inner
    yield from operator.hop(
        schur.eliminate, ODD, x, inner, update("t"), operator.half_inverse(inner), None, dagger=dagger
    )
    first = operator.diagonal(inner, EVEN), read("ledger")
    yield from operator.hop(at_site, EVEN, "t", inner, *first, *args, dagger=dagger, partials=PARTIALS)


def kept(site: Site, ledger: Buffer, direction: Complex, afresh: Complex) -> Complex:
    """A component of the search direction after a reliable update."""
    keep = Column(ledger, site.column)["keep"].astype(direction.re.dtype)
    return Complex(select(keep == 0, afresh.re, keep * direction.re), select(keep == 0, afresh.im, keep * direction.im))


def count_iteration(column: Column, norm: Value, most: Value) -> Value:
    """Take the iterated |r|^2 after an iteration, and say whether the column still wants more before an update."""
    moving = column.moving
    column["norm"] = norm = select(moving, norm, column["norm"])
    column["iterations"] += moving
    column["moving"] = moving & (norm > column["floor"]) & isfinite(norm) & (column["iterations"] < most)
    column["goal"] *= column["easing"]
    return column.moving & (norm > maximum(column["goal"], column["final"]))
