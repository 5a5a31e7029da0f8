"""The cost model: the time and the memory that a product takes on a grid.

A program that sends panels is priced as a tree of nested levels, and a lazy Dask array as a task for each cell. All
figures are those of the busiest worker.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Sizes, Term, volume
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.placement import Grid, Placement, assign
from hpcflow.tensor.semiring import PLUS_TIMES

Loops = tuple[tuple[str, int], ...]
"""An index and a panel's width for each loop, outermost first."""

FAN_IN = 4
"""How many partial results one Dask task adds up."""

_CALL_SECONDS = 1e-4
"""The overhead of one local product."""
_TASK_SECONDS = 1e-3
"""The overhead of one Dask task."""
_DASK_BANDWIDTH = 5e8
"""Bytes a second at which Dask moves chunks between workers."""
_READ_SECONDS = 2e-3
"""The overhead of one read from a file."""
_CHUNKS_AT_ONCE = 10
"""How many chunks the reader of a file may be decoding at a time."""
_EFFICIENT_DEPTH = 256
"""A local product that sums over this many elements hides its passes over the result behind its arithmetic."""
_MOST_TRACKED_WORKERS = 256
"""With more workers than this, the operands are taken to be spread evenly, since tracking their blocks is slow."""
_AMORTISED_PASSES = 10
"""A loop fetches a constant operand only once. That cost is spread over this many passes."""


def size_text(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 6)
    return f"{size / 1000**power:.4g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB', 'EB'][power]}"


@dataclass(frozen=True)
class Level:
    """One level of a plan's tree, such as a loop over panels, with the next one inside it as its `child`.

    `kind` is "grid", "layers", "panels", "batches" or "product", and `count` is the number of cells, layers or panels.
    `moving` names the operands that this level fetches or delivers. `seconds` and the bytes `moved` cover all of its
    passes, but not its child.
    """

    kind: str
    subject: str
    count: int
    moving: tuple[str, ...]
    buffers: Mapping[str, int]
    seconds: float
    moved: float = 0
    child: Level | None = None

    def __iter__(self) -> Iterator[Level]:
        yield self
        yield from self.child or ()

    @property
    def memory(self) -> int:
        return sum(self.buffers.values())

    @property
    def total_seconds(self) -> float:
        return sum(level.seconds for level in self)

    @property
    def total_memory(self) -> int:
        return sum(level.memory for level in self)

    @property
    def total_moved(self) -> float:
        """The bytes that a worker receives."""
        return sum(level.moved for level in self)

    def __str__(self) -> str:
        lines = []
        for depth, level in enumerate(self):
            head = (
                "  " * depth
                + f"{level.kind} {level.subject}"
                + f", moves {' '.join(level.moving)}" * bool(level.moving)
            )
            buffers = ", ".join(f"{name} {size_text(size)}" for name, size in level.buffers.items())
            times = f"{level.seconds:.3g} s of {level.total_seconds:.3g}"
            lines.append(f"{head:52} {times:24} {size_text(level.memory)} of {size_text(level.total_memory)}")
            lines[-1] += f" ({buffers})" * bool(buffers)
        return "\n".join(lines)


class _Traffic(NamedTuple):
    """What it costs to move one operand. It moves in the loop at `depth`, where 0 is outside all loops."""

    name: str
    depth: int
    seconds: float
    moved: float
    buffer: int
    clearing: float = 0
    """The part of `seconds` that goes to the first touch of new buffers."""


