"""A matrix product in any semiring, on tensors with any strides.

As in BLIS, cache-sized blocks of both operands are packed and a tile of the result stays in registers. As in TBLIS,
the packing reads through a table of offsets for each group of indices, which makes every transposition free.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hpcflow.kernel import Buffer, Thread, Value, Var, constant, fma, loop, otherwise, select, when
from hpcflow.kernel.functions import minimum
from hpcflow.tensor.semiring import PLUS_TIMES, Semiring

_UNROLL = 4


@dataclass(frozen=True)
class Blocking:
    """The sizes of the kernel's tiles and blocks.

    A register tile has `tile_rows` rows, each of `vectors` vectors with `lanes` elements. A is packed in blocks of
    `rows` by `depth`, and B in blocks of `depth` by `columns`.
    """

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
        """The elements of scratch that one group needs: for a block of A, a tile of C and `columns` of B."""
        strips = -(-columns // self.tile_columns)
        return self.rows * self.row_pitch + self.tile_rows * self.tile_columns + strips * self.strip_pitch


class _OperandBlock(NamedTuple):
    """A block of an operand, whose element (r, c) is data[rows[r] + columns[c]].

    `column_major` says that memory runs down its columns, and `contiguous` that each vector of a row is contiguous.
    """

    data: Buffer
    rows: Buffer
    columns: Buffer
    height: Value
    width: Value
    column_major: Value
    contiguous: Value

    def pack(self, lane: Value, lanes: int, unit: int, store: Callable[[Value, Value, Value], None]) -> None:
        """Call `store` with each vector of each row, in the order of memory.

        Rows are padded to a multiple of `unit`.
        """
        padded = _ceiling(self.width, unit) * unit
        with when(self.column_major):
            for c in loop(0, padded, lanes):
                for r in loop(self.height):
                    store(r, c, self.data.at(self.rows[r])[self.columns[c + lane]])
        with otherwise():
            whole = select(self.contiguous, self.width // lanes * lanes, 0)
            for r in loop(self.height):
                row = self.data.at(self.rows[r])
                for c in loop(0, whole, lanes):
                    store(r, c, row[self.columns[c] + lane])
                for c in loop(whole, padded, lanes):
                    store(r, c, row[self.columns[c + lane]])


class _ResultTile(NamedTuple):
    """The corner of C that a register tile belongs to, of which `height` by `width` elements exist."""

    data: Buffer
    rows: Buffer
    columns: Buffer
    height: Value
    width: Value
    contiguous: Value

    def prefetch(self, size: Blocking) -> None:
        for r in range(size.tile_rows):
            for c in (0, size.tile_columns - 1):
                self.data.prefetch(self.rows[r] + self.columns[c])

    def add(self, sums: list[list[Var]], spill: Buffer, lane: Value, size: Blocking, put: Callable[..., None]) -> None:
        """Put a register tile into C. One that is cut short by C's edge, or is not contiguous, goes through `spill`."""
        vectors = [(r, v * size.lanes, total) for r, row in enumerate(sums) for v, total in enumerate(row)]
        with when(self.contiguous & (self.height >= size.tile_rows)):
            for r, c, total in vectors:
                put(self.data, self.rows[r] + self.columns[c] + lane, total)
        with otherwise():
            for r, c, total in vectors:
                spill[lane + (r * size.tile_columns + c)] = total
            for row in loop(minimum(self.height, size.tile_rows)):
                for column in loop(lane, minimum(self.width, size.tile_columns), size.lanes):
                    put(self.data, self.rows[row] + self.columns[column], spill[row * size.tile_columns + column])


def _ceiling(x: Value, y: Value | int) -> Value:
    return (x + (y - 1)) // y


