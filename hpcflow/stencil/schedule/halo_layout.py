"""The halo around a block's buffers, and the exchanges that fill it.

A **pass** takes several time steps on one halo exchange. Each stage of each of those steps is a **level**. The halo is
as deep as all the levels together reach, and each level also computes the part of the halo that the later levels will
read.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpcflow.field import Distribution
from hpcflow.halo import Schedule, Shadow
from hpcflow.halo.boundary import Boundary
from hpcflow.program import Exchange
from hpcflow.stencil.frontend.expression_graph import Tape
from hpcflow.stencil.frontend.problem import Problem

_LARGEST_REGISTER_TILE = (8, 2, 2)
_ALIASING_BYTES = 1024


def slot_name(slot: int) -> str:
    return f"slot{slot}"


def round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit


class StageGroup(NamedTuple):
    """A halo exchange, and the stages that run on it in each step of a pass."""

    exchange: Exchange
    stages: range


@dataclass(frozen=True, eq=False)
class HaloLayout:
    """The layout for passes of at most `wanted_depth` steps. Rows start at multiples of `vector` cells."""

    problem: Problem
    distribution: Distribution
    wanted_depth: int
    vector: int

    @cached_property
    def exchanged(self) -> tuple[bool, ...]:
        """For each axis, whether its halo is filled by an exchange.

        A periodic row that lies in one block is not: it is cheaper to copy its ends as they are written.
        """
        scheme, last = self.problem.scheme, len(self.problem.shape) - 1
        return tuple(
            radius > 0 and (count > 1 or (self.wraps[axis] and (axis < last or not last)))
            for axis, (radius, count) in enumerate(zip(scheme.radius, self.distribution.grid, strict=True))
        )

    @cached_property
    def wraps(self) -> tuple[bool, ...]:
        return tuple(wraps and not self.problem.interior for wraps in self.problem.scheme.wraps)

    @cached_property
    def deepest(self) -> int:
        """The most steps that one exchange can serve.

        It is 0 if a halo would reach past the neighbouring block, or if only some fields are periodic on an axis. Each
        stage then has its own exchange, which also applies the boundaries.
        """
        scheme, limits = self.problem.scheme, [self.wanted_depth]
        for axis, (radius, lengths) in enumerate(zip(scheme.radius, self.distribution.chunks, strict=True)):
            periodic = {boundary[axis][0] == "periodic" for boundary in scheme.boundaries}
            if radius and (min(lengths) < radius or (len(periodic) > 1 and not self.problem.interior)):
                return 0
            if self.exchanged[axis]:
                limits.append(min(lengths) // (radius * len(scheme.stages)))
        return min(limits)

    @property
    def depth(self) -> int:
        return max(self.deepest, 1)

    @cached_property
    def reach(self) -> tuple[int, ...]:
        """How deep into the halo a pass reads, on each axis."""
        levels = max(self.deepest * len(self.problem.scheme.stages), 1)
        return tuple(
            r * (levels if far else 1) for r, far in zip(self.problem.scheme.radius, self.exchanged, strict=True)
        )

    @cached_property
    def overlaps(self) -> bool:
        """Whether the blocks' interiors are large enough to be worth updating while an exchange is under way."""
        sides = zip(self.exchanged, self.reach, self.distribution.chunks, strict=True)
        roomy = all(max(lengths) > 3 * reach for far, reach, lengths in sides if far)
        return roomy and self.deepest > 0 and len(self.distribution) > 1

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """How deep into the halo a pass or a reduction reads, on each axis."""
        return tuple(map(max, self.reach, self.problem.scheme.radius_of(self.problem.scheme.reduced)))

    @cached_property
    def shadow(self) -> Shadow:
        """The allocated halo. Along a row it has room to compute whole vectors, and to load their neighbours."""
        *leading, width = self.widths
        radius = self.problem.scheme.radius[-1]
        row = max(round_up(self.reach[-1] - radius, self.vector) + round_up(radius, self.vector), width)
        return Shadow(self.distribution, [*leading, round_up(row, self.vector)])

    def shape(self, block: int) -> tuple[int, ...]:
        """A buffer's shape.

        It has room for a register tile that overhangs, and its strides spread the rows over the sets of the cache.
        """
        *leading, row = self.shadow.shape(block)
        row = round_up(row, self.vector)
        row += self.vector * (row * self.problem.dtype.itemsize % _ALIASING_BYTES == 0)
        return (
            *((length + size - 1) | 1 for length, size in zip(leading, self.largest_register_tile(block), strict=True)),
            row,
        )

    def largest_register_tile(self, block: int) -> list[int]:
        """The largest register tile that the buffers have room for, on each axis but the last."""
        return [max(1, min(pair)) for pair in zip(self.shadow.shape(block)[:-1], _LARGEST_REGISTER_TILE, strict=False)]

    def layers(self, block: int) -> slice:
        """The part of the first axis that is ever read.

        Beyond an edge of the grid that is only the stencil's radius. The rest is never touched, and so takes no memory.
        """
        scheme, owned = self.problem.scheme, self.shadow.owned(block)[0]
        radius, before = max(scheme.radius[0], scheme.radius_of(scheme.reduced)[0]), self.distribution.origin(block)[0]
        if scheme.wraps[0]:
            return slice(0, self.shadow.shape(block)[0])
        return slice(max(0, owned.start - before - radius), owned.start - before + self.problem.shape[0] + radius)

    @cached_property
    def stage_groups(self) -> tuple[StageGroup, ...]:
        scheme = self.problem.scheme
        if not self.deepest:
            return tuple(StageGroup(self.refresh(stage.tape), range(k, k + 1)) for k, stage in enumerate(scheme.stages))
        wrap: Boundary = tuple(
            ("periodic", "periodic") if wraps and far else (None, None)
            for wraps, far in zip(self.wraps, self.exchanged, strict=True)
        )
        first, single = scheme.stages[0].tape, self.deepest * len(scheme.stages) == 1
        exchanges = []
        for slot in scheme.changing:
            if slot < len(self.problem.names):
                radii = zip(self.reach, scheme.radius, _radius(first, slot, len(wrap)), self.exchanged, strict=True)
                widths = [(reach - radius + own) * far for reach, radius, own, far in radii]
                orthogonal = single and not _reads_corners(first)
                exchanges.append(Schedule(self.shadow, widths, wrap, orthogonal).exchange(slot_name(slot)))
        return (StageGroup(_joined(exchanges), range(len(scheme.stages))),)

    def schedule(self, slot: int, widths: Sequence[int] | None = None, orthogonal: bool = False) -> Schedule:
        """The update of a slot's halo under its own boundary."""
        return Schedule(self.shadow, widths or self.widths, self.problem.scheme.boundary(slot), orthogonal)

    def refresh(self, tape: Tape) -> Exchange:
        """The exchange of every halo that a tape reads and that may have changed."""
        rank, orthogonal = len(self.problem.shape), not _reads_corners(tape)
        return _joined(
            self.schedule(slot, _radius(tape, slot, rank), orthogonal).exchange(slot_name(slot))
            for slot in self.problem.scheme.changing
        )


def _radius(tape: Tape, slot: int, rank: int) -> list[int]:
    return [max([0, *(abs(offset[axis]) for read, offset in tape.loads if read == slot)]) for axis in range(rank)]


def _reads_corners(tape: Tape) -> bool:
    return any(sum(map(bool, offset)) > 1 for _, offset in tape.loads)


def _joined(exchanges: Iterable[Exchange]) -> Exchange:
    return Exchange(*(pattern for exchange in exchanges for pattern in exchange.patterns))
