"""The links of a site's eight legs, stored as the Dslash reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, constant, select
from hpcflow.lattice.kernels import su3
from hpcflow.qcd.fermions.dslash.simd_layout import LEGS, Leg
from hpcflow.qcd.fermions.dslash.site_kernel import CacheLines, Components, Site
from hpcflow.qcd.plain_layout import link_at

SPACE, TIME = 0, 1
_LEGS_IN_SPACE, _LEGS_IN_TIME = 6, 2
GAUGE_SHADOW, TRANSFORM_SHADOW = (1, 0), (1, 1)
"""The widths below and above a block that `read_links` needs. A leg backwards takes the link of the site below."""


@dataclass(frozen=True)
class Links:
    """A storage format for links. Those in space are one field, and those in time another.

    Each link is stored times its factor from the action. With two `rows`, the third is reconstructed as a cross
    product, which has that factor twice. It is corrected by 1 / `spatial_hop` in space, and by the boundary's -1, 0 or
    1 in time. The two boundary factors are stored as one more complex component after the links in time.

    `in_temporal_gauge` says that the links in time are one, except where a hop wraps. They are read only there.
    """

    rows: int = 3
    spatial_hop: float = 1.0
    in_temporal_gauge: bool = False

    @property
    def components(self) -> tuple[int, int]:
        """How many complex numbers a site has in the field for space, and in the field for time."""
        return _LEGS_IN_SPACE * 3 * self.rows, _LEGS_IN_TIME * 3 * self.rows + (self.rows == 2)

    def next_lines(self, site: Site, fields: Sequence[Buffer]) -> list[CacheLines]:
        return [
            site.next_lines(fields[k], self.components[k])
            for k in ([SPACE] if self.in_temporal_gauge else [SPACE, TIME])
        ]

    def times(
        self, site: Site, fields: Sequence[Buffer], leg: Leg, spins: Sequence[Complex], rebuilt: dict[Leg, su3.Vector]
    ) -> list[Complex]:
        """A leg's link times the colour vectors of some spins. `rebuilt` keeps third rows for the other spins."""
        stored, first = self._find(site, fields, leg)
        rows: list[su3.Vector] = [[stored[first + 3 * a + b] for b in range(3)] for a in range(self.rows)]
        if self.rows == 2 and leg not in rebuilt:
            boundary = stored[self.components[TIME] - 1] if leg.axis == 0 else None
            factor = 1 / self.spatial_hop if boundary is None else boundary.re if leg.step > 0 else boundary.im
            rebuilt[leg] = [z * factor for z in su3.third_row(*rows)]
        rows += [rebuilt[leg]] if self.rows == 2 else []
        by_colour = [[su3.dot(row, spins[k : k + 3]) for k in range(0, len(spins), 3)] for row in rows]
        return [z for colours in zip(*by_colour, strict=True) for z in colours]

    def store(self, site: Site, fields: Sequence[Buffer], leg: Leg, matrix: su3.Matrix) -> None:
        stored, first = self._find(site, fields, leg)
        for k, z in enumerate([z for row in matrix[: self.rows] for z in row], first):
            stored[k] = z

    def _find(self, site: Site, fields: Sequence[Buffer], leg: Leg) -> tuple[Components, int]:
        """The field that has a leg's link, and the link's first component."""
        which = TIME if leg.axis == 0 else SPACE
        place = leg.number - _LEGS_IN_SPACE if which == TIME else leg.number
        return site.shared(fields[which].afresh(), self.components[which]), place * 3 * self.rows


def read_links(
    site: Site,
    out: Sequence[Buffer],
    gauge: Buffer,
    transform: Buffer | None,
    shape: Sequence[Value],
    ends: Sequence[Value],
    boundary: Value,
    twists: Sequence[Sequence[Value]] | None,
    *,
    links: Links,
) -> None:
    """Fill in a site's eight links from the padded gauge field, in temporal gauge if a padded `transform` is given.

    `ends` are the first and the last time slice of the quarks, counted from the start of the block. A hop that does not
    stay between them takes the factor `boundary`. `twists` has the cosine and the sine of a phase for each U_mu.
    """
    starts = site.time(), site.time() - 1  # Where the links forwards and backwards begin.
    in_time = [select((start >= ends[0]) & (start < ends[1]), 1.0, boundary) for start in starts]
    (here, strides), (own, steps) = (_padded(site, shape, widths) for widths in (GAUGE_SHADOW, TRANSFORM_SHADOW))
    for leg in LEGS:
        matrix = su3.load(link_at(gauge, here - (strides[leg.axis] if leg.step < 0 else 0), leg.mu))
        if twists is not None:
            matrix = [[z * Complex(*twists[leg.mu]) for z in row] for row in matrix]
        matrix = matrix if leg.step > 0 else su3.dagger(matrix)
        if transform is not None:
            near, far = (
                su3.load(transform.at(su3.ELEMENTS * index)) for index in (own, own + leg.step * steps[leg.axis])
            )
            matrix = su3.multiply(su3.multiply(near, matrix), su3.dagger(far))
        factor = links.spatial_hop if leg.axis else in_time[leg.step < 0]
        links.store(site, out, leg, [[z * factor for z in row] for row in matrix])
    if links.rows == 2:
        site.shared(out[TIME], links.components[TIME])[links.components[TIME] - 1] = Complex(*in_time)


def _padded(site: Site, shape: Sequence[Value], widths: tuple[int, int]) -> tuple[Value, dict[int, Value]]:
    """A site's index in a plain block with a shadow, and each axis's stride."""
    rest, index = site.plain_index(), constant(0, np.int64)
    strides, stride = {}, constant(1, np.int64)
    for axis in reversed(range(4)):
        rest, point = rest // shape[axis], rest % shape[axis]
        index, strides[axis], stride = (
            index + (point + widths[0]) * stride,
            stride,
            stride * (shape[axis] + sum(widths)),
        )
    return index, strides
