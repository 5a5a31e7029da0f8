"""How an index space is cut into blocks."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product

from hpcflow.errors import InputError

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Distribution:
    """The length of each block along each axis, as in a Dask array's `chunks`.

    Blocks are numbered in row-major order, and may be empty.
    """

    chunks: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "chunks", tuple(tuple(map(operator.index, lengths)) for lengths in self.chunks))
        if any(not lengths or min(lengths) < 0 for lengths in self.chunks):
            raise InputError(f"each axis needs one or more block lengths, none negative, but got {self.chunks}")

    @classmethod
    def even(cls, shape: Sequence[int], counts: Sequence[int] | None = None, unit: int = 1) -> Distribution:
        """Cut axis `a` into `counts[a]` nearly equal blocks, at multiples of `unit` if that leaves none empty."""
        counts = [1] * len(shape) if counts is None else counts
        if not hasattr(counts, "__len__"):
            raise InputError(f"blocks is a list with a count for each of the {len(shape)} axes, not {counts!r}")
        if len(counts) != len(shape) or any(count < 1 for count in counts):
            raise InputError(f"blocks needs a positive count for each of the {len(shape)} axes, but got {list(counts)}")

        def cut(length: int, count: int) -> tuple[int, ...]:
            step = unit if length % unit == 0 and length >= unit * count else 1
            size, longer = divmod(length // step, count)
            return tuple(step * (size + (k < longer)) for k in range(count))

        return cls(tuple(map(cut, shape, counts)))

    @classmethod
    def balanced(cls, shape: Sequence[int], blocks: int, unit: int = 1) -> Distribution:
        """Cut into as many blocks as possible, up to `blocks`, with the least surface; early axes win ties."""

        def grids(axis: int, total: int) -> Iterator[tuple[int, ...]]:
            if axis == len(shape):
                yield from [()] * (total == 1)
                return
            for count in range(min(total, max(shape[axis] // unit, 1)), 0, -1):
                if total % count == 0:
                    yield from ((count, *rest) for rest in grids(axis + 1, total // count))

        def surface(counts: tuple[int, ...]) -> float:
            return sum(count / length for count, length in zip(counts, shape, strict=True) if count > 1)

        fitting = (list(grids(0, total)) for total in range(blocks, 0, -1))
        return cls.even(shape, min(next(filter(None, fitting)), key=surface), unit)

    @classmethod
    def slabs(cls, shape: Sequence[int], blocks: int) -> Distribution:
        """Cut along the first axes that are long enough, so that a block is a few long runs of the whole."""
        counts, left = [], blocks
        for length in shape:
            counts.append(left if length >= 4 * left else math.gcd(left, length or 1))
            left //= counts[-1]
        return cls.even(shape, counts) if left == 1 else cls.balanced(shape, blocks)

    @cached_property
    def edges(self) -> tuple[tuple[int, ...], ...]:
        """Where each block starts along each axis, and where the last one ends."""
        return tuple((0, *accumulate(lengths)) for lengths in self.chunks)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(edges[-1] for edges in self.edges)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each axis."""
        return tuple(map(len, self.chunks))

    def __len__(self) -> int:
        return math.prod(self.grid)

    def position(self, block: int) -> tuple[int, ...]:
        """A block's coordinates in the grid."""
        return tuple(block // math.prod(self.grid[axis + 1 :]) % count for axis, count in enumerate(self.grid))

    def block_at(self, position: Sequence[int]) -> int:
        """The block at these coordinates of the grid, which wraps around."""
        block = 0
        for k, count in zip(position, self.grid, strict=True):
            block = block * count + k % count
        return block

    def neighbour(self, block: int, axis: int, step: int) -> int:
        return self.block_at([k + step * (a == axis) for a, k in enumerate(self.position(block))])

    def region(self, block: int) -> Region:
        """The part of the whole that a block holds."""
        return tuple(slice(e[k], e[k + 1]) for e, k in zip(self.edges, self.position(block), strict=True))

    def origin(self, block: int) -> tuple[int, ...]:
        return tuple(span.start for span in self.region(block))

    def block_shape(self, block: int) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.region(block))

    def overlaps(self, region: Region) -> Iterator[tuple[int, Region, Region]]:
        """Each block that meets `region`, with their common part counted from the block and from the region."""

        def along(edges: tuple[int, ...], span: slice) -> Iterator[tuple[int, slice, slice]]:
            for k in range(bisect_right(edges, span.start) - 1, bisect_left(edges, span.stop)):
                low, high = max(edges[k], span.start), min(edges[k + 1], span.stop)
                if low < high:
                    yield k, slice(low - edges[k], high - edges[k]), slice(low - span.start, high - span.start)

        for parts in product(*map(along, self.edges, region)):
            yield self.block_at([p[0] for p in parts]), tuple(p[1] for p in parts), tuple(p[2] for p in parts)
