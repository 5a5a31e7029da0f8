"""Arrays whose axes are named by indices, and boxes of the space that the indices span."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from hpcflow.field import Region
from hpcflow.kernel import Array
from hpcflow.kernel.arrays import on_gpu

Term = tuple[str, ...]
"""An operand's index for each axis."""
Box = Mapping[str, slice]
Sizes = Mapping[str, int]


def volume(indices: Iterable[str], sizes: Sizes) -> int:
    return math.prod([sizes[index] for index in indices])


def region_of(term: Term, box: Box) -> Region:
    return tuple(box[index] for index in term)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)


def spans(whole: slice, width: int) -> list[slice]:
    """A range cut into pieces of this width, of which the last may be shorter."""
    return [slice(start, min(start + width, whole.stop)) for start in range(whole.start, whole.stop, width)]


def widths_within(indices: Sequence[str], sizes: Sizes, limit: int) -> dict[str, int]:
    """The lengths of a tile of at most `limit` elements, which is as long as it can be in the last indices."""
    widths = {}
    for index in reversed(indices):
        widths[index] = -(-sizes[index] // -(-sizes[index] // max(limit, 1)))
        limit //= widths[index]
    return {index: widths[index] for index in indices}


def tiles(sizes: Sizes, widths: Sizes) -> Iterator[Box]:
    """Boxes of these widths that cover the space. The last index of `widths` runs fastest."""
    for cut in product(*(spans(slice(0, sizes[index]), width) for index, width in widths.items())):
        yield dict(zip(widths, cut, strict=True))


def restrided(array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
    """The same memory with another shape and other strides, which are in bytes."""
    if on_gpu(array):
        return type(array)(tuple(shape), array.dtype, array.data, tuple(strides))
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array, 0, strides)
    return np.lib.stride_tricks.as_strided(array, shape, strides)


class View(NamedTuple):
    """An array with one axis for each of its indices."""

    array: Array
    term: Term

    @classmethod
    def of(cls, array: Array, term: Term) -> View:
        """A view that takes the diagonal of any repeated index, and has no axes of length one."""
        if 1 in array.shape:
            term = tuple(index for index, length in zip(term, array.shape, strict=True) if length != 1)
            array = array.squeeze()
        if len(set(term)) == len(term):
            return cls(array, term)
        sizes = dict(zip(term, array.shape, strict=True))
        strides = [sum(s for i, s in zip(term, array.strides, strict=True) if i == index) for index in sizes]
        return cls(restrided(array, list(sizes.values()), strides), tuple(sizes))

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.term, self.array.shape, strict=True))

    @property
    def strides(self) -> dict[str, int]:
        """Each index's stride in elements, from the slowest index to the fastest."""
        pairs = sorted(zip(self.array.strides, self.term, strict=True), reverse=True)
        return {index: stride // self.array.itemsize for stride, index in pairs}

    def __call__(self, box: Box) -> View:
        """The part within a box, which need not mention every index."""
        return View(self.array[(*[box.get(index, slice(None)) for index in self.term], ...)], self.term)

    def along(self, indices: Sequence[str]) -> Array:
        """The array with its axes in this order, and one of length one for each index that it lacks."""
        ordered = self.array.transpose([self.term.index(index) for index in indices if index in self.term])
        if len(indices) == len(self.term):
            return ordered
        return ordered[(*[slice(None) if index in self.term else None for index in indices], ...)]


class Groups(NamedTuple):
    """The indices of C[batch, m, n] = sum over k of A[batch, m, k] B[batch, k, n], each group slowest first."""

    batch: Term
    m: Term
    n: Term
    k: Term

    @classmethod
    def of(cls, c: View, a: View, b: View) -> Groups:
        """Sort the indices into their groups. Each is in the order of the memory of the largest array that has it."""
        views = sorted((c, a, b), key=lambda view: -view.array.size)
        order = dict.fromkeys(index for view in views for index in view.strides)
        groups: list[list[str]] = [[], [], [], []]
        for index in order:
            groups[3 if index not in c.term else 1 if index not in b.term else 2 if index not in a.term else 0].append(
                index
            )
        return cls(*map(tuple, groups))
