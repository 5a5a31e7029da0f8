"""A solver's scalars, one set for each column. They stay on the device, and small kernels advance them."""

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
from hpcflow.qcd.fermions.dslash.site_tables import Sites, count_sites
from hpcflow.qcd.fermions.operator import Operator

WIDTH = 16
"""Room for this many columns."""
MOST_SUMS = 7
_FOLD = 32

ENTRIES = (
    "source",  # |b|^2
    "entries",  # How many of its numbers are not zero.
    "scale",  # What the single-precision residual and solution are in units of.
    "norm",  # The iterated |r|^2, in those units.
    "start",  # Its value at the last reliable update.
    "goal",  # The value that calls for the next.
    "easing",  # The factor on that at each iteration.
    "final",  # The value that meets the tolerance.
    "floor",  # The value at which the column rests until then.
    "lowest",  # Its lowest value since then,
    "idle",  # and the iterations since that.
    "moving",  # 1 while the column iterates.
    "keep",  # The factor on the search direction at a reliable update, or 0 to start afresh.
    "odd",  # The true relative residual of the odd sites, at the end.
    "true",  # That of the even sites, at the last reliable update.
    "best",  # The lowest of those,
    "stalls",  # and the updates since that.
    "coarse",  # 1 if 16-bit fields have proved too coarse.
    "iterations",
    *(f"{name}{part}" for name in ("alpha", "beta", "omega", "rho") for part in ("", ".im")),
)


def new_ledger() -> NDArray[np.float64]:
    ledger = np.zeros((len(ENTRIES), WIDTH))
    ledger[ENTRIES.index("best")] = np.inf
    return ledger


def entry(ledger: NDArray[Any], name: str) -> NDArray[Any]:
    """One entry of every column, on the host."""
    return ledger[ENTRIES.index(name)]  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Column:
    """One column's entries, inside a kernel."""

    ledger: Buffer
    number: Value

    def __getitem__(self, name: str) -> Value:
        return self.ledger[ENTRIES.index(name) * WIDTH + self.number]  # type: ignore[no-any-return]

    def __setitem__(self, name: str, value: Value | Complex | float) -> None:
        if isinstance(value, Complex):
            self[name], self[f"{name}.im"] = value.re, value.im
        else:
            self.ledger[ENTRIES.index(name) * WIDTH + self.number] = value

    def complex(self, name: str) -> Complex:
        return Complex(self[name], self[f"{name}.im"])

    @property
    def moving(self) -> Value:
        return self["moving"] != 0

    def while_moving(self, name: str, value: Value | Complex) -> None:
        """Set a coefficient, which is zero for a column at rest."""
        parts = (value.re, value.im) if isinstance(value, Complex) else (value,)
        for suffix, part in zip(("", ".im"), parts, strict=False):
            self[name + suffix] = select(self.moving, part, 0.0)


Rule = Callable[..., Value | None]
"""`rule(column, sums, *args)` advances a column, and may return whether it wants the loop to go on, or `STOP_ALL`."""
STOP_ALL = 2


def accounts(operator: Operator) -> Phase:
    """A phase that makes the room for sums, and the flags that loops test."""
    width = operator.layout.columns * MOST_SUMS
    shapes: dict[str, Shape] = {
        "partials": partial(_partials_shape, operator.distribution, operator.layout, width),
        "folds": partial(_folds_shape, operator.distribution, operator.layout, width),
        "sums": (WIDTH * MOST_SUMS,),
        "residual": (),
        "iterations": (),
    }
    flags = (create(name, (1,), bool) for name in ("done", "finished"))
    return zeros(*(create(name, shape, np.float64) for name, shape in shapes.items()), *flags)


def settle(rule: Rule, sums: int, parity: int, *args: Any, flag: str | None = None) -> Iterator[Phase]:
    """Add up the last sweep's partial sums over all sites and blocks, and apply a rule to each column.

    `flag` is raised once no column wants to go on, and the progress is then reported too.
    """
    if sums:
        yield Run(_add_up, SITES, update("sums"), update("folds"), read("partials"), sums, parity, label="reduce")
        yield AllReduce("sums")
    report = flag and tuple(map(update, (flag, "residual", "iterations")))
    yield Run(_advance, SITES, update("ledger"), read("sums"), report, args, rule, sums, label="reduce")


def _partials_shape(distribution: Distribution, layout: SimdLayout, width: int, block: int) -> tuple[int]:
    return (max(count_sites(distribution, layout, block, parity) for parity in (EVEN, ODD)) * width,)


def _folds_shape(distribution: Distribution, layout: SimdLayout, width: int, block: int) -> tuple[int, int]:
    (rows,) = _partials_shape(distribution, layout, 1, block)
    return 2, -(-rows // _FOLD) * width


def _add_up(block: Block, sites: Sites, sums: Array, folds: Array, partials: Array, count: int, parity: int) -> None:
    """Rows are folded onto fewer rows, in an order that only their number decides."""
    rows, width, source, turn = sites.counts[parity], sites.layout.columns * count, partials, 0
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


def _advance(
    block: Block, sites: Sites, ledger: Array, sums: Array, report: Any, args: Any, rule: Rule, count: int
) -> None:
    block.device.launch(_kernel_of(rule), con(WIDTH), ledger, sums, report, sites.layout.columns, args, count=count)


@cache
def _kernel_of(rule: Rule) -> Callable[..., None]:
    def kernel(
        thread: Thread, ledger: Buffer, sums: Buffer, report: Any, columns: Value, args: Any, *, count: int
    ) -> None:
        """Threads past the last column work on entries that nothing else reads."""
        column = Column(ledger, thread.rank)
        goes_on = rule(column, [sums[thread.rank * count + k] for k in range(count)], *args)
        if report is not None and goes_on is not None:
            relative = sqrt(column["norm"] / column["source"]) * column["scale"]
            shown = (goes_on, select(column["source"] > 0, relative, 0.0), column["iterations"])
            largest = [thread.reduce(select(thread.rank < columns, value, 0.0), maximum) for value in shown]
            report[0][0], report[1][0], report[2][0] = largest[0] != 1, *largest[1:]

    kernel.__name__ = rule.__name__.lstrip("_")
    return kernel
