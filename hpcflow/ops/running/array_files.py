"""Arrays in files, opened without reading their data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from hpcflow.errors import InputError
from hpcflow.formula import suggest


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    dataset: str | None = None
    shape: Sequence[int] | None = None
    dtype: str | None = None
    order: Literal["C", "F"] = "C"

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Something with a shape and a dtype, which reads what it is indexed by."""
        try:
            with ExitStack() as stack:
                array = self._open(stack)
                if array.dtype.kind not in "biufc":
                    raise InputError(f"'{self.path}' holds {array.dtype}, and not numbers")
                if self.shape is not None and tuple(self.shape) != array.shape:
                    raise InputError(f"'{self.path}' has the shape {list(array.shape)}, and not {list(self.shape)}")
                yield array
        except InputError:
            raise
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read '{self.path}', which may be cut short or damaged: {error}") from None

    def _open(self, stack: ExitStack) -> Any:
        if self.path.is_dir():
            import zarr

            self._is_not_raw("a Zarr folder")
            top = zarr.open(self.path, mode="r")
            if isinstance(top, zarr.Array):
                return top
            return self._choose({name: x for name, x in top.members(max_depth=None) if isinstance(x, zarr.Array)})
        with self.path.open("rb") as file:
            magic = file.read(6)
        if magic == np.lib.format.MAGIC_PREFIX:
            self._is_not_raw("a .npy file")
            if self.dataset is not None:
                raise InputError(f"'{self.path}' is a .npy file, which holds one array; remove `dataset`")
            return np.load(self.path, mmap_mode="r", allow_pickle=False)
        import h5py

        if not h5py.is_hdf5(self.path):
            return self._raw()
        self._is_not_raw("an HDF5 file")
        top, names = stack.enter_context(h5py.File(self.path, "r")), list[str]()
        top.visit(names.append)
        return self._choose({name: top[name] for name in names if isinstance(top[name], h5py.Dataset)})

    def _is_not_raw(self, what: str) -> None:
        if self.dtype is not None or self.order != "C":
            raise InputError(f"'{self.path}' is {what}, which knows its own layout; remove `dtype` and `order`")

    def _choose(self, arrays: Mapping[str, Any]) -> Any:
        if self.dataset is None and len(arrays) == 1:
            return next(iter(arrays.values()))
        if self.dataset is None:
            raise InputError(f"'{self.path}' holds {len(arrays)} arrays, so give `dataset`{suggest('', arrays)}")
        if (name := self.dataset.strip("/")) not in arrays:
            raise InputError(f"'{self.path}' has no dataset '{name}'{suggest(name, arrays)}")
        return arrays[name]

    def _raw(self) -> Any:
        if self.shape is None or self.dtype is None:
            raise InputError(f"'{self.path}' is not .npy or HDF5; if it is raw binary, give its `shape` and `dtype`")
        try:
            dtype = np.dtype(self.dtype)
        except (TypeError, SyntaxError):
            raise InputError(f"'{self.dtype}' is no NumPy type, such as float32 or '>f4'") from None
        found, wanted = self.path.stat().st_size, math.prod(self.shape) * dtype.itemsize
        if found != wanted or dtype.hasobject:
            raise InputError(f"'{self.path}' has {found:,} bytes, but {list(self.shape)} of {dtype} takes {wanted:,}")
        return np.memmap(self.path, dtype, "r", shape=tuple(self.shape), order=self.order)
