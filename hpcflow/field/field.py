"""An immutable array whose blocks may be anywhere."""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field.distribution import Distribution
from hpcflow.field.fetching import may_be_on_gpu, values_of
from hpcflow.field.file_conventions import decoded
from hpcflow.kernel.arrays import on_gpu, to_host


@dataclass(frozen=True, eq=False)
class Field:
    """An array in its plain layout, cut along its leading axes.

    Each block is a NumPy array, a CuPy array or a Dask future of one, and is never written to. `cell` is the
    shape of the trailing axes, which are not cut: (4, 3, 3) for a gauge field.
    """

    distribution: Distribution
    blocks: tuple[Any, ...]
    dtype: np.dtype[Any]
    cell: tuple[int, ...] = ()

    @classmethod
    def from_numpy(cls, array: ArrayLike, distribution: Distribution | None = None) -> Field:
        """View an array as a field, by default of one block. Nothing is copied, so leave the array as it is."""
        whole = array_of(array)
        cut = distribution or Distribution.even(whole.shape)
        if whole.shape[: len(cut.shape)] != cut.shape:
            raise InputError(f"the blocks add up to {list(cut.shape)}, but the array has the shape {list(whole.shape)}")
        blocks = tuple(np.asarray(whole[cut.region(block)]) for block in range(len(cut)))
        return cls(cut, blocks, whole.dtype, whole.shape[len(cut.shape) :])

    @classmethod
    def from_dask(cls, array: Any) -> Field:
        """A Dask array, cut as it is. With a client its blocks are computed on the workers, and stay there."""
        from dask.core import flatten
        from distributed import Client, futures_of

        array = array.data if _is_xarray(array) else array
        if any(math.isnan(length) for length in array.shape):
            raise InputError("the sizes of the array's chunks are unknown: call compute_chunk_sizes() on it first")
        require_unmasked(array)
        array = array.map_blocks(_as_declared, dtype=array.dtype, meta=array._meta, token="checked")
        try:
            persisted = Client.current().persist(array)
        except ValueError:
            persisted = array.persist(scheduler="threads")
        held = {future.key: future for future in futures_of(persisted)} or persisted.dask
        return cls(
            Distribution(array.chunks), tuple(held[key] for key in flatten(persisted.__dask_keys__())), array.dtype
        )

    def to_dask(self) -> Any:
        """A Dask array over the same blocks, which stay on their workers. Its chunks are NumPy arrays."""
        import dask.array

        name, distribution = f"field-{uuid.uuid4().hex}", self.distribution
        graph = {
            (name, *distribution.position(k), *[0] * len(self.cell)): (to_host, block)
            if may_be_on_gpu(block)
            else block
            for k, block in enumerate(self.blocks)
        }
        chunks = self.full_cut.chunks
        return dask.array.Array(graph, name, chunks, meta=np.empty([0] * len(chunks), self.dtype))

    @property
    def full_cut(self) -> Distribution:
        """The same blocks, as a distribution over the cell's axes too."""
        return Distribution((*self.distribution.chunks, *((length,) for length in self.cell)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.distribution.shape + self.cell

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def assemble(self, blocks: Sequence[Any]) -> NDArray[Any]:
        """The whole array, read-only, from the values of the blocks."""
        if len(blocks) == 1:
            whole = to_host(blocks[0]).view()
        else:
            whole = np.empty(self.shape, self.dtype)
            for index, block in enumerate(blocks):
                whole[self.distribution.region(index)] = to_host(block)
        whole.flags.writeable = False
        return whole

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """Wait for the blocks and gather them. A job uses `program.gather`, which does not block."""
        whole = self.assemble(values_of(self.blocks))
        return np.array(whole, dtype, copy=copy)


def _is_xarray(array: object) -> bool:
    return hasattr(type(array), "dims") and hasattr(type(array), "__dask_graph__")


def is_dask_array(array: Any) -> bool:
    """Whether it is one, or xarray's wrapper of one. Such a wrapper has Dask's methods whatever it holds."""
    return hasattr(array, "__dask_graph__") and array.__dask_graph__() is not None


def require_unmasked(array: object) -> None:
    """Refuse masked cells in an array, a Dask array or nested lists. Whatever lies under a mask would count as data."""
    if isinstance(array, list | tuple):
        if not all(issubclass(kind, int | float | complex | np.generic) for kind in set(map(type, array))):
            for item in array:
                require_unmasked(item)
        return
    meta = getattr(array, "_meta", None)
    # Each test asks for the attribute first, because importing numpy.ma is slow.
    if (hasattr(array, "mask") and np.ma.is_masked(array)) or (hasattr(meta, "mask") and np.ma.isMaskedArray(meta)):
        raise InputError(
            "the array has masked cells: give them values with .filled(), or for a Dask array with dask.array.ma.filled"
        )


def array_of(given: ArrayLike) -> NDArray[Any]:
    """What a user gave, as a NumPy array of the numbers that it means."""
    if not isinstance(given, list | tuple):
        require_unmasked(given)
        return to_host(decoded(given))
    items = given if all(map(np.isscalar, given[:1])) else [array_of(row) for row in given]
    try:
        return np.asarray(items)
    except ValueError:
        raise InputError("expected numbers or arrays of one shape, but their shapes differ") from None


def checked_chunk(chunk: Any, shape: Sequence[int], dtype: DTypeLike) -> Any:
    """A computed chunk as a plain array of the shape and type that its Dask array declares. Dask checks neither."""
    require_unmasked(chunk)
    if hasattr(chunk, "nnz"):
        raise InputError(f"the Dask array's chunks are sparse ({type(chunk).__name__}): make them dense first")
    array = chunk if on_gpu(chunk) else np.asarray(chunk)
    if array.shape != tuple(shape) or not np.can_cast(array.dtype, dtype):
        raise InputError(
            f"the Dask array declares a chunk of {np.dtype(dtype)} with the shape {list(shape)}, but computes one of "
            f"{array.dtype} with the shape {list(array.shape)}: correct the `dtype`, `shape` or `chunks` it was given"
        )
    return array.astype(dtype, copy=False)


def _as_declared(chunk: Any, block_info: Any = None) -> Any:
    return checked_chunk(chunk, block_info[None]["chunk-shape"], block_info[None]["dtype"])
