"""The ops `array.load` and `array.random`, which make arrays from files and from seeds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, ValidationInfo, model_validator

from hpcflow.errors import InputError, Mistake
from hpcflow.ops.core.arguments import InputPath, Unkeyed, ValidationContext
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.sketch import Sketch
from hpcflow.validation import Count, Natural

if TYPE_CHECKING:
    from hpcflow.ops.array_files.opening import Header

DECODING_VERSION = 1
"""Raise this if the same attributes come to give other values. Only the keys of files that need decoding change."""


def count_in_key(header: Header, info: ValidationInfo) -> None:
    """Put in a step's key what an array's values depend on besides its own file."""
    context = ValidationContext.of(info)
    context.files += dict.fromkeys(source.path for source in header.elsewhere)
    context.code += [f"dataset {source.dataset}" for source in header.elsewhere if source.dataset]
    context.code += [f"decoding {DECODING_VERSION}"] * header.is_decoded


class _ArrayOp(Op):
    blocks: Unkeyed[list[Count] | None] = None
    """How many blocks to cut each axis into."""

    def mistakes(self) -> Iterator[Mistake]:
        if self.blocks is None or (shape := self.sketch().shape) is None:
            return
        if len(self.blocks) != (axes := len(shape)):
            yield Mistake(f"blocks needs a count for each of the {axes} axes, but has {len(self.blocks)}", ("blocks",))

    def cost(self, workers: int) -> Cost:
        return Cost(self.sketch().nbytes / 1e9, self.sketch().nbytes)


class Load(_ArrayOp, name="array.load", runs="hpcflow.ops.array_files.jobs:load", gives="array", bulky=True):
    """Read an array from a NumPy, HDF5, NetCDF, Zarr, MATLAB, text or raw binary file.

    Attributes such as `scale_factor` and `_FillValue` are applied. Each worker reads its own block, where the format
    allows it. [Files](files.md#reading-arrays) has the rules.
    """

    path: InputPath
    """The file. Its contents tell its format, and it is raw if `dtype` is given."""
    dataset: str | None = None
    """Which array of the file, or which named column of a table. Not needed if there is only one."""
    shape: list[Natural] | None = None
    """Of a raw file. For any other, the shape that it must have."""
    dtype: str | None = None
    """Of a raw file: a NumPy type such as `float32`, or `">f4"` for big-endian."""
    order: Literal["C", "F"] = "C"
    """Of a raw file: `F` if the first index runs fastest."""

    @cached_property
    def _header(self) -> Header:
        from hpcflow.ops.array_files.opening import ArrayFile

        return ArrayFile(self.path, self.dataset, self.shape, self.dtype, self.order).header()

    @model_validator(mode="after")
    def _complete_key(self, info: ValidationInfo) -> Self:
        with suppress(InputError):  # `sketch` reports it.
            count_in_key(self._header, info)
        return self

    def sketch(self) -> Sketch:
        shape, dtype = self._header.shape, self._header.dtype
        return Sketch("array", shape, None if dtype is None else dtype.name)


class Random(_ArrayOp, name="array.random", runs="hpcflow.ops.array_files.jobs:random", gives="array", bulky=True):
    """Random numbers that depend on the seed and the index, and never on how the array is split."""

    shape: list[Natural] = Field(max_length=32)
    seed: Natural
    dtype: Literal["float64", "float32", "complex128", "complex64"] = "float64"
    """Real and imaginary parts are drawn separately."""
    distribution: Literal["uniform", "normal"] = "uniform"
    """Uniform in [0, 1), or normal with mean 0 and variance 1."""

    def sketch(self) -> Sketch:
        return Sketch("array", tuple(self.shape), self.dtype)
