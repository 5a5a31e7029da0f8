"""Contraction of Dask arrays, as a lazy Dask array.

Dask places the tasks and moves whole chunks, so there are no panels to send. Each cell of a grid is one task, which
multiplies the chunks that it touches into one accumulator. Cells that share a part of the result are added in a tree.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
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
from hpcflow.tensor.contraction_path import PathStep
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Box, region_of, shape_of
from hpcflow.tensor.operands import DiskArray, is_lazy
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.cost_model import FAN_IN
from hpcflow.tensor.planning.placement import Grid
from hpcflow.tensor.planning.task_grid import TaskGrid, choose_task_grid, chunk_edges, lengths_between

_TASK_MEMORY = 2**31
"""The bytes that a thread is taken to have, since building a graph does not ask the workers."""
_LAYER = "layer"
"""The index of the first axis of partial results, along which they are yet to be added up."""


def _chunks_needed(work: TaskGrid, cell: int) -> list[list[int]]:
    """The numbers of the chunks of each operand that a cell touches."""
    box = work.grid.box(cell)
    regions = (region_of(term, box) for term in work.product.inputs)
    return [[chunk for chunk, _, _ in cut.overlaps(region)] for cut, region in zip(work.cuts, regions, strict=True)]


def _pieces(work: TaskGrid, cell: Box) -> Iterator[Box]:
    """The boxes that a task multiplies one after another."""
    edges = (
        chunk_edges(work.product, work.cuts, index, span) if work.piecewise else (span.start, span.stop)
        for index, span in cell.items()
    )
    for spans in itertools.product(*([slice(*ends) for ends in itertools.pairwise(each)] for each in edges)):
        yield dict(zip(cell, spans, strict=True))


def _joined(device: Device, cut: Distribution, chunks: dict[int, Array], region: Region) -> Array:
    """A region of an operand as one array. It is copied only if it spans several chunks."""
    pieces = [(chunks[chunk][(*there, ...)], here) for chunk, there, here in cut.overlaps(region)]
    if len(pieces) == 1:
        return pieces[0][0]
    joined = device.empty(shape_of(region), pieces[0][0].dtype)
    for piece, here in pieces:
        joined[here] = piece
    return joined


def _multiply(block: Block, work: TaskGrid, *given: tuple[Array, ...]) -> Array:
    """The task of one cell. `given` has the chunks that it needs of each operand."""
    product, device, cell = work.product, block.device, work.grid.box(block.index)
    out = device.empty(shape_of(region_of(product.output, cell)), product.dtype)
    if not all(shape_of(tuple(cell.values()))):
        out.fill(product.semiring.zero_of(product.dtype))
    else:
        numbers = _chunks_needed(work, block.index)
        chunks = [dict(zip(ns, map(device.asarray, xs), strict=False)) for ns, xs in zip(numbers, given, strict=True)]
        for box in _pieces(work, cell):
            local = {i: slice(span.start - cell[i].start, span.stop - cell[i].start) for i, span in box.items()}
            regions = (region_of(term, box) for term in product.inputs)
            arrays = list(map(_joined, [device] * len(chunks), work.cuts, chunks, regions))
            first = not any(local[index].start for index in product.summed)
            product.apply(device, out[(*region_of(product.output, local), ...)], arrays, first)
    return out[None] if work.grid.sharing(product.output) > 1 else out


def _checked_chunks(operand: da.Array, cut: Distribution) -> Iterator[tuple[Any, Any]]:
    """Each chunk's key, with a task that checks the computed chunk. That runs inside the task that uses the chunk."""
    for chunk in range(len(cut)):
        key = (operand.name, *cut.position(chunk))
        yield key, Task(None, checked_chunk, TaskRef(key), cut.block_shape(chunk), operand.dtype)


