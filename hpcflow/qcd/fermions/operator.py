"""The Dirac operator on a distributed lattice, as the phases of a program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hpcflow.field import Distribution
from hpcflow.lattice.extents import check_even
from hpcflow.lattice.geometry import distribute
from hpcflow.program import Create, Phase, Resources, Run, create, read
from hpcflow.program.spreading import HaloWork
from hpcflow.qcd.action import Action
from hpcflow.qcd.fermions.dslash.halo import Halo
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, HALF, SINGLE, SPINOR, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, SiteFunction, launch_site_kernel
from hpcflow.qcd.fermions.dslash.site_tables import count_sites
from hpcflow.qcd.fermions.dslash.tuning import tuned_sites

_SMALLEST_BLOCK = 8**4 * 6
"""With fewer sites times right-hand sides than this, a block's halo costs more than another worker saves."""
_SMALLEST_IN_HALF = 2**18
"""From this many sites times right-hand sides on, a block no longer fits in the cache. Its links count as six more."""


def decompose(dims: Sequence[int], blocks: Sequence[int] | None, resources: Resources, rhs_count: int) -> Distribution:
    """The blocks that were asked for, as counts along x, y, z and t, or as many as are worth having."""
    check_even(dims, "the Dirac operator")
    if blocks is not None:
        return distribute(dims, blocks, 1)
    return dirac_work(dims, rhs_count, resources.device).distribution(resources)


def dirac_work(dims: Sequence[int], rhs_count: int, device: str) -> HaloWork:
    """A solver's hops on both parities: 1,320 flop a site at 38 GFlop/s, with half spinors in single precision."""
    sites = int(np.prod(dims))
    most = sites * rhs_count // (_SMALLEST_BLOCK * (64 if device == "gpu" else 1))
    memory, cut = sites * (3000 + 1000 * rhs_count), partial(distribute, dims, None)
    return HaloWork(cut, most, memory, rhs_count * 1320 / 38e9, rhs_count * 48, exchanges=2, reductions=2)


def sloppy_precision(distribution: Distribution, rhs_count: int, resources: Resources) -> str:
    """How a Krylov method stores its vectors.

    16 bits pay once the fields no longer fit in the cache, on CPUs whose vector loads can convert them.
    """
    large = np.prod(distribution.block_shape(0)) * (rhs_count + 6) >= _SMALLEST_IN_HALF
    return HALF if large and resources.device == "cpu" and resources.vector_bytes >= 32 else SINGLE


