"""A propagator's origin, action and so on as the attributes that a file stores with it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.qcd.action import Action

FACTS = (
    "origin",
    "time_boundary",
    "source",
    "source_smearing",
    "configuration",
    "solved_on",
    "smeared",
    "boundary_twist",
)
"""What a `Propagator` knows of where it comes from, besides its action."""
_TEXTS = ("time_boundary", "source", "source_smearing", "action.time_boundary")


def facts_in(array: Any) -> dict[str, Any]:
    """Keywords of `Propagator`, from an array of h5py, Zarr or xarray. Any other array has none.

    They are its attributes or, at one point of a sweep, xarray's coordinates such as `quark.origin`.
    """
    stated = dict(getattr(array, "attrs", {}))
    for name, coordinate in getattr(array, "coords", {}).items():
        if name.startswith(prefix := f"{array.name}.") and not coordinate.ndim:
            stated[name.removeprefix(prefix)] = coordinate
    return facts_from(stated)


def attributes_of(quark: Any) -> dict[str, Any]:
    """What a `Propagator` knows, under the names that an output gives it."""
    stated = {part.name: getattr(quark, part.name) for part in fields(quark) if part.name not in ("values", "action")}
    if quark.action:
        stated |= {f"action.{part.name}": getattr(quark.action, part.name) for part in fields(quark.action)}
    return {name: np.asarray(value).tolist() for name, value in stated.items() if value is not None}


def facts_from(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords of `Propagator`, from attributes."""
    names = *FACTS, "iterations", "residual"
    action = {
        part.name: value for part in fields(Action) if (value := _read(stated, f"action.{part.name}")) is not None
    }
    return {name: _read(stated, name) for name in names} | {"action": Action(**action) if action else None}


def _read(stated: Mapping[str, Any], name: str) -> Any:
    """One attribute's value, or None. An output over a sweep holds JSON where the points differ in type."""
    value = np.asarray(stated.get(name)).tolist()
    if not isinstance(value, str) or (name in _TEXTS and value != "null"):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise InputError(
            f"the array's attribute {name} is {value!r:.40}, which is no propagator's: pass numpy.asarray of it, "
            "with its origin and time_boundary"
        ) from None