def _partial_results(work: TaskGrid, operands: Sequence[da.Array]) -> da.Array:
    """The cells' results. Where several cells add up to one part of the result, they lie along a new first axis."""
    product, grid, cells = work.product, work.grid, range(len(work.grid.cut))
    meta = next((x._meta for x in operands if on_gpu(x._meta)), np.empty(0))
    needs, inputs, uses = [_chunks_needed(work, cell) for cell in cells], {}, []
    for k, (operand, cut) in enumerate(zip(operands, work.cuts, strict=True)):
        names = [f"x{k}.{slot}" for slot in range(max(len(each[k]) for each in needs))]
        for slot, name in enumerate(names):
            numbers = ((each[k] or [0])[min(slot, len(each[k]) - 1)] for each in needs)
            inputs[name] = [TaskRef((operand.name, *cut.position(chunk))) for chunk in numbers]
        uses.append(tuple(map(read, names)))
    program = Program("contract", len(cells), [Run(_multiply, work, *uses, makes="out")], inputs, outputs=["out"])
    token = tokenize(product, grid.cut.chunks, work.piecewise, [operand.name for operand in operands])
    tasks, keys = lazy_graph(program, token, "gpu" if on_gpu(meta) else "cpu")
    layers = Distribution(tuple(lengths_between(grid.edges(index)) for index in product.summed))
    layered, name = len(layers) > 1, f"contract-{token}"
    checks = dict(
        pair for operand, cut in zip(operands, work.cuts, strict=True) for pair in _checked_chunks(operand, cut)
    )
    for cell, key in enumerate(keys["out"]):
        position = dict(zip(grid.indices, grid.cut.position(cell), strict=True))
        layer = [layers.block_at([position[index] for index in product.summed])] * layered
        chunk = (name, *layer, *(position[index] for index in product.output))
        task = tasks.pop(key)
        tasks[chunk] = task.substitute({each: checks[each] for each in task.dependencies}, key=chunk)
    chunks = (*[(1,) * len(layers)] * layered, *(lengths_between(grid.edges(index)) for index in product.output))
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=operands)  # type: ignore[arg-type]
    return da.Array(graph, name, chunks, meta=np.empty_like(meta, product.dtype, shape=(0,) * len(chunks)))


def _cut(array: da.Array) -> Distribution:
    return Distribution(tuple(tuple(map(int, lengths)) for lengths in array.chunks))


def _summed(partial: da.Array, product: Product) -> da.Array:
    """Add up the partial results along the first axis, if there is one, in a tree."""
    while partial.ndim > len(product.output):
        term, cut = (_LAYER, *product.output), _cut(partial)
        adding = Product(
            (term,), product.output, tuple(zip(term, cut.shape, strict=True)), product.dtype, product.semiring
        )
        edges = (0, *itertools.accumulate(cut.chunks[0]))
        grid = Grid(term, Distribution((lengths_between((*edges[:-1:FAN_IN], edges[-1])), *cut.chunks[1:])))
        partial = _partial_results(TaskGrid(adding, (cut,), grid), [partial])
    return partial


def _chunked(operand: Any) -> da.Array:
    """Any kind of operand as a Dask array."""
    if isinstance(operand, DiskArray):
        chunks = da.core.normalize_chunks("auto", operand.shape, dtype=operand.dtype, previous_chunks=operand.chunk)
        operand = da.from_array(operand, chunks, name=False, fancy=False, meta=np.empty(0, operand.dtype))
    elif not is_lazy(operand):
        operand = operand.to_dask() if isinstance(operand, Field) else da.from_array(operand, asarray=False)
    if not is_array(operand._meta):
        raise InputError(f"a Dask array's chunks must be NumPy or CuPy arrays, not {type(operand._meta).__name__}")
    return cast(da.Array, operand)


def lazy_machine() -> Machine:
    """The machine to plan a lazy array for, in which each thread counts as a worker.

    Building a graph must not wait for workers, so only the threads that are there now are counted. `one_host` means
    here that all tasks run in one process, and so share their memory.
    """
    if "distributed" in sys.modules:
        from hpcflow.program.driver.on_cluster import current_client

        if (client := current_client()) and not client.asynchronous:
            threads = client.nthreads()
            return Machine(sum(threads.values()) or CPU_COUNT, _TASK_MEMORY, one_host=len(threads) == 1)
    return Machine(CPU_COUNT, _TASK_MEMORY)


def lazy_contraction(steps: Sequence[PathStep], operands: Sequence[Any], machine: Machine) -> da.Array:
    """The result of the steps, as a Dask array. Nothing is computed yet."""
    values = dict(enumerate(map(_chunked, operands)))
    for step in steps:
        product, arrays = step.product, [values.pop(k) for k in step.operands]
        made = _summed(_partial_results(choose_task_grid(product, tuple(map(_cut, arrays)), machine), arrays), product)
        if step.accumulate:
            made = _summed(da.stack([values[step.result], made.rechunk(values[step.result].chunks)]), product)
        values[step.result] = made
    return values[steps[-1].result]