class CostModel:
    """The time and memory of a product on one grid.

    The last of `placements` is the result's, or None if the planner may choose it. The operands numbered in `constant`
    are the same in every pass of a loop.
    """

    def __init__(
        self,
        product: Product,
        grid: Grid,
        placements: Sequence[Placement | None],
        machine: Machine,
        constant: frozenset[int] = frozenset(),
    ) -> None:
        self.product, self.grid, self.placements = product, grid, placements
        self.machine, self.constant = machine, constant
        self.terms = (*product.inputs, product.output)
        self.names = "ABC" if len(self.terms) == 3 else [*(f"A{k or ''}" for k in range(len(product.inputs))), "C"]
        cells, workers = len(grid.cut), machine.workers
        self.rounds = -(-cells // workers)
        # The fraction of each operand that a cell must get from other workers.
        self.remote = [(1 - 1 / grid.sharing(term)) * (workers > 1) for term in self.terms]
        self._held = {
            k: grid.held(self.terms[k], placement, workers)
            for k, placement in enumerate(placements)
            if placement and placement.kind == "distributed" and 1 < workers <= _MOST_TRACKED_WORKERS
        }
        for k, bytes_held in self._held.items():
            lacking = bytes_held.sum(axis=1) - bytes_held[range(cells), self.owners]
            needed = self.rounds * self.cell_bytes[k]
            self.remote[k] = np.bincount(self.owners, lacking).max() / needed
        self.result = self.rounds * volume(product.output, grid.extents) * product.dtype.itemsize
        self.result = 0 if placements[-1] else min(self.result, self._scattered_result_bytes())
        self._aligned: dict[tuple[int, int, int], bool] = {}

    @cached_property
    def owners(self) -> tuple[int, ...]:
        """The worker that computes each cell. Where it is known, that is the one that holds most of the cell's data."""
        if self._held:
            return assign(np.sum(list(self._held.values()), axis=0))
        cells = len(self.grid.cut)
        return tuple(cell * min(self.machine.workers, cells) // cells for cell in range(cells))

    def tree(self, loops: Loops) -> Level:
        """The levels of a program whose cells run these loops."""
        extents = self.grid.extents
        widths, counts = extents | dict(loops), [-(-extents[index] // width) for index, width in loops]
        traffic = [self._traffic(k, loops, counts, widths) for k in range(len(self.terms))]
        stationary = self._stationary(loops, traffic)
        level = self._product_level(widths, self.rounds * math.prod(counts))

        def around(kind: str, subject: str, count: int, own: list[_Traffic], **more: int) -> Level:
            buffers = {each.name: each.buffer for each in own if each.buffer} | more
            seconds = sum(each.seconds for each in own) + sum(more.values()) / self.machine.rates.fresh
            moving = tuple(each.name for each in own if each.buffer)
            return Level(kind, subject, count, moving, buffers, seconds, sum(each.moved for each in own), level)

        for depth in range(len(loops), 0, -1):
            (index, width), count = loops[depth - 1], counts[depth - 1]
            kind = "batches" if all(index in term for term in self.terms) else "panels"
            level = around(kind, f"of {index}: {count} x {width}", count, [t for t in traffic if t.depth == depth])
        outer = [each for each in traffic if each.depth == 0]
        if (layers := self.grid.sharing(self.terms[stationary])) > 1:
            own = [each for each in outer if each.name == self.names[stationary]]
            outer = [each for each in outer if each not in own]
            level = around("layers", f"of {self.names[stationary]}: {layers}", layers, own)
        return around(
            "grid", f"{self.grid}, {self.names[stationary]} stays", len(self.grid.cut), outer, result=self.result
        )

    def least_seconds(self) -> float:
        """A lower bound on the time of any loops: that of no loops, without the cost of new buffers."""
        traffic = (self._traffic(k, (), [], self.grid.extents) for k in range(len(self.terms)))
        moving = sum(each.seconds - each.clearing for each in traffic)
        return moving + self._product_seconds(self.grid.extents, self.rounds) + self.result / self.machine.rates.fresh

    def task_seconds(self, finest: Grid) -> tuple[float, bool]:
        """The time when each cell is a Dask task, and whether tasks should multiply chunk by chunk.

        Their other way is to join the chunks first. `finest` is the grid that is cut wherever any operand is.
        """
        grid, rates, workers = self.grid, self.machine.rates, self.machine.workers
        *operands, result = self.cell_bytes
        widths = {index: min(finest.extents[index], extent) for index, extent in grid.extents.items()}
        calls = math.prod(-(-finest.counts[index] // count) for index, count in grid.counts.items())
        by_chunk = self._product_seconds(widths, self.rounds * calls)
        joining = self.rounds * sum(operands) / rates.fresh
        joined = joining + self._product_seconds(grid.extents, self.rounds)
        seconds = min(by_chunk, joined) + self.rounds * (result / rates.fresh + _TASK_SECONDS)
        reduced = 0.0
        if (layers := grid.sharing(self.product.output)) > 1:
            reduced = layers * math.prod(self.product.shape) * self._itemsize(-1) / workers
            seconds += 2 * reduced / rates.copy + (self.rounds / 2 + math.log(layers, FAN_IN)) * _TASK_SECONDS
        if not self.machine.one_host:
            seconds += (self._bytes_of_chunks_needed() + reduced / 2) * (1 - 1 / workers) / _DASK_BANDWIDTH
        return seconds, by_chunk <= joined

    @cached_property
    def cell_bytes(self) -> list[int]:
        """The size of the largest cell's part of each operand, and last of the result."""
        return [volume(term, self.grid.extents) * self._itemsize(k) for k, term in enumerate(self.terms)]

    def _bytes_of_chunks_needed(self) -> int:
        """What a worker's tasks need of the operands, without the chunks that Dask sends the tasks to.

        Dask sends a task to the worker that holds its largest chunk, if that is all it needs of that operand. An
        operand that every task needs whole draws it nowhere.
        """
        operands, parts = [each for each in self.placements[:-1] if each], self.cell_bytes
        needed = [min(self.rounds * parts[k], each.nbytes) for k, each in enumerate(operands)]
        largest = max(range(len(operands)), key=lambda k: parts[k] * (parts[k] < operands[k].nbytes))
        cut = operands[largest].cut
        if len(cut) >= self.machine.workers and cut.edges == tuple(map(self.grid.edges, self.terms[largest])):
            needed[largest] = 0
        return sum(needed)

    def scatter_index(self) -> str | None:
        """The index along which the result is reduce-scattered among the cells that add up to one part of it."""
        enough = [i for i in self.product.output if self.grid.extents[i] >= 4 * self.grid.sharing(self.product.output)]
        return enough[0] if enough else max(self.product.output, key=self.grid.extents.__getitem__, default=None)

    def _stationary(self, loops: Loops, traffic: list[_Traffic]) -> int:
        """The number of the operand that the plan calls stationary.

        It is the largest of those that lack the innermost loop's index. If all of those move, the operands that never
        move are candidates too.
        """
        unmoved = ([k for k, term in enumerate(self.terms) if index not in term] for index, _ in reversed(loops))
        choices = next(filter(None, unmoved), list(range(len(self.terms))))
        if all(traffic[k].buffer for k in choices):
            choices += [k for k, each in enumerate(traffic) if not each.buffer]
        return max(reversed(choices), key=lambda k: volume(self.terms[k], self.product.sizes))

    def _scattered_result_bytes(self) -> int:
        """A worker's share of the result after the reduce-scatter."""
        if self.rounds > 1 or (index := self.scatter_index()) is None:
            return self.result
        extent = self.grid.extents[index]
        return self.result // extent * -(-extent // self.grid.sharing(self.product.output))

    def _itemsize(self, k: int) -> int:
        return (self.placements[k] or self.product).dtype.itemsize

    def _product_level(self, widths: Sizes, steps: int) -> Level:
        scratch = self.product.scratch(self.machine.device, self.machine.threads, widths)
        lengths = " ".join(f"{index}={width}" for index, width in widths.items())
        return Level("product", lengths, steps, (), {"scratch": scratch}, self._product_seconds(widths, steps))

    def _product_seconds(self, widths: Sizes, steps: int) -> float:
        """The time of a worker's arithmetic and its passes over memory, in `steps` local products of these widths."""
        product, rates, dtype = self.product, self.machine.rates, self.product.dtype
        share = self.rounds * volume(product.sizes, self.grid.extents) / max(volume(product.sizes, product.sizes), 1)
        speed = rates.flops * 8 / dtype.itemsize * (2 if dtype.kind == "c" else 1)
        speed /= 4 if dtype.kind in "iu" else 1 if product.semiring == PLUS_TIMES else 1.2
        depth = volume(product.summed, widths)
        revisits = max(1 - depth / _EFFICIENT_DEPTH, depth / volume(product.summed, self.grid.extents))
        touched: float = sum(volume(set(term), widths) * self._itemsize(k) for k, term in enumerate(product.inputs))
        touched += 2 * revisits * volume(product.output, widths) * dtype.itemsize
        return share * product.flops / speed + steps * (touched / (1.5 * rates.copy) + _CALL_SECONDS)

    def _traffic(self, k: int, loops: Loops, counts: list[int], widths: Sizes) -> _Traffic:
        """The cost of moving operand `k`.

        It moves in the innermost loop over one of its indices, or else once for each cell.
        """
        term, placement, rates = self.terms[k], self.placements[k], self.machine.rates
        name, is_result = self.names[k], k == len(self.terms) - 1
        depth = max((d for d, (index, _) in enumerate(loops, 1) if index in term), default=0)
        fetches, panel = self.rounds * math.prod(counts[:depth]), volume(term, widths) * self._itemsize(k)
        passes = math.prod(count for (index, _), count in zip(loops[:depth], counts, strict=False) if index not in term)
        total = self.rounds * passes * self.cell_bytes[k]
        kind, moved = placement.kind if placement else "unknown", total * self.remote[k]
        if placement and kind == "on_disk":
            return _Traffic(name, depth, *self._reading(term, placement, widths, fetches, panel))
        if kind == "replicated" and not is_result:
            return _Traffic(name, depth, 0, 0, 0)
        if kind == "replicated":
            moved = total * (len(self.grid.cut) / self.rounds - 1) or total
        is_in_place = not (placement and kind == "distributed") or self._within_blocks(k, placement, widths)
        if not moved and is_in_place and not (is_result and self.grid.sharing(term) > 1):
            return _Traffic(name, depth, 0, 0, 0)
        # On one host, each pair of workers keeps a mailbox in shared memory, which counts at both ends.
        neighbours = self.machine.workers - 1 if self.machine.one_host else 2
        mailboxes = min(neighbours * panel, total * (1 + neighbours * (kind != "unknown"))) if moved else 0
        buffer = min(fetches, 2) * panel + 2 * mailboxes
        blocks = placement.cut.chunks if placement else ()
        pieces = math.prod(-(-widths[index] // max(*lengths, 1)) for index, lengths in zip(term, blocks, strict=False))
        seconds = moved / rates.bandwidth + max(total - moved, 0) * (1 + is_result) / rates.copy
        clearing = buffer / rates.fresh + 2 * mailboxes / rates.mailbox * self.machine.one_host
        seconds += fetches * pieces * rates.latency + clearing
        passes = _AMORTISED_PASSES if k in self.constant and fetches == 1 else 1
        return _Traffic(name, depth, seconds / passes, moved, buffer, clearing / passes)

    def _reading(
        self, term: Term, placement: Placement, widths: Sizes, fetches: int, panel: int
    ) -> tuple[float, float, int]:
        """The seconds, the bytes received and the buffer for an operand in a file.

        A file is read in whole chunks, however little of one a panel needs, and several are decoded at once.
        """
        chunk, chunks = placement.dtype.itemsize, 1
        for axis, (index, lengths) in enumerate(zip(term, placement.cut.chunks, strict=True)):
            length = max(*lengths, 1)
            straddles = widths[index] % length != 0 and length % widths[index] != 0
            straddles |= any(edge % length for edge in self.grid.edges(index)[:-1]) and widths[index] > 1
            chunk, chunks = (
                chunk * length,
                chunks * min(-(-widths[index] // length) + straddles, placement.cut.grid[axis]),
            )
        seconds = fetches * (_READ_SECONDS + chunk * chunks / self.machine.rates.read)
        return seconds, 0, min(fetches, 2) * panel + 3 * chunk * min(chunks, _CHUNKS_AT_ONCE)

    def _within_blocks(self, k: int, placement: Placement, widths: Sizes) -> bool:
        """Whether no panel crosses the edge of a block, so that a panel on its own worker needs no copy."""
        for axis, index in enumerate(self.terms[k]):
            if (key := (k, axis, widths[index])) not in self._aligned:
                cells, inner = self.grid.edges(index), placement.cut.edges[axis][1:-1]
                starts = (cells[bisect_right(cells, edge) - 1] for edge in inner)
                self._aligned[key] = all((e - s) % widths[index] == 0 for e, s in zip(inner, starts, strict=True))
            if not self._aligned[key]:
                return False
        return True
