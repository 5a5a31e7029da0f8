"""The faces that blocks exchange for a hop, and the orders in which a hop can overlap their journey."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from hpcflow.field import Distribution
from hpcflow.kernel import Array
from hpcflow.program import Block, Exchange, Finish, Message, Part, Phase, Run, Start, create, read, update, zeros
from hpcflow.qcd.fermions.dslash.hop import pack
from hpcflow.qcd.fermions.dslash.simd_layout import HALF_SPINOR, Leg, SimdLayout
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, sweep
from hpcflow.qcd.fermions.dslash.site_tables import Sites, count_face_sites


@dataclass(frozen=True)
class Faces:
    """Along each split axis, a block packs both of its faces into one array, and gets its neighbours' as ghosts."""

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
        for axis in self.axes:
            names = self.packed(axis), self.ghosts(axis)
            yield zeros(*(create(name, partial(self._shape, axis), self.precision) for name in names))

    def around(self, on: Callable[..., Run], overlap: str, psi: str, parity: int, dagger: bool) -> list[Phase]:
        """A hop from `psi`, which has this parity. `on(part, label, aside=False)` runs it on some of the sites."""
        axes = self.axes

        def packing(axis: int) -> Run:
            return Run(_pack, SITES, update(self.packed(axis)), read(psi), axis, parity, dagger)

        if not axes:
            return [on("all", "interior")]
        if overlap == "by-dimension":
            each = {axis: self._exchange([axis]) for axis in axes}
            starts: list[Phase] = [phase for axis in axes for phase in (packing(axis), Start(each[axis]))]
            ends: list[Phase] = [phase for axis in axes for phase in (Finish(each[axis]), on(axis, "exterior"))]
            return [*starts, on("interior", "interior"), *ends]
        exchange = self._exchange(axes)
        if overlap == "blocking":
            return [*map(packing, axes), *exchange.phases, on("all", "interior")]
        sending: list[Phase] = [*map(packing, axes), Start(exchange)]
        interior = on("interior", "interior", aside=overlap == "threaded")
        overlapped = [interior, *sending] if interior.aside else [*sending, interior]
        return [*overlapped, Finish(exchange), on("exterior", "exterior")]

    def _exchange(self, axes: Sequence[int]) -> Exchange:
        return Exchange(*(_FaceSwap(self.distribution, axis, self.packed(axis), self.ghosts(axis)) for axis in axes))

    def _shape(self, axis: int, block: int) -> tuple[int, ...]:
        sites = count_face_sites(self.distribution, self.layout, block, axis)
        return 2, *self.layout.spinor_shape(sites, HALF_SPINOR)


@dataclass(frozen=True)
class _FaceSwap:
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


def _pack(block: Block, sites: Sites, faces: Array, psi: Array, axis: int, parity: int, dagger: bool) -> None:
    for side, leg in enumerate((Leg(axis, 1), Leg(axis, -1))):
        first = side * sites.face_sites[axis]
        sweep(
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
