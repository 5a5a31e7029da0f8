"""What the numbers in a file mean: CF packing and missing values, MATLAB's and Octave's layout, and complex pairs.

Shapes and types follow from the attributes alone, so that checking a workflow reads no data and imports no xarray.
"""

from __future__ import annotations

import base64
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field.hdf5_links import PACKING, sources_of, text_of

MATLAB_TYPES = {
    "double": "float64",
    "single": "float32",
    "logical": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
"""The NumPy type of each of MATLAB's classes that hold numbers."""
CF_ATTRIBUTES = (*PACKING, "_FillValue", "missing_value", "_Unsigned", "valid_range", "valid_min", "valid_max")

_COMPLEX_PAIRS = (("r", "i"), ("re", "im"), ("real", "imag"), ("real", "imaginary"))
_UNWRITTEN = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
"""What NetCDF leaves in cells that were never written, where a variable names no fill value. Bytes have none."""


class Decoded:
    """An array in a file, which gives the meaning of each region that it is asked for."""

    def __init__(
        self, raw: Any, dtype: DTypeLike, decode: Callable[[Any], Any] = np.asarray, transposed: bool = False
    ) -> None:
        self.raw, self.dtype, self.decode, self.transposed = raw, np.dtype(dtype), decode, transposed
        self.shape = tuple(self._in_our_order(raw.shape))
        self.chunks = self._in_our_order(chunks) if (chunks := getattr(raw, "chunks", None)) else None

    def _in_our_order(self, by_axis: Sequence[Any]) -> Sequence[Any]:
        return by_axis[::-1] if self.transposed else by_axis

    def __getitem__(self, region: tuple[slice, ...]) -> NDArray[Any]:
        """`region` has a slice for every axis."""
        values = np.asarray(self.decode(np.asarray(self.raw[self._in_our_order(region) or ...])), self.dtype)
        return values.T if self.transposed else values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[(slice(None),) * len(self.shape)], dtype)


def decoded(array: Any) -> Any:
    """An array of h5py, Zarr, netCDF4, h5netcdf or SciPy's NetCDF as its attributes mean it.

    Anything else is returned as it is, and so is an array whose numbers mean just what they say.
    """
    library = type(array).__module__.partition(".")[0]
    if library not in _LIBRARIES or not hasattr(array, "shape"):
        return array
    return _LIBRARIES[library](array)


def with_conventions(array: Any, attributes: Mapping[str, Any], netcdf: bool = False) -> Any:
    """An array with its complex pairs joined, and its CF attributes applied."""
    array = joined(array)
    if array.dtype.kind not in "iufc":
        return array
    rules = _ClimateAndForecast(array.dtype, attributes, netcdf)
    return Decoded(array, rules.dtype, rules) if rules.change_anything else array


def joined(array: Any) -> Any:
    """Pairs of a real and an imaginary part as complex numbers."""
    names = {name.lower(): name for name in array.dtype.names or ()}
    for real, imaginary in _COMPLEX_PAIRS:
        if names.keys() == {real, imaginary} and all(array.dtype[k].kind in "iuf" for k in range(2)):
            dtype = np.result_type(array.dtype[0], array.dtype[1], np.complex64)
            return Decoded(array, dtype, _Pairs(names[real], names[imaginary], dtype))
    return array


class _Pairs:
    def __init__(self, real: str, imaginary: str, dtype: np.dtype[Any]) -> None:
        self.real, self.imaginary, self.dtype = real, imaginary, dtype

    def __call__(self, raw: NDArray[Any]) -> NDArray[Any]:
        values = np.empty(raw.shape, self.dtype)
        values.real, values.imag = raw[self.real], raw[self.imaginary]
        return values


