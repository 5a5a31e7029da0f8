"""Wilson loops and the Polyakov loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.lattice import (
    Expression,
    Numbers,
    adj,
    as_expression,
    compute,
    extents,
    identity,
    iterate,
    ones,
    shift,
    stored,
    trace,
)
from hpcflow.program import Job, job
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.argument_rules import loop_sides
from hpcflow.qcd.gauge.block_lines import lines_across_blocks

_MOST_LINKS_PER_PASS = 8


@job
def wilson_loops(gauge: Gauge, r: int | Sequence[int], t: int | Sequence[int]) -> Job[NDArray[np.float64]]:
    """Re tr / 3 of the rectangles with r links in space and t in time, as [r, t].

    It is the mean over the three spatial directions and over all places: on an open field, all where the loop fits.
    """
    U = yield from accept_gauge(gauge)
    slices = U.dims[3]
    widths, heights = loop_sides("r", r, min(U.dims[:3])), loop_sides("t", t, slices - U.open_time)
    total = np.zeros((max(widths), max(heights)))
    for mu in range(3):  # One program would hold the paths of all three directions at once.
        total += yield from compute.job(_rectangles(U, mu, max(widths), max(heights)), "wilson_loops")
    share_that_fits = 1 - U.open_time * np.array(heights) / slices
    return total[np.ix_(np.subtract(widths, 1), np.subtract(heights, 1))] / (9 * share_that_fits)  # type: ignore[no-any-return]


def _rectangles(U: Gauge, mu: int, width: int, height: int) -> Numbers:
    """The mean Re tr of all loops up to this size, as [r, t]. They grow link by link, so that no shift is long."""
    # A pass adds several links to the height, which spares trips to memory but needs as many slices of ghost sites.
    passes = math.ceil(height / min(_MOST_LINKS_PER_PASS, max(1, min(U.links.distribution.chunks[0]) // 4)))
    links = math.ceil(height / passes)

    def widen(state: Sequence[Any]) -> tuple[Expression, Any]:
        # The staple leads from x + t to x, by way of r hops along mu. Each link of height puts it below the loop.
        staple = stored(shift(U[mu], 3) @ shift(state[0], mu) @ adj(U[mu]))

        def heighten(state: Sequence[Any]) -> tuple[Expression, Any]:
            loop, traces = shift(state[0], 3, links), []
            for time in reversed(range(links)):
                loop = shift(U[3], 3, time) @ loop @ shift(staple, 3, time)
                traces.append(trace(loop).real.mean())
            return loop, np.concatenate([state[1][links:], np.stack(traces)])

        return staple, iterate(heighten, (ones(U) * identity, none), passes)[1]

    none = np.zeros(passes * links)
    return iterate(widen, (adj(U[3]), none), width, record=lambda state: state[1])[1][1:, :height]  # type: ignore[no-any-return]


@job
def polyakov_loop(gauge: Gauge, direction: int | str = "t") -> Job[complex]:
    """The mean of tr / 3 of the straight line that winds once around the lattice."""
    U, mu = (yield from accept_gauge(gauge)), extents.direction(direction)
    if U.open_time and mu == 3:
        raise InputError("this field is open in time, so no line winds around it: take the direction x, y or z")
    pieces = as_expression((yield from lines_across_blocks(U, mu)))
    line = iterate(lambda rest: pieces @ shift(rest, mu), pieces, pieces.lattice[mu] - 1)
    return complex((yield from compute.job(trace(line).mean() / 3, "polyakov_loop")))
