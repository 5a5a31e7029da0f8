"""The fields that a formula reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.lattice.time_slices import dense
from hpcflow.program import Block, Job, Program, Run, read, redistribute


@dataclass(frozen=True)
class Input:
    """A field whose first axes are t, z, y and x. It holds these `times` of a lattice with the extents `dims`."""

    field: Field
    dims: tuple[int, ...]
    times: Sequence[int]

    @classmethod
    def whole(cls, field: Field) -> Input:
        return cls(field, field.shape[3::-1], range(field.shape[0]))

    @property
    def cell(self) -> tuple[int, ...]:
        return self.field.shape[4:]

    @property
    def is_real(self) -> bool:
        return self.field.dtype.kind != "c"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type in which kernels read it."""
        return np.dtype(float if self.is_real else complex)

    @property
    def stride(self) -> int:
        """The doubles of a site."""
        return math.prod(self.cell) * self.dtype.itemsize // 8

    @property
    def distribution(self) -> Distribution:
        """How its sites are cut, without any empty blocks."""
        return Distribution(tuple(tuple(filter(None, lengths)) for lengths in self.field.full_cut.chunks[:4]))

    def blocks(self, distribution: Distribution) -> Job[Sequence[Any]]:
        """Its blocks as kernels read them. They are moved and converted only if they need it."""
        field = self.field
        if field.cell != self.cell or field.dtype != self.dtype:
            wanted = Field(self.distribution, (), self.dtype, self.cell)
            moved = yield from redistribute.job(Field(field.full_cut, field.blocks, field.dtype), wanted.full_cut)
            phases = [Run(_convert, read("given"), self.dtype, makes="converted")]
            outcome = yield Program("convert", len(moved.blocks), phases, {"given": moved.blocks}, ["converted"])
            field = replace(wanted, blocks=outcome.outputs["converted"])
        return (yield from dense(field, self.times, distribution)).blocks


def _convert(block: Block, given: Array, dtype: np.dtype[Any]) -> Array:
    return block.device.xp.ascontiguousarray(given, dtype)
