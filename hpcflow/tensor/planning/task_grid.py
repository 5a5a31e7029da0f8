"""The grid for a product of Dask arrays, in which each cell becomes one task.

Dask places the tasks and moves whole chunks, so there are no panels to choose.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from hpcflow.field import Distribution
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Term
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.cost_model import CostModel
from hpcflow.tensor.planning.placement import Grid, Placement
from hpcflow.tensor.planning.search import descend

_LEAST_OPERAND_BYTES = 2**25
"""A task may always hold this much of the operands."""
_MOST_RESULT_BYTES = 2**28


@dataclass(frozen=True)
class TaskGrid:
    """One product of operands with the chunks `cuts`, as a task for each cell of `grid`.

    With `piecewise` a task multiplies chunk by chunk. Otherwise it first joins its chunks of each operand.
    """

    product: Product
    cuts: tuple[Distribution, ...]
    grid: Grid
    piecewise: bool = True


def lengths_between(edges: Sequence[int]) -> tuple[int, ...]:
    """The lengths of the chunks with these edges. An empty axis has one chunk of length zero."""
    return tuple(high - low for low, high in pairwise(edges)) or (0,)


def chunk_edges(product: Product, cuts: Sequence[Distribution], index: str, span: slice) -> list[int]:
    """The ends of a span of one index, and the places between them where any operand is cut."""
    operands = zip(product.inputs, cuts, strict=True)
    found = {e for term, cut in operands for i, edges in zip(term, cut.edges, strict=True) if i == index for e in edges}
    return sorted({span.start, span.stop, *(edge for edge in found if span.start < edge < span.stop)})


def _neighbours(grid: Grid) -> Iterator[Grid]:
    """The grids in which the cells along one index are halved, or merged in twos, in threes or altogether."""
    chunks = grid.cut.chunks
    for axis, edges in enumerate(grid.cut.edges):
        halves = sorted({*edges, *((low + high) // 2 for low, high in pairwise(edges))})
        for new in (halves, *((*edges[:-1:step], edges[-1]) for step in (2, 3, len(edges)))):
            yield Grid(grid.indices, Distribution((*chunks[:axis], lengths_between(new), *chunks[axis + 1 :])))


def choose_task_grid(product: Product, cuts: tuple[Distribution, ...], machine: Machine) -> TaskGrid:
    """The fastest grid whose tasks are small enough to hold.

    The search starts from the grid that is cut wherever any operand is, and again from the grid of each operand.
    """
    indices, placements = tuple(product.sizes), [*(Placement("chunked", cut, product.dtype) for cut in cuts), None]
    chunks = {index: lengths_between(chunk_edges(product, cuts, index, span)) for index, span in product.whole.items()}

    def cut_along(term: Term) -> Grid:
        return Grid(indices, Distribution(tuple(chunks[i] if i in term else (product.sizes[i],) for i in indices)))

    finest = cut_along(indices)
    least = sum(CostModel(product, finest, placements, machine).cell_bytes[:-1])

    @cache
    def priced(grid: Grid) -> tuple[float, TaskGrid]:
        model = CostModel(product, grid, placements, machine)
        seconds, piecewise = model.task_seconds(finest)
        *operands, result = model.cell_bytes
        budget = max(1.25 * least, _LEAST_OPERAND_BYTES, min(8 * result, machine.memory / 4))
        excess = max(sum(operands) / budget, result / min(_MOST_RESULT_BYTES, machine.memory / 8), 1)
        return seconds * excess**4, TaskGrid(product, cuts, grid, piecewise)

    starts = map(priced, dict.fromkeys([finest, *map(cut_along, product.inputs)]))
    found = (descend(start, lambda best: map(priced, _neighbours(best[1].grid)), least_gain=0.02) for start in starts)
    return min(found, key=lambda each: each[0])[1]