class _ClimateAndForecast:
    """The CF conventions. xarray unpacks and masks, but leaves valid ranges and unwritten cells to its caller."""

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any], netcdf: bool) -> None:
        self.stored = integers = stored.newbyteorder("=")
        self.unsigned = text_of(attributes.get("_Unsigned", "")).lower()
        if (stored.kind, self.unsigned) in (("i", "true"), ("u", "false")):
            integers = np.dtype(f"{'u' if self.unsigned == 'true' else 'i'}{stored.itemsize}")
        self.unscaled = integers
        numbers = {
            key: _numbers(key, attributes[key]) for key in CF_ATTRIBUTES if key in attributes.keys() - {"_Unsigned"}
        }
        self.packing = {key: _one(key, numbers[key]) for key in PACKING if key in numbers}
        if self.packing and stored.kind == "c":
            raise InputError("its complex numbers have a scale_factor or an add_offset, which CF does not define")
        marks = [self._as_stored(mark) for key in ("_FillValue", "missing_value") for mark in numbers.get(key, ())]
        self.unwritten = None
        if netcdf and "_FillValue" not in numbers and stored.str[1:] in _UNWRITTEN and integers == self.stored:
            self.unwritten = self.stored.type(_UNWRITTEN[stored.str[1:]])
        self.marks = [mark for mark in dict.fromkeys(marks) if not np.isnan(mark)]
        limits = numbers.get("valid_range", ())
        if len(limits) not in (0, 2):
            raise InputError(f"its valid_range has {len(limits)} numbers, and not 2")
        self.limits = dict(zip(("valid_min", "valid_max"), limits, strict=False))
        self.limits |= {key: _one(key, numbers[key]) for key in ("valid_min", "valid_max") if key in numbers}
        self.dtype = integers
        if self.packing or self.marks or self.limits:
            self.dtype = np.result_type(integers, np.float32, *self.packing.values())

    @property
    def change_anything(self) -> bool:
        return (
            bool(self.packing or self.marks or self.limits) or self.dtype != self.stored or self.unwritten is not None
        )

    def _as_stored(self, number: Any) -> Any:
        """Writers often give 1e20 in double precision for data in single, or -1 for 255."""
        if self.unscaled.kind in "fc" or (self.unscaled != self.stored and number.dtype.kind in "iu"):
            with np.errstate(over="ignore"):
                return number.astype(self.unscaled)
        return number

    def __call__(self, raw: NDArray[Any]) -> NDArray[Any]:
        raw = raw.astype(self.stored, copy=False)
        values = self._by_xarray(raw) if self.packing or self.marks or self.unscaled != self.stored else raw
        missing = np.zeros(raw.shape, bool) if self.unwritten is None else raw == self.unwritten
        for key, limit in self.limits.items():
            beyond = np.less if key == "valid_min" else np.greater
            # Packed integers have their limits in packed units, unless those limits are reals.
            unpacked = bool(self.packing) and raw.dtype.kind in "iu" and limit.dtype.kind == "f"
            missing |= beyond(values, limit) if unpacked else beyond(raw.view(self.unscaled), self._as_stored(limit))
        if not missing.any():
            return values
        if self.dtype.kind in "iu":
            raise InputError(
                f"a NetCDF variable of integers holds {self.unwritten}, the mark of cells that were never written. "
                "Give it a _FillValue: that number to read them as NaN, or another if they are data"
            )
        return np.where(missing, np.array(np.nan, self.dtype), values)

    def _by_xarray(self, raw: NDArray[Any]) -> NDArray[Any]:
        import xarray

        attributes: dict[str, Any] = {key: self.dtype.type(number) for key, number in self.packing.items()}
        if self.marks:
            attributes["missing_value"] = self.marks
        if self.unscaled != self.stored:
            attributes["_Unsigned"] = self.unsigned
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*multiple fill values")
            packed = xarray.Dataset({"values": ("cell", raw.reshape(-1), attributes)})
            unpacked = xarray.decode_cf(packed, decode_times=False, decode_timedelta=False)
        return np.reshape(unpacked["values"].to_numpy(), raw.shape)


def _numbers(key: str, value: Any) -> NDArray[Any]:
    numbers = np.ravel(value)
    try:
        return numbers if numbers.dtype.kind in "iufc" else numbers.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"its attribute {key} should hold numbers, but is {value!r:.40}") from None


