"""Checking that links are in SU(3), or else zero all across an open time boundary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.kernel import Array, Buffer, Device, Thread, Value
from hpcflow.kernel.functions import sqrt
from hpcflow.lattice import as_expression, compute, coordinate, norm2, reunitarise, where
from hpcflow.lattice.algebra.expression import FieldLike
from hpcflow.lattice.algebra.index_types import COLOUR_MATRIX
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.algebra.sites import dims_of
from hpcflow.lattice.kernels import su3
from hpcflow.qcd.plain_layout import each_site, launch_on_sites

TOLERANCE = 1e-4
"""Links that went through single precision are within about 1e-6."""
ARRAY_ADVICE = "each of its 3x3 matrices must be unitary, with determinant 1"


def complete_links(
    thread: Thread, count: Value, links: Buffer | None, errors: Buffer, stored: Buffer, rows: int
) -> None:
    """Store each matrix's distance from SU(3) in `errors`, and the matrix with all three rows in `links`."""
    for index, _ in each_site(thread, count):
        given = stored.at(index * (3 * rows))
        u = [[given[3 * a + b].astype(np.float64) for b in range(3)] for a in range(rows)]
        third = su3.third_row(u[0], u[1])
        overlap = su3.dot([z.conj() for z in u[0]], u[1])
        error = (su3.norm2(u[0]) - 1) ** 2 + (su3.norm2(u[1]) - 1) ** 2 + overlap.norm2()
        if rows == 3:
            error += su3.norm2([a - b for a, b in zip(u[2], third, strict=True)])
        errors[index] = sqrt(error)
        if links is not None:
            su3.store(links.at(index * su3.ELEMENTS), [*u, third][:3])


def distances(device: Device, stored: Array, links: Array | None = None) -> Array:
    """The distance from SU(3) of each of some matrices, which are stored with two or three rows.

    If `links` is given, it gets the matrices with all three rows, in double precision.
    """
    errors = device.empty(stored.shape[:-2], np.float64)
    launch_on_sites(device, complete_links, errors.size, links, errors, stored, rows=stored.shape[-2])
    return errors


class LinkCheck(NamedTuple):
    """A block's worst distances from SU(3): of the links across the time boundary, and of all the others."""

    boundary: float
    others: float
    boundary_is_zero: bool


def check_links(device: Device, links: Array, ends_time: bool, errors: Array | None = None) -> LinkCheck:
    """Measure a block, which `ends_time` if it has the last time slice. `errors` are its `distances`, if known."""
    errors = distances(device, links) if errors is None else errors
    if not ends_time:
        return LinkCheck(0.0, float(errors.max()), True)
    boundary = float(errors[-1, ..., 3].max())
    errors[-1, ..., 3] = 0
    return LinkCheck(boundary, float(errors.max()), not links[-1, ..., 3, :, :].any())


def require_unitary(checks: Sequence[Sequence[float]], what: str, advice: str) -> bool:
    """Refuse a field by its blocks' `LinkCheck`s, or return whether it is open in time."""
    boundary, others, are_zero = np.array(checks, float).T
    if not (worst := others.max()) <= TOLERANCE:
        raise InputError(f"a link of {what} {_how_far(worst)}: {advice}")
    if not are_zero.all() and not (worst := boundary.max()) <= TOLERANCE:
        raise InputError(
            f"a link of {what} across the time boundary {_how_far(worst)}: {advice}. "
            "At an open boundary, all the links U_t on the last time slice are exactly zero"
        )
    return bool(are_zero.all())


def _how_far(worst: float) -> str:
    return f"is {worst:.2g} from SU(3), and {TOLERANCE:g} is allowed" if np.isfinite(worst) else "is not finite"


def checked_links(links: Sequence[FieldLike]) -> tuple[Field, bool]:
    """Compute a gauge field's links from their formulas. Refuse them, or say whether they are open in time."""
    U = list(map(as_expression, links))
    if len(U) != 4 or any(link.indices != COLOUR_MATRIX for link in U):
        raise InputError(f"a gauge field is a list of four colour matrices, but got {', '.join(map(repr, U)):.200}")
    array = plain_array(U)
    crosses = coordinate(array.dims, 3) == dims_of(array.dims)[3] - 1
    squares = [norm2(link - reunitarise(link)) for link in U]
    worst = where(crosses, squares[3]).max(), sum(squares[:3], where(crosses, 0, squares[3])).max()
    field, check = compute([array, [*map(np.sqrt, worst), where(crosses, norm2(U[3])).max() == 0]])
    return field, require_unitary([check], "this formula", "project it with lattice.project_su3")
