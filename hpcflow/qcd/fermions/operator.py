"""The Dirac operator on a distributed lattice, as the phases of a program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from hpcflow.field import Distribution
from hpcflow.program import Create, Phase, Resources, Run, create, read
from hpcflow.qcd.action import Action
from hpcflow.qcd.argument_rules import check_blocks, check_even
from hpcflow.qcd.fermions.dslash.halo_faces import Faces
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, HALF, SINGLE, SPINOR, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, SiteFunction, sweep
from hpcflow.qcd.fermions.dslash.site_tables import count_sites
from hpcflow.qcd.fermions.dslash.tuning import tuned_sites

_SMALLEST_SHARE = 8**4 * 6
"""Sites times columns below which a worker would spend more on exchanges than it saves."""
_SMALLEST_IN_HALF = 2**18
"""Sites times columns from which a block's fields no longer fit in the cache. The links count as six columns."""


def decompose(dims: Sequence[int], blocks: Sequence[int] | None, resources: Resources, columns: int) -> Distribution:
    """The blocks that were asked for, as counts along x, y, z and t, or as many as are worth having."""
    check_even(dims, "the Dirac operator")
    if blocks is None:
        worthwhile = int(np.prod(dims)) * columns // (_SMALLEST_SHARE * (64 if resources.device == "gpu" else 1))
        return Distribution.balanced(dims[::-1], max(1, min(resources.workers, worthwhile)), unit=2)
    check_blocks(blocks, dims)
    return Distribution.even(dims[::-1], blocks[::-1], unit=2)


def inner_precision(distribution: Distribution, columns: int, resources: Resources) -> str:
    """16 bits pay once fields leave the cache, on CPUs whose vectors convert them as they load."""
    large = np.prod(distribution.block_shape(0)) * (columns + 6) >= _SMALLEST_IN_HALF
    return HALF if large and resources.device == "cpu" and resources.vector_bytes >= 32 else SINGLE


@dataclass(frozen=True)
class Operator:
    """`inner` is how a Krylov method stores its fields, and `overlap` is how a hop waits for its faces."""

    distribution: Distribution
    layout: SimdLayout
    action: Action
    inner: str = SINGLE
    overlap: str = "fused"

    @classmethod
    def for_planning(cls, dims: Sequence[int], action: Action, columns: int) -> Operator:
        """The operator on one block of a plain CPU, whose buffers stand for those of any other before a run."""
        distribution, resources = Distribution.even(dims[::-1]), Resources(1, "cpu", 1, 0, vector_bytes=32)
        return cls(distribution, SimdLayout.choose(distribution, columns, resources), action)

    def shared(self, precision: str) -> str:
        """How links and clover terms are stored. Where many columns share them, 16 bits would save little."""
        return SINGLE if precision == HALF and self.layout.columns > 2 else precision

    def links(self, precision: str) -> Links:
        """Rebuilding the third row pays where few columns share it.

        Double precision keeps it, and the gauge too, so that the true residual is that of the field as it was given.
        """
        rebuilds = self.shared(precision) == SINGLE and (self.layout.columns <= 2 or self.layout.interleaved)
        framed = precision != DOUBLE and not self.layout.interleaved
        return Links(2 if rebuilds else 3, self.action.spatial_hop, framed)

    def frames(self, parity: int) -> object:
        """The frames of the Krylov method's gauge, or None, as an argument of a phase."""
        return read(f"frames {parity}") if self.links(self.inner).framed else None

    def find_sites(self) -> Phase:
        stored = self.links(self.inner), self.inner, self.shared(self.inner)
        return Run(tuned_sites, self.distribution, self.layout, *stored, makes="sites", label="prepare")

    def faces(self, precision: str) -> Faces:
        return Faces(self.distribution, self.layout, precision)

    def spinor(self, name: str, precision: str, parity: int) -> Create:
        """The buffer for a quark field on one parity."""
        return self.per_site(name, self.layout.columns * self.layout.reals(SPINOR), precision, parity)

    def shared_field(self, name: str, components: int, precision: str, parity: int) -> Create:
        """The buffer for a field that all columns share, with this many complex components."""
        return self.per_site(name, self.layout.reals(components), precision, parity)

    def per_site(self, name: str, reals: int, precision: str, parity: int) -> Create:
        return create(name, partial(_rows, self.distribution, self.layout, parity, reals), precision)

    def link_fields(self, precision: str, parity: int) -> tuple[Create, ...]:
        pairs = zip(link_names(precision, parity), self.links(precision).components, strict=True)
        return tuple(self.shared_field(name, count, self.shared(precision), parity) for name, count in pairs)

    def diagonal(self, precision: str, parity: int) -> object:
        """A, as an argument of a phase."""
        return read(f"diagonal {parity} {precision}") if any(self.action.clover) else self._number(precision, 1, 1)

    def half_inverse(self, precision: str) -> object:
        """A^-1 / 2 on the odd sites."""
        return read(f"half inverse {precision}") if any(self.action.clover) else self._number(precision, 0.5, -1)

    def hop(
        self,
        at_site: SiteFunction,
        parity: int,
        psi: str,
        precision: str,
        *args: Any,
        dagger: bool = False,
        **more: Any,
    ) -> list[Phase]:
        """Run `at_site(site, inputs, *args)` on one parity, where `inputs` let it hop from `psi`, on the other."""
        faces = self.faces(precision)
        inputs = tuple(map(read, (*link_names(precision, parity), psi, *map(faces.ghosts, faces.axes))))
        common = {"at_site": at_site, "parity": parity, "links": self.links(precision), "dagger": dagger, **more}
        common["precision"] = precision

        def on(part: Hashable, label: str, aside: bool = False) -> Run:
            return Run(sweep, SITES, inputs, *args, part=part, label=label, aside=aside, **common)

        return faces.around(on, self.overlap, psi, 1 - parity, dagger)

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
