"""What NumPy's functions, other than its ufuncs, do with a lazy field."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.algebra.index_types import NUMBER

_AT_EACH_SITE: dict[str, Callable[[Any], Any]] = {
    "real": lambda field: field.real,
    "imag": lambda field: field.imag,
    "angle": lambda field: np.arctan2(field.imag, field.real),
}
_OVER_ALL_SITES = ("sum", "mean", "max", "min")
_OWN_FUNCTIONS = {
    "trace": "lattice.trace(f)",
    "roll": "lattice.shift(f, mu, n)",
    "transpose": "lattice.transpose(f)",
    "det": "lattice.det(f)",
    "inv": "lattice.inverse(f)",
    "norm": "lattice.norm2(f)",
    "vdot": "lattice.inner(a, b)",
    "dot": "a @ b",
    "einsum": "it with @ and lattice.trace",
    "where": "lattice.where(mask, a, b)",
    "clip": "numpy.minimum and numpy.maximum",
    "sum": "f.sum() or f.by_time()",
    "mean": "f.mean()",
    "max": "f.max()",
    "min": "f.min()",
}


def of_lazy_field(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A lazy value, if the function means the same for the field as for its array."""
    if len(args) == 1 and not options:
        if name in _AT_EACH_SITE:
            return _AT_EACH_SITE[name](args[0])
        if name in _OVER_ALL_SITES and args[0].indices == NUMBER:
            return getattr(args[0], name)()
    advice = f"write {_OWN_FUNCTIONS[name]}, or " if name in _OWN_FUNCTIONS else ""
    raise InputError(
        f"numpy.{name} works on the axes of an array, which a lazy field does not have: "
        f"{advice}gather the field with numpy.asarray, as [t, z, y, x, ...]"
    )
