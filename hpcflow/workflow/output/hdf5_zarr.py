"""Writes outputs in HDF5 and Zarr, laid out so that xarray and NetCDF's tools can open them.

In that layout a dimension's name stands for one length and one set of labels. Parts that disagree get dimensions of
their own here, where an `xarray.Dataset` would refuse them or pad them with NaN.

The files are written with h5py and zarr, because xarray's writers would change them:

- `to_netcdf` refuses `longdouble`, and stores booleans as int8 and bytes as single characters;
- `to_zarr` stores dates as plain integers, and cuts other chunks.

xarray also writes a piece at a time only from Dask arrays. With their imports, that adds 0.7 s and 100 MB to a Zarr
output that otherwise takes 0.1 s, and it needs as much code.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field.file_conventions import CF_ATTRIBUTES
from hpcflow.workflow.output.table import StackedArray, Table, plain
from hpcflow.workflow.parse.sweeps import Axis
from hpcflow.yaml_document import Spelled

_RESERVED = ("coordinates", "labels", "missing", *CF_ATTRIBUTES)
"""Names that a record's own part cannot have as an attribute, because readers give them a meaning."""
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable."
"""How NetCDF-4 marks the scale of a dimension that has no labels."""


@dataclass
class NetcdfVariable:
    values: StackedArray
    dimensions: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class NetcdfDimension:
    """A dimension of the file.

    `wanted` is the name that its arrays gave it, which may have been taken. `labels` has the columns of its labels, by
    name, and `coordinates` names the further variables that label it.
    """

    wanted: str
    length: int
    labels: dict[str, list[Any]]
    coordinates: list[str] = field(default_factory=list)


class NetcdfLayout:
    """A table as NetCDF's variables and dimensions: its parts and their coordinates, each under a unique name."""

    def __init__(self, table: Table) -> None:
        self.parts: dict[str, NetcdfVariable] = {}
        self.coordinates: dict[str, NetcdfVariable] = {}
        self.dimensions: dict[str, NetcdfDimension] = {}
        stacks = table.stacked()
        for name, stack in stacks.items():
            self.parts[self._free(name)] = NetcdfVariable(stack, [])
        self._swept = list(map(self._swept_dimension, table.axes))
        for name, part in self.parts.items():
            coordinates = self._place(name, part) + self._describe(name, part)
            coordinates += [key for each in part.dimensions for key in self.dimensions[each].coordinates]
            if coordinates:
                part.attributes["coordinates"] = " ".join(coordinates)

    def _free(self, name: str) -> str:
        return _unused(name, {"zarr.json", *self.parts, *self.coordinates, *self.dimensions})

    def _coordinate(self, name: str, cells: NDArray[Any], dimensions: list[str]) -> str:
        """Add a coordinate, and return its name.

        Spaces are replaced, since they separate the names in `coordinates`.
        """
        name = self._free("_".join(name.split()))
        self.coordinates[name] = _variable(cells, dimensions)
        return name

    def _new_dimension(self, name: str, wanted: str, length: int, labels: Sequence[Any] | None) -> str:
        name = self._free(name)
        dimension = self.dimensions[name] = NetcdfDimension(wanted, length, _columns(wanted, labels))
        if labels is not None:
            self.coordinates[name] = _variable(_cells(labels), [name])
        for key, cells in dimension.labels.items():
            if key != wanted:
                dimension.coordinates.append(self._coordinate(name + key.removeprefix(wanted), _cells(cells), [name]))
        return name

    def _swept_dimension(self, axis: Axis) -> str:
        """Add the dimension of a sweep's axis. A label such as 0043 is a number, with its spelling in `NAME.text`."""
        name = self._new_dimension(axis.name, axis.name, len(axis), axis.values)
        for key, cells in axis.columns(spelled=True).items():
            if any(isinstance(cell, Spelled) for cell in cells):
                spelling = self._coordinate(f"{name}{key.removeprefix(axis.name)}.text", _cells(cells), [name])
                self.dimensions[name].coordinates.append(spelling)
        return name

    def _dimension(self, owner: str, wanted: str, length: int, labels: Sequence[Any] | None) -> str:
        """Find or add a dimension for the part `owner`. Parts share one only if name, length and labels all agree."""
        taken, columns = self.parts[owner].dimensions, _columns(wanted, labels)
        same_name = {name: other for name, other in self.dimensions.items() if other.wanted == wanted}
        for name, other in same_name.items():
            if name not in taken and (other.length, other.labels) == (length, columns):
                return name
        return self._new_dimension(f"{wanted}_{owner}" if same_name else wanted, wanted, length, labels)

    def _place(self, name: str, part: NetcdfVariable) -> list[str]:
        """Give a part its dimensions. Labels that differ between points become coordinates, which are returned."""
        part.dimensions += self._swept
        columns, coordinates = part.values.columns, []
        if len({tuple(wanted for wanted, _ in column.dimensions) for column in columns}) > 1:
            raise InputError(f"the axes of '{name}' have other names at other points; write a file for each point")
        for axis, (wanted, labels) in enumerate(columns[0].dimensions):
            length, by_point = columns[0].array.shape[axis], [column.dimensions[axis][1] for column in columns]
            same = all(other == labels for other in by_point)
            part.dimensions.append(along := self._dimension(name, wanted, length, labels if same else None))
            if not same:
                cells = _cells([label for each in by_point for label in each or range(length)])
                cells = cells.reshape(*part.values.lengths, length)
                coordinates.append(self._coordinate(f"{name}.{along}", cells, [*self._swept, along]))
        return coordinates

    def _describe(self, name: str, part: NetcdfVariable) -> list[str]:
        """Store a record's small parts as attributes.

        Over a sweep they become coordinates, whose names are returned.
        """
        by_point, coordinates = [column.details for column in part.values.columns], []
        for key in dict.fromkeys(key for details in by_point for key in details):
            if self._swept:
                cells = _cells([details.get(key) for details in by_point]).reshape(part.values.lengths)
                coordinates.append(self._coordinate(f"{name}.{key}", cells, self._swept))
            else:
                part.attributes[_unused(key, _RESERVED)] = by_point[0][key]
        return coordinates


