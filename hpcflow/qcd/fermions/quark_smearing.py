"""Gaussian smearing of quark fields.

It mixes neither time slices nor spins. So all its steps run on a few spins of one slice, which stay in the cache.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcflow.field import Distribution
from hpcflow.kernel import Array, Buffer, Complex, Device, Thread, Value, con, loop, par
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Job, Program, Run, Survey, job, read, redistribute
from hpcflow.qcd.argument_rules import check_same_lattice, check_smearing
from hpcflow.qcd.field_arguments import accept_gauge, accept_propagator
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.plain_layout import Lattice, PlainSite, link


class _Matrices:
    """A colour matrix for each site and lane, stored with the lanes innermost."""

    def __init__(self, thread: Thread, reals: Buffer) -> None:
        self._reals, self._lane, self._lanes = reals, thread.innermost.rank, thread.innermost.size

    def _at(self, site: Value) -> Buffer:
        return self._reals.at(site * (2 * su3.ELEMENTS * self._lanes) + self._lane)

    def __getitem__(self, site: Value) -> su3.Matrix:
        here, n = self._at(site), self._lanes
        return [[Complex(here[k * n], here[(k + 1) * n]) for k in range(row, row + 6, 2)] for row in (0, 6, 12)]

    def __setitem__(self, site: Value, m: su3.Matrix) -> None:
        here = self._at(site)
        for k, part in enumerate(part for row in m for z in row for part in (z.re, z.im)):
            here[k * self._lanes] = part


def laplace_step(
    thread: Thread, count: Value, new: Buffer, old: Buffer, links: Buffer, sites: Buffer, weight: Value
) -> None:
    """new = (1 + weight L) old."""
    before, after = _Matrices(thread, old), _Matrices(thread, new)
    for index in thread.tiles(count):
        site, around = PlainSite(sites, index), su3.MatrixVar(su3.each(lambda z: z * (1 / weight - 6), before[index]))
        for mu in loop(3):
            ahead, behind = index + site.up(mu), index + site.down(mu)
            around.add_product(link(links, index, mu), before[ahead])
            around.add_product(su3.dagger(link(links, behind, mu)), before[behind])
        after[index] = su3.each(lambda z: z * weight, around.get())


def move_matrices(
    thread: Thread, count: Value, plain: Buffer, work: Buffer, cell: Value, first: Value, back: bool
) -> None:
    """Copy one matrix a lane from the plain layout into `work`, or `back`. Of a site's `cell`, start at `first`."""
    matrices = _Matrices(thread, work)
    for index in thread.tiles(count):
        place = plain.at((index * cell + first + thread.innermost.rank) * su3.ELEMENTS)
        if back:
            su3.store(place, matrices[index])
        else:
            matrices[index] = su3.load(place)


def smear_slices(device: Device, values: Array, links: Array, width: float, steps: int) -> Array:
    """(1 + width^2/(4 steps) L)^steps on whole time slices, [t, z, y, x, ..., 3, 3], given their links."""
    sites = Lattice(Distribution.even((1, *values.shape[1:4]))).sites(Block(0, device))
    count, smeared = len(sites), device.empty(values.shape, values.dtype)
    cell = values[0].size // (su3.ELEMENTS * count)
    lanes = min(cell, device.lanes(np.float64))
    spec = par(0, par(1 if device.kind == "cpu" else 128 // lanes, con(lanes)))
    old, new = (device.empty(count * 2 * su3.ELEMENTS * lanes, np.float64) for _ in range(2))
    for t in range(len(values)):
        for first in range(0, cell, lanes):
            device.launch(move_matrices, spec, count, values[t], old, cell, first, back=False)
            for _ in range(steps):
                device.launch(laplace_step, spec, count, new, old, links[t], sites, width**2 / (4 * steps))
                old, new = new, old
            device.launch(move_matrices, spec, count, smeared[t], old, cell, first, back=True)
    return smeared


def _smear(block: Block, values: Array, links: Array, width: float, steps: int) -> Array:
    return smear_slices(block.device, values, links, width, steps)


@job
def smear(gauge: Gauge, quark: Propagator, width: float, steps: int | None = None) -> Job[Propagator]:
    """Apply (1 + width^2/(4 steps) L)^steps at the sink, where L is the covariant Laplacian in space."""
    gauge, quark = (yield from accept_gauge(gauge)), (yield from accept_propagator(quark))
    check_smearing(width, steps)
    check_same_lattice(gauge=gauge.dims, quark=quark.dims)
    if not width:
        return quark
    slabs = quark.values.distribution
    if len(slabs) > slabs.grid[0] or not min(slabs.chunks[0]):
        slabs = Distribution.even(
            slabs.shape, [min(max(len(slabs), (yield Survey()).workers), slabs.shape[0]), 1, 1, 1]
        )
    values, links = (
        (yield from redistribute.job(quark.values, slabs)),
        (yield from redistribute.job(gauge.links, slabs)),
    )
    phases = [Run(_smear, read("quark"), read("links"), float(width), steps, makes="smeared")]
    outcome = yield Program("smear", len(slabs), phases, {"quark": values.blocks, "links": links.blocks}, ["smeared"])
    return replace(quark, values=replace(values, blocks=outcome.outputs["smeared"]))
