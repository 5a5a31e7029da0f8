"""The solver scalars: norms, coefficients and counters, one set for each right-hand side.

They stay on the device, as one array [scalar][rhs]. After each global sum, a small kernel updates them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Distribution
from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, Var, con, loop, par, select, when
from hpcflow.kernel.functions import maximum, sqrt
from hpcflow.program import AllReduce, Block, Phase, Run, Shape, create, read, update, zeros
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, ODD, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import SITES
from hpcflow.qcd.fermions.dslash.site_tables import SiteTables, count_sites
from hpcflow.qcd.fermions.operator import DiracOperator

MAX_RHS = 16
"""The array has room for this many right-hand sides."""
MAX_SUMS = 7
_FOLD = 32
"""Each pass of a reduction adds this many rows into one."""

# A checkpoint stores the array as it is, so the order of these rows must not change.
SCALARS = (
    "b2",  # |b|^2
    "b_nonzeros",  # How many components of b are not zero.
    "scale",  # The unit in which the sloppy residual and correction are held.
    "r2",  # The iterated |r|^2, in those units.
    "r2_at_update",  # |r|^2 at the last reliable update.
    "r2_next_update",  # The |r|^2 at which the next reliable update is due.
    "relaxation",  # The factor by which that threshold grows at each iteration.
    "r2_target",  # The |r|^2 that meets the tolerance.
    "r2_floor",  # The |r|^2 below which this right-hand side waits for the next update.
    "r2_lowest",  # The lowest |r|^2 since the last update.
    "stagnation",  # The iterations since |r|^2 was lowest.
    "active",  # 1 while this right-hand side iterates.
    "direction_factor",  # The factor on the search direction at a reliable update, or 0 to start afresh.
    "odd_residual",  # The true relative residual of the odd sites, at the end.
    "even_residual",  # The true relative residual of the even sites, at the last reliable update.
    "best_residual",  # The lowest that the even residual has been.
    "stalled_updates",  # The updates since it last fell clearly.
    "half_too_coarse",  # 1 if 16-bit fields have proved too coarse.
    "iterations",
    *(f"{name}{part}" for name in ("alpha", "beta", "omega", "rho") for part in ("", ".im")),
)


def new_scalars() -> NDArray[np.float64]:
    scalars = np.zeros((len(SCALARS), MAX_RHS))
    scalars[SCALARS.index("best_residual")] = np.inf
    return scalars


def scalar_row(scalars: NDArray[Any], name: str) -> NDArray[Any]:
    """One scalar of every right-hand side, on the host."""
    return scalars[SCALARS.index(name)]  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class RhsScalars:
    """The solver scalars of one right-hand side, inside a kernel, by their names in `SCALARS`."""

    scalars: Buffer
    number: Value

    def __getitem__(self, name: str) -> Value:
        return self.scalars[SCALARS.index(name) * MAX_RHS + self.number]  # type: ignore[no-any-return]

    def __setitem__(self, name: str, value: Value | Complex | float) -> None:
        if isinstance(value, Complex):
            self[name], self[f"{name}.im"] = value.re, value.im
        else:
            self.scalars[SCALARS.index(name) * MAX_RHS + self.number] = value

    def complex(self, name: str) -> Complex:
        return Complex(self[name], self[f"{name}.im"])

    @property
    def active(self) -> Value:
        return self["active"] != 0

    def set_while_active(self, name: str, value: Value | Complex) -> None:
        """Set a coefficient. An inactive right-hand side gets zero, so that its vectors stay as they are."""
        parts = (value.re, value.im) if isinstance(value, Complex) else (value,)
        for suffix, part in zip(("", ".im"), parts, strict=False):
            self[name + suffix] = select(self.active, part, 0.0)


ScalarUpdate = Callable[..., Value | None]
"""`rule(rhs, sums, *args)` updates one `RhsScalars`. It may return whether the loop should go on, or `STOP_ALL`."""
STOP_ALL = 2
"""Ends the loop even if other right-hand sides want to go on."""


def reduction_buffers(operator: DiracOperator) -> Phase:
    """A phase that allocates the buffers of the global sums, and the flags that end the loops."""
    width = operator.layout.rhs_count * MAX_SUMS
    shapes: dict[str, Shape] = {
        "partials": partial(_partials_shape, operator.distribution, operator.layout, width),
        "folds": partial(_folds_shape, operator.distribution, operator.layout, width),
        "sums": (MAX_RHS * MAX_SUMS,),
        "residual": (),
        "iterations": (),
    }
    flags = (create(name, (1,), bool) for name in ("done", "finished"))
    return zeros(*(create(name, shape, np.float64) for name, shape in shapes.items()), *flags)


def reduce_and_update(
    rule: ScalarUpdate, sums: int, parity: int, *args: Any, flag: str | None = None
) -> Iterator[Phase]:
    """Phases that add the last kernel's partial sums over all sites and blocks, and pass them to a `ScalarUpdate`.

    The value `flag` is set once no right-hand side wants to go on. With a flag, the residual and the iterations are
    also reported.
    """
    if sums:
        yield Run(_add_up, SITES, update("sums"), update("folds"), read("partials"), sums, parity, label="reduce")
        yield AllReduce("sums")
    report = flag and tuple(map(update, (flag, "residual", "iterations")))
    yield Run(_launch_update, SITES, update("scalars"), read("sums"), report, args, rule, sums, label="reduce")


def _partials_shape(distribution: Distribution, layout: SimdLayout, width: int, block: int) -> tuple[int]:
    return (max(count_sites(distribution, layout, block, parity) for parity in (EVEN, ODD)) * width,)


def _folds_shape(distribution: Distribution, layout: SimdLayout, width: int, block: int) -> tuple[int, int]:
    (rows,) = _partials_shape(distribution, layout, 1, block)
    return 2, -(-rows // _FOLD) * width


def _add_up(
    block: Block, sites: SiteTables, sums: Array, folds: Array, partials: Array, count: int, parity: int
) -> None:
    """Sum the sites' rows of `partials` in passes. The order depends only on their number, so the bits are fixed."""
    rows, width, source, turn = sites.counts[parity], sites.layout.rhs_count * count, partials, 0
    while source is not sums:
        fewer = max(1, -(-rows // _FOLD))
        target = sums if fewer == 1 else folds[turn]
        groups = -(-fewer * width // block.device.default_lanes) if block.device.kind == "gpu" else 1
        size = sums.size if fewer == 1 else fewer * width
        block.device.launch(fold, par(groups, par()), target, source, size, fewer * width, rows * width)
        rows, source, turn = fewer, target, 1 - turn


def fold(thread: Thread, out: Buffer, values: Buffer, size: Value, width: Value, length: Value) -> None:
    """out[i] is the sum of every `width`-th value from i on, and zero from `width` on."""
    for i in thread.partition(size):
        total = Var(0.0)
        with when(i < width):
            for j in loop(i, length, width):
                total += values[j]
        out[i] = total


def _launch_update(
    block: Block, sites: SiteTables, scalars: Array, sums: Array, report: Any, args: Any, rule: ScalarUpdate, count: int
) -> None:
    block.device.launch(
        _kernel_of(rule), con(MAX_RHS), scalars, sums, report, sites.layout.rhs_count, args, count=count
    )


@cache
def _kernel_of(rule: ScalarUpdate) -> Callable[..., None]:
    def kernel(
        thread: Thread, scalars: Buffer, sums: Buffer, report: Any, rhs_count: Value, args: Any, *, count: int
    ) -> None:
        """Threads past the last right-hand side work on scalars that nothing else reads."""
        rhs = RhsScalars(scalars, thread.rank)
        goes_on = rule(rhs, [sums[thread.rank * count + k] for k in range(count)], *args)
        if report is not None and goes_on is not None:
            relative = sqrt(rhs["r2"] / rhs["b2"]) * rhs["scale"]
            shown = (goes_on, select(rhs["b2"] > 0, relative, 0.0), rhs["iterations"])
            largest = [thread.reduce(select(thread.rank < rhs_count, value, 0.0), maximum) for value in shown]
            report[0][0], report[1][0], report[2][0] = largest[0] != 1, *largest[1:]

    kernel.__name__ = rule.__name__.lstrip("_")
    return kernel
