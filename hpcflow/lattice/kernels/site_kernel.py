"""The kernel that executes a list of statements at every site of a block.

A contraction has thousands of products of colour matrices. Written out, they would take minutes to compile and
overflow the instruction cache, and their operands would not fit into registers anyway. So each *kind* of statement is
traced once, and the kernel walks a table of statements, with their results in slots of a scratch array that stays in
the cache. There the lanes of a vector are consecutive sites. A GPU gets a short list written out, in registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Distribution
from hpcflow.kernel import Array, Buffer, Complex, Device, Thread, Value, con, fma, loop, otherwise, par, to_host, when
from hpcflow.kernel.functions import floor, minimum
from hpcflow.lattice.kernels.su3 import Matrix, Vector
from hpcflow.lattice.kernels.templates import Site, Template, View
from hpcflow.program import Block

T = TypeVar("T")

TEMPLATE, PARAMETERS, TARGET, OPERANDS = range(4)
"""The columns of the table of statements. The last three or more hold the first double of a slot."""

_MOST_WRITTEN_OUT = 200
"""A GPU gets up to so many statements written out."""
_GPU_LANES, _GPU_GROUPS = 128, 1024
_CPU_PIECES = 128
"""A block's time slices are divided into about so many pieces, each with sums of its own, for the threads to share."""
_SPARE_BYTES = 64
"""The scratch arrays take at most about so many bytes for each site of a large block."""


class Totals(NamedTuple):
    """The running sums or maxima of these `columns` are combined with the ufunc of this name."""

    combine: str
    columns: slice


