"""The search for a product's grid, its stationary operand, its panels and its layers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from hpcflow.errors import DeviceError, InputError
from hpcflow.field import Distribution
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Box, spans, volume
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.cost_model import CostModel, Level, Loops, size_text
from hpcflow.tensor.planning.placement import Grid, Placement

Priced = TypeVar("Priced", bound=tuple[Any, ...])
"""A candidate, as a tuple that starts with its cost."""

_BEAM = 96
"""How many grids the search keeps after each prime factor of the number of cells."""
_MOST_CELLS = 1024
_MOST_STEPS = 2**16
_LEAST_SEARCHED_SECONDS = 0.04
"""Nested panels are searched for only if moving data takes longer than this. The search takes a quarter as long."""


@dataclass(frozen=True)
class Constraints:
    """What the user fixed, so that the planner is not free to choose it. Indices that a product lacks are ignored."""

    grid: tuple[tuple[str, int], ...] | None = None
    panels: Loops | None = None
    stationary: str | None = None
    layers: int | None = None


@dataclass(frozen=True)
class Strategy:
    """How one product runs. Worker `owners[c]` computes cell `c` of the grid, one panel of `loops` at a time."""

    product: Product
    grid: Grid
    owners: tuple[int, ...]
    loops: Loops
    result_placement: Placement
    tree: Level = field(hash=False)

    def boxes(self, cell: int) -> list[Box]:
        """The box that a cell multiplies in each step.

        Cells start at different panels, so that no worker has to serve all the others at once.
        """
        box = self.grid.box(cell)
        if any(span.start == span.stop for span in box.values()):
            return []
        cuts = [spans(box[index], width) for index, width in self.loops]
        if cuts:
            places = zip(self.grid.cut.position(cell), self.grid.cut.grid, strict=True)
            # Only the panels of full width are rotated. A short one stays last, so that the cells keep in step.
            full = max((box[self.loops[-1][0]].stop - cuts[-1][0].start) // self.loops[-1][1], 1)
            start = sum(place * full // count for place, count in places) % full
            cuts[-1][:full] = cuts[-1][start:full] + cuts[-1][:start]
        return [
            {**box, **{index: span for (index, _), span in zip(self.loops, cut, strict=True)}}
            for cut in itertools.product(*cuts)
        ]

    @property
    def writes_once(self) -> bool:
        """Whether each element of the result is finished by one cell, in consecutive steps."""
        summed = [index not in self.product.output for index, _ in self.loops]
        in_one_go = summed == sorted(summed) and self.grid.sharing(self.product.output) == 1
        return in_one_go and all(self.product.sizes.values())


def descend(best: Priced, neighbours: Callable[[Priced], Iterable[Priced]], least_gain: float) -> Priced:
    """Move to the cheapest neighbour for as long as that saves the fraction `least_gain` of the cost."""
    while (better := min(neighbours(best), key=lambda each: each[0], default=best))[0] < (1 - least_gain) * best[0]:
        best = better
    return best


def _prime_factors(number: int) -> list[int]:
    factor = next((k for k in range(2, math.isqrt(number) + 1) if number % k == 0), number)
    return [] if number == 1 else [*_prime_factors(number // factor), factor]


def _even_grid(product: Product, counts: Sequence[int]) -> Grid:
    return Grid(tuple(product.sizes), Distribution.even(list(product.sizes.values()), counts))


def _even_grids(product: Product, cells: int) -> Iterator[Grid]:
    """Grids of this many cells. Each prime factor goes to an index, and the grids that need least data are kept."""
    terms, lengths = (*product.inputs, product.output), list(product.sizes.values())

    def surface(counts: tuple[int, ...]) -> int:
        extents = {index: -(-length // count) for (index, length), count in zip(product.lengths, counts, strict=True)}
        return sum(volume(term, extents) for term in terms)

    beam = [(1,) * len(lengths)]
    for factor in _prime_factors(cells):
        grown = (
            (*counts[:axis], counts[axis] * factor, *counts[axis + 1 :])
            for counts in beam
            for axis, length in enumerate(lengths)
            if counts[axis] * factor <= length
        )
        beam = sorted(dict.fromkeys(grown), key=surface)[:_BEAM]
    return (_even_grid(product, counts) for counts in beam)


def _grids(
    product: Product, placements: Sequence[Placement | None], workers: int, constraints: Constraints
) -> Iterator[Grid]:
    """The grids to price: that of each distributed operand, and even ones for all, most or one of the workers."""
    if constraints.grid is not None:
        yield _even_grid(product, [dict(constraints.grid).get(index, 1) for index in product.sizes])
        return
    for term, placement in zip((*product.inputs, product.output), placements, strict=True):
        if placement and placement.kind == "distributed" and len(placement.cut) <= max(_MOST_CELLS, workers):
            chunks = dict(zip(term, placement.cut.chunks, strict=True))
            yield Grid(
                tuple(product.sizes), Distribution(tuple(chunks.get(i, (length,)) for i, length in product.lengths))
            )
    composite = next((p for p in range(workers, 1, -1) if max(_prime_factors(p)) <= 5), 1)
    for cells in dict.fromkeys((workers, composite, 1)):
        yield from _even_grids(product, cells)


def _next_widths(model: CostModel, index: str, width: int) -> set[int]:
    """The panel widths to try next: the double and some fractions of this one, also rounded to the operands' blocks."""
    extent, blocks = model.grid.extents[index], {1}
    for term, placement in zip(model.terms, model.placements, strict=True):
        if placement and index in term:
            blocks.add(max(*placement.cut.chunks[term.index(index)], 1))
    even = {-(-extent // -(-extent // max(aim, 1))) for aim in (2 * width, -(-width // 2), width // 4, width // 16)}
    rounded = {aim // block * block or block for aim in even for block in blocks}
    return {each for each in rounded if each <= extent} - {width}


def _search_widths(model: CostModel, stationary: int, free_bytes: int, only_others: bool) -> tuple[Loops, Level]:
    """The best loops around a stationary operand, found by changing one panel's width at a time.

    A change is kept if it saves time, or brings the buffers nearer to fitting. With `only_others`, the stationary
    operand's own indices are cut into panels only while the buffers do not fit.
    """
    kept, extents = model.terms[stationary], model.grid.extents
    output = model.product.output
    order = sorted(extents, key=lambda i: (i not in kept, not all(i in term for term in model.terms), i not in output))
    others = [index for index in order if index not in kept]

    def priced(widths: dict[str, int]) -> tuple[float, Loops, Level]:
        loops = tuple((index, widths[index]) for index in order if widths[index] < extents[index])
        if only_others and others and not (loops and loops[-1][0] in others):
            loops += ((others[0], extents[others[0]]),)
        tree = model.tree(loops)
        excess = (tree.total_memory - model.result) / max(free_bytes - model.result, 1)
        return tree.total_seconds * (4 * excess**2 if tree.total_memory > free_bytes else 1), loops, tree

    def neighbours(best: tuple[float, Loops, Level]) -> Iterator[tuple[float, Loops, Level]]:
        widths = extents | dict(best[1])
        movable = others if only_others and best[2].total_memory <= free_bytes else order
        moves = (widths | {index: width} for index in movable for width in _next_widths(model, index, widths[index]))
        return (priced(move) for move in moves if math.prod(-(-extents[i] // move[i]) for i in order) <= _MOST_STEPS)

    return descend(priced(extents), neighbours, least_gain=0.005)[1:]


def _options(model: CostModel, free_bytes: int, constraints: Constraints) -> Iterator[tuple[Loops, Level]]:
    """The loops that are worth considering on one grid, each with its tree."""
    if constraints.panels is not None:
        loops = tuple(
            (i, min(width, model.grid.extents[i])) for i, width in constraints.panels if i in model.grid.extents
        )
        yield loops, model.tree(loops)
    elif constraints.stationary or constraints.layers:
        for stationary in _stationary_choices(model, constraints):
            yield _search_widths(model, stationary, free_bytes, only_others=True)
    else:
        simple = [(loops, model.tree(loops)) for loops in _single_loops(model)]
        yield from simple
        best = min(simple, key=lambda each: (each[1].total_memory > free_bytes, each[1].total_seconds))[1]
        overhead = sum(level.seconds for level in best if level.moving)
        if best.total_memory > free_bytes or overhead > max(_LEAST_SEARCHED_SECONDS, 0.02 * best.total_seconds):
            for stationary in {frozenset(term): k for k, term in enumerate(model.terms)}.values():
                yield _search_widths(model, stationary, free_bytes, only_others=False)


def _single_loops(model: CostModel) -> Iterator[Loops]:
    """The simplest loops: none at all, and a single one over the first index that each operand lacks."""
    yield ()
    extents = model.grid.extents
    for term in model.terms:
        for index in [index for index, extent in extents.items() if index not in term and extent > 1][:1]:
            yield from {((index, -(-extents[index] // count)),) for count in (2, 4, 8, 16)}


def _stationary_choices(model: CostModel, constraints: Constraints) -> list[int]:
    """The numbers of the operands that may be stationary. Constraints on that concern only products of two operands."""
    if len(model.terms) != 3:
        return [len(model.terms) - 1]
    named = [k for k in (2, 0, 1) if constraints.stationary in (None, model.names[k])]
    return [k for k in named if constraints.layers in (None, model.grid.sharing(model.terms[k]))]


def _result_placement(model: CostModel) -> Placement:
    """Where the result lies when each cell keeps its own part. Cells that add up to one part each keep a share."""
    product, grid, shared = model.product, model.grid, model.scatter_index()
    layers, chunks, places = grid.sharing(product.output), [], []
    for index in product.output:
        parts = [
            (place, layer, length)
            for place, (low, high) in enumerate(itertools.pairwise(grid.edges(index)))
            for layer, length in enumerate(
                Distribution.even([high - low], [max(min(layers, high - low), 1) if index == shared else 1]).chunks[0]
            )
        ]
        chunks.append(tuple(length for *_, length in parts))
        places.append(parts)
    depths = Distribution(tuple((1,) * grid.counts[index] for index in product.summed))

    def holder(parts: tuple[tuple[int, int, int], ...]) -> int:
        position = dict(zip(product.output, (place for place, _, _ in parts), strict=True))
        position.update(zip(product.summed, depths.position(sum(layer for _, layer, _ in parts)), strict=True))
        return model.owners[grid.cut.block_at([position[index] for index in grid.indices])]

    return Placement(
        "distributed", Distribution(tuple(chunks)), product.dtype, tuple(map(holder, itertools.product(*places)))
    )


@lru_cache(1024)
def choose(
    product: Product,
    placements: tuple[Placement | None, ...],
    machine: Machine,
    reserved: int = 0,
    constraints: Constraints = Constraints(),
    constant: frozenset[int] = frozenset(),
) -> Strategy:
    """The fastest strategy that fits in memory beside `reserved` bytes.

    The last of `placements` is the result's, or None if the planner may choose it. The operands numbered in `constant`
    can be fetched once for all the passes of a loop.
    """
    free_bytes = machine.memory - reserved
    grids = dict.fromkeys(_grids(product, placements, machine.workers, constraints))
    models = [
        model
        for grid in grids
        if _stationary_choices(model := CostModel(product, grid, placements, machine, constant), constraints)
    ]
    if not models:
        raise InputError(f"no grid of {machine.workers} workers gives {product} {constraints.layers} layers")
    bounds = {model: model.least_seconds() for model in models}
    found: list[tuple[CostModel, Loops, Level]] = []
    least = math.inf
    for model in sorted(models, key=bounds.__getitem__):
        if any(0.97 * tree.total_seconds < bounds[model] + _LEAST_SEARCHED_SECONDS / 4 for _, _, tree in found):
            break
        if model.result > free_bytes:
            least = min(least, model.result)
            continue
        options = list(_options(model, free_bytes, constraints))
        least = min(least, *(tree.total_memory for _, tree in options))
        found += [(model, loops, tree) for loops, tree in options if tree.total_memory <= free_bytes]
    if not found:
        raise DeviceError(
            f"{product} needs at least {int(least) + reserved:,} bytes ({size_text(least + reserved)}) on each of "
            f"{machine.workers} workers, which can spare {machine.memory:,}: use more workers, or keep the operands "
            "in Zarr or HDF5 and give such an array as `out`"
        )
    model, loops, tree = min(found, key=lambda each: each[2].total_seconds)
    return Strategy(product, model.grid, model.owners, loops, placements[-1] or _result_placement(model), tree)


def replicated_strategy(product: Product, placements: tuple[Placement, ...], machine: Machine) -> Strategy:
    """The strategy in which every worker computes the whole product, from its own copies of the operands."""
    grid = _even_grid(product, [1] * len(product.sizes))
    model = CostModel(product, grid, (*placements, None), machine)
    return Strategy(product, grid, (), (), Placement.whole("replicated", product.shape, product.dtype), model.tree(()))
