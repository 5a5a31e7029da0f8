"""What can be contracted: arrays in memory, fields on workers, Dask arrays, and Zarr or HDF5 arrays on disk."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field, Region
from hpcflow.field.field import require_unmasked
from hpcflow.field.file_conventions import decoded
from hpcflow.kernel.arrays import is_array, on_gpu
from hpcflow.program import Job, Locate
from hpcflow.tensor.local.indexed_arrays import shape_of
from hpcflow.tensor.planning.placement import Placement

SMALL_BYTES = 2**20
"""A tensor of up to this size is copied to every worker, which costs less than sending panels of it."""
_UNCHUNKED_ROW = 4096
"""An array in a file without chunks is planned for as if its chunks were rows of this length."""


@dataclass(frozen=True, eq=False)
class DiskArray:
    """A rectangular window on an array in a file. Each worker opens the file for itself, by calling `open`."""

    open: Callable[[], AbstractContextManager[Any]]
    window: Region
    dtype: np.dtype[Any]
    chunk: tuple[int, ...]

    @classmethod
    def of(cls, opener: Callable[[], AbstractContextManager[Any]]) -> DiskArray:
        with opener() as array:
            rows = (*[1] * (len(array.shape) - 1), _UNCHUNKED_ROW)[: len(array.shape)]
            window = tuple(slice(0, length) for length in array.shape)
            return cls(opener, window, array.dtype.newbyteorder("="), getattr(array, "chunks", None) or rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.window)

    @property
    def ndim(self) -> int:
        return len(self.window)

    @property
    def cut(self) -> Distribution:
        """The file's chunks, as far as they lie within the window."""
        edges = (
            (span.start, *range((span.start // step + 1) * step, span.stop, step), span.stop)
            for span, step in zip(self.window, self.chunk, strict=True)
        )
        return Distribution(tuple(tuple(high - low for low, high in pairwise(each)) for each in edges))

    def within(self, region: Region) -> DiskArray:
        """A smaller window. `region` counts from this window's corner."""
        inner = (range(span.start, span.stop)[part] for span, part in zip(self.window, region, strict=True))
        return replace(self, window=tuple(slice(span.start, span.stop) for span in inner))

    def __getitem__(self, region: Region) -> NDArray[Any]:
        with self.open() as array:
            return np.asarray(array[self.within(region).window], self.dtype)


@contextmanager
def _reopened(path: Path, name: str, owner: int) -> Iterator[Any]:
    import h5py

    # The process that first opened the file may hold its lock, so the others read without one. Within that process,
    # HDF5 requires all handles to agree about locking.
    with h5py.File(path, "r", locking=None if os.getpid() == owner else False) as file:
        yield decoded(file[name])


class _Hdf5Opener:
    """Gives an open HDF5 dataset.

    That cannot be pickled, so other processes open the file again by its name. This is not a dataclass, because Dask
    would look inside one to hash it.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.values = dataset, decoded(dataset)

    def __call__(self) -> AbstractContextManager[Any]:
        return nullcontext(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        self.dataset.file.flush()
        return partial, (_reopened, Path(self.dataset.file.filename).absolute(), self.dataset.name, os.getpid())


def is_lazy(value: object) -> bool:
    """Whether it is a Dask array. Asking so does not import Dask."""
    return hasattr(value, "__dask_graph__") and hasattr(value, "numblocks")


def is_on_disk(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in ("zarr", "h5py")


def _require_dense_array(value: Any) -> None:
    """Refuse what `numpy.asarray` would wrap as one object, or would convert while dropping a mask."""
    if type(value) is np.ndarray:
        return
    kind = type(value)
    if kind.__module__ == "dask.delayed":
        raise InputError(
            "an operand is a dask.delayed value, whose shape and type are unknown: "
            "pass dask.array.from_delayed(value, shape, dtype), or compute it first"
        )
    if kind.__module__.startswith("distributed.") and hasattr(kind, "result"):
        raise InputError("an operand is a future: pass dask.array.from_delayed(future, shape, dtype), or its result()")
    if hasattr(kind, "todense"):
        dense = "toarray()" if hasattr(kind, "toarray") else "todense()"
        raise InputError(
            f"an operand is sparse ({kind.__name__}), and contractions take dense arrays: pass its {dense}"
        )
    require_unmasked(value)


def operand_of(value: Any) -> Any:
    """A user's operand as a `Field`, a `DiskArray`, a Dask array, or an array in memory that kernels can read."""
    if isinstance(value, Field | DiskArray):
        return value
    _require_dense_array(value)
    if is_lazy(value):
        if any(np.isnan(value.shape)):
            raise InputError("a Dask array's chunk sizes are unknown: call its compute_chunk_sizes() first")
        return value
    if is_on_disk(value):
        if not hasattr(value, "dtype"):
            raise InputError(f"expected an array, but found {value!r:.80}: pick one of its arrays by name")
        return DiskArray.of(_Hdf5Opener(value) if hasattr(value, "file") else partial(nullcontext, decoded(value)))
    value = decoded(value)
    try:
        array = value if on_gpu(value) else np.asarray(value)
    except ValueError as error:
        raise InputError(f"an operand is no array: {error}") from None
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    readable = array.flags.c_contiguous or all(s >= 0 and s % array.itemsize == 0 for s in array.strides)
    return array if readable else array.copy()


def default_placement(shape: tuple[int, ...], dtype: np.dtype[Any], workers: int) -> Placement:
    """A small tensor is copied to every worker, and a large one is cut into a block for each."""
    replicated = Placement.whole("replicated", shape, dtype)
    return replicated if workers == 1 or replicated.nbytes <= SMALL_BYTES else Placement.even(shape, dtype, workers)


def locate(operands: Sequence[Any], workers: int) -> Job[list[tuple[Placement, Sequence[Any]]]]:
    """Each operand's placement and its blocks.

    Blocks that are already on a worker stay there, and the others are dealt out evenly.
    """
    fields = [operand for operand in operands if isinstance(operand, Field)]
    places = yield Locate([block for field in fields for block in field.blocks])
    # Numbered as their blocks are, so that the workers of one host are neighbours in a plan.
    addresses = dict.fromkeys(each for place in places for each in place)
    ranks = {address: k % workers for k, address in enumerate(addresses)}
    remaining = iter(places)

    def placed(operand: Any) -> tuple[Placement, Sequence[Any]]:
        if isinstance(operand, DiskArray):
            return Placement("on_disk", operand.cut, operand.dtype), [operand]
        if is_array(operand):
            placement = default_placement(operand.shape, operand.dtype, workers)
            if placement.kind == "replicated":
                return placement, [operand]
            return placement, [operand[placement.cut.region(block)] for block in range(len(placement.cut))]
        holders: list[int] = []
        load: Counter[int] = Counter()
        for block in range(count := len(operand.blocks)):
            even = block * workers // count
            choices = [ranks[address] for address in next(remaining)] or [even]
            holders.append(even if even in choices else min(choices, key=load.__getitem__))
            load[holders[-1]] += 1
        return Placement("distributed", operand.full_cut, operand.dtype, tuple(holders)), operand.blocks

    return list(map(placed, operands))
