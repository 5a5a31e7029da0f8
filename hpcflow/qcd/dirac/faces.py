"""The faces that blocks exchange for a hop, and the orders in which a hop can overlap their journey."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hpcflow.field import Distribution
from hpcflow.kernel import Array
from hpcflow.program import Block, Exchange, Finish, Message, Part, Phase, Run, Start, read, update
from hpcflow.qcd.dirac.geometry import Sites
from hpcflow.qcd.dirac.hop import pack
from hpcflow.qcd.dirac.layout import HALF_SPINOR, Leg
from hpcflow.qcd.dirac.site import SITES, sweep


@dataclass(frozen=True)
class Faces:
    """Along each split axis, a block packs both of its faces into one array, and gets its neighbours' as ghosts."""

    distribution: Distribution
    axes: tuple[int, ...]
    precision: str

    def packed(self, axis: int) -> str:
        return f"faces {self.precision} {axis}"

    def ghosts(self, axis: int) -> str:
        return f"ghosts {self.precision} {axis}"

    def make(self) -> Iterator[Phase]:
        for axis in self.axes:
            names = self.packed(axis), self.ghosts(axis)
            yield Run(_faces, SITES, axis, self.precision, makes=names, label="prepare")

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
        return Exchange(
            tuple(
                Message(
                    Part(self.distribution.neighbour(block, axis, step), self.packed(axis), (side,)),
                    Part(block, self.ghosts(axis), (side,)),
                )
                for block in range(len(self.distribution))
                for axis in axes
                for step, side in ((1, slice(0, 1)), (-1, slice(1, 2)))
            )
        )


def _faces(block: Block, sites: Sites, axis: int, precision: str) -> tuple[Array, ...]:
    shape = (2, *sites.layout.spinor_shape(sites.face_sites[axis], HALF_SPINOR))
    return block.device.zeros(shape, precision), block.device.zeros(shape, precision)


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
