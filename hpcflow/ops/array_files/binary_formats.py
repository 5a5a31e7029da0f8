"""Each format of array file, opened by its own library. An opener takes the name of an array in the file, or None."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field.file_conventions import MATLAB_TYPES, joined, with_conventions
from hpcflow.field.hdf5_links import follow, text_of, with_storage_beside
from hpcflow.formula import suggest

QUICK_TEXT = 256 << 10
"""A text table of more bytes than this is not read while planning, so its shape stays unknown."""

_HDF5_LOCK = threading.RLock()
"""Held while a dataset with external storage is open: HDF5 refuses to open it again with another storage folder."""
_NETCDF_PADDING = 1 << 20
_NETCDF_LOCK = threading.Lock()
"""The NetCDF library is not thread-safe."""


@dataclass(frozen=True)
class WholeArray:
    """An array whose format cannot be read in parts. Its shape and its type are None until they are known."""

    read: Callable[[], NDArray[Any]]
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] | None = None


def _choose(path: Path, name: str | None, arrays: Collection[str], labels: Collection[str] = ()) -> str:
    """The array with this name, or else the only one, not counting the `labels`, which are others' coordinates."""
    if name is None:
        choices = [each for each in arrays if each not in labels] or list(arrays)
        if len(choices) != 1:
            advice = f", so give `dataset`{suggest('', choices)}" if choices else ""
            raise InputError(f"'{path}' holds {len(choices)} arrays{advice}")
        return choices[0]
    if (name := name.strip("/")) not in arrays:
        raise InputError(f"'{path}' has no dataset '{name}'{suggest(name, arrays)}")
    return name


def _labels(name: str, dimensions: Collection[Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    """The names of the arrays that an array has as coordinates, by the CF conventions."""
    folder = name[: name.rfind("/") + 1]
    named = (text_of(attributes[key]).split() for key in ("coordinates", "bounds", "grid_mapping") if key in attributes)
    return (f"{folder}{label}" for labels in (dimensions, *named) for label in labels)


def open_npy(path: Path, name: str | None, stack: ExitStack) -> Any:
    if name is not None:
        raise InputError(f"'{path}' is a .npy file, which holds one array; remove `dataset`")
    return joined(np.load(path, mmap_mode="r", allow_pickle=False))


def open_npz(path: Path, name: str | None, stack: ExitStack) -> WholeArray:
    archive = stack.enter_context(np.load(path, allow_pickle=False))
    members = [member.removesuffix(".npy") for member in archive.zip.namelist() if member.endswith(".npy")]
    if not members:
        raise InputError(f"'{path}' is a ZIP archive without NumPy arrays. Unpack it, or save a spreadsheet as CSV")
    if name is None and {"format", "shape", "data"} <= set(members):
        raise InputError(f"'{path}' holds a SciPy sparse matrix: save its toarray() instead")
    name = _choose(path, name, members)
    with archive.zip.open(f"{name}.npy") as file:
        short = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0)(file)
    return WholeArray(lambda: np.asarray(joined(archive[name])), shape, joined(np.empty(0, dtype)).dtype)


def open_zarr(path: Path, name: str | None, stack: ExitStack) -> Any:
    import zarr

    if isinstance(top := zarr.open(path, mode="r"), zarr.Array):
        return top
    # Consolidated metadata may be older than the arrays.
    members = zarr.open_group(path, mode="r", use_consolidated=False).members(max_depth=None)
    arrays = {key: member for key, member in members if isinstance(member, zarr.Array)}
    labels = set[str]()
    for key, array in arrays.items():
        attributes: dict[str, Any] = dict(array.attrs)
        dimensions = getattr(array.metadata, "dimension_names", None) or attributes.get("_ARRAY_DIMENSIONS", ())
        labels.update(_labels(key, dimensions, attributes))
    return arrays[_choose(path, name, arrays, labels)]


def open_hdf5(path: Path, name: str | None, stack: ExitStack) -> Any:
    """An HDF5 file, which may also be NetCDF-4 or from MATLAB 7.3 or later."""
    with _HDF5_LOCK:
        dataset = _hdf5_dataset(path, name, files := stack.enter_context(ExitStack()))
        if dataset.external:
            stack.enter_context(_HDF5_LOCK)
            stack.push(files.pop_all())  # They close before the lock is released.
        return with_storage_beside(dataset)


def _hdf5_dataset(path: Path, name: str | None, stack: ExitStack) -> Any:
    import h5py

    file = stack.enter_context(h5py.File(path, "r"))
    if name is None or (found := follow(file, name)) is None or isinstance(found, h5py.Group):
        found = follow(file, _choose(path, name, *_hdf5_arrays(file)))
    if not isinstance(found, h5py.Dataset):
        kind = "a sparse matrix: save full(...) of it" if "MATLAB_sparse" in found.attrs else "no array: name one"
        raise InputError(f"'{found.name}' in '{path}' is {kind}")
    if _is_bare_dimension(found):
        # NetCDF renames a variable that has the name of a dimension which it does not label.
        folder, _, last = found.name.rpartition("/")
        if (found := found.file.get(f"{folder}/_nc4_non_coord_{last}")) is None:
            raise InputError(f"'{last}' in '{path}' is a dimension, and has no values")
    if found.file != file:
        stack.callback(found.file.close)
    return found


def _is_bare_dimension(dataset: Any) -> bool:
    return text_of(dataset.attrs.get("NAME", "")).startswith("This is a netCDF dimension but not")


def _hdf5_arrays(file: Any) -> tuple[list[str], set[str]]:
    """The names of the arrays, and of those among them that only label others, or are other names for them."""
    import h5py

    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)
    arrays, labels, seen = [], set[str](), set[Any]()
    for name, link in links.items():
        if name.startswith(("#refs#", "#subsystem#")):
            continue
        if not isinstance(link, h5py.HardLink):
            arrays.append(name)
            labels.update([name] * isinstance(link, h5py.SoftLink))
        elif isinstance(found := file[name], h5py.Dataset) and not _is_bare_dimension(found):
            arrays.append(name)
            labels.update(_labels(name, (), found.attrs))
            if (
                found.is_scale
                or found.id in seen
                or ("OCTAVE_NEW_FORMAT" in found.parent.attrs and name.endswith("/type"))
            ):
                labels.add(name)
            seen.add(found.id)
        elif "MATLAB_sparse" in found.attrs:
            arrays.append(name)
    return arrays, labels


