"""Jobs that move fields."""

from __future__ import annotations

from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel.arrays import Array
from hpcflow.program.jobs import Fetch, Job, Survey, job
from hpcflow.program.phases import Block, Exchange, Message, Part, Program, Run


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
    old, new = len(field.distribution), len(distribution)
    hosts = [block * new // old for block in range(old)]
    names = [f"old{block - hosts.index(host)}" for block, host in enumerate(hosts)]
    inputs: dict[str, list[Any]] = {name: [None] * new for name in names}
    for name, host, value in zip(names, hosts, field.blocks, strict=True):
        inputs[name][host] = value
    messages = tuple(
        Message(Part(hosts[source], names[source], there), Part(target, "new", here))
        for target in range(new)
        for source, there, here in field.distribution.overlaps(distribution.region(target))
    )
    phases = [Run(allocate, distribution, field.dtype, field.cell, makes="new"), *Exchange(messages).phases]
    outcome = yield Program("redistribute", new, phases, inputs, outputs=["new"])
    return replace(field, distribution=distribution, blocks=outcome.outputs["new"])


@job
def as_field(array: Any, distribution: Distribution | None = None) -> Job[Field]:
    """A field, a Dask array or whatever NumPy takes, as a field. By default it is cut as it was."""
    if hasattr(array, "__dask_graph__"):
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


def allocate(block: Block, distribution: Distribution, dtype: np.dtype[Any], cell: tuple[int, ...] = ()) -> Array:
    """A phase that makes a block's array, not yet filled."""
    return block.device.empty(distribution.block_shape(block.index) + cell, dtype)
