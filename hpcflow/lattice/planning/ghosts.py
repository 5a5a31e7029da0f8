"""Ghost sites: the copies of its neighbours' sites that a block needs for the shifts of one field.

They lie in small arrays beside the field's own, one for each face, edge or corner that some shift reaches. So an input
is read where it lies, and no padded copy of it is made.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import product
from typing import Any, TypeAlias

from hpcflow.field import Distribution, Region
from hpcflow.halo import Schedule, Shadow
from hpcflow.halo.schedule import Transfer
from hpcflow.lattice.graph import HERE, Offset
from hpcflow.lattice.kernels.faces import pack
from hpcflow.lattice.kernels.tiles import Tiling
from hpcflow.program import Create, Exchange, Message, Part, Phase, Run, create, read, uninitialised

Box: TypeAlias = tuple[int, ...]
"""For each of t, z, y and x: -1 below the block, 0 inside it, or 1 above it. All zeros is the block itself."""


def box_name(array: str, box: Box) -> str:
    return array if box == HERE else sys.intern(f"{array} at {_signs(box)}")


def _face_name(box: Box) -> str:
    """Faces are needed only for one exchange, so each array's take the place of the last one's."""
    return sys.intern(f"lattice/face {_signs(box)}")


def _signs(box: Box) -> str:
    return "".join("0+-"[side] for side in box)


@dataclass(frozen=True)
class Ghosts:
    """The `boxes` around each block, which are as deep as the `shadow` is wide."""

    shadow: Shadow
    boxes: tuple[Box, ...]

    @classmethod
    def for_offsets(cls, distribution: Distribution, offsets: Iterable[Offset]) -> Ghosts:
        leaving = [HERE, *(_leaving(distribution, offset) for offset in offsets)]
        widths = [(-min(steps), max(steps)) for steps in zip(*leaving, strict=True)]
        boxes = {box for steps in leaving for box in _boxes(steps)} - {HERE}
        return cls(Shadow(distribution, widths), tuple(sorted(boxes)))

    def route(self, offset: Offset) -> tuple[tuple[int, ...], list[Box]]:
        """The parameters with which `neighbours.locate` finds the site at an offset, and the boxes that it numbers."""
        distribution = self.shadow.distribution
        leaving, parameters = _leaving(distribution, offset), list[int]()
        for axis, step in enumerate(offset[::-1]):
            if leaving[axis]:
                parameters += step, self.shadow.widths[axis][step > 0], 2 ** sum(map(bool, leaving[axis + 1 :]))
            else:
                parameters += step, distribution.shape[axis], 0
        return tuple(parameters), _boxes(leaving)

    def phases(self, array: str, cell: tuple[int, ...], dtype: Any) -> list[Phase]:
        """The phases that make the boxes of an array in the plain layout, and fill them."""
        boxes = tuple(_buffer(box_name(array, box), _box_shape, self.shadow, box, cell, dtype) for box in self.boxes)
        return [uninitialised(*boxes), *Exchange(_Filling(self, array)).phases] if boxes else []

    def phases_from_tiles(self, array: str, doubles: int, tiling: Tiling, lanes: str) -> list[Phase]:
        """The same for an array in tiles, whose faces are packed first. `lanes` names the value that has its lanes."""
        if not self.boxes:
            return []
        faces = (_buffer(_face_name(box), _face_shape, self.shadow, box, (doubles,), float) for box in self.boxes)
        packing = Run(pack, tuple(faces), read(array), read(lanes), tiling, self.boxes)
        return [packing, self.phases(array, (doubles,), float)[0], *Exchange(_Filling(self, array, True)).phases]


# Equal buffers, shapes and names are one object, which keeps what each worker is sent small.
@lru_cache(4096)
def _buffer(
    name: str, shape: Callable[..., Any], shadow: Shadow, box: Box, cell: tuple[int, ...], dtype: Any
) -> Create:
    return create(name, _bound(shape, shadow, box, cell), dtype)


_bound = lru_cache(4096)(partial)


def _box_shape(shadow: Shadow, box: Box, cell: tuple[int, ...], block: int) -> tuple[int, ...]:
    axes = zip(box, shadow.widths, shadow.distribution.block_shape(block), strict=True)
    return (*(widths[side > 0] if side else length for side, widths, length in axes), *cell)


def _face_shape(shadow: Shadow, box: Box, cell: tuple[int, ...], block: int) -> tuple[int, ...]:
    """A block may be thinner than a box, which then takes its sites from several."""
    return (*map(min, _box_shape(shadow, box, (), block), shadow.distribution.block_shape(block)), *cell)


def _leaving(distribution: Distribution, offset: Offset) -> tuple[int, ...]:
    """An offset's steps along those of t, z, y and x that are cut."""
    return tuple(step * (count > 1) for step, count in zip(offset[::-1], distribution.grid, strict=True))


def _boxes(steps: tuple[int, ...]) -> list[Box]:
    return list(product(*((0, 1 if step > 0 else -1) if step else (0,) for step in steps)))


@dataclass(frozen=True)
class _Filling:
    """The pattern that fills the boxes: that of a shadow's update, with its regions counted in the boxes."""

    ghosts: Ghosts
    array: str
    from_faces: bool = False

    @property
    def source_names(self) -> list[str]:
        return [_face_name(box) for box in self.ghosts.boxes] if self.from_faces else [self.array]

    @property
    def target_names(self) -> list[str]:
        return [box_name(self.array, box) for box in self.ghosts.boxes]

    def leaving(self, block: int) -> Iterator[Message]:
        return self._messages(self._schedule.transfers_from(block))

    def arriving(self, block: int) -> Iterator[Message]:
        return self._messages(self._schedule.transfers_into(block))

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self.ghosts.shadow, boundary="periodic")

    def _messages(self, transfers: Iterable[Transfer]) -> Iterator[Message]:
        for transfer in transfers:
            box, here = self._in_box(transfer.target, transfer.here)
            if box in self.ghosts.boxes:
                yield Message(self._source(transfer, box), Part(transfer.target, box_name(self.array, box), here))

    def _source(self, transfer: Transfer, box: Box) -> Part:
        block, (_, region) = transfer.source, self._in_box(transfer.source, transfer.there)
        if not self.from_faces:
            return Part(block, self.array, region)
        axes = zip(box, self.ghosts.shadow.distribution.block_shape(block), self.ghosts.shadow.widths, strict=True)
        firsts = (max(0, length - widths[0]) if side < 0 else 0 for side, length, widths in axes)
        moved = tuple(slice(span.start - first, span.stop - first) for span, first in zip(region, firsts, strict=True))
        return Part(block, _face_name(box), moved)

    def _in_box(self, block: int, padded: Region) -> tuple[Box, Region]:
        box, region, shadow = [], [], self.ghosts.shadow
        for span, own, length in zip(padded, shadow.owned(block), shadow.shape(block), strict=True):
            sites = range(length)[span]
            box.append(side := (sites[0] >= own.stop) - (sites[0] < own.start))
            first = sites[0] - (0, own.start, own.stop)[side + 1]
            region.append(slice(first, first + len(sites)))
        return tuple(box), tuple(region)
