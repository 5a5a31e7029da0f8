"""The fields of lattice QCD. Their axes run t, z, y, x, and coordinates are written x, y, z, t."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.field.field import require_unmasked
from hpcflow.kernel import get_device
from hpcflow.qcd.rules import are_four_integers

Coordinates: TypeAlias = tuple[int, ...]
"""Four integers in the order x, y, z, t."""

COMPLEX = np.dtype(np.complex128)
GAUGE_CELL = (4, 3, 3)
"""Direction (x, y, z, t), row, column."""
QUARK_CELL = (4, 4, 3, 3)
"""Sink spin, source spin, sink colour, source colour."""
TIME_BOUNDARIES = {"antiperiodic": -1, "periodic": 1, "open": 0}
"""The factor on a hop across the time boundary."""


def _as_field(values: Field | ArrayLike, cell: tuple[int, ...], name: str) -> Field:
    if isinstance(values, Field) and values.cell == cell and values.dtype == COMPLEX and values.shape[4:] == cell:
        return values
    if isinstance(values, str | Path):
        raise InputError(f"a {name} is made of an array, and not of '{values}': qcd.load reads a gauge file")
    require_unmasked(values)
    array = np.array(values, COMPLEX, order="C")
    if array.shape[4:] != cell or not array.size:
        raise InputError(
            f"a {name} has the shape [t, z, y, x, {', '.join(map(str, cell))}], but this one has {list(array.shape)}"
        )
    if not np.isfinite(array).all():
        raise InputError(f"a {name} holds finite numbers, but this one has a NaN or an infinity")
    return Field.from_numpy(array, Distribution.even(array.shape[:4]))


class _Dense:
    """A field on every site, which stands for its array."""

    dtype = COMPLEX

    @property
    def _field(self) -> Field:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self._field.shape

    @property
    def dims(self) -> Coordinates:
        return self._field.distribution.shape[::-1]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self._field.__array__(dtype, copy)


@dataclass(frozen=True, eq=False, init=False)
class Gauge(_Dense):
    """SU(3) links U_mu(x), from a field or an array of shape [t, z, y, x, mu, 3, 3]."""

    links: Field

    def __init__(self, links: Field | ArrayLike) -> None:
        object.__setattr__(self, "links", field := _as_field(links, GAUGE_CELL, "gauge field"))
        if field is not links:
            from hpcflow.qcd.unitarity import distance, require_unitary

            worst = distance(get_device(), field.blocks[0])
            require_unitary(worst, "this array", "each of its 3x3 matrices must be unitary, with determinant 1")

    @property
    def _field(self) -> Field:
        return self.links


@dataclass(frozen=True, eq=False, init=False)
class Propagator(_Dense):
    """Twelve quark fields, from a field or an array of shape [t, z, y, x, 4, 4, 3, 3].

    `origin` is where the source stood. `iterations` and `residual` are the largest over the columns.
    """

    values: Field
    origin: Coordinates
    time_boundary: str
    iterations: int
    residual: float

    def __init__(
        self,
        values: Field | ArrayLike,
        origin: Sequence[int] = (0, 0, 0, 0),
        time_boundary: str = "antiperiodic",
        iterations: int = 0,
        residual: float = 0.0,
    ) -> None:
        if time_boundary not in TIME_BOUNDARIES:
            raise InputError(f"time_boundary is one of {', '.join(TIME_BOUNDARIES)}, not {time_boundary!r}")
        vars(self).update(values=_as_field(values, QUARK_CELL, "propagator"), time_boundary=time_boundary)
        vars(self).update(origin=site(origin, self.dims), iterations=int(iterations), residual=float(residual))

    @property
    def _field(self) -> Field:
        return self.values


@dataclass(frozen=True, eq=False)
class Source:
    """Twelve spin-colour sources, stored by time slice: `values[k]` is the slice `times[k]`, and the rest is zero."""

    values: Field
    times: tuple[int, ...]
    dims: Coordinates
    origin: Coordinates

    dtype = COMPLEX

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.dims[::-1], *QUARK_CELL)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        whole = np.zeros(self.shape, dtype or COMPLEX)
        whole[list(self.times)] = self.values
        return whole


def require(kind: type, **arguments: object) -> None:
    """Refuse arguments that are not of a kind of field."""
    for name, value in arguments.items():
        if not isinstance(value, kind):
            wanted = f"qcd.{kind.__name__}"
            advice = f"make one with {wanted}(array)" if hasattr(value, "shape") else "check the arguments' order"
            raise InputError(f"{name} must be a {wanted}, but its type is {type(value).__name__}: {advice}")


def site(at: Sequence[int], dims: Sequence[int]) -> Coordinates:
    """The coordinates of a site that is on the lattice."""
    if not are_four_integers(at) or any(not 0 <= k < length for k, length in zip(at, dims, strict=True)):
        raise InputError(
            f"{at!r:.60} is no site of the lattice {list(dims)}: give x, y, z and t, each from 0 to its extent less one"
        )
    return tuple(map(int, at))