def open_netcdf3(path: Path, name: str | None, stack: ExitStack) -> Any:
    """Through SciPy, which notices a truncated file. The NetCDF library would give zeros for the missing values."""
    from scipy.io import netcdf_file

    file = netcdf_file(stack.enter_context(path.open("rb")), mmap=True)
    # The arrays keep the memory map alive. If SciPy still held it, it would warn about them on closing.
    file._mm_buf = None
    variables = file.variables
    labels = {label for key, each in variables.items() for label in _labels(key, each.dimensions, each._attributes)}
    return variables[_choose(path, name, variables, labels)]


def open_netcdf5(path: Path, name: str | None, stack: ExitStack) -> Any:
    """NetCDF-3 with 64-bit sizes, which SciPy cannot read."""
    import netCDF4

    stack.enter_context(_NETCDF_LOCK)
    file = stack.enter_context(netCDF4.Dataset(path))
    file.set_auto_maskandscale(False)
    variables = file.variables
    labels = {label for key, each in variables.items() for label in _labels(key, each.dimensions, each.__dict__)}
    variable = variables[_choose(path, name, variables, labels)]
    # To notice a truncated file, the last value is read again from memory: the library gives zeros beyond the end of
    # a file, but fails beyond the end of a buffer. It also reads past the header of a small file, so that is padded,
    # with bytes that cannot be mistaken for those zeros.
    small = path.stat().st_size < _NETCDF_PADDING
    memory = path.read_bytes() + b"\xff" * _NETCDF_PADDING if small else np.memmap(path, mode="r").data
    with netCDF4.Dataset(path, memory=memory) as again:
        again.set_auto_maskandscale(False)
        last = (slice(-1, None),) * variable.ndim
        if np.asarray(again[variable.name][last]).tobytes() != np.asarray(variable[last]).tobytes():
            raise EOFError(f"it ends before '{variable.name}' does")
    return _Regions(with_conventions(variable, variable.__dict__, netcdf=True))


class _Regions:
    """Wraps a netCDF4 variable so that it is read by region. `decoded` would read the variable itself whole."""

    def __init__(self, array: Any) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, region: Any) -> Any:
        return self.array[region]


def open_mat(path: Path, name: str | None, stack: ExitStack) -> WholeArray:
    """A MATLAB file from before 7.3. Its dtype is unknown until it is read, since SciPy's listing omits it."""
    from scipy.io import matlab
    from scipy.sparse import issparse

    def call(function: Callable[..., Any], **options: Any) -> Any:
        try:
            return function(str(path), appendmat=False, **options)
        except matlab.MatReadError as error:
            raise ValueError(error) from None

    def read() -> NDArray[Any]:
        if issparse(values := call(matlab.loadmat, variable_names=[name])[name]):
            raise InputError(f"'{name}' in '{path}' is a sparse matrix: save full(...) of it")
        # MATLAB stores whole numbers in the smallest type that holds them, whatever their class.
        dtype = np.dtype(MATLAB_TYPES[kind])
        return np.asarray(values, np.result_type(dtype, np.complex64) if values.dtype.kind == "c" else dtype)

    variables = {key: (shape, kind) for key, shape, kind in call(matlab.whosmat) if not key.startswith("__")}
    shape, kind = variables[name := _choose(path, name, variables)]
    if kind not in MATLAB_TYPES:
        found = "a sparse matrix: save full(...) of it" if kind == "sparse" else f"a MATLAB {kind}, and not numbers"
        raise InputError(f"'{name}' in '{path}' is {found}")
    return WholeArray(read, tuple(shape))


def open_text(path: Path, name: str | None, stack: ExitStack) -> WholeArray:
    from hpcflow.ops.array_files.text_tables import read_table

    if path.stat().st_size > QUICK_TEXT:
        return WholeArray(partial(read_table, path, name))
    values = read_table(path, name)
    return WholeArray(lambda: values, values.shape, values.dtype)
