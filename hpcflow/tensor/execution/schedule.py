"""From a strategy to a program's phases. The next step's panels travel while this step's product runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from hpcflow.field import Field, Region
from hpcflow.kernel import Array, get_device
from hpcflow.kernel.arrays import on_gpu
from hpcflow.program import Block, Exchange, Finish, Message, Part, Phase, Run, Start, quietly, read, update
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Box, Term, region_of, shape_of
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Strategy
from hpcflow.tensor.semiring import PLUS_TIMES, Semiring


@dataclass(frozen=True)
class DistributedTensor:
    """A tensor as the named values of a program in which each block is one worker."""

    name: str
    placement: Placement

    def value(self, block: int = 0) -> str:
        """The name of the program's value that holds one of the tensor's blocks."""
        return f"{self.name}.{self.placement.slots[block] if self.placement.kind == 'distributed' else 0}"

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(self.value(block) for block in range(len(self.placement.holders) or 1)))

    def holders(self, block: int, workers: int) -> Sequence[int]:
        """The workers that have one of the tensor's blocks."""
        return [self.placement.holders[block]] if self.placement.kind == "distributed" else range(workers)

    def inputs(self, blocks: Sequence[Any], workers: int) -> dict[str, list[Any]]:
        """The program's inputs that put these blocks on their workers."""
        inputs: dict[str, list[Any]] = {name: [None] * workers for name in self.values}
        for block, value in enumerate(blocks):
            for worker in self.holders(block, workers):
                inputs[self.value(block)][worker] = value
        return inputs

    def field(self, outputs: Mapping[str, Sequence[Any]]) -> Field:
        """The tensor as a field, from the program's outputs."""
        blocks = tuple(outputs[self.value(block)][holder] for block, holder in enumerate(self.placement.holders or [0]))
        return Field(self.placement.cut, blocks, self.placement.dtype)

    def parts(self, region: Region, worker: int) -> Iterator[tuple[Part, Region]]:
        """Where a worker finds each piece of a region, and the piece's place in the region."""
        for block, there, here in self.placement.cut.overlaps(region):
            holder = self.placement.holders[block] if self.placement.kind == "distributed" else worker
            yield Part(holder, self.value(block), there), here


@dataclass(frozen=True)
class ProductSchedule:
    """The phases of one product.

    `setup` fetches the operands that are constant in a loop, and so can run once before it. What it fetches takes
    `setup_bytes` on a worker. No message is under way at the end of any of the `steps`. The values named in `buffers`
    may be freed after the last.
    """

    setup: list[Phase]
    steps: list[list[Phase]]
    buffers: list[str]
    setup_bytes: int = 0


def allocate(block: Block, shape: tuple[int, ...], dtype: np.dtype[Any], fill: Any = None) -> Array:
    array = block.device.empty(shape, dtype)
    if fill is not None:
        array.fill(fill)
    return array


def _load(block: Block, stored: Any, region: Region) -> Array:
    return block.device.asarray(stored[region])


@quietly
def _multiply(
    block: Block, product: Product, out: Array, arrays: tuple[Array, ...], regions: list[Region], overwrite: bool
) -> None:
    *parts, target = (array[(*region, ...)] for array, region in zip((*arrays, out), regions, strict=True))
    product.apply(block.device, target, parts, overwrite)


def _make(
    block: Block, product: Product, shape: tuple[int, ...], arrays: tuple[Array, ...], regions: list[Region]
) -> Array:
    """Multiply into a new array."""
    _multiply(block, product, out := block.device.empty(shape, product.dtype), arrays, regions, overwrite=True)
    return out


@dataclass(frozen=True)
class _Sum:
    """Adds an arriving panel of the result to its target, in a semiring."""

    semiring: Semiring

    def __call__(self, target: Array, source: Array, out: Array) -> None:
        out[...] = self.semiring.plus(get_device("gpu" if on_gpu(out) else "cpu"), target, source)


