"""One step of a contraction, and how a device does its share of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.kernel import Array, Device
from hpcflow.tensor.local import blas
from hpcflow.tensor.local.indexed_arrays import Box, Groups, Sizes, Term, View, tiles, volume, widths_within
from hpcflow.tensor.local.kernel_launch import by_kernel
from hpcflow.tensor.semiring import MAX_PLUS, MAX_TIMES, MIN_PLUS, OR_AND, PLUS_TIMES, Semiring

_STREAM_ELEMENTS = {"cpu": 2**17, "gpu": 2**24}
"""The size of a tile in work that is no matrix product. On a CPU it stays in the cache."""
_TINY = 2**12
"""A product with fewer terms than this is not worth setting up as a matrix product."""
_LEAST_SCRATCH = 2**18


@dataclass(frozen=True)
class Product:
    """output = alpha * the sum, over the indices that it lacks, of the product of one or two inputs.

    Of two inputs, each has every summed index. A `formula` takes the product's place, on any number of inputs, and
    sums nothing. `regrouped` says that the result is right only if the semiring distributes over these inputs.
    """

    inputs: tuple[Term, ...]
    output: Term
    lengths: tuple[tuple[str, int], ...]
    dtype: np.dtype[Any]
    semiring: Semiring = PLUS_TIMES
    alpha: Any = None
    formula: Callable[..., Any] | None = None
    regrouped: bool = False

    @cached_property
    def sizes(self) -> dict[str, int]:
        return dict(self.lengths)

    @cached_property
    def summed(self) -> Term:
        return tuple(index for index in self.sizes if index not in self.output)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[index] for index in self.output)

    @property
    def whole(self) -> Box:
        """The box that covers every index."""
        return {index: slice(0, length) for index, length in self.lengths}

    @property
    def flops(self) -> int:
        """The number of real operations."""
        each = 2 if len(self.inputs) == 2 and self.summed else 1
        return volume(self.sizes, self.sizes) * (each * each * 2 if self.dtype.kind == "c" else each)

    def __str__(self) -> str:
        joint = "" if all(len(index) == 1 for index in self.sizes) else " "
        return f"{','.join(map(joint.join, self.inputs))}->{joint.join(self.output)}"

    def scratch(self, kind: str, threads: int, widths: Sizes) -> int:
        """The most bytes that `apply` and BLAS use for tiles, on a box of these lengths."""
        elements = sum(volume(term, widths) for term in (*self.inputs, self.output))
        tile = max(blas.TILE_ELEMENTS[kind], _STREAM_ELEMENTS[kind] * len(self.inputs))
        return min(8 * tile * threads, 4 * elements) * max(self.dtype.itemsize, 8) + _LEAST_SCRATCH

    def apply(self, device: Device, out: Array, arrays: Sequence[Array], overwrite: bool) -> None:
        """Add the product to `out`, or overwrite `out` with it.

        The arrays are the operands' parts within one box, and may have any positive strides.
        """
        if not out.size or not all(array.size for array in arrays):
            if overwrite:
                out.fill(self.semiring.zero_of(self.dtype))
            return
        if self.regrouped and self.semiring == MAX_TIMES and any(array.min() < 0 for array in arrays):
            raise InputError("max-times cannot regroup negative numbers: contract two operands at a time")
        c, views = View.of(out, self.output), list(map(View.of, arrays, self.inputs))
        sizes = {
            index: length for view in (c, *views) for index, length in zip(view.term, view.array.shape, strict=True)
        }
        if self.dtype.kind in "iu" and self.semiring in (MIN_PLUS, MAX_PLUS) and not self.formula:
            self._refuse_overflow(device, views, sizes)
        if self.formula or len(views) != 2 or not self._multiply(device, c, views[0], views[1], sizes, overwrite):
            self._stream(device, c, views, sizes, overwrite)

    def _refuse_overflow(self, device: Device, views: Sequence[View], sizes: Sizes) -> None:
        """Refuse integers whose sum could wrap around, since it would then pass for the best path."""
        infinity, limits = self.semiring.zero_of(self.dtype), np.iinfo(self.dtype)
        low = high = 0 if self.alpha is None or self.alpha == infinity else int(self.alpha)
        for view in views:
            own, ends = {index: sizes[index] for index in view.term}, [0]
            for box in tiles(own, widths_within(view.term, own, _STREAM_ELEMENTS[device.kind])):
                part = view(box).array
                finite = part * (part != infinity)
                ends += [int(finite.min()), int(finite.max())]
            low, high = low + min(ends), high + max(ends)
        if low < limits.min or high > limits.max:
            raise InputError(
                f"{self.semiring.name} sums could reach {low if low < limits.min else high}, which {self.dtype} cannot "
                f"hold: give a wider dtype, or write {infinity} for infinity"
            )

    def _multiply(self, device: Device, c: View, a: View, b: View, sizes: Sizes, overwrite: bool) -> bool:
        """Compute it as a matrix product if that is worth while, and say whether it was."""
        if len(sizes) == len(c.term) or volume(sizes, sizes) < _TINY:
            return False
        groups, alpha = Groups.of(c, a, b), 1 if self.alpha is None else self.alpha
        for_blas = self.semiring == PLUS_TIMES and self.dtype.kind in "fc"
        matrices = for_blas and blas.as_matrices(c, a, b, groups, sizes)
        if not (groups.m and groups.n):
            if not matrices:
                return False
            blas.by_tiles(device, c, a, b, groups, sizes, alpha, overwrite)
        elif matrices:
            blas.gemm(*matrices, alpha, beta=not overwrite)
        elif for_blas and (device.kind == "gpu" or self.dtype.kind == "c"):
            blas.by_tiles(device, c, a, b, groups, sizes, alpha, overwrite)
        else:
            by_kernel(device, c, a, b, groups, sizes, self.semiring, self.alpha, overwrite)
        return True

    def _stream(self, device: Device, c: View, views: Sequence[View], sizes: Sizes, overwrite: bool) -> None:
        """Compute it a tile at a time, in the order of the largest array's memory."""
        if volume(sizes, sizes) <= (limit := _STREAM_ELEMENTS[device.kind]):
            self._tile(device, c, views, overwrite)
            return
        by_size = sorted((c, *views), key=lambda view: -view.array.size)
        fastest_first = dict.fromkeys(index for view in by_size for index in reversed(view.strides))
        for box in tiles(sizes, widths_within(list(fastest_first)[::-1], sizes, limit)):
            first = overwrite and not any(span.start for index, span in box.items() if index not in c.term)
            self._tile(device, c(box), [view(box) for view in views], first)

    def _tile(self, device: Device, c: View, views: Sequence[View], overwrite: bool) -> None:
        """Compute one tile with the array library's own operations."""
        xp, semiring, out = device.xp, self.semiring, c.array
        summed = tuple(dict.fromkeys(index for view in views for index in view.term if index not in c.term))
        if self.formula:
            made = self.formula(xp, *(view.along(c.term) for view in views))
        elif summed and semiring in (PLUS_TIMES, OR_AND):
            number = (c.term + summed).index
            terms = (
                x for view in views for x in (view.array.astype(self.dtype, copy=False), [*map(number, view.term)])
            )
            made = xp.einsum(*terms, list(range(len(c.term))))
        else:
            factors = [view.along(summed + c.term).astype(self.dtype, copy=False) for view in views]
            if semiring == PLUS_TIMES and overwrite and len(factors) == 2 and self.alpha is None:
                xp.multiply(*factors, out=out)
                return
            made = reduce(lambda x, y: semiring.times(device, x, y), factors)
            if summed:
                made = semiring.total(device, made.reshape(-1, *made.shape[len(summed) :]))
        if self.alpha is not None:
            alpha = self.dtype.type(self.alpha)
            made = (
                alpha * made if semiring == PLUS_TIMES else semiring.times(device, xp.asarray(alpha), xp.asarray(made))
            )
        if overwrite:
            out[...] = made
        elif semiring == PLUS_TIMES:
            out += made
        else:
            out[...] = semiring.plus(device, out, xp.asarray(made))
