"""Meson and nucleon two-point functions.

A kernel contracts spin and colour at each site of a time slice, and a matrix product projects to the momenta.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution
from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, loop, select
from hpcflow.kernel.language.tracer import Kernel
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Job, Program, Run, job, read, redistribute
from hpcflow.qcd.argument_rules import check_same_lattice, meson_channels, momenta
from hpcflow.qcd.field_arguments import accept_propagator
from hpcflow.qcd.fields import COMPLEX, QUARK_CELL, Coordinates, Propagator
from hpcflow.qcd.gamma import GAMMA, GAMMA5, product
from hpcflow.qcd.plain_layout import each_site, launch_on_sites
from hpcflow.qcd.quark_compatibility import check_basis, check_momentum, check_nucleon, check_pair

_SITES_AT_ONCE = 2**18
"""The density is held for about this many sites at a time, to bound its memory."""
_SITE_ELEMENTS = math.prod(QUARK_CELL)


def meson_density(
    thread: Thread,
    count: Value,
    density: Buffer,
    quarks: tuple[Buffer, Buffer],
    terms: tuple[Buffer, Buffer],
    rows: Value,
) -> None:
    """For each channel, sum weight times tr(antiquark[spins]^dagger quark[partner]) over the 16 pairs of spins.

    `terms` has the partner and the weight of each pair, for each of the `rows` channels.
    """
    partners, weights = terms
    for index, _ in each_site(thread, count):
        quark, antiquark = (field.at(index * _SITE_ELEMENTS) for field in quarks)
        for row in loop(rows):
            total = su3.ComplexVar()
            for spins in loop(16):
                term = row * 16 + spins
                colour = su3.inner(
                    su3.load(antiquark.at(spins * su3.ELEMENTS)), su3.load(quark.at(partners[term] * su3.ELEMENTS))
                )
                total.set(total.get().plus(weights[term], colour))
            density[row * count + index] = total.get()


def nucleon_density(
    thread: Thread, count: Value, density: Buffer, quarks: tuple[Buffer], terms: tuple[Buffer, Buffer], rows: Value
) -> None:
    """The sum over spins i, j of diquark[i, j] . ((T S)[i, j] + delta_ij tr(T S)), with T = (1 + g_t)/2.

    `terms` has the column and the value of the one entry in each row of C g5. Row i of g_t has a 1 in column i ^ 2.
    """
    partners, signs = terms
    for index, _ in each_site(thread, count):

        def quark(sink: Value, source: Value, start: Value = index * _SITE_ELEMENTS) -> su3.Matrix:
            return su3.load(quarks[0].at(start + (sink * 4 + source) * su3.ELEMENTS))

        def twice_projected(i: Value, j: Value) -> su3.Matrix:
            return su3.each(Complex.__add__, quark(i, j), quark(i ^ 2, j))

        traced, total = su3.MatrixVar(), su3.ComplexVar()
        for i in loop(4):
            traced.set(su3.each(Complex.__add__, traced.get(), twice_projected(i, i)))
        for spins in loop(16):
            i, j, diquark = spins >> 2, spins & 3, su3.MatrixVar()
            for k in loop(4):
                a, b = quark(k, i), su3.each(lambda z, sign=signs[k]: z * sign, quark(partners[k], partners[j]))
                diquark.set(_add_diquark(diquark.get(), a, b))
            diagonal = select(i == j, 1.0, 0.0)
            third = su3.each(lambda z, t, d=diagonal: z.plus(d, t), twice_projected(i, j), traced.get())
            total.set(total.get().plus(signs[j] / 2, su3.inner(su3.each(Complex.conj, diquark.get()), third)))
        density[index] = total.get()


def _add_diquark(start: su3.Matrix, a: su3.Matrix, b: su3.Matrix) -> su3.Matrix:
    """start[c][f] + epsilon_abc epsilon_def a[a][d] b[b][e]."""

    def entry(c: int, f: int) -> Complex:
        (i, j), (k, m) = ((c + 1) % 3, (c + 2) % 3), ((f + 1) % 3, (f + 2) % 3)
        return su3.dot([a[i][k], a[j][m], -a[i][m], -a[j][k]], [b[j][m], b[i][k], b[j][k], b[i][m]], start[c][f])

    return [[entry(c, f) for f in range(3)] for c in range(3)]


def _entries(matrices: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The column and the value of the one nonzero entry in each row of some matrices."""
    return abs(matrices).argmax(axis=-1), matrices.sum(axis=-1)