def _tile(
    a: Buffer, b: Buffer, depth: Value, lane: Value, semiring: Semiring, size: Blocking, flip: bool
) -> list[list[Var]]:
    """The product of a strip of packed rows and a strip of packed columns."""
    zero = constant(semiring.zero_of(a.dtype), a.dtype)
    sums = [[Var(zero) for _ in range(size.vectors)] for _ in range(size.tile_rows)]

    def step(first: Value, count: int) -> None:
        left, right = a.at(first), b.at(first * size.tile_columns + lane)
        for p in range(count):
            ys = [right[p * size.tile_columns + v * size.lanes] for v in range(size.vectors)]
            for r, row in enumerate(sums):
                x = left[r * size.row_pitch + p]
                for total, y in zip(row, ys, strict=True):
                    pair = (y, x) if flip else (x, y)
                    total.set(
                        fma(x, y, total)
                        if semiring == PLUS_TIMES
                        else semiring.add(total.get(), semiring.multiply(*pair))
                    )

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
    semiring: Semiring,
    fast_variant: Semiring,
    size: Blocking,
    flip: bool,
    logical: bool,
) -> None:
    """The kernel, in which each group of threads computes shares of C in turn.

    The inner loop uses `fast_variant` in place of `semiring`. `flip` says that A and B have changed places, which
    matters if `multiply` does not commute. `logical` says that the elements are booleans.
    """
    (c, a, b, space), (count, m, n, k), (m_share, n_share, k_share, space_each) = arrays, lengths, shares
    c_batch, a_batch, b_batch, c_row, a_row, c_column, b_column, a_depth, b_depth, c_contiguous = tables
    overwrite, c_by_rows, a_column_major, a_contiguous, b_column_major, b_contiguous = flags
    team, lane, wide = thread.inner, thread.inner.rank, size.tile_columns
    packed_a = space.at(thread.index() * space_each)
    spill = packed_a.at(size.rows * size.row_pitch)
    packed_b = spill.at(size.tile_rows * wide)

    def store_a(i: Value, p: Value, x: Value) -> None:
        packed_a[i * size.row_pitch + p + lane] = x != 0 if logical else x

    def store_b(p: Value, j: Value, x: Value) -> None:
        packed_b[j // wide * size.strip_pitch + p * wide + j % wide + lane] = x != 0 if logical else x

    def put(first: Value, out: Buffer, where: Value, x: Value) -> None:
        x = x if alpha is None else semiring.multiply(alpha, x)
        with when(first):
            out[where] = x
        with otherwise():
            out[where] = semiring.add(out[where], x)

    m_shares, n_shares = _ceiling(m, m_share), _ceiling(n, n_share)
    for task in thread.tiles(count * m_shares * n_shares):
        item, m0, n0 = task // (m_shares * n_shares), task % m_shares * m_share, task // m_shares % n_shares * n_share
        m1, columns = minimum(m0 + m_share, m), minimum(n_share, n - n0)
        c_item, a_item, b_item = c.at(c_batch[item]), a.at(a_batch[item]), b.at(b_batch[item])
        for k0 in loop(0, k, k_share):
            depth = minimum(k_share, k - k0)
            right = _OperandBlock(b_item, b_depth.at(k0), b_column.at(n0), depth, columns, b_column_major, b_contiguous)
            right.pack(lane, size.lanes, wide, store_b)
            for i0 in loop(m0, m1, size.rows):
                down, across = _ceiling(minimum(size.rows, m1 - i0), size.tile_rows), _ceiling(columns, wide)
                height = down * size.tile_rows
                left = _OperandBlock(a_item, a_row.at(i0), a_depth.at(k0), height, depth, a_column_major, a_contiguous)
                left.pack(lane, size.lanes, size.lanes, store_a)
                team.sync()
                for outer in loop(select(c_by_rows, down, across)):
                    for inner in loop(select(c_by_rows, across, down)):
                        i, strip = select(c_by_rows, outer, inner) * size.tile_rows, select(c_by_rows, inner, outer)
                        row, column = i0 + i, n0 + strip * wide
                        contiguous = c_contiguous[column // wide] != 0
                        target = _ResultTile(
                            c_item, c_row.at(row), c_column.at(column), m1 - row, n - column, contiguous
                        )
                        target.prefetch(size)
                        strips = packed_a.at(i * size.row_pitch), packed_b.at(strip * size.strip_pitch)
                        sums = _tile(*strips, depth, lane, fast_variant, size, flip)
                        target.add(sums, spill, lane, size, partial(put, overwrite & (k0 == 0)))
                team.sync()
