"""Checking that links are in SU(3)."""

from __future__ import annotations

import numpy as np

from hpcflow.errors import InputError
from hpcflow.kernel import Array, Buffer, Device, Thread, Value
from hpcflow.kernel.functions import sqrt
from hpcflow.qcd import su3
from hpcflow.qcd.geometry import each_site, launch_on_sites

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


def distance(device: Device, stored: Array, links: Array | None = None) -> float:
    """The largest distance from SU(3) among matrices that are stored with two or three rows.

    If `links` is given, it gets the matrices with all three rows, in double precision.
    """
    errors = device.empty(stored.shape[:-2], np.float64)
    launch_on_sites(device, complete_links, errors.size, links, errors, stored, rows=stored.shape[-2])
    return float(errors.max())


def require_unitary(worst: float, what: str, advice: str) -> None:
    if not worst <= TOLERANCE:
        found = f"is {worst:.2g} from SU(3), and {TOLERANCE:g} is allowed" if np.isfinite(worst) else "is not finite"
        raise InputError(f"a link of {what} {found}: {advice}")
