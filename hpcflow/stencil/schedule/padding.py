"""How a block's buffers are padded, and what must travel before a pass.

A **pass** takes several steps on one exchange. Each stage of each step is a **level**. The shadow is as deep as all
the levels reach, and each level also computes as much of it as the later ones will read.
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
from hpcflow.stencil.frontend.problem import Rules

_LARGEST_BRICK = (8, 2, 2)
_ALIASING_BYTES = 1024


def slot_name(slot: int) -> str:
    return f"slot{slot}"


def round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit


class Leg(NamedTuple):
    """An exchange, and the stages that it serves in each step of a pass."""

    exchange: Exchange
    stages: range


@dataclass(frozen=True, eq=False)
class Padding:
    """A pass takes at most `wanted_depth` steps. Rows start at multiples of `vector` cells."""

    rules: Rules
    distribution: Distribution
    wanted_depth: int
    vector: int

    @cached_property
    def exchanged(self) -> tuple[bool, ...]:
        """The axes whose shadow comes by exchange. A whole periodic row is cheaper to wrap as it is written."""
        scheme, last = self.rules.scheme, len(self.rules.shape) - 1
        return tuple(
            radius > 0 and (count > 1 or (self.wraps[axis] and (axis < last or not last)))
            for axis, (radius, count) in enumerate(zip(scheme.radius, self.distribution.grid, strict=True))
        )

    @cached_property
    def wraps(self) -> tuple[bool, ...]:
        return tuple(wraps and not self.rules.interior for wraps in self.rules.scheme.wraps)

    @cached_property
    def deepest(self) -> int:
        """The most steps that one exchange can serve. With none, each stage has its own, which also does the edges.

        That is so where a shadow would pass a neighbour, or where only some fields are periodic on an axis.
        """
        scheme, limits = self.rules.scheme, [self.wanted_depth]
        for axis, (radius, lengths) in enumerate(zip(scheme.radius, self.distribution.chunks, strict=True)):
            periodic = {boundary[axis][0] == "periodic" for boundary in scheme.boundaries}
            if radius and (min(lengths) < radius or (len(periodic) > 1 and not self.rules.interior)):
                return 0
            if self.exchanged[axis]:
                limits.append(min(lengths) // (radius * len(scheme.stages)))
        return min(limits)

    @property
    def depth(self) -> int:
        return max(self.deepest, 1)

    @cached_property
    def reach(self) -> tuple[int, ...]:
        """How much of the shadow a pass reads."""
        levels = max(self.deepest * len(self.rules.scheme.stages), 1)
        return tuple(
            r * (levels if far else 1) for r, far in zip(self.rules.scheme.radius, self.exchanged, strict=True)
        )

    @cached_property
    def overlaps(self) -> bool:
        """Whether blocks have an inner part that is worth working on while an exchange travels."""
        sides = zip(self.exchanged, self.reach, self.distribution.chunks, strict=True)
        roomy = all(max(lengths) > 3 * reach for far, reach, lengths in sides if far)
        return roomy and self.deepest > 0 and len(self.distribution) > 1

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """How much of the shadow a pass or a reduction reads."""
        return tuple(map(max, self.reach, self.rules.scheme.radius_of(self.rules.scheme.reduced)))

    @cached_property
    def shadow(self) -> Shadow:
        """Along a row there is room to compute whole vectors, and to load whole vectors around those."""
        *leading, width = self.widths
        radius = self.rules.scheme.radius[-1]
        row = max(round_up(self.reach[-1] - radius, self.vector) + round_up(radius, self.vector), width)
        return Shadow(self.distribution, [*leading, round_up(row, self.vector)])

    def shape(self, block: int) -> tuple[int, ...]:
        """A buffer's shape: room for a brick that overhangs, and strides that spread rows over the cache's sets."""
        *leading, row = self.shadow.shape(block)
        row = round_up(row, self.vector)
        row += self.vector * (row * self.rules.dtype.itemsize % _ALIASING_BYTES == 0)
        return (
            *((length + size - 1) | 1 for length, size in zip(leading, self.largest_brick(block), strict=True)),
            row,
        )

    def largest_brick(self, block: int) -> list[int]:
        """Along each axis but the last."""
        return [max(1, min(pair)) for pair in zip(self.shadow.shape(block)[:-1], _LARGEST_BRICK, strict=False)]

    def layers(self, block: int) -> slice:
        """The part of the first axis that is ever read. Past an edge that is little, and the rest takes no memory."""
        scheme, owned = self.rules.scheme, self.shadow.owned(block)[0]
        radius, before = max(scheme.radius[0], scheme.radius_of(scheme.reduced)[0]), self.distribution.origin(block)[0]
        if scheme.wraps[0]:
            return slice(0, self.shadow.shape(block)[0])
        return slice(max(0, owned.start - before - radius), owned.start - before + self.rules.shape[0] + radius)

    @cached_property
    def legs(self) -> tuple[Leg, ...]:
        scheme = self.rules.scheme
        if not self.deepest:
            return tuple(Leg(self.refresh(stage.tape), range(k, k + 1)) for k, stage in enumerate(scheme.stages))
        wrap: Boundary = tuple(
            ("periodic", "periodic") if wraps and far else (None, None)
            for wraps, far in zip(self.wraps, self.exchanged, strict=True)
        )
        first, single = scheme.stages[0].tape, self.deepest * len(scheme.stages) == 1
        exchanges = []
        for slot in scheme.changing:
            if slot < len(self.rules.names):
                radii = zip(self.reach, scheme.radius, _radius(first, slot, len(wrap)), self.exchanged, strict=True)
                widths = [(reach - radius + own) * far for reach, radius, own, far in radii]
                orthogonal = single and not _reads_corners(first)
                exchanges.append(Schedule(self.shadow, widths, wrap, orthogonal).exchange(slot_name(slot)))
        return (Leg(_joined(exchanges), range(len(scheme.stages))),)

    def schedule(self, slot: int, widths: Sequence[int] | None = None, orthogonal: bool = False) -> Schedule:
        """The update of a slot's shadow under its own boundary."""
        return Schedule(self.shadow, widths or self.widths, self.rules.scheme.boundary(slot), orthogonal)

    def refresh(self, tape: Tape) -> Exchange:
        """The update of every shadow that a tape reads and that can have changed."""
        rank, orthogonal = len(self.rules.shape), not _reads_corners(tape)
        return _joined(
            self.schedule(slot, _radius(tape, slot, rank), orthogonal).exchange(slot_name(slot))
            for slot in self.rules.scheme.changing
        )


def _radius(tape: Tape, slot: int, rank: int) -> list[int]:
    return [max([0, *(abs(offset[axis]) for read, offset in tape.loads if read == slot)]) for axis in range(rank)]


def _reads_corners(tape: Tape) -> bool:
    return any(sum(map(bool, offset)) > 1 for _, offset in tape.loads)


def _joined(exchanges: Iterable[Exchange]) -> Exchange:
    return Exchange(*(pattern for exchange in exchanges for pattern in exchange.patterns))
