"""A matrix product in any semiring, on tensors as they lie.

As in BLIS, cache-sized blocks of both operands are packed and a tile of the result stays in registers. As in TBLIS,
the packing reads through a table of offsets for each group of indices, which makes every transposition free.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from hpcflow.kernel import (
    Array,
    Buffer,
    Device,
    Thread,
    Value,
    Var,
    con,
    constant,
    fma,
    loop,
    otherwise,
    par,
    select,
    when,
)
from hpcflow.kernel.functions import minimum
from hpcflow.tensor.semiring import OR_AND, PLUS_TIMES, SEMIRINGS, Semiring
from hpcflow.tensor.views import Groups, Sizes, Term, View, restrided, tiles, volume, widths_within

LONGEST_TABLE = 2**14
_UNROLL = 4
_WORK_A_THREAD = 2**21
_GPU_GROUPS = 2048


@dataclass(frozen=True)
class Blocking:
    """A register tile is `tile_rows` by `vectors` of `lanes`. Blocks of `rows` or `columns` by `depth` are packed."""

    lanes: int
    tile_rows: int
    vectors: int
    rows: int
    columns: int
    depth: int

    @classmethod
    def of(cls, kind: str, vector_bytes: int, itemsize: int) -> Blocking:
        if kind == "gpu":
            return cls(32, 8, 2, 64, 128, 32)
        tile_rows, vectors = (8, 3) if vector_bytes == 64 else (6, 2)
        lanes = min(vector_bytes // itemsize, 32)
        return cls(lanes, tile_rows, vectors, 96, 1536 // (lanes * vectors) * lanes * vectors, 256)

    @property
    def tile_columns(self) -> int:
        return self.lanes * self.vectors

    @property
    def row_pitch(self) -> int:
        """Packed rows and strips are padded, so that they fall into different sets of the cache."""
        return self.depth + 2 * self.lanes

    @property
    def strip_pitch(self) -> int:
        return (self.depth + 1) * self.tile_columns

    def space(self, columns: int) -> int:
        """Elements for a block of A, a tile of C and `columns` of B."""
        strips = -(-columns // self.tile_columns)
        return self.rows * self.row_pitch + self.tile_rows * self.tile_columns + strips * self.strip_pitch


def _pack(rows: Value, length: Value, lanes: int, rows_inside: Value, copy: Callable[[Value, Value], None]) -> None:
    """Visit each vector of each row, in the order that follows the source's memory."""
    with when(rows_inside):
        for start in loop(0, length, lanes):
            for row in loop(rows):
                copy(row, start)
    with otherwise():
        for row in loop(rows):
            for start in loop(0, length, lanes):
                copy(row, start)


def _tile(
    a: Buffer, b: Buffer, depth: Value, lane: Value, ring: Semiring, size: Blocking, flip: bool
) -> list[list[Var]]:
    """The product of a strip of packed rows and a strip of packed columns."""
    zero = constant(ring.zero_of(a.dtype), a.dtype)
    sums = [[Var(zero) for _ in range(size.vectors)] for _ in range(size.tile_rows)]

    def step(first: Value, count: int) -> None:
        left, right = a.at(first), b.at(first * size.tile_columns + lane)
        for p in range(count):
            ys = [right[p * size.tile_columns + v * size.lanes] for v in range(size.vectors)]
            for r, row in enumerate(sums):
                x = left[r * size.row_pitch + p]
                for total, y in zip(row, ys, strict=True):
                    pair = (y, x) if flip else (x, y)
                    total.set(fma(x, y, total) if ring == PLUS_TIMES else ring.add(total.get(), ring.multiply(*pair)))

    whole = depth // _UNROLL * _UNROLL
    for p in loop(0, whole, _UNROLL):
        step(p, _UNROLL)
    for p in loop(whole, depth):
        step(p, 1)
    return sums


