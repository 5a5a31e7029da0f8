"""Where an operand lies, and where each part of a product is computed."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Distribution
from hpcflow.tensor.local.indexed_arrays import Box, Term


@dataclass(frozen=True)
class Placement:
    """How an operand is cut into blocks, and where those lie. Its `kind` is one of these:

    - "distributed": block `b` is on worker `holders[b]`.
    - "replicated": every worker has the one block.
    - "on_disk": in a file that every worker reads, whose chunks are the blocks.
    - "chunked": a Dask array, whose chunks are the blocks. Dask decides where they lie.
    - "unknown": not known, and taken to be spread evenly over the workers that need each part.
    """

    kind: Literal["distributed", "replicated", "on_disk", "chunked", "unknown"]
    cut: Distribution
    dtype: np.dtype[Any]
    holders: tuple[int, ...] = ()

    @classmethod
    def whole(cls, kind: Literal["replicated", "unknown"], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Placement:
        """A placement of one block."""
        return cls(kind, Distribution.even(shape), dtype)

    @classmethod
    def even(cls, shape: tuple[int, ...], dtype: np.dtype[Any], workers: int) -> Placement:
        """A placement of one block for each worker."""
        cut = Distribution.slabs(shape, workers)
        return cls("distributed", cut, dtype, tuple(range(len(cut))))

    @property
    def nbytes(self) -> int:
        return math.prod(self.cut.shape) * self.dtype.itemsize

    @cached_property
    def slots(self) -> tuple[int, ...]:
        """Each block's number among the blocks that its worker holds."""
        seen: Counter[int] = Counter()
        slots = []
        for holder in self.holders:
            slots.append(seen[holder])
            seen[holder] += 1
        return tuple(slots)

    def share(self, workers: int) -> int:
        """The most bytes that one worker holds."""
        if self.kind != "distributed":
            return {"replicated": self.nbytes, "on_disk": 0}.get(self.kind, -(-self.nbytes // workers))
        sizes = [math.prod(shape) for shape in product(*self.cut.chunks)]
        return int(np.bincount(self.holders, sizes).max()) * self.dtype.itemsize


@dataclass(frozen=True)
class Grid:
    """The space of a product's indices, cut into cells. A worker with several cells computes one after another."""

    indices: Term
    cut: Distribution

    @cached_property
    def counts(self) -> dict[str, int]:
        return dict(zip(self.indices, self.cut.grid, strict=True))

    @cached_property
    def extents(self) -> dict[str, int]:
        """The lengths of the largest cell."""
        return {index: max(*lengths, 1) for index, lengths in zip(self.indices, self.cut.chunks, strict=True)}

    def edges(self, index: str) -> tuple[int, ...]:
        return self.cut.edges[self.indices.index(index)]

    def box(self, cell: int) -> Box:
        return dict(zip(self.indices, self.cut.region(cell), strict=True))

    def sharing(self, term: Term) -> int:
        """How many cells need each part of an operand."""
        return math.prod(count for index, count in self.counts.items() if index not in term)

    def held(self, term: Term, placement: Placement, workers: int) -> NDArray[np.float64]:
        """For each cell and worker, the bytes that the cell needs of a spread operand and the worker holds."""
        held, positions = np.eye(workers)[list(placement.holders)] * placement.dtype.itemsize, 0
        for index, edges in zip(term, placement.cut.edges, strict=True):
            # Each round turns the first axis, of blocks, into a last one, of cells.
            held = held.reshape(len(edges) - 1, -1).T @ _common(edges, self.edges(index))
            positions = positions * self.counts[index] + self._positions[self.indices.index(index)]
        return np.broadcast_to(held.reshape(workers, -1).T[positions], (len(self.cut), workers))

    @cached_property
    def _positions(self) -> NDArray[np.intp]:
        return np.indices(self.cut.grid).reshape(len(self.indices), len(self.cut))

    def __str__(self) -> str:
        return " x ".join(f"{index}:{count}" for index, count in self.counts.items() if count > 1) or "1"


@lru_cache(256)
def _common(first: tuple[int, ...], second: tuple[int, ...]) -> NDArray[np.float64]:
    """How much each span between the `first` edges overlaps each span between the `second`."""
    rows, columns = np.array(first, float)[:, None], np.array(second, float)
    common: NDArray[np.float64] = np.minimum(rows[1:], columns[1:]) - np.maximum(rows[:-1], columns[:-1])
    return common.clip(0)


def assign(held: NDArray[np.float64]) -> tuple[int, ...]:
    """A worker for each cell, so that all get equally many and hold much of their data already.

    `held` is as `Grid.held` gives it. The cells for which the choice of a worker matters most choose first.
    """
    cells, workers = held.shape
    load, owners = np.zeros(workers, int), [0] * cells
    for cell in np.argsort(held.min(axis=1) - held.max(axis=1), kind="stable"):
        room = load < -(-cells // workers)
        owners[cell] = int(np.lexsort((load, -held[cell], ~room))[0])
        load[owners[cell]] += 1
    return tuple(owners)
