"""The kernel that executes a list of statements at every site of a block.

A contraction has thousands of products of colour matrices. Written out, they would take minutes to compile and
overflow the instruction cache, and their operands would not fit into registers anyway. So each *kind* of statement is
traced once, and the kernel walks a table of statements, with their results in slots of a scratch array that stays in
the cache. A slot holds a whole tile of sites. A GPU gets a short list written out, in registers.
"""

from __future__ import annotations

import math
import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcflow.kernel import Array, Buffer, Complex, Device, Thread, Value, con, loop, otherwise, par, to_host, when
from hpcflow.lattice.kernels.accesses import find_tile, load_tiled
from hpcflow.lattice.kernels.operations import number
from hpcflow.lattice.kernels.su3 import Matrix, Vector
from hpcflow.lattice.kernels.templates import Site, Template, View
from hpcflow.lattice.kernels.tiles import TiledBlock, Tiling, lanes_of
from hpcflow.program import Block

T = TypeVar("T")

TEMPLATE, PARAMETERS, TARGET, OPERANDS = range(4)
"""The columns of the table of statements. The last two or more hold the first double of a slot."""
ZEROS, SPARE, FIRST_SLOT = 0, 18, 36
"""The first slot stays zero, and the second takes what idle lanes store."""

_MOST_WRITTEN_OUT = 200
"""A GPU gets up to so many statements written out."""
_CPU_PIECES, _GPU_PIECES = 128, 8192
"""A block's time slices are divided into about so many pieces, each with sums of its own, for the threads to share."""
_CPU_PIECE_SITES = 4096
"""A CPU takes more pieces if they would have more sites than this, whose fields fill its cache."""
_SCRATCH_BYTES = 64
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

    tiling: Tiling
    templates: tuple[Template, ...]
    statements: NDArray[np.int32]
    slot_doubles: int
    parameters: NDArray[np.float64]
    addresses: NDArray[np.int32]
    numbers: Sequence[int]
    totals: tuple[Totals, ...]
    parity: int | None

    def __getstate__(self) -> tuple[Any, ...]:
        """The tables are very regular, and each member of a gang is sent them all."""
        return self.tiling, zlib.compress(pickle.dumps(vars(self) | {"tiling": None}), 1)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        vars(self).update(pickle.loads(zlib.decompress(state[1])), tiling=state[0])

    def __call__(
        self, block: Block, arrays: Sequence[Array], numbers: Sequence[Any], lanes: int | None
    ) -> tuple[Array, ...]:
        """A phase that gives the block's share of each of the `totals`, as [time, column, part]."""
        device, extents, lanes = (
            block.device,
            self.tiling.distribution.block_shape(block.index),
            lanes or lanes_of(block),
        )
        on_gpu, columns = device.kind == "gpu", max((each.columns.stop for each in self.totals), default=0)
        room = max(_SCRATCH_BYTES * math.prod(extents), 2**26 if on_gpu else 2**20) // (8 * lanes)
        wanted = _GPU_PIECES if on_gpu else max(_CPU_PIECES, math.prod(extents) // _CPU_PIECE_SITES)
        wanted = min(wanted, room // max(1, 2 * columns))
        pieces = max(1, min(self.tiling.tiles(block.index, lanes), wanted // extents[0]))
        written_out = on_gpu and len(self.statements) <= _MOST_WRITTEN_OUT
        doubles = FIRST_SLOT if written_out else self.slot_doubles
        groups = min(pieces * extents[0], max(1, room // doubles) if on_gpu else device.threads)

        slots = device.zeros((groups, doubles, lanes), np.float64)
        totals = device.zeros((extents[0], pieces, columns, 2, lanes), np.float64)
        for each in self.totals:
            if each.combine == "maximum":
                totals[:, :, each.columns, 0] = -np.inf
        parities = (0, self.tiling.step) if self.parity is None else (self.parity, self.parity + 1)
        device.launch(
            lattice_formula,
            par(groups, con(lanes)),
            slots,
            None if on_gpu else np.empty((groups, doubles), np.int64),
            totals,
            device.asarray(self._parameters(device, slots, arrays, numbers)),
            None if written_out else device.asarray(self.statements),
            (len(self.statements), doubles, columns, pieces, *parities),
            self.tiling.arguments(block.index, lanes),
            step=self.tiling.step,
            templates=self.templates,
            written_out=tuple(map(tuple, self.statements.tolist())) if written_out else None,
        )
        return tuple(self._by_time(block, totals[:, :, each.columns], each.combine) for each in self.totals)

    def _parameters(
        self, device: Device, memory: Array, arrays: Sequence[Array], numbers: Sequence[Any]
    ) -> NDArray[np.float64]:
        parameters = self.parameters.copy()
        parameters[self.addresses[0]] += distances(device, memory, arrays)[self.addresses[1]]
        for place, value in zip(self.numbers, numbers, strict=True):
            parameters[place : place + 2].view(complex)[:] = to_host(value)
        return parameters

    def _by_time(self, block: Block, running: Array, combine: str) -> Array:
        whole = block.device.zeros((self.tiling.distribution.shape[0], running.shape[2], 2), np.float64)
        whole[..., 0] = 0 if combine == "add" else -np.inf
        own = running.sum(axis=(1, 4)) if combine == "add" else running.max(axis=(1, 4))
        whole[self.tiling.distribution.region(block.index)[0]] = own
        return whole


def distances(device: Device, memory: Array, arrays: Sequence[Array]) -> NDArray[np.int64]:
    """How many doubles beyond the start of `memory` each array starts."""
    first = device.address(memory)
    doubles, rest = np.divmod(np.array([device.address(array) - first for array in arrays], np.int64), 8)
    assert not rest.any() and all(array.flags.c_contiguous for array in arrays)
    return doubles


def lattice_formula(
    thread: Thread,
    slots: Buffer,
    places: Buffer | None,
    totals: Buffer,
    parameters: Buffer,
    statements: Buffer | None,
    counts: tuple[Value, ...],
    geometry: tuple[Any, ...],
    *,
    step: int,
    templates: Sequence[Template],
    written_out: Sequence[Sequence[int]] | None,
) -> None:
    length, doubles, columns, pieces, *parities = counts
    lane, lanes = thread.innermost.rank, int(thread.innermost.size)
    block = TiledBlock(geometry, step, lanes)
    own = _Slots(thread.index(0) * doubles * lanes, places and places.at(thread.index(0) * doubles), lanes)
    own.put(ZEROS)
    times = block.extents[0].astype(np.int64)
    # The same piece of every time slice in turn, so that a site's neighbours in time are still in the cache.
    for turn in thread.tiles(times * pieces):
        time, piece = turn % times, turn // times
        running = totals.at((time * pieces + piece) * columns * (2 * lanes) + lane)
        for tile in loop(piece * block.tiles // pieces, (piece + 1) * block.tiles // pieces):
            for parity in loop(*parities):
                site = Site(thread, block, (time, tile, parity), slots, own.address(SPARE), running, places is None)
                if statements is None:
                    _write_out(site, parameters, templates, written_out or ())
                else:
                    _walk_table(site, parameters, templates, statements, length, own)


@dataclass(frozen=True)
class _Slots:
    """A thread's slots, from the address `first` on.

    A CPU reads a tile where it lies if it can, so `places` says where each slot's contents are at present.
    """

    first: Value
    places: Buffer | None
    lanes: int

    def address(self, slot: Value | int) -> Value:
        return self.first + slot * self.lanes

    def find(self, slot: Value) -> Value:
        return self.address(slot) if self.places is None else self.places[slot]

    def put(self, slot: Value | int, address: Value | None = None) -> None:
        if self.places is not None:
            self.places[slot] = self.address(slot) if address is None else address


def _walk_table(
    site: Site, parameters: Buffer, templates: Sequence[Template], statements: Buffer, length: Value, slots: _Slots
) -> None:
    width, lanes = OPERANDS + max(len(template.views) for template in templates), site.lanes

    def element(slot: Buffer, k: int) -> Complex:
        return Complex(slot[2 * k * lanes], slot[(2 * k + 1) * lanes])

    def execute(row: Buffer, template: Template) -> None:
        operands = (site.memory.at(slots.find(row[OPERANDS + k]) + site.lane) for k in range(len(template.views)))
        arguments = _arguments(site, parameters.at(row[PARAMETERS]), template, [partial(element, x) for x in operands])
        if template.function is not load_tiled or site.on_gpu:
            keep(row[TARGET], template.function(*arguments))
            return
        is_whole, address = find_tile(*arguments)
        with when(is_whole):
            slots.put(row[TARGET], address)
        with otherwise():
            keep(row[TARGET], template.function(*arguments))

    def keep(slot: Value, result: Iterable[Vector]) -> None:
        target = site.memory.at(slots.address(slot) + site.lane)
        for k, part in enumerate(part for row in result for z in row for part in (z.re, z.im)):
            target[k * lanes] = part
        slots.put(slot)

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
    slots = {ZEROS: [number(0)] * 9}
    for row in statements:
        template = templates[row[TEMPLATE]]
        operands = [slots[slot].__getitem__ for slot in row[OPERANDS : OPERANDS + len(template.views)]]
        result = template.function(*_arguments(site, parameters.at(row[PARAMETERS]), template, operands))
        slots[row[TARGET]] = [z for each in result for z in each]


def _arguments(
    site: Site, parameters: Buffer, template: Template, operands: Sequence[Callable[[int], Complex]]
) -> tuple[Any, ...]:
    return site, parameters, *template.static, *map(_viewed, template.views, operands)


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