@dataclass(frozen=True, eq=False)
class SiteKernel:
    """Statements with their `parameters`, some of which are known only at the launch.

    `addresses` has the place of each parameter to which an array's address is added, and the number of that array.
    `numbers` has the place of each of the launch's complex numbers. With a `parity`, only those sites are visited.
    """

    distribution: Distribution
    templates: tuple[Template, ...]
    statements: NDArray[np.int64]
    slot_doubles: int
    parameters: NDArray[np.float64]
    addresses: NDArray[np.int64]
    numbers: Sequence[int]
    totals: tuple[Totals, ...]
    parity: int | None

    def __call__(self, block: Block, arrays: Sequence[Array], numbers: Sequence[Any]) -> tuple[Array, ...]:
        """A phase that gives the block's share of each of the `totals`, as [time, column]."""
        device, extents = block.device, self.distribution.block_shape(block.index)
        on_gpu, step = device.kind == "gpu", 1 if self.parity is None else 2
        lanes = _GPU_LANES if on_gpu else device.lanes(np.float64)
        tiles = -(-extents[1] * extents[2] * -(-extents[3] // step) // lanes)
        columns = max((each.columns.stop for each in self.totals), default=0)
        room = max(_SPARE_BYTES * math.prod(extents), 2**26 if on_gpu else 2**20) // (8 * lanes)
        wanted = min(_GPU_GROUPS if on_gpu else _CPU_PIECES, room // max(1, 2 * columns))
        pieces = max(1, min(tiles, wanted // extents[0]))
        written_out = on_gpu and len(self.statements) <= _MOST_WRITTEN_OUT
        doubles = 0 if written_out else self.slot_doubles
        groups = min(pieces * extents[0], max(1, room // max(1, doubles)) if on_gpu else device.threads)

        memory, slots = device.empty(32, np.float64), device.zeros((groups, doubles + 1, lanes), np.float64)
        totals = device.zeros((extents[0], pieces, columns, 2, lanes), np.float64)
        for each in self.totals:
            if each.combine == "maximum":
                totals[:, :, each.columns, 0] = -np.inf
        origin = self.distribution.origin(block.index)
        geometry = tuple(map(float, extents)), tuple(map(float, origin)), float(step), float(self.parity or 0)
        device.launch(
            lattice_formula,
            par(groups, con(lanes)),
            memory,
            slots,
            totals,
            device.asarray(self._parameters(device, memory, arrays, numbers)),
            None if written_out else device.asarray(self.statements),
            (len(self.statements), doubles + 1, columns, pieces, tiles),
            geometry,
            templates=self.templates,
            written_out=tuple(map(tuple, self.statements.tolist())) if written_out else None,
            on_gpu=on_gpu,
        )
        return tuple(self._by_time(block, totals[:, :, each.columns], each.combine) for each in self.totals)

    def _parameters(
        self, device: Device, memory: Array, arrays: Sequence[Array], numbers: Sequence[Any]
    ) -> NDArray[np.float64]:
        parameters = self.parameters.copy()
        distances = np.array([device.address(array) - device.address(memory) for array in arrays], np.int64)
        assert not (distances % 8).any() and all(array.flags.c_contiguous for array in arrays)
        parameters[self.addresses[0]] += distances[self.addresses[1]] // 8
        for place, value in zip(self.numbers, numbers, strict=True):
            parameters[place : place + 2].view(complex)[:] = to_host(value)
        return parameters

    def _by_time(self, block: Block, running: Array, combine: str) -> Array:
        whole = block.device.zeros((self.distribution.shape[0], running.shape[2], 2), np.float64)
        whole[..., 0] = 0 if combine == "add" else -np.inf
        own = running.sum(axis=(1, 4)) if combine == "add" else running.max(axis=(1, 4))
        whole[self.distribution.region(block.index)[0]] = own
        return whole


def lattice_formula(
    thread: Thread,
    memory: Buffer,
    slots: Buffer,
    totals: Buffer,
    parameters: Buffer,
    statements: Buffer | None,
    counts: tuple[Value, ...],
    geometry: tuple[Any, ...],
    *,
    templates: Sequence[Template],
    written_out: Sequence[Sequence[int]] | None,
    on_gpu: bool,
) -> None:
    length, doubles, columns, pieces, tiles = counts
    lane, lanes = thread.innermost.rank, int(thread.innermost.size)
    step = None if on_gpu else geometry[2]
    own_slots = slots.at(thread.index(0) * doubles * lanes + lane)
    for piece in thread.tiles(geometry[0][0].astype(np.int64) * pieces):
        time, part, running = piece // pieces, piece % pieces, totals.at(piece * columns * (2 * lanes) + lane)
        for tile in loop(part * tiles // pieces, (part + 1) * tiles // pieces):
            site = Site(*_find_site(time, tile * lanes + lane, *geometry), memory, running, lanes, step)
            if statements is None:
                _write_out(site, parameters, templates, written_out or ())
            else:
                _walk_table(site, parameters, templates, statements, length, own_slots)


def _find_site(
    time: Value, index: Value, extents: Sequence[Value], origin: Sequence[Value], step: Value, parity: Value
) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value], Value, Value]:
    """The first fields of the `Site` that has this index among the visited ones of a time slice."""

    def divided(whole: Value, length: Value) -> tuple[Value, Value]:
        return (quotient := floor((whole + 0.5) * (1 / length))), fma(-quotient, length, whole)

    t, across = time.astype(np.float64), floor((extents[3] + step - 1) / step)
    last = extents[1] * extents[2] * across - 1
    row, k = divided(minimum(wanted := index.astype(np.float64), last), across)
    z, y = divided(row, extents[2])
    x = fma(k, step, divided(t + z + y + parity + sum(origin), step)[1])
    own, x = (wanted <= last) & (x < extents[3]), minimum(x, extents[3] - 1)
    return (t, z, y, x), extents, origin, fma(fma(t, extents[1] * extents[2], row), extents[3], x), own


def _walk_table(
    site: Site, parameters: Buffer, templates: Sequence[Template], statements: Buffer, length: Value, slots: Buffer
) -> None:
    width, lanes = OPERANDS + max(len(template.views) for template in templates), site.lanes

    def execute(row: Buffer, template: Template) -> None:
        def element(slot: Buffer, k: int) -> Complex:
            return Complex(slot[2 * k * lanes], slot[(2 * k + 1) * lanes])

        places = (slots.at(row[OPERANDS + k] * lanes) for k in range(len(template.views)))
        target = slots.at(row[TARGET] * lanes)
        result = _result(site, parameters.at(row[PARAMETERS]), template, [partial(element, each) for each in places])
        for k, part in enumerate(part for each in result for z in each for part in (z.re, z.im)):
            target[k * lanes] = part

    def dispatch(row: Buffer, kind: Value, low: int, high: int) -> None:
        if high - low == 1:
            execute(row, templates[low])
            return
        with when(kind < (middle := (low + high) // 2)):
            dispatch(row, kind, low, middle)
        with otherwise():
            dispatch(row, kind, middle, high)

    for first in loop(0, length * width, width):
        dispatch(row := statements.at(first), row[TEMPLATE], 0, len(templates))


def _write_out(
    site: Site, parameters: Buffer, templates: Sequence[Template], statements: Iterable[Sequence[int]]
) -> None:
    slots: dict[int, list[Complex]] = {0: [Complex(zero := site.position * 0, zero)] * 9}
    for row in statements:
        template = templates[row[TEMPLATE]]
        operands = [slots[slot].__getitem__ for slot in row[OPERANDS : OPERANDS + len(template.views)]]
        if result := [z for each in _result(site, parameters.at(row[PARAMETERS]), template, operands) for z in each]:
            slots[row[TARGET]] = result


def _result(
    site: Site, parameters: Buffer, template: Template, operands: Sequence[Callable[[int], Complex]]
) -> Iterable[Vector]:
    matrices = map(_viewed, template.views, operands)
    return template.function(site, parameters, *template.static, *matrices)


def _viewed(view: View, element: Callable[[int], Complex]) -> Matrix:
    """A matrix whose elements are loaded where they are used, so that few are in registers at once."""
    rows, columns = view.shape

    def at(row: int, column: int) -> Complex:
        z = element(column * columns + row if view.transposed else row * columns + column)
        return z.conj() if view.conjugated else z

    height, width = (columns, rows) if view.transposed else view.shape
    return [_OnDemand(width, partial(at, row)) for row in range(height)]


@dataclass(frozen=True)
class _OnDemand(Sequence[T]):
    length: int
    item: Callable[[int], T]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.item(range(self.length)[index])
