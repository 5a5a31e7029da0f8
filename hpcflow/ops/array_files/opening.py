"""Arrays in files, opened without reading their data."""

from __future__ import annotations

import csv
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field.file_conventions import Decoded, decoded
from hpcflow.field.hdf5_links import LinkedFile, sources_of
from hpcflow.ops.array_files import binary_formats as formats
from hpcflow.ops.array_files.binary_formats import WholeArray

_DAMAGE = (OSError, ValueError, EOFError, IndexError, RuntimeError, BadZipFile, zlib.error, csv.Error)
"""What the libraries raise for a damaged file."""
_CONTROL_CHARACTERS = re.compile(rb"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_NEVER_RAW = (".csv", ".tsv", ".npz", ".nc", ".mat")


@dataclass(frozen=True)
class Header:
    """What is known of an array without reading its values. Its shape or type is None if only the values would tell.

    `in_parts` says whether a block can be read alone, and `is_decoded` whether the values differ from the stored
    numbers. `elsewhere` lists the other files, or the datasets in them, that hold the values.
    """

    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    in_parts: bool
    is_decoded: bool
    elsewhere: list[LinkedFile]


@dataclass(frozen=True)
class ArrayFile:
    path: Path
    dataset: str | None = None
    shape: Sequence[int] | None = None
    dtype: str | None = None
    order: Literal["C", "F"] = "C"

    def header(self) -> Header:
        with self._opened() as (stored, array):
            sources = sources_of(stored) if hasattr(stored, "is_virtual") else []
            elsewhere = [source for source in sources if source.path != self.path.absolute()]
            dtype = None if array.dtype is None else np.dtype(array.dtype.name)
            shape = array.shape if array.shape is not None or self.shape is None else tuple(self.shape)
            return Header(shape, dtype, not isinstance(array, WholeArray), isinstance(array, Decoded), elsewhere)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """An object with a shape and a dtype, which reads a region of the array when it is indexed."""
        with self._opened() as (_, array):
            if isinstance(array, WholeArray):
                raise InputError(
                    f"'{self.path}' cannot be read in parts: load it in a step of its own, with array.load"
                )
            yield array

    def read_whole(self) -> NDArray[Any]:
        """The values of a file that cannot be read in parts."""
        with self._opened() as (_, array):
            values = array.read()
            self._check(values)
            return np.asarray(values, values.dtype.name, order="C")

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        """The array as its library gives it, and the same with conventions such as `scale_factor` applied."""
        try:
            with ExitStack() as stack:
                stored = self._opener()(self.path, self.dataset, stack)
                try:
                    array = decoded(stored)
                except InputError as error:
                    raise InputError(f"cannot read '{self.path}': {error}") from None
                self._check(array)
                yield stored, array
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"cannot read '{self.path}', which may be cut short or damaged: {error}") from None

    def _check(self, array: Any) -> None:
        if array.dtype is not None and array.dtype.kind not in "biufc":
            raise InputError(f"'{self.path}' holds {array.dtype}, and not numbers")
        if self.shape is not None and array.shape not in (None, tuple(self.shape)):
            raise InputError(f"'{self.path}' has the shape {list(array.shape)}, and not {list(self.shape)}")

    def _opener(self) -> Callable[[Path, str | None, ExitStack], Any]:
        if self.path.is_dir():
            return self._not_raw("a Zarr folder", formats.open_zarr)
        with self.path.open("rb") as file:
            start = file.read(4096)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return self._not_raw("a .npy file", formats.open_npy)
        import h5py

        if h5py.is_hdf5(self.path):
            return self._not_raw("an HDF5 file", formats.open_hdf5)
        # Raw numbers may by chance begin as the formats below do, or look like text.
        if self.dtype is not None and self.path.suffix.lower() not in _NEVER_RAW:
            return self._open_raw
        if start.startswith(b"PK\3\4"):
            return self._not_raw("a .npz file", formats.open_npz)
        if start.startswith((b"CDF\1", b"CDF\2", b"CDF\5")):
            return self._not_raw("a NetCDF file", formats.open_netcdf5 if start[3] == 5 else formats.open_netcdf3)
        if not _CONTROL_CHARACTERS.search(start):
            return self._not_raw("a text file", formats.open_text)
        if start.startswith(b"MATLAB") or (self.path.suffix.lower() == ".mat" and self.dtype is None):
            return self._not_raw("a MATLAB file", formats.open_mat)
        return self._open_raw

    def _not_raw(self, what: str, opener: Callable[..., Any]) -> Callable[..., Any]:
        if self.dtype is not None or self.order != "C":
            raise InputError(f"'{self.path}' is {what}, which knows its own layout; remove `dtype` and `order`")
        return opener

    def _open_raw(self, path: Path, name: str | None, stack: ExitStack) -> Any:
        if self.shape is None or self.dtype is None:
            raise InputError(
                f"'{path}' is not .npy, .npz, HDF5, NetCDF, MATLAB or text in UTF-8; "
                "if it is raw binary, give its `shape` and `dtype`"
            )
        try:
            dtype = np.dtype(self.dtype)
        except (TypeError, SyntaxError):
            raise InputError(f"'{self.dtype}' is no NumPy type, such as float32 or '>f4'") from None
        found, wanted = path.stat().st_size, math.prod(self.shape) * dtype.itemsize
        if found != wanted or dtype.hasobject:
            raise InputError(f"'{path}' has {found:,} bytes, but {list(self.shape)} of {dtype} takes {wanted:,}")
        return np.memmap(path, dtype, "r", shape=tuple(self.shape), order=self.order)