@dataclass(frozen=True)
class _Contraction:
    kernel: Kernel
    terms: tuple[NDArray[Any], NDArray[Any]]
    rows: int
    momenta: NDArray[Any]
    distribution: Distribution
    origin: Coordinates

    def contract(self, block: Block, quarks: tuple[Array, ...]) -> Array:
        """A phase that gives a block's share of the correlators, as [row, momentum, its own times]."""
        device, (times, *space) = block.device, self.distribution.block_shape(block.index)
        volume, terms = int(np.prod(space)), tuple(map(device.asarray, self.terms))
        sums = device.zeros((self.rows, len(self.momenta), times), COMPLEX)
        waves = [device.asarray(wave) for wave in self._waves(block.index)]
        for t in range(0, times if volume else 0, step := max(1, _SITES_AT_ONCE // max(volume, 1))):
            slices = tuple(quark[t : t + step] for quark in quarks)
            density = device.empty((self.rows, len(slices[0]), *space), COMPLEX)
            launch_on_sites(device, self.kernel, len(slices[0]) * volume, density, slices, terms, self.rows)
            for k, (z, y, x) in enumerate(zip(*waves, strict=True)):
                sums[:, k, t : t + step] = (density.reshape(-1, len(x)) @ x).reshape(density.shape[:-1]) @ y @ z
        return sums

    def _waves(self, block: int) -> list[NDArray[Any]]:
        """exp(-2 pi i n (x - x_source)/L) along z, y and x, with a row for each momentum."""
        waves = []
        for axis, span in list(enumerate(self.distribution.region(block)))[1:]:
            length, distances = self.distribution.shape[axis], np.arange(span.start, span.stop) - self.origin[3 - axis]
            waves.append(
                np.exp(-2j * np.pi * (np.outer(self.momenta[:, 3 - axis] % length, distances) % length) / length)
            )
        return waves


def _origin_and_sign(quarks: Sequence[Propagator]) -> tuple[Coordinates, int]:
    """Where the source stood, and the sign that the correlator takes across the time boundary."""
    if (origin := quarks[0].origin) is None or quarks[-1].origin is None:
        raise InputError(
            "a correlator counts time and phases from the source, but this propagator comes from a bare array, and "
            "does not know where that stood: make it with qcd.Propagator(array, origin, time_boundary), "
            "or give qcd.Propagator the dataset of an .h5 output itself, and not its numbers"
        )
    boundaries = [quark.time_boundary for quark in quarks]
    if None in boundaries and origin[3] and not (len(quarks) == 2 and quarks[0] is quarks[1]):
        raise InputError(
            "the correlator's sign before the source depends on the time boundary, which this propagator does not "
            "know: make it with qcd.Propagator(array, origin, time_boundary)"
        )
    return origin, (-1) ** boundaries.count("antiperiodic")


def _correlate(
    kernel: Kernel,
    terms: tuple[NDArray[Any], NDArray[Any]],
    rows: int,
    momentum: ArrayLike,
    quarks: Sequence[Propagator],
) -> Job[NDArray[Any]]:
    """The correlators as [row, momentum, time from the source]. A single momentum has no axis."""
    wanted, first = momenta(momentum), quarks[0]
    check_momentum(wanted, *(quark.for_contraction for quark in quarks))
    origin, sign = _origin_and_sign(quarks)
    distribution, names, inputs = first.values.distribution, [], {}
    for quark in quarks:
        names.append(name := "quark" if quark is first else "antiquark")
        inputs[name] = (yield from redistribute.job(quark.values, distribution)).blocks
    contraction = _Contraction(kernel, terms, rows, wanted.reshape(-1, 3), distribution, origin)
    phases = [Run(contraction.contract, tuple(map(read, names)), makes="sums")]
    outcome = yield Program("contract", len(distribution), phases, inputs, scalars=["sums"])
    times, t0 = first.dims[3], origin[3]
    total = np.zeros((rows, wanted.size // 3, times), COMPLEX)
    for block, sums in enumerate(outcome.scalars["sums"]):
        total[..., distribution.region(block)[0]] += sums
    total[..., :t0] *= sign
    return np.roll(total, -t0, axis=-1).reshape(rows, *wanted.shape[:-1], times)


@job
def meson(
    quark: Propagator,
    antiquark: Propagator | None = None,
    gamma: str | Sequence[str] = "g5",
    momentum: ArrayLike = (0, 0, 0),
) -> Job[NDArray[Any]]:
    """C(t) = sum_x exp(-i p.(x - x_source)) tr[g5 antiquark^dagger g5 Gamma quark Gamma], with t from the source.

    A list of gammas and a list of momenta each add a leading axis, in that order.
    """
    quark = yield from accept_propagator(quark)
    antiquark = quark if antiquark is None else (yield from accept_propagator(antiquark, "antiquark"))
    check_same_lattice(quark=quark.dims, antiquark=antiquark.dims)
    pair = quark.for_contraction, antiquark.for_contraction
    check_pair(*pair)
    check_basis(gamma, *pair)
    channels = meson_channels(gamma)
    rows = sorted({n for _, members in channels for n in members})
    terms = _entries(np.array([np.kron(GAMMA5 @ product(n), (product(n) @ GAMMA5).T) for n in rows]))
    each = yield from _correlate(meson_density, terms, len(rows), momentum, [quark, antiquark])
    means = np.array([each[[rows.index(n) for n in members]].mean(axis=0) for _, members in channels])
    return means[0] if isinstance(gamma, str) and len(channels) == 1 else means


@job
def nucleon(quark: Propagator, momentum: ArrayLike = (0, 0, 0)) -> Job[NDArray[Any]]:
    """The correlator of epsilon_abc u_a (u_b^T C g5 d_c), projected by (1 + g_t)/2, with t from the source.

    Times that lie across an antiperiodic boundary get its sign back, so that the source's time does not matter.
    """
    quark = yield from accept_propagator(quark)
    check_nucleon(quark.for_contraction)
    terms = _entries((GAMMA[0] @ GAMMA[2]).real)
    return (yield from _correlate(nucleon_density, terms, 1, momentum, [quark]))[0]  # type: ignore[no-any-return]
