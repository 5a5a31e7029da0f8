"""The Wilson Dslash at one site, as a sum over the eight legs of its stencil:

    D psi(x) = sum_mu (1 - g_mu) U_mu(x) psi(x + mu) + (1 + g_mu) U_mu(x - mu)^dagger psi(x - mu)

Its adjoint swaps the two signs. Each projector has rank 2, so only two spins are moved and multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, choose, limit_registers, select, when
from hpcflow.lattice.kernels import su3
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.simd_layout import LEGS, SPINOR, Leg, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import CacheLines, Components, Site
from hpcflow.qcd.fermions.dslash.site_tables import GHOST, NEIGHBOUR
from hpcflow.qcd.gamma import GAMMA


def _partner(leg: Leg, dagger: bool, spin: int) -> tuple[int, complex]:
    """Which lower spin a leg's projector adds to an upper `spin`, and with which phase."""
    row = GAMMA[leg.mu][spin] * (leg.step if dagger else -leg.step)
    lower = int(np.flatnonzero(row)[0])
    return lower, complex(row[lower])


def project(psi: Components, leg: Leg, dagger: bool, spins: Sequence[int] = (0, 1)) -> list[Complex]:
    """Some of the upper two spins of (1 -+ gamma) psi."""
    partners = {spin: _partner(leg, dagger, spin) for spin in spins}
    return [psi[3 * s + c] + psi[3 * lower + c] * phase for s, (lower, phase) in partners.items() for c in range(3)]


def pack(site: Site, faces: Buffer, psi: Buffer, first: Value, *, leg: Leg, dagger: bool) -> None:
    """Store the spin projection of a site on the face that the neighbouring block reads along `leg`."""
    packed = site.face(faces, leg.axis, first + site.number)
    _, at_edge = _source_lane(site.layout, site.lane, Leg(leg.axis, -leg.step))
    with when(at_edge if site.layout.face_share(leg.axis) > 1 else True):
        for k, value in enumerate(project(site.spinor(psi), leg, dagger)):
            packed[k] = value


def wilson_dslash(
    site: Site, inputs: Sequence[Buffer], links: Links, dagger: bool, prefetched: Sequence[CacheLines] = ()
) -> list[Complex]:
    """The twelve components of D psi at a site.

    `inputs` has the links in space, the links in time, psi on the other parity, and the ghosts of each split axis.
    `prefetched` has cache lines that the caller is about to read, which are fetched along the way.
    """
    stored, (psi, *faces) = inputs[:2], inputs[2:]
    limit_registers(site.schedule.registers * (2 if psi.dtype == np.float64 else 1))
    ghosts = dict(zip(site.layout.split_axes, faces, strict=True))
    passes = [(0, 1)] if site.layout.interleaved else [(0,), (1,)]  # One spin at a time fits a CPU's registers.
    rebuilt: dict[Leg, su3.Vector] = {}
    total: dict[int, Complex] = {}
    wanted = [*prefetched, *links.next_lines(site, stored), *_upcoming(site, psi, ghosts)]
    turns = len(passes) * len(LEGS)

    for turn, (spins, leg) in enumerate(product(passes, LEGS)):
        # A core can wait for only a few cache misses at once, so the prefetches are spread evenly over the turns.
        for k, lines in enumerate(wanted):
            share = (turn + k) % turns
            for line in lines[share * len(lines) // turns : (share + 1) * len(lines) // turns]:
                line.prefetch(0)
        half = _neighbour(site, leg, psi, ghosts.get(leg.axis), dagger, spins)
        if links.in_temporal_gauge and leg.axis == 0:
            moved = choose(_wraps(site, leg), partial(links.times, site, stored, leg, half, {}), half.copy)
        else:
            moved = links.times(site, stored, leg, half, rebuilt)
        for colour, (n, spin) in product(range(3), enumerate(spins)):
            (lower, phase), z = _partner(leg, dagger, spin), moved[3 * n + colour]
            for k, term in ((3 * spin + colour, z), (3 * lower + colour, z * phase.conjugate())):
                total[k] = total[k] + term if k in total else term
    return [total[k] for k in range(SPINOR)]


def _upcoming(site: Site, psi: Buffer, ghosts: dict[int, Buffer]) -> Iterator[CacheLines]:
    """The cache lines of the neighbours that the next group of right-hand sides, or the next site along x, reads.

    The neighbour backwards in x is left out, because a recent site has already loaded it.
    """
    for leg in LEGS:
        if leg != Leg(3, -1):
            yield site.spinor(psi, SPINOR, _neighbour_index(site, leg)).lines(ahead=1)
        if leg.axis in ghosts:
            yield site.face(ghosts[leg.axis], leg.axis, site.row[GHOST + leg.number]).lines(ahead=1)


def _neighbour_index(site: Site, leg: Leg) -> Value:
    """The table's entry for a neighbour is twice its index, plus one if the hop wraps."""
    return site.row[NEIGHBOUR + leg.number] >> 1  # type: ignore[no-any-return]


def _wraps(site: Site, leg: Leg) -> Value:
    """Whether the hop along a leg leaves the sub-lattice, and so reads another lane or a ghost."""
    return (site.row[NEIGHBOUR + leg.number] & 1) == 1  # type: ignore[no-any-return]


def _source_lane(layout: SimdLayout, lane: Value, leg: Leg) -> tuple[Value, Value]:
    """The lane that a wrapping hop reads, and whether the hop leaves the block."""
    count, stride = layout.lane_grid[leg.axis], math.prod(layout.lane_grid[leg.axis + 1 :])
    here = lane // stride % count
    return lane + ((here + leg.step) % count - here) * stride, here == (count - 1 if leg.step > 0 else 0)


def _neighbour(
    site: Site, leg: Leg, psi: Buffer, ghosts: Buffer | None, dagger: bool, spins: Sequence[int]
) -> list[Complex]:
    """The projected spinor at the end of a leg."""
    layout, index = site.layout, _neighbour_index(site, leg)
    wraps, has_lanes = _wraps(site, leg), layout.lane_grid[leg.axis] > 1
    source, leaves = _source_lane(layout, site.lane, leg)
    # A GPU thread simply loads from the other lane. A CPU loads whole vectors, and permutes them.
    lane = select(wraps, source, site.lane) if has_lanes and layout.interleaved else site.lane
    wanted = range(3 * spins[0], 3 * spins[-1] + 3)
    permutes = has_lanes and not layout.interleaved

    def local() -> list[Complex]:
        spinor = site.spinor(psi, SPINOR, index, lane)
        return project(spinor, leg, dagger, spins)

    def moved(half: list[Complex]) -> list[Complex]:
        return [_each(lambda x: site.thread.permute(x, source), z) for z in half] if permutes else half

    def ghost() -> list[Complex]:
        assert ghosts is not None
        packed = site.face(ghosts, leg.axis, site.row[GHOST + leg.number])
        return moved([packed[k] for k in wanted])

    if ghosts is not None and not has_lanes:
        return choose(wraps, ghost, local)
    near = local()
    if ghosts is not None:
        return choose(
            wraps,
            lambda: [_each(partial(select, leaves), *pair) for pair in zip(ghost(), moved(near), strict=True)],
            lambda: near,
        )
    return choose(wraps, lambda: moved(near), lambda: near) if permutes else near


def _each(function: Callable[..., Value], *numbers: Complex) -> Complex:
    return Complex(function(*(z.re for z in numbers)), function(*(z.im for z in numbers)))
