"""Arrays from files and from seeds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from hpcflow.ops.arguments import Count, InputPath, Natural, Unkeyed
from hpcflow.ops.declaration import Cost, Mistake, Op
from hpcflow.ops.sketch import Sketch


class _ArrayOp(Op):
    blocks: Unkeyed[list[Count] | None] = None
    """How many blocks to cut each axis into."""

    def mistakes(self) -> Iterator[Mistake]:
        if self.blocks is not None and len(self.blocks) != (axes := len(self.sketch().shape or ())):
            yield Mistake(f"blocks needs a count for each of the {axes} axes, but has {len(self.blocks)}", ("blocks",))

    def cost(self, workers: int) -> Cost:
        return Cost(self.sketch().nbytes / 1e9, self.sketch().nbytes)


class Load(_ArrayOp, name="array.load", runs="hpcflow.ops.running.arrays:load", gives="array", bulky=True):
    """Read an array from a .npy, HDF5, Zarr or raw binary file. Each worker reads its own block."""

    path: InputPath
    """The file. Its contents tell its format, and it is raw if `dtype` is given."""
    dataset: str | None = None
    """Which array of an HDF5 file or a Zarr group. Not needed if there is only one."""
    shape: list[Natural] | None = None
    """Of a raw file. For any other, the shape that it must have."""
    dtype: str | None = None
    """Of a raw file: a NumPy type such as `float32`, or `">f4"` for big-endian."""
    order: Literal["C", "F"] = "C"
    """Of a raw file: `F` if the first index runs fastest."""

    def sketch(self) -> Sketch:
        from hpcflow.ops.running.array_files import ArrayFile

        with ArrayFile(self.path, self.dataset, self.shape, self.dtype, self.order).open() as array:
            return Sketch("array", tuple(array.shape), array.dtype.name)


class Random(_ArrayOp, name="array.random", runs="hpcflow.ops.running.arrays:random", gives="array", bulky=True):
    """Random numbers that depend on the seed and the index, and never on how the array is split."""

    shape: list[Natural] = Field(max_length=32)
    seed: Natural
    dtype: Literal["float64", "float32", "complex128", "complex64"] = "float64"
    """Real and imaginary parts are drawn separately."""
    distribution: Literal["uniform", "normal"] = "uniform"
    """Uniform in [0, 1), or normal with mean 0 and variance 1."""

    def sketch(self) -> Sketch:
        return Sketch("array", tuple(self.shape), self.dtype)
