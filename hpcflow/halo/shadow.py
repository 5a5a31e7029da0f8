"""Shadow cells: the copies of its neighbours' cells that a block keeps around its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TypeAlias

from numpy.typing import DTypeLike

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Region
from hpcflow.kernel import Array
from hpcflow.program import Block, Run, create, read

Widths: TypeAlias = tuple[tuple[int, int], ...]
"""The lower and the upper width on each axis."""
WidthsLike: TypeAlias = int | Sequence[int | Sequence[int]]


def as_widths(given: WidthsLike, rank: int) -> Widths:
    """From one width for all, or one for each axis, which may be a (lower, upper) pair."""
    axes = list(given) if isinstance(given, Sequence) else [given] * rank
    pairs = [tuple(axis) if isinstance(axis, Sequence) else (axis, axis) for axis in axes]
    whole = all(len(pair) == 2 and all(isinstance(w, Integral) and int(w) >= 0 for w in pair) for pair in pairs)
    if len(pairs) != rank or not whole:
        raise InputError(
            f"expected a width of 0 or more, or a list of {rank}, each of which may be [lower, upper], but got {given}"
        )
    return tuple((int(lower), int(upper)) for lower, upper in pairs)


@dataclass(frozen=True, init=False)
class Shadow:
    """The layout of padded blocks. Trailing axes beyond the distribution's have no shadow."""

    distribution: Distribution
    widths: Widths

    def __init__(self, distribution: Distribution, widths: WidthsLike) -> None:
        object.__setattr__(self, "distribution", distribution)
        object.__setattr__(self, "widths", as_widths(widths, len(distribution.shape)))

    def shape(self, block: int) -> tuple[int, ...]:
        """A block's shape with its shadow."""
        return tuple(n + sum(pair) for n, pair in zip(self.distribution.block_shape(block), self.widths, strict=True))

    def owned(self, block: int) -> Region:
        """Where a block's own cells lie in its padded array."""
        lengths = self.distribution.block_shape(block)
        return tuple(slice(lower, lower + n) for n, (lower, _) in zip(lengths, self.widths, strict=True))

    def pad(self, block: Block, plain: Array) -> Array:
        """A phase that copies a plain block into a new array, with a shadow of zeros."""
        padded = block.device.empty(self._shape_with(plain.shape[len(self.widths) :], block.index), plain.dtype)
        self._copy_into(block, padded, plain)
        return padded

    def padding(self, name: str, plain: str, dtype: DTypeLike, cell: tuple[int, ...] = ()) -> Run:
        """As `pad`, from the value `plain` into a declared buffer."""
        padded = create(name, partial(self._shape_with, cell), dtype)
        return Run(self._copy_into, padded, read(plain), label="prepare")

    def crop(self, block: Block, padded: Array) -> Array:
        """A phase that copies a block's own cells into a new plain array."""
        owned = padded[self.owned(block.index)]
        plain = block.device.empty(owned.shape, owned.dtype)
        plain[...] = owned
        return plain

    def _shape_with(self, cell: tuple[int, ...], block: int) -> tuple[int, ...]:
        return self.shape(block) + cell

    def _copy_into(self, block: Block, padded: Array, plain: Array) -> None:
        padded.fill(0)
        padded[self.owned(block.index)] = plain
