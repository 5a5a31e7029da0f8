"""Launching the product kernel: its tables of offsets, and each thread's share."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from hpcflow.kernel import Array, Device, con, par
from hpcflow.tensor.local.indexed_arrays import Groups, Sizes, Term, View, restrided, tiles, volume, widths_within
from hpcflow.tensor.local.product_kernel import Blocking, product
from hpcflow.tensor.semiring import OR_AND, PLUS_TIMES, SEMIRINGS, Semiring

LONGEST_TABLE = 2**14
"""A group of indices with more elements than this is split among several launches."""
_WORK_A_THREAD = 2**21
"""The multiplications that make it worth starting another thread."""
_GPU_GROUPS = 2048

_Axes = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
"""For each table, the lengths and the strides of its indices."""


def _offsets(lengths: tuple[int, ...], strides: tuple[int, ...], padding: int) -> Array:
    """The offset of each element of a group of indices. The last is repeated, so that packing may run past the end."""
    offsets = np.zeros(1, np.int64)
    for length, stride in zip(lengths, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return np.concatenate([offsets, np.full(padding, offsets[-1])])


@lru_cache(64)
def _tables(device: Device, size: Blocking, axes: _Axes) -> tuple[tuple[Array, ...], bool, bool]:
    """The kernel's tables of offsets, and whether the vectors of A and of B are contiguous.

    The last table says for each strip of C whether its vectors are contiguous.
    """

    def contiguous(offsets: Array, vectors: int) -> Array:
        whole = offsets[: len(offsets) - len(offsets) % (vectors * size.lanes)].reshape(-1, vectors, size.lanes)
        return (np.diff(whole) == 1).all(axis=(1, 2))

    tables = [_offsets(*each, padding := max(size.tile_columns, size.tile_rows)) for each in axes]
    *_, c_column, b_column, a_depth, _ = tables
    a_contiguous, b_contiguous = (bool(contiguous(table[:-padding], 1).all()) for table in (a_depth, b_column))
    tables.append(contiguous(c_column, size.vectors).astype(np.int64))
    return tuple(map(device.asarray, tables)), a_contiguous, b_contiguous


def _flat(view: View) -> Array:
    """All the memory from a view's first element to its last, as one axis for the offsets to point into."""
    array = view.array.view(np.uint8) if view.array.dtype == bool else view.array
    length = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)) // array.itemsize
    return restrided(array, [length], [array.itemsize])


def _share(length: int, most: int, unit: int, parts: int = 1) -> int:
    """A multiple of `unit`, up to `most`, that cuts a length evenly and into at least `parts`."""
    return -(-length // (max(-(-length // most), parts) * unit)) * unit


def by_kernel(
    device: Device,
    c: View,
    a: View,
    b: View,
    groups: Groups,
    sizes: Sizes,
    semiring: Semiring,
    alpha: Any,
    overwrite: bool,
) -> None:
    """Multiply with the traced kernel.

    Vectors run along the fastest index of C, unless its group is too short to fill them. A and B change places where
    that needs it.
    """
    size = Blocking.of(device.kind, device.vector_bytes, c.array.itemsize)
    flip = next((index for index in reversed(c.strides) if index not in groups.batch), None) in groups.m
    along, other = (volume(group, sizes) for group in ((groups.m, groups.n) if flip else (groups.n, groups.m)))
    if flip := flip != (2 * along <= size.tile_columns <= other):
        a, b, groups = b, a, groups._replace(m=groups.n, n=groups.m)
    if b.array.size < 8 * c.array.size:
        groups = groups._replace(n=tuple(index for index in c.strides if index in groups.n))
    widths = {i: width for group in groups for i, width in widths_within(group, sizes, LONGEST_TABLE).items()}
    for box in tiles(sizes, widths):
        first = overwrite and not any(box[index].start for index in groups.k)
        _launch(device, c(box), a(box), b(box), groups, size, semiring, alpha, first, flip)


def _launch(
    device: Device,
    c: View,
    a: View,
    b: View,
    groups: Groups,
    size: Blocking,
    semiring: Semiring,
    alpha: Any,
    overwrite: bool,
    flip: bool,
) -> None:
    sizes, strides = a.sizes | b.sizes, [view.strides for view in (c, a, b)]
    count, m, n, k = lengths = tuple(volume(group, sizes) for group in groups)
    axes = tuple(
        (tuple(sizes[index] for index in group), tuple(strides[operand][index] for index in group))
        for group, operands in zip(groups, ((0, 1, 2), (0, 1), (0, 2), (1, 2)), strict=True)
        for operand in operands
    )
    if device.kind == "gpu":
        teams, m_share, n_share = _GPU_GROUPS, size.rows, _share(n, size.columns, size.tile_columns)
    else:
        teams = min(device.threads, 1 + count * m * n * k // _WORK_A_THREAD)
        parts = teams // int(np.gcd(teams, count))
        m_parts, n_parts = (parts, 1) if m >= n else (1, parts * -(-n // (parts * size.columns)))
        m_share, n_share = _share(m, m, size.tile_rows, m_parts), _share(n, size.columns, size.tile_columns, n_parts)
    teams = min(teams, count * -(-m // m_share) * -(-n // n_share))
    logical, space_each = c.array.dtype == bool, size.space(n_share)
    semiring = OR_AND if logical and semiring == PLUS_TIMES else semiring
    space = device.empty(teams * space_each, np.uint8 if logical else c.array.dtype)

    def runs_along(operand: int, group: Term, other: Term) -> bool:
        return bool(group) and (not other or strides[operand][group[-1]] < strides[operand][other[-1]])

    tables, a_contiguous, b_contiguous = _tables(device, size, axes)
    a_column_major, b_column_major = runs_along(1, groups.m, groups.k), runs_along(2, groups.k, groups.n)
    device.launch(
        product,
        par(teams, con(size.lanes)),
        (_flat(c), _flat(a), _flat(b), space),
        tables,
        lengths,
        (m_share, n_share, _share(k, size.depth, size.lanes), space_each),
        (overwrite, k <= size.depth // 4, a_column_major, a_contiguous, b_column_major, b_contiguous),
        space.dtype.type(1 if alpha is None else alpha) if alpha is not None or semiring == PLUS_TIMES else None,
        semiring=semiring,
        fast_variant=semiring.fast_variant(c.array.dtype, a.array, b.array),
        size=size,
        flip=flip and semiring not in SEMIRINGS.values(),
        logical=logical,
    )
