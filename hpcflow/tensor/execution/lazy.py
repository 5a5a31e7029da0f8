"""Contraction of Dask arrays, as a lazy Dask array.

Dask places the tasks and moves whole chunks, so there are no panels to send. Each cell of a grid is one task, which
multiplies the chunks that it touches into one accumulator. Cells that share a part of the result are added in a tree.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, product
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.system import CPU_COUNT
from dask.task_spec import Task, TaskRef

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field, Region
from hpcflow.field.field import checked_chunk
from hpcflow.kernel import Array, Device
from hpcflow.kernel.arrays import is_array, on_gpu
from hpcflow.program import Block, Program, Run, read
from hpcflow.program.lowering.graph_builder import lazy_graph
from hpcflow.tensor.einsum_spec import PathStep
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Box, Term, region_of, shape_of, volume
from hpcflow.tensor.operands import DiskArray, is_lazy
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.placement import Grid

_TASK_SECONDS = 1e-3
_CALL_SECONDS = 1e-4
_DASK_BANDWIDTH = 5e8
_LEAST_BUDGET = 2**25
_MOST_RESULT = 2**28
_TASK_MEMORY = 2**31
_FAN_IN = 4
_LAYER = "layer"


def _lengths(edges: Sequence[int]) -> tuple[int, ...]:
    return tuple(high - low for low, high in pairwise(edges)) or (0,)


@dataclass(frozen=True)
class _Work:
    """One product on a grid. `piecewise` multiplies chunk by chunk, where the alternative is to join them first."""

    product: Product
    cuts: tuple[Distribution, ...]
    grid: Grid
    piecewise: bool = True

    def chunks(self, cell: int) -> list[list[int]]:
        """The chunks of each operand that a cell touches."""
        box = self.grid.box(cell)
        regions = (region_of(term, box) for term in self.product.inputs)
        return [[chunk for chunk, _, _ in cut.overlaps(region)] for cut, region in zip(self.cuts, regions, strict=True)]

    def edges(self, index: str, span: slice) -> list[int]:
        """Where any operand is cut within a span, and the span's ends."""
        cuts = zip(self.product.inputs, self.cuts, strict=True)
        found = {e for term, cut in cuts for i, edges in zip(term, cut.edges, strict=True) if i == index for e in edges}
        return sorted({span.start, span.stop, *(edge for edge in found if span.start < edge < span.stop)})

    def boxes(self, box: Box) -> Iterator[Box]:
        edges = (self.edges(index, span) if self.piecewise else (span.start, span.stop) for index, span in box.items())
        for spans in product(*([slice(*ends) for ends in pairwise(each)] for each in edges)):
            yield dict(zip(box, spans, strict=True))


def _joined(device: Device, cut: Distribution, chunks: dict[int, Array], region: Region) -> Array:
    pieces = [(chunks[chunk][(*there, ...)], here) for chunk, there, here in cut.overlaps(region)]
    if len(pieces) == 1:
        return pieces[0][0]
    whole = device.empty(shape_of(region), pieces[0][0].dtype)
    for piece, here in pieces:
        whole[here] = piece
    return whole


def _multiply(block: Block, work: _Work, *given: tuple[Array, ...]) -> Array:
    whole, device, cell = work.product, block.device, work.grid.box(block.index)
    out = device.empty(shape_of(region_of(whole.output, cell)), whole.dtype)
    if not all(shape_of(tuple(cell.values()))):
        out.fill(whole.semiring.zero_of(whole.dtype))
    else:
        numbers = work.chunks(block.index)
        chunks = [dict(zip(ns, map(device.asarray, xs), strict=False)) for ns, xs in zip(numbers, given, strict=True)]
        for box in work.boxes(cell):
            local = {i: slice(span.start - cell[i].start, span.stop - cell[i].start) for i, span in box.items()}
            regions = (region_of(term, box) for term in whole.inputs)
            arrays = list(map(_joined, [device] * len(chunks), work.cuts, chunks, regions))
            first = not any(local[index].start for index in whole.summed)
            whole.apply(device, out[(*region_of(whole.output, local), ...)], arrays, first)
    return out[None] if work.grid.sharing(whole.output) > 1 else out


