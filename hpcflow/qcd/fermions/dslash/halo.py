"""The halo exchange of a Dslash, and the orders in which it can overlap with the work on the sites."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from hpcflow.field import Distribution
from hpcflow.kernel import Array
from hpcflow.program import Block, Exchange, Finish, Message, Part, Phase, Run, Start, create, read, update, zeros
from hpcflow.qcd.fermions.dslash.simd_layout import HALF_SPINOR, Leg, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, launch_site_kernel
from hpcflow.qcd.fermions.dslash.site_tables import SiteTables, count_face_sites
from hpcflow.qcd.fermions.dslash.wilson import pack


@dataclass(frozen=True)
class Halo:
    """The halo buffers for one precision.

    Along each split axis, a block packs its two spin-projected faces into one array, and receives its neighbours' faces
    in an array of ghosts.
    """

    distribution: Distribution
    layout: SimdLayout
    precision: str

    @property
    def axes(self) -> tuple[int, ...]:
        return self.layout.split_axes

    def packed(self, axis: int) -> str:
        return f"faces {self.precision} {axis}"

    def ghosts(self, axis: int) -> str:
        return f"ghosts {self.precision} {axis}"

    def make(self) -> Iterator[Phase]:
        """Phases that allocate the buffers."""
        for axis in self.axes:
            names = self.packed(axis), self.ghosts(axis)
            yield zeros(*(create(name, partial(self._shape, axis), self.precision) for name in names))

    def overlapped(
        self, on_sites: Callable[..., Run], overlap: str, psi: str, parity: int, dagger: bool
    ) -> list[Phase]:
        """The phases of one Dslash of `psi`, which has this `parity`, in the order that `overlap` names.

        `on_sites(part, label, aside=False)` gives the phase that runs the Dslash kernel on a subset of the sites.
        """
        axes = self.axes

        def packing(axis: int) -> Run:
            return Run(_pack, SITES, update(self.packed(axis)), read(psi), axis, parity, dagger)

        if not axes:
            return [on_sites("all", "interior")]
        if overlap == "by-dimension":
            each = {axis: self._exchange([axis]) for axis in axes}
            starts: list[Phase] = [phase for axis in axes for phase in (packing(axis), Start(each[axis]))]
            ends: list[Phase] = [phase for axis in axes for phase in (Finish(each[axis]), on_sites(axis, "exterior"))]
            return [*starts, on_sites("interior", "interior"), *ends]
        exchange = self._exchange(axes)
        if overlap == "blocking":
            return [*map(packing, axes), *exchange.phases, on_sites("all", "interior")]
        sending: list[Phase] = [*map(packing, axes), Start(exchange)]
        interior = on_sites("interior", "interior", aside=overlap == "threaded")
        overlapped = [interior, *sending] if interior.aside else [*sending, interior]
        return [*overlapped, Finish(exchange), on_sites("exterior", "exterior")]

    def _exchange(self, axes: Sequence[int]) -> Exchange:
        return Exchange(*(_HaloPattern(self.distribution, axis, self.packed(axis), self.ghosts(axis)) for axis in axes))

    def _shape(self, axis: int, block: int) -> tuple[int, ...]:
        sites = count_face_sites(self.distribution, self.layout, block, axis)
        rows, reals = self.layout.spinor_shape(sites, HALF_SPINOR)
        return 2, rows, reals // self.layout.face_share(axis)


@dataclass(frozen=True)
class _HaloPattern:
    """The pattern in which each block gets one packed face from either neighbour along an axis."""

    distribution: Distribution
    axis: int
    packed: str
    ghosts: str

    @property
    def source_names(self) -> tuple[str]:
        return (self.packed,)

    @property
    def target_names(self) -> tuple[str]:
        return (self.ghosts,)

    def leaving(self, block: int) -> list[Message]:
        return [self._message(self.distribution.neighbour(block, self.axis, -step), step) for step in (1, -1)]

    def arriving(self, block: int) -> list[Message]:
        return [self._message(block, step) for step in (1, -1)]

    def _message(self, target: int, step: int) -> Message:
        source, side = self.distribution.neighbour(target, self.axis, step), slice(0, 1) if step > 0 else slice(1, 2)
        return Message(Part(source, self.packed, (side,)), Part(target, self.ghosts, (side,)))


def _pack(block: Block, sites: SiteTables, faces: Array, psi: Array, axis: int, parity: int, dagger: bool) -> None:
    for side, leg in enumerate((Leg(axis, 1), Leg(axis, -1))):
        first = side * sites.face_sites[axis]
        launch_site_kernel(
            block,
            sites,
            faces,
            psi,
            first,
            at_site=pack,
            parity=parity,
            precision=psi.dtype,
            part=leg,
            leg=leg,
            dagger=dagger,
        )
