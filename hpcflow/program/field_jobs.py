"""Jobs that move fields."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.field.field import is_dask_array
from hpcflow.kernel.arrays import Array
from hpcflow.program.exchanges import Exchange, Message, Part
from hpcflow.program.jobs import job
from hpcflow.program.phases import Block, Create, Program, Run, create
from hpcflow.program.requests import Fetch, Job, Survey


@job
def gather(field: Field) -> Job[NDArray[Any]]:
    """The whole field as a read-only NumPy array."""
    return field.assemble((yield Fetch(field.blocks)))


@job
def redistribute(field: Field, distribution: Distribution | None = None) -> Job[Field]:
    """The same field, cut another way. By default it moves to the current context, with a block on each worker."""
    if distribution == field.distribution:
        return field
    distribution = distribution or Distribution.balanced(field.distribution.shape, (yield Survey()).workers)
    if distribution.shape != field.distribution.shape:
        raise InputError(f"cannot cut a field of shape {field.distribution.shape} as one of {distribution.shape}")
    pattern = _Redistribution(field.distribution, distribution)
    inputs: dict[str, list[Any]] = {name: [None] * len(distribution) for name in pattern.source_names}
    for block, value in enumerate(field.blocks):
        host, name = pattern.home(block)
        inputs[name][host] = value
    phases = [Run(allocate, distribution, field.dtype, field.cell, makes="new"), *Exchange(pattern).phases]
    outcome = yield Program("redistribute", len(distribution), phases, inputs, outputs=["new"])
    return replace(field, distribution=distribution, blocks=outcome.outputs["new"])


@dataclass(frozen=True)
class _Redistribution:
    """The pattern of a program that has the `new` blocks, each of which is given its share of the `old` ones."""

    old: Distribution
    new: Distribution
    target_names = ("new",)

    @property
    def source_names(self) -> list[str]:
        return [f"old{place}" for place in range(-(-len(self.old) // len(self.new)))]

    def home(self, old_block: int) -> tuple[int, str]:
        """The block that is given an old block, and its name there."""
        host = old_block * len(self.new) // len(self.old)
        return host, f"old{old_block - self._hosted(host).start}"

    def leaving(self, block: int) -> Iterator[Message]:
        for source in self._hosted(block):
            for target, here, there in self.new.overlaps(self.old.region(source)):
                yield Message(Part(*self.home(source), there), Part(target, "new", here))

    def arriving(self, block: int) -> Iterator[Message]:
        for source, there, here in self.old.overlaps(self.new.region(block)):
            yield Message(Part(*self.home(source), there), Part(block, "new", here))

    def _hosted(self, host: int) -> range:
        return range(*(-(-edge * len(self.old) // len(self.new)) for edge in (host, host + 1)))


@job
def as_field(array: Any, distribution: Distribution | None = None) -> Job[Field]:
    """A field, a Dask array or whatever NumPy takes, as a field. By default it is cut as it was."""
    if is_dask_array(array):
        array = Field.from_dask(array)
    if not isinstance(array, Field):
        if is_dataclass(array):  # Gathering its fields would wait for the very driver that runs this job.
            raise InputError(
                f"expected an array or a field, but found a {type(array).__name__}: pass numpy.asarray of it"
            )
        return Field.from_numpy(array, distribution)
    if distribution and len(distribution.shape) == len(array.shape):
        array = Field(array.full_cut, array.blocks, array.dtype)
    return (yield from redistribute.job(array, distribution or array.distribution))


def create_field(name: str, distribution: Distribution, dtype: DTypeLike, cell: tuple[int, ...] = ()) -> Create:
    """The buffer for a block of a field, which has an array of shape `cell` at each point."""
    return create(name, partial(_block_shape, distribution, cell), dtype)


def _block_shape(distribution: Distribution, cell: tuple[int, ...], block: int) -> tuple[int, ...]:
    return distribution.block_shape(block) + cell


def allocate(block: Block, distribution: Distribution, dtype: np.dtype[Any], cell: tuple[int, ...] = ()) -> Array:
    """A phase that makes a block's array, not yet filled."""
    return block.device.empty(_block_shape(distribution, cell, block.index), dtype)