def product(
    thread: Thread,
    arrays: tuple[Buffer, ...],
    tables: tuple[Buffer, ...],
    lengths: tuple[Value, ...],
    shares: tuple[Value, ...],
    flags: tuple[Value, ...],
    alpha: Value | None,
    *,
    ring: Semiring,
    quick: Semiring,
    size: Blocking,
    flip: bool,
    logical: bool,
) -> None:
    """Each group takes shares of C in turn. `quick` does the inner loop, and `flip` says that A and B changed places."""
    (c, a, b, space), (count, m, n, k), (m_share, n_share, k_share, space_each) = arrays, lengths, shares
    (c_batch, a_batch, b_batch, c_row, a_row, c_column, b_column, a_depth, b_depth, in_line) = tables
    overwrite, a_by_rows, b_by_depth, c_by_columns = flags
    team, lane, lanes, tile_rows, tile_columns = (
        thread.inner,
        thread.inner.rank,
        size.lanes,
        size.tile_rows,
        size.tile_columns,
    )
    packed_a = space.at(thread.index() * space_each)
    spilled = packed_a.at(size.rows * size.row_pitch)
    packed_b = spilled.at(tile_rows * tile_columns)

    def converted(x: Value) -> Value:
        return (x != 0 if logical else x).astype(space.dtype)

    def put(out: Buffer, where: Any, x: Value) -> None:
        x = x if alpha is None else ring.multiply(alpha, x)
        with when(overwrite):
            out[where] = x
        with otherwise():
            out[where] = ring.add(out[where], x)

    def multiply(
        out: Buffer, i: Value, j: Value, rows: Value, columns: Value, strips: tuple[Buffer, Buffer], depth: Value
    ) -> None:
        for r in range(tile_rows):
            out.prefetch(c_row[i + r] + c_column[j])
            out.prefetch(c_row[i + r] + c_column[j + (tile_columns - 1)])
        sums = _tile(*strips, depth, lane, quick, size, flip)
        with when((rows >= tile_rows) & (in_line[j // tile_columns] != 0)):
            for r, row in enumerate(sums):
                for v, total in enumerate(row):
                    put(out, c_row[i + r] + c_column[j + v * lanes] + lane, total)
        with otherwise():
            for r, row in enumerate(sums):
                for v, total in enumerate(row):
                    spilled[lane + (r * tile_columns + v * lanes)] = total
            for row_number in loop(minimum(rows, tile_rows)):
                for column in loop(lane, minimum(columns, tile_columns), lanes):
                    put(out, c_row[i + row_number] + c_column[j + column], spilled[row_number * tile_columns + column])

    m_shares, n_shares = (m + m_share - 1) // m_share, (n + n_share - 1) // n_share
    for task in thread.tiles(count * m_shares * n_shares):
        item, m0, n0 = task // (m_shares * n_shares), task % m_shares * m_share, task // m_shares % n_shares * n_share
        m1, columns = minimum(m0 + m_share, m), minimum(n_share, n - n0)
        out, left, right = c.at(c_batch[item]), a.at(a_batch[item]), b.at(b_batch[item])
        across = (columns + tile_columns - 1) // tile_columns
        for k0 in loop(0, k, k_share):
            depth, overwrite = minimum(k_share, k - k0), flags[0] & (k0 == 0)

            def copy_b(p: Value, j: Value, k0: Value = k0, n0: Value = n0, right: Buffer = right) -> None:
                place = j // tile_columns * size.strip_pitch + p * tile_columns + j % tile_columns
                packed_b[place + lane] = converted(right.at(b_depth[k0 + p])[b_column[n0 + j + lane]])

            _pack(depth, across * tile_columns, lanes, b_by_depth, copy_b)
            for i0 in loop(m0, m1, size.rows):
                rows = minimum(size.rows, m1 - i0)
                down = (rows + tile_rows - 1) // tile_rows

                def copy_a(i: Value, p: Value, k0: Value = k0, i0: Value = i0, left: Buffer = left) -> None:
                    packed_a[i * size.row_pitch + p + lane] = converted(left.at(a_row[i0 + i])[a_depth[k0 + p + lane]])

                _pack(down * tile_rows, depth, lanes, a_by_rows, copy_a)
                team.sync()
                for outer in loop(select(c_by_columns, down, across)):
                    for inner in loop(select(c_by_columns, across, down)):
                        i, strip = select(c_by_columns, outer, inner) * tile_rows, select(c_by_columns, inner, outer)
                        j, strips = (
                            strip * tile_columns,
                            (packed_a.at(i * size.row_pitch), packed_b.at(strip * size.strip_pitch)),
                        )
                        multiply(out, i0 + i, n0 + j, rows - i, columns - j, strips, depth)
                team.sync()


def _offsets(lengths: tuple[int, ...], strides: tuple[int, ...], padding: int) -> Array:
    """Padded with the last offset, so that packing may overrun."""
    offsets = np.zeros(1, np.int64)
    for length, stride in zip(lengths, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return np.concatenate([offsets, np.full(padding, offsets[-1])])


@lru_cache(128)
def _tables(
    device: Device, size: Blocking, axes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
) -> tuple[Array, ...]:
    """The last table says for each strip of C whether all its vectors are whole and contiguous."""
    tables = [_offsets(*each, max(size.tile_columns, size.tile_rows)) for each in axes]
    vectors = tables[5][: len(tables[5]) // size.tile_columns * size.tile_columns].reshape(-1, size.vectors, size.lanes)
    return tuple(map(device.asarray, [*tables, (np.diff(vectors) == 1).all(axis=(1, 2)).astype(np.int64)]))


def _flat(view: View) -> Array:
    array = view.array.view(np.uint8) if view.array.dtype == bool else view.array
    length = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)) // array.itemsize
    return restrided(array, [length], [array.itemsize])


def _share(length: int, most: int, unit: int, parts: int = 1) -> int:
    """A multiple of `unit`, up to `most`, that cuts a length evenly and into at least `parts`."""
    return -(-length // (max(-(-length // most), parts) * unit)) * unit


def workspace(kind: str, threads: int, vector_bytes: int, itemsize: int) -> int:
    """The most bytes that `by_kernel` allocates."""
    size = Blocking.of(kind, vector_bytes, itemsize)
    return size.space(size.columns) * itemsize * (threads if kind == "cpu" else _GPU_GROUPS) + 80 * LONGEST_TABLE


def by_kernel(
    device: Device, c: View, a: View, b: View, groups: Groups, sizes: Sizes, ring: Semiring, alpha: Any, overwrite: bool
) -> None:
    """Vectors run along the fastest index of C, unless its group is too short to fill them."""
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
        _launch(device, c(box), a(box), b(box), groups, size, ring, alpha, first, flip)


def _launch(
    device: Device,
    c: View,
    a: View,
    b: View,
    groups: Groups,
    size: Blocking,
    ring: Semiring,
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
    ring = OR_AND if logical and ring == PLUS_TIMES else ring
    space = device.empty(teams * space_each, np.uint8 if logical else c.array.dtype)

    def runs_along(operand: int, group: Term, other: Term) -> bool:
        return bool(group) and (not other or strides[operand][group[-1]] < strides[operand][other[-1]])

    device.launch(
        product,
        par(teams, con(size.lanes)),
        (_flat(c), _flat(a), _flat(b), space),
        _tables(device, size, axes),
        lengths,
        (m_share, n_share, _share(k, size.depth, _UNROLL), space_each),
        (overwrite, runs_along(1, groups.m, groups.k), runs_along(2, groups.k, groups.n), k <= size.depth // 4),
        space.dtype.type(1 if alpha is None else alpha) if alpha is not None or ring == PLUS_TIMES else None,
        ring=ring,
        quick=ring.quick(c.array.dtype, a.array, b.array),
        size=size,
        flip=flip and ring not in SEMIRINGS.values(),
        logical=logical,
    )