def _visits(boxes: Sequence[Box], term: Term) -> list[tuple[Region, list[int]]]:
    """The runs of consecutive steps that need the same region of an operand, each with that region."""
    runs = groupby(range(len(boxes)), lambda step: region_of(term, boxes[step]))
    return [(region, list(steps)) for region, steps in runs]


class _ScheduleBuilder:
    """Collects the messages, the local products and the buffers of every worker.

    Exchange `t` travels during step `t - 1`. It carries the operands of step `t` and the results of step `t - 2`.
    Exchange -1 carries the constant operands.
    """

    def __init__(self, strategy: Strategy, out: DistributedTensor, workers: int, accumulate: bool, tag: str) -> None:
        self.strategy, self.product, self.out, self.workers, self.tag = strategy, strategy.product, out, workers, tag
        self.overwrite = strategy.writes_once and not accumulate
        self.messages: dict[int, list[Message]] = defaultdict(list)
        self.runs: dict[int, list[Phase]] = defaultdict(list)
        self.buffers: dict[tuple[int, str], tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self.constant: set[tuple[int, str]] = set()
        self.made: set[tuple[int, str]] = set()

    def buffer(self, worker: int, name: str, region: Region, dtype: np.dtype[Any]) -> Part:
        """Room for a region in one of a worker's buffers, which grows to hold the largest region it is asked for."""
        shape, name = shape_of(region), f"{self.tag}:{name}"
        largest = tuple(map(max, shape, self.buffers.get((worker, name), (shape,))[0]))
        self.buffers[worker, name] = largest, dtype
        return Part(worker, name, tuple(slice(0, length) for length in shape))

    def fetch(
        self, worker: int, boxes: Sequence[Box], k: int, operand: DistributedTensor, constant: bool
    ) -> Iterator[Part]:
        """Schedule the fetching of operand `k`, and give the place where a worker finds it in each step."""
        visits, fetched = _visits(boxes, self.product.inputs[k]), 0
        for region, steps in visits:
            if operand.placement.kind == "on_disk":
                part = Part(worker, f"{self.tag}:read{k}")
                self.runs[steps[0]].append(Run(_load, read(operand.value()), region, makes=part.name, only=[worker]))
            elif len(pieces := list(operand.parts(region, worker))) == 1 and pieces[0][0].block == worker:
                part = pieces[0][0]
            else:
                part = self.buffer(worker, f"panel{k}.{fetched % 2}", region, operand.placement.dtype)
                fetched += 1
                if early := constant and len(visits) == 1:
                    self.constant.add((worker, part.name))
                self.messages[-1 if early else steps[0]] += [
                    Message(p, Part(worker, part.name, at)) for p, at in pieces
                ]
            yield from [part] * len(steps)

    def deliver(self, worker: int, boxes: Sequence[Box]) -> Iterator[tuple[Part, bool]]:
        """Where a worker puts the result of each step, and whether it overwrites what is there."""
        semiring, out = self.product.semiring, self.out
        combine = None if self.overwrite else np.add if semiring == PLUS_TIMES else _Sum(semiring)
        alone = self.strategy.grid.sharing(self.product.output) == 1
        for visit, (region, steps) in enumerate(_visits(boxes, self.product.output)):
            receivers = range(self.workers) if out.placement.kind == "replicated" else [worker]
            pieces = [piece for receiver in receivers for piece in out.parts(region, receiver)]
            if alone and len(pieces) == 1 and pieces[0][0].block == worker:
                part, overwrite = pieces[0][0], self.overwrite
            else:
                part, overwrite = self.buffer(worker, f"result{visit % 2}", region, self.product.dtype), True
                self.messages[steps[-1] + 2] += [Message(Part(worker, part.name, at), p, combine) for p, at in pieces]
            yield from ((part, overwrite and step == steps[0]) for step in steps)

    def add(self, worker: int, operands: Sequence[DistributedTensor], constant: frozenset[int]) -> None:
        """Schedule all the steps of one worker."""
        strategy, out = self.strategy, self.out
        boxes = [box for cell, owner in enumerate(strategy.owners) if owner == worker for box in strategy.boxes(cell)]
        sources = [list(self.fetch(worker, boxes, k, operand, k in constant)) for k, operand in enumerate(operands)]
        mine = (b for b in range(len(out.placement.cut)) if worker in out.holders(b, self.workers))
        shapes = {out.value(block): out.placement.cut.block_shape(block) for block in mine}
        for step, ((target, overwrite), *parts) in enumerate(zip(self.deliver(worker, boxes), *sources, strict=True)):
            arrays, regions = tuple(read(part.name) for part in parts), [part.region for part in (*parts, target)]
            # If a worker's only product makes its own result, the program needs no gang. It can run as plain tasks,
            # which Dask sends to their operands.
            if len(boxes) == 1 and overwrite and (shape := shape_of(target.region)) == shapes.get(target.name):
                self.made.add((worker, target.name))
                run = Run(
                    _make, self.product, shape, arrays, regions, makes=target.name, only=[worker], label="multiply"
                )
            else:
                run = Run(_multiply, self.product, update(target.name), arrays, regions, overwrite, only=[worker])
            self.runs[step].append(run)

    def allocations(self, early: bool) -> list[Phase]:
        """The phases that allocate the buffers: with `early` those of constant operands, and otherwise the rest."""
        wanted = (each for each in self.buffers.items() if (each[0] in self.constant) == early)
        return [Run(allocate, *form, makes=name, only=[worker]) for (worker, name), form in wanted]

    def result_allocations(self) -> Iterator[Phase]:
        """The phases that allocate the result's blocks, except those that a product makes by itself."""
        out, dtype = self.out, self.product.dtype
        fill = None if self.overwrite else self.product.semiring.zero_of(dtype)
        for block in range(len(out.placement.cut)):
            name, shape = out.value(block), out.placement.cut.block_shape(block)
            if lacking := [worker for worker in out.holders(block, self.workers) if (worker, name) not in self.made]:
                yield Run(allocate, shape, dtype, fill, makes=name, only=lacking)

    def around(self, number: int, phases: list[Phase]) -> list[Phase]:
        """The phases, with exchange `number` travelling while they run."""
        exchange = Exchange(tuple(self.messages[number]))
        return [Start(exchange), *phases, Finish(exchange)] if exchange else phases


def schedule(
    strategy: Strategy,
    operands: Sequence[DistributedTensor],
    out: DistributedTensor,
    workers: int,
    accumulate: bool,
    tag: str,
    constant: frozenset[int] = frozenset(),
) -> ProductSchedule:
    """The phases of one product, which goes into `out`. The names of its buffers start with `tag`."""
    product = strategy.product
    if not strategy.owners:
        arrays, regions = tuple(read(each.value()) for each in operands), [()] * (len(operands) + 1)
        if accumulate:
            return ProductSchedule([], [[Run(_multiply, product, update(out.value()), arrays, regions, False)]], [])
        return ProductSchedule(
            [], [[Run(_make, product, product.shape, arrays, regions, makes=out.value(), label="multiply")]], []
        )
    builder = _ScheduleBuilder(strategy, out, workers, accumulate, tag)
    for worker in range(workers):
        builder.add(worker, operands, constant)
    first = [
        *([] if accumulate else builder.result_allocations()),
        *builder.allocations(early=False),
        *builder.around(0, []),
    ]
    steps = [builder.around(step + 1, builder.runs[step]) for step in range(len(builder.runs) + 1)]
    buffers = sorted({name for _, name in builder.buffers.keys() - builder.constant} - {n for _, n in builder.constant})
    sizes = {key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in builder.buffers.items()}
    setup_bytes = max(sum(sizes[key] for key in builder.constant if key[0] == worker) for worker in range(workers))
    return ProductSchedule(
        [*builder.allocations(early=True), *builder.around(-1, [])], [first, *steps], buffers, setup_bytes
    )