def _priced(work: _Work, finest: Grid, machine: Machine) -> tuple[float, _Work]:
    """The seconds that a grid takes, raised if its tasks are too large to hold."""
    whole, grid, rates, workers = work.product, work.grid, machine.rates, machine.workers
    terms, size, cells = (*whole.inputs, whole.output), whole.dtype.itemsize, len(grid.cut)
    rounds, pieces = -(-cells // workers), [volume(term, grid.extents) * size for term in terms]
    parts = {index: min(finest.extents[index], extent) for index, extent in grid.extents.items()}
    calls = math.prod(-(-finest.counts[index] // count) for index, count in grid.counts.items())
    by_chunk = calls * (_CALL_SECONDS + sum(volume(term, parts) for term in terms) * size / rates.copy)
    joined = sum(pieces[:-1]) / rates.fresh + sum(pieces) / rates.copy
    flops = whole.flops * volume(grid.indices, grid.extents) / max(volume(whole.sizes, whole.sizes), 1)
    seconds = rounds * (flops / rates.flops + min(by_chunk, joined) + pieces[-1] / rates.fresh + _TASK_SECONDS)
    layers, result = grid.sharing(whole.output), volume(whole.output, whole.sizes) * size
    reduced = (layers * result / workers) * (layers > 1)
    seconds += 2 * reduced / rates.copy + (layers > 1) * (rounds / 2 + math.log(layers, _FAN_IN)) * _TASK_SECONDS
    if not machine.one_host:
        # A task goes to the worker that holds its largest chunk, if that is all it needs of that operand.
        # An operand that it needs whole draws it nowhere.
        totals = [math.prod(cut.shape) * size for cut in work.cuts]
        needed = [min(rounds * piece, total) for piece, total in zip(pieces, totals, strict=False)]
        largest = max(range(len(needed)), key=lambda k: pieces[k] * (pieces[k] < totals[k]))
        if work.cuts[largest].chunks == tuple(_lengths(grid.edges(index)) for index in terms[largest]):
            needed[largest] *= len(work.cuts[largest]) < workers
        seconds += (sum(needed) + reduced / 2) * (1 - 1 / workers) / _DASK_BANDWIDTH
    least = sum(volume(term, finest.extents) for term in whole.inputs) * size
    budget = max(1.25 * least, _LEAST_BUDGET, min(8 * pieces[-1], machine.memory / 4))
    excess = max(sum(pieces[:-1]) / budget, pieces[-1] / min(_MOST_RESULT, machine.memory / 8), 1)
    return seconds * excess**4, replace(work, piecewise=by_chunk <= joined)


def _changed(grid: Grid) -> Iterator[Grid]:
    """The grids in which one index's cells are merged or halved."""
    for axis, edges in enumerate(grid.cut.edges):
        halves = sorted({*edges, *((low + high) // 2 for low, high in pairwise(edges))})
        for new in (halves, *((*edges[:-1:step], edges[-1]) for step in (2, 3, len(edges)))):
            yield Grid(
                grid.indices, Distribution((*grid.cut.chunks[:axis], _lengths(new), *grid.cut.chunks[axis + 1 :]))
            )


def _planned(whole: Product, cuts: tuple[Distribution, ...], machine: Machine) -> _Work:
    """Descends from the grid of all chunks' edges, and from that of each operand."""
    indices = tuple(whole.sizes)
    work = _Work(whole, cuts, Grid(indices, Distribution.even(list(whole.sizes.values()))))
    finest = Grid(indices, Distribution(tuple(_lengths(work.edges(*each)) for each in whole.whole.items())))

    def descend(grid: Grid) -> tuple[float, _Work]:
        best = _priced(replace(work, grid=grid), finest, machine)
        while True:
            options = (_priced(replace(work, grid=each), finest, machine) for each in _changed(best[1].grid))
            if (better := min(options, key=lambda option: option[0], default=best))[0] >= 0.98 * best[0]:
                return best
            best = better

    def of(term: Term) -> Grid:
        chunks = (c if i in term else (sum(c),) for i, c in zip(indices, finest.cut.chunks, strict=True))
        return Grid(indices, Distribution(tuple(chunks)))

    return min(map(descend, dict.fromkeys([finest, *map(of, whole.inputs)])), key=lambda option: option[0])[1]


def _checks(operand: da.Array, cut: Distribution) -> Iterator[tuple[Any, Any]]:
    """Each chunk's key, with a check of the computed chunk that runs inside the task that uses it."""
    for chunk in range(len(cut)):
        key = (operand.name, *cut.position(chunk))
        yield key, Task(None, checked_chunk, TaskRef(key), cut.block_shape(chunk), operand.dtype)


def _array(work: _Work, operands: Sequence[da.Array]) -> da.Array:
    """The cells' results. If several share a part of the result, they lie along a new first axis."""
    whole, grid, cells = work.product, work.grid, range(len(work.grid.cut))
    meta = next((x._meta for x in operands if on_gpu(x._meta)), np.empty(0))
    needs, inputs, uses = [work.chunks(cell) for cell in cells], {}, []
    for k, (operand, cut) in enumerate(zip(operands, work.cuts, strict=True)):
        names = [f"x{k}.{slot}" for slot in range(max(len(each[k]) for each in needs))]
        for slot, name in enumerate(names):
            numbers = ((each[k] or [0])[min(slot, len(each[k]) - 1)] for each in needs)
            inputs[name] = [TaskRef((operand.name, *cut.position(chunk))) for chunk in numbers]
        uses.append(tuple(map(read, names)))
    program = Program("contract", len(cells), [Run(_multiply, work, *uses, makes="out")], inputs, outputs=["out"])
    token = tokenize(whole, grid.cut.chunks, work.piecewise, [operand.name for operand in operands])
    tasks, keys = lazy_graph(program, token, "gpu" if on_gpu(meta) else "cpu")
    layers = Distribution(tuple(_lengths(grid.edges(index)) for index in whole.summed))
    layered, name = len(layers) > 1, f"contract-{token}"
    checks = dict(pair for operand, cut in zip(operands, work.cuts, strict=True) for pair in _checks(operand, cut))
    for cell, key in enumerate(keys["out"]):
        position = dict(zip(grid.indices, grid.cut.position(cell), strict=True))
        layer = [layers.block_at([position[index] for index in whole.summed])] * layered
        chunk = (name, *layer, *(position[index] for index in whole.output))
        task = tasks.pop(key)
        tasks[chunk] = task.substitute({each: checks[each] for each in task.dependencies}, key=chunk)
    chunks = (*[(1,) * len(layers)] * layered, *(_lengths(grid.edges(index)) for index in whole.output))
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=operands)  # type: ignore[arg-type]
    return da.Array(graph, name, chunks, meta=np.empty_like(meta, whole.dtype, shape=(0,) * len(chunks)))


def _cut(array: da.Array) -> Distribution:
    return Distribution(tuple(tuple(map(int, lengths)) for lengths in array.chunks))


def _summed(partial: da.Array, whole: Product) -> da.Array:
    """Adds the layers along the first axis, a few at a time."""
    while partial.ndim > len(whole.output):
        term, cut = (_LAYER, *whole.output), _cut(partial)
        adding = Product((term,), whole.output, tuple(zip(term, cut.shape, strict=True)), whole.dtype, whole.semiring)
        edges = (0, *accumulate(cut.chunks[0]))
        grid = Grid(term, Distribution((_lengths((*edges[:-1:_FAN_IN], edges[-1])), *cut.chunks[1:])))
        partial = _array(_Work(adding, (cut,), grid), [partial])
    return partial


def _chunked(operand: Any) -> da.Array:
    if isinstance(operand, DiskArray):
        chunks = da.core.normalize_chunks("auto", operand.shape, dtype=operand.dtype, previous_chunks=operand.chunk)
        operand = da.from_array(operand, chunks, name=False, fancy=False, meta=np.empty(0, operand.dtype))
    elif not is_lazy(operand):
        operand = operand.to_dask() if isinstance(operand, Field) else da.from_array(operand, asarray=False)
    if isinstance(operand._meta, np.ma.MaskedArray) or not is_array(operand._meta):
        raise InputError(f"a Dask array's chunks must be NumPy or CuPy arrays, not {type(operand._meta).__name__}")
    return cast(da.Array, operand)


def lazy_machine() -> Machine:
    """Building a graph must not wait for workers, so this only counts the threads that are there.

    `one_host` says here that the tasks share their memory.
    """
    if "distributed" in sys.modules:
        from hpcflow.program.driver.on_cluster import current_client

        if (client := current_client()) and not client.asynchronous:
            threads = client.nthreads()
            return Machine(sum(threads.values()) or CPU_COUNT, _TASK_MEMORY, one_host=len(threads) == 1)
    return Machine(CPU_COUNT, _TASK_MEMORY)


def lazy_contraction(steps: Sequence[PathStep], operands: Sequence[Any], machine: Machine) -> da.Array:
    values = dict(enumerate(map(_chunked, operands)))
    for step in steps:
        whole, arrays = step.product, [values.pop(k) for k in step.operands]
        made = _summed(_array(_planned(whole, tuple(map(_cut, arrays)), machine), arrays), whole)
        if step.accumulate:
            made = _summed(da.stack([values[step.result], made.rechunk(values[step.result].chunks)]), whole)
        values[step.result] = made
    return values[steps[-1].result]