def _unused(name: str, taken: Collection[str]) -> str:
    """A name that is not `taken`, and is valid for an array in a group, where a '/' would make it a path."""
    name = name.replace("/", "_") if name.strip(".") else "_"
    return _unused(name + "_", taken) if name in taken else name


def _columns(name: str, labels: Sequence[Any] | None) -> dict[str, list[Any]]:
    return {} if labels is None else Axis(name, labels).columns()


def _cells(values: Sequence[Any]) -> NDArray[Any]:
    """An array of numbers if all the values are numbers. Otherwise an array of text, with other values as JSON."""
    if all(isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63) for value in values):
        return np.array(values)
    return np.array([value if isinstance(value, str) else json.dumps(plain(value)) for value in values], str)


def _variable(cells: NDArray[Any], dimensions: list[str]) -> NetcdfVariable:
    return NetcdfVariable(StackedArray.of(cells), dimensions)


def _fill(target: Any, stack: StackedArray, unit: Sequence[int] | None = None) -> None:
    for region, piece in stack.pieces(unit):
        target[region] = piece.astype(target.dtype, copy=False)


def _h5_attribute(value: Any) -> Any:
    """NetCDF's attributes are text, numbers or flat lists of numbers. Anything else is written as JSON."""
    items = value if isinstance(value, list) and value else [value]
    if all(type(item) in (int, float) for item in items) and _cells(items).dtype.kind != "U":
        return np.array(value)
    return value if isinstance(value, str) else json.dumps(value)


def _h5_type(dtype: np.dtype[Any]) -> Any:
    """The type to store. Half precision is widened to single, which is exact, since it crashes the NetCDF library."""
    import h5py

    return h5py.string_dtype() if dtype.kind == "U" else np.float32 if dtype.char == "e" else dtype


def write_h5(table: Table, path: Path) -> None:
    import h5py

    layout = NetcdfLayout(table)
    variables = layout.parts | layout.coordinates
    with path.open("w+b") as raw, h5py.File(raw, "w", track_order=True) as file:
        for name, variable in variables.items():
            stack = variable.values
            target = file.create_dataset(name, stack.shape, _h5_type(stack.dtype))
            target.attrs.update({key: _h5_attribute(value) for key, value in variable.attributes.items()})
            _fill(target, stack)
        for name, dimension in layout.dimensions.items():
            if name in variables:
                file[name].make_scale(name)
            else:
                file.create_dataset(name, (dimension.length,), "f4").make_scale(f"{_NO_VARIABLE}{dimension.length:10}")
        for name, variable in variables.items():
            for axis, along in zip(file[name].dims, variable.dimensions, strict=True):
                if along != name:
                    axis.label = along
                    axis.attach_scale(file[along])
        if table.missing:
            file.attrs["missing"] = list(table.missing)


def write_zarr(table: Table, path: Path) -> None:
    """Write a group even for a single array, since xarray cannot open a lone array."""
    import zarr

    layout = NetcdfLayout(table)
    missing: dict[str, Any] = {"missing": list(table.missing)} if table.missing else {}
    group = zarr.create_group(path, attributes=missing)
    for part in layout.parts.values():
        labels = (pair for along in part.dimensions for pair in layout.dimensions[along].labels.items())
        part.attributes |= {"labels": {key: _cells(cells).tolist() for key, cells in labels}, **missing}
    for name, variable in (layout.parts | layout.coordinates).items():
        stack = variable.values
        if stack.dtype.char in "gG":
            raise InputError(f"Zarr has no type for '{name}', which holds {stack.dtype}; use .npy or .h5")
        target = group.create_array(
            name,
            shape=stack.shape,
            dtype=str if stack.dtype.kind == "U" else stack.dtype,
            dimension_names=variable.dimensions,
            attributes=variable.attributes,
        )
        _fill(target, stack, target.chunks)
    # xarray asks for consolidated metadata, of which Zarr warns that it is not yet in its specification.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(path)