def _one(key: str, numbers: NDArray[Any]) -> Any:
    if len(numbers) != 1:
        raise InputError(f"its attribute {key} should hold one number, but has {len(numbers)}")
    return numbers[0]


def _from_h5py(dataset: Any) -> Any:
    import h5py

    if not isinstance(dataset, h5py.Dataset):
        return dataset
    if dataset.shape is None:
        raise InputError(f"the dataset '{dataset.name}' has no shape and no values")
    sources_of(dataset)
    attributes = dataset.attrs
    if "MATLAB_class" in attributes:
        return _from_matlab(dataset)
    around = dataset.parent.attrs if dataset.name else {}
    if "MATLAB_sparse" in around:
        raise InputError(f"'{dataset.parent.name}' is a sparse matrix: save full(...) of it")
    if "OCTAVE_EMPTY_MATRIX" in around:
        return Decoded(np.empty(dataset[()]), float)
    if "OCTAVE_NEW_FORMAT" in around:
        values = joined(dataset)
        return Decoded(values, values.dtype, transposed=True)
    unwritten = _UNWRITTEN.get(dataset.dtype.str[1:])
    filled = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    netcdf = filled and unwritten is not None and dataset.fillvalue == dataset.dtype.type(unwritten)
    return with_conventions(dataset, {key: attributes[key] for key in CF_ATTRIBUTES if key in attributes}, netcdf)


def _from_matlab(dataset: Any) -> Decoded:
    """MATLAB lists the axes in reverse, and stores the shape of an empty array in place of its values."""
    if (kind := text_of(dataset.attrs["MATLAB_class"])) not in MATLAB_TYPES:
        raise InputError(f"'{dataset.name}' is a MATLAB {kind}, and not an array of numbers")
    if dataset.attrs.get("MATLAB_empty", 0):
        if 0 not in (shape := np.ravel(dataset[()]).tolist()):
            raise InputError(f"'{dataset.name}' is marked as empty, but has the shape {shape}")
        return Decoded(np.empty(shape), MATLAB_TYPES[kind])
    values = joined(dataset)
    return Decoded(values, values.dtype if values.dtype.kind == "c" else MATLAB_TYPES[kind], transposed=True)


def _from_zarr(array: Any) -> Any:
    """xarray keeps _FillValue in format 2's own fill value, and in format 3 writes a real one in Base64."""
    attributes = dict(array.attrs)
    fill = attributes.pop("_FillValue", None)
    if array.metadata.zarr_format == 2 and fill is None:
        # Zarr's own default of 0 marks nothing as missing.
        if "_ARRAY_DIMENSIONS" in attributes or (attributes.keys() & PACKING and array.metadata.fill_value != 0):
            fill = array.metadata.fill_value
    elif fill is not None and all(isinstance(part, str) and part.endswith("=") for part in np.ravel(fill)):
        reals = np.frombuffer(b"".join(map(base64.b64decode, np.ravel(fill))), "<f8")
        fill = reals.view("<c16") if array.dtype.kind == "c" else reals
    return with_conventions(array, attributes if fill is None else attributes | {"_FillValue": fill})


def _from_netcdf4(variable: Any) -> NDArray[Any]:
    """Read at once, since the library is not safe in threads. The caller's own settings are put back."""
    mask, scale = variable.mask, variable.scale
    variable.set_auto_maskandscale(False)
    try:
        raw = np.asarray(variable[...])
    finally:
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
    return np.asarray(with_conventions(raw, variable.__dict__, netcdf=True))


def _from_scipy(array: Any) -> Any:
    if type(array).__name__ != "netcdf_variable":
        return array
    return with_conventions(array.data, array._attributes, netcdf=True)


_LIBRARIES: dict[str, Callable[[Any], Any]] = {
    "h5py": _from_h5py,
    "zarr": _from_zarr,
    "netCDF4": _from_netcdf4,
    "h5netcdf": lambda variable: with_conventions(variable, dict(variable.attrs), netcdf=True),
    "scipy": _from_scipy,
}
