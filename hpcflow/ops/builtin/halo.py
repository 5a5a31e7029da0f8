"""The op `halo.reflect`, which fills the shadows of an array's blocks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import StrictBool

from hpcflow.errors import Mistake
from hpcflow.field import Distribution
from hpcflow.halo.shadow import as_widths
from hpcflow.halo.shadowed_fields import check_request
from hpcflow.ops.core.arguments import Array
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.sketch import Sketch
from hpcflow.validation import Count


class Reflect(Op, name="halo.reflect", runs="hpcflow.halo:reflect", gives="shadowed", bulky=True):
    """Give each block of an array a shadow that holds its neighbours' cells.

    The result stands for the whole array inside its outer shadow, as from `numpy.pad`. `.padded` has the blocks side
    by side, each inside its own.
    """

    array: Array
    shadow: Any
    """A width, or one for each axis, which may be a pair [lower, upper]."""
    width: Any = None
    """How much of the shadow to fill, written as `shadow` is. By default all of it. The rest is 0."""
    periodic: StrictBool | list[StrictBool] = False
    """For all axes, or for each."""
    boundary: Any = None
    """What lies outside the other axes, as in `stencil.evolve`. By default 0."""
    orthogonal: StrictBool = False
    """Leave the corners out."""
    blocks: list[Count] | None = None
    """How many blocks to cut each axis into. By default the array stays cut as it is."""

    def mistakes(self) -> Iterator[Mistake]:
        if self.array.shape == ():
            yield Mistake("expected an array of one or more axes, but found a number", ("array",))
        elif self.array.shape is not None:
            check_request(len(self.array.shape), self.shadow, self.width, self.periodic, self.boundary)
            Distribution.even(self.array.shape, self.blocks)

    def sketch(self) -> Sketch:
        if (shape := self.array.shape) is None:
            return Sketch("shadowed", parts={"padded": Sketch("array")})
        added = [sum(pair) for pair in as_widths(self.shadow, len(shape))]

        def grown(counts: list[int]) -> tuple[int, ...]:
            return tuple(length + count * more for length, count, more in zip(shape, counts, added, strict=True))

        padded = Sketch("array", grown(self.blocks) if self.blocks else None, self.array.dtype)
        return Sketch("shadowed", grown([1] * len(shape)), self.array.dtype, {"padded": padded})

    def cost(self, workers: int) -> Cost:
        return Cost(self.sketch().nbytes / 2e9, self.array.nbytes + self.sketch().nbytes)
