"""Tuning the Dslash kernel's schedule, by timing it once for each machine and shape of block."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from hpcflow.field import Distribution
from hpcflow.kernel import tune
from hpcflow.program import Block
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.schur import eliminate_odd
from hpcflow.qcd.fermions.dslash.simd_layout import HALF_SPINOR, ODD, SPINOR, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import launch_site_kernel
from hpcflow.qcd.fermions.dslash.site_tables import KernelSchedule, SiteTables, site_tables_of

_SPINOR_BYTES = SPINOR * np.dtype(np.complex64).itemsize
_IN_CACHE = 4 * 2**20
"""A single-precision field with fewer bytes than this stays in the cache, so its schedule is not worth tuning."""


def candidates(kind: str, layout: SimdLayout, shape: tuple[int, ...]) -> list[KernelSchedule]:
    """The schedules to try, with the likeliest first."""
    small = math.prod(shape) // 2 * layout.rhs_count * _SPINOR_BYTES < _IN_CACHE * (8 if kind == "gpu" else 1)
    if kind == "gpu":
        orders = [((0, 4, 4, 0), (1, 2, 2, 4)), ((0, 3, 6, 0), (1, 3, 2, 2)), ()]
        shapes = [(2, 128, 128), (2, 128, 168), (4, 64, 144)]
        found = [
            KernelSchedule(tiles, n, threads // layout.lanes, registers)
            for tiles in orders
            for n, threads, registers in shapes
        ]
        return found[: 1 if small else None]
    if small:
        return [KernelSchedule()]
    orders = [((0, 6, 0, 0),), (), ((0, 3, 0, 0),), ((0, 6, 8, 0),)]
    return [KernelSchedule(tiles, prefetch=True, stream=True) for tiles in orders]


@lru_cache(4)
def tuned_sites(
    block: Block, distribution: Distribution, layout: SimdLayout, links: Links, quarks: str, shared: str
) -> SiteTables:
    """A phase that makes a block's site tables, in the order that is fastest here.

    `quarks` and `shared` are the precisions of the quark fields and of the links. The tables are cached, because all
    the solves of an ensemble use the same ones.
    """
    device, shape = block.device, distribution.block_shape(block.index)
    ordered = lru_cache(lambda tiles: site_tables_of(device, distribution, block.index, layout, KernelSchedule(tiles)))

    def sites_for(schedule: KernelSchedule) -> SiteTables:
        return replace(ordered(schedule.tiles), schedule=schedule)

    @lru_cache
    def scratch(count: int, faces: tuple[int, ...]) -> tuple[object, ...]:
        ghosts = [layout.spinor_shape(2 * faces[axis], HALF_SPINOR) for axis in layout.split_axes]
        out, *spinors = (device.zeros(each, quarks) for each in (*[layout.spinor_shape(count)] * 2, *ghosts))
        return out, *(device.zeros((count, layout.reals(n)), shared) for n in links.components), *spinors

    def trial(schedule: KernelSchedule) -> None:
        sites = sites_for(schedule)
        out, *inputs = scratch(max(sites.counts), sites.face_sites)
        launch_site_kernel(
            block,
            sites,
            tuple(inputs),
            out,
            np.float32(1),
            None,
            at_site=eliminate_odd,
            parity=ODD,
            links=links,
            dagger=False,
        )

    best = tune(device, ("hop", shape, layout, links, quarks), candidates(device.kind, layout, shape), trial)
    return sites_for(best)
