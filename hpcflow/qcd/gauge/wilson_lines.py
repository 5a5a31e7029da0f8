"""Wilson loops and the Polyakov loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.lattice import Expression, Numbers, adj, compute, extents, identity, iterate, ones, shift, stored, trace
from hpcflow.program import Job, job
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.argument_rules import loop_sides


@job
def wilson_loops(gauge: Gauge, r: int | Sequence[int], t: int | Sequence[int]) -> Job[NDArray[np.float64]]:
    """Re tr / 3 of the rectangles with r links in space and t in time, as [r, t].

    It is the mean over the three spatial directions and over all places: on an open field, all where the loop fits.
    """
    U = yield from accept_gauge(gauge)
    slices = U.dims[3]
    widths, heights = loop_sides("r", r, min(U.dims[:3])), loop_sides("t", t, slices - U.open_time)
    total = np.zeros((max(widths) + 1, max(heights) + 1))
    for mu in range(3):  # One program would hold the paths of all three directions at once.
        total += yield from compute.job(_rectangles(U, mu, max(widths), max(heights)), "wilson_loops")
    share_that_fits = 1 - U.open_time * np.array(heights) / slices
    return total[np.ix_(widths, heights)] / (9 * share_that_fits)  # type: ignore[no-any-return]


def _rectangles(U: Gauge, mu: int, width: int, height: int) -> Numbers:
    """The mean Re tr of all loops up to this size, as [r, t]. They grow link by link, so that no shift is long."""

    def widen(state: Sequence[Any]) -> tuple[Expression, Numbers]:
        # The staple leads from x + t to x, by way of r hops along mu. A pass puts it below each loop.
        staple = stored(shift(U[mu], 3) @ shift(state[0], mu) @ adj(U[mu]))
        _, traces = iterate(
            lambda loop: U[3] @ shift(loop, 3) @ staple,
            ones(U) * identity,
            height,
            record=lambda loop: trace(loop).real.mean(),
        )
        return staple, traces

    return iterate(widen, (adj(U[3]), np.zeros(height + 1)), width, record=lambda state: state[1])[1]  # type: ignore[no-any-return]


@job
def polyakov_loop(gauge: Gauge, direction: int | str = "t") -> Job[complex]:
    """The mean of tr / 3 of the straight line that winds once around the lattice."""
    U, mu = (yield from accept_gauge(gauge)), extents.direction(direction)
    if U.open_time and mu == 3:
        raise InputError("this field is open in time, so no line winds around it: take the direction x, y or z")
    length, blocks = U.dims[mu], U.links.distribution.chunks[3 - mu]
    # Across blocks the line grows by short pieces, since a long shift needs as many ghost sites.
    piece = length if len(blocks) == 1 else max(1, min(blocks) // 4)
    pieces, first = divmod(length - 1, piece)
    line = _line(U[mu], mu, first + 1)
    if pieces:
        head = stored(_line(U[mu], mu, piece))
        line = iterate(lambda rest: head @ shift(rest, mu, piece), line, pieces)
    return complex((yield from compute.job(trace(line).mean() / 3, "polyakov_loop")))


def _line(link: Expression, mu: int, length: int) -> Expression:
    """The product of so many links in a row, by doubling."""
    if length == 1:
        return link
    if length % 2:
        return link @ shift(_line(link, mu, length - 1), mu)
    half = link if length == 2 else stored(_line(link, mu, length // 2))
    return half @ shift(half, mu, length // 2)