@dataclass(frozen=True)
class DiracOperator:
    """An action on a cut lattice. Its methods give the buffers and the phases from which solvers are built.

    `sloppy` is the precision in which a Krylov method stores its vectors, and `overlap` is the order of the halo
    exchange and the kernels within a Dslash.
    """

    distribution: Distribution
    layout: SimdLayout
    action: Action
    sloppy: str = SINGLE
    overlap: str = "fused"

    @classmethod
    def for_planning(cls, dims: Sequence[int], action: Action, rhs_count: int) -> DiracOperator:
        """The operator on one block of a typical CPU, by which a plan estimates memory before there is a cluster."""
        distribution, resources = Distribution.even(dims[::-1]), Resources(1, "cpu", 1, 0, vector_bytes=32)
        return cls(distribution, SimdLayout.choose(distribution, rhs_count, resources), action)

    def shared_precision(self, precision: str) -> str:
        """How links and clover terms are stored. Where many right-hand sides share them, 16 bits would save little."""
        return SINGLE if precision == HALF and self.layout.rhs_count > 2 else precision

    def links(self, precision: str) -> Links:
        """The format of the links. Reconstructing the third row pays where few right-hand sides share each link.

        Double precision stores all three rows and keeps the original gauge, so that the true residual is that of the
        field as it was given. Nor has openQCD's boundary a temporal gauge, since it cuts hops inside a block. With the
        phase of a boundary twist, a link is not in SU(3), and its third row does not follow from the others.
        """
        rebuilds = self.shared_precision(precision) == SINGLE and (
            self.layout.rhs_count <= 2 or self.layout.interleaved
        )
        in_temporal_gauge = (
            precision != DOUBLE and not self.layout.interleaved and self.action.time_boundary != "openqcd"
        )
        return Links(
            2 if rebuilds and not self.action.boundary_twist else 3, self.action.spatial_hop, in_temporal_gauge
        )

    def transform(self, parity: int) -> object:
        """The temporal gauge transform as an argument of a phase, or None if the Krylov method uses none."""
        return read(f"transform {parity}") if self.links(self.sloppy).in_temporal_gauge else None

    def find_sites(self) -> Phase:
        """The phase that makes the value "sites": each block's tuned site tables."""
        stored = self.links(self.sloppy), self.sloppy, self.shared_precision(self.sloppy)
        return Run(tuned_sites, self.distribution, self.layout, *stored, makes="sites", label="prepare")

    def halo(self, precision: str) -> Halo:
        return Halo(self.distribution, self.layout, precision)

    def spinor(self, name: str, precision: str, parity: int) -> Create:
        """The buffer for a quark field on one parity."""
        return self.per_site(name, self.layout.rhs_count * self.layout.reals(SPINOR), precision, parity)

    def shared_field(self, name: str, components: int, precision: str, parity: int) -> Create:
        """The buffer for a field that all right-hand sides share, with this many complex components."""
        return self.per_site(name, self.layout.reals(components), precision, parity)

    def per_site(self, name: str, reals: int, precision: str, parity: int) -> Create:
        return create(name, partial(_rows, self.distribution, self.layout, parity, reals), precision)

    def link_fields(self, precision: str, parity: int) -> tuple[Create, ...]:
        pairs = zip(link_names(precision, parity), self.links(precision).components, strict=True)
        return tuple(self.shared_field(name, count, self.shared_precision(precision), parity) for name, count in pairs)

    def diagonal(self, precision: str, parity: int) -> object:
        """A, as an argument of a phase."""
        return (
            read(f"diagonal {parity} {precision}") if self.action.has_site_matrices else self._number(precision, 1, 1)
        )

    def half_inverse(self, precision: str) -> object:
        """A^-1 / 2 on the odd sites, as an argument of a phase."""
        return read(f"half inverse {precision}") if self.action.has_site_matrices else self._number(precision, 0.5, -1)

    def dslash(
        self,
        at_site: SiteFunction,
        parity: int,
        psi: str,
        precision: str,
        *args: Any,
        dagger: bool = False,
        **more: Any,
    ) -> list[Phase]:
        """The phases of one Dslash: exchange the halo of `psi`, and run `at_site(site, inputs, *args)` on one parity.

        `psi` names a field on the other parity. `inputs` are the links, `psi` and its ghosts, as `wilson_dslash` takes
        them.
        """
        halo = self.halo(precision)
        inputs = tuple(map(read, (*link_names(precision, parity), psi, *map(halo.ghosts, halo.axes))))
        common = {"at_site": at_site, "parity": parity, "links": self.links(precision), "dagger": dagger, **more}
        common["precision"] = precision

        def on_sites(part: Hashable, label: str, aside: bool = False) -> Run:
            return Run(launch_site_kernel, SITES, inputs, *args, part=part, label=label, aside=aside, **common)

        return halo.overlapped(on_sites, self.overlap, psi, 1 - parity, dagger)

    @property
    def mass(self) -> complex:
        """The diagonal without the clover term, with the twisted mass as its imaginary part."""
        return complex(self.action.diagonal, self.action.twisted_mass)

    def _number(self, precision: str, factor: float, power: int) -> Any:
        number, dtype = factor * self.mass**power, np.result_type(precision, SINGLE)
        return np.result_type(dtype, 1j).type(number) if number.imag else dtype.type(number.real)


def link_names(precision: str, parity: int) -> tuple[str, ...]:
    return tuple(f"links in {which} {precision} {parity}" for which in ("space", "time"))


def _rows(distribution: Distribution, layout: SimdLayout, parity: int, reals: int, block: int) -> tuple[int, int]:
    return count_sites(distribution, layout, block, parity), reals
