"""The Dirac operator on a distributed lattice, as the phases of a program."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Field
from hpcflow.halo import Schedule, Shadow
from hpcflow.kernel import Array
from hpcflow.program import Block, Job, Phase, Resources, Run, read, redistribute
from hpcflow.qcd.dirac import diagonal, frames
from hpcflow.qcd.dirac.action import Action
from hpcflow.qcd.dirac.faces import Faces
from hpcflow.qcd.dirac.geometry import Sites
from hpcflow.qcd.dirac.layout import DOUBLE, EVEN, HALF, ODD, SINGLE, Layout
from hpcflow.qcd.dirac.links import FRAME_SHADOW, GAUGE_SHADOW, Links, read_links
from hpcflow.qcd.dirac.schedules import tuned_sites
from hpcflow.qcd.dirac.site import SITES, SiteFunction, sweep
from hpcflow.qcd.field_strength import field_strength
from hpcflow.qcd.fields import TIME_BOUNDARIES, Gauge
from hpcflow.qcd.rules import check_blocks, check_even

_SMALLEST_SHARE = 8**4 * 6
"""Sites times columns below which a worker would spend more on exchanges than it saves."""
_SMALLEST_IN_HALF = 2**18
"""Sites times columns, of which the links count for six."""
"""Sites times columns from which a block's fields no longer fit in the cache."""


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


def gauge_inputs(gauge: Gauge, action: Action, distribution: Distribution) -> Job[dict[str, Sequence[Any]]]:
    """The inputs that `Operator.prepare` needs."""
    links: Field = yield from redistribute.job(gauge.links, distribution)
    if not any(action.clover):
        return {"gauge": links.blocks}
    strength = yield from field_strength.job(Gauge(links), open_in_time=action.time_boundary == "open")
    return {"gauge": links.blocks, "strength": strength.blocks}


@dataclass(frozen=True)
class Operator:
    """`inner` is how a Krylov method stores its fields, and `overlap` is how a hop waits for its faces."""

    distribution: Distribution
    layout: Layout
    action: Action
    inner: str = SINGLE
    overlap: str = "fused"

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

    def prepare(self, *precisions: str) -> Iterator[Phase]:
        """Lay out the links and the clover term."""
        yield from (self.find_sites(), *self._padded("gauge", GAUGE_SHADOW))
        if any(self.links(precision).framed for precision in precisions):
            yield from (Run(frames.find, read("gauge"), makes="frames"), *self._padded("frames", FRAME_SHADOW))
            for parity in (EVEN, ODD):
                yield _shared_field(f"frames {parity}", frames.FRAME, SINGLE, parity, frames.lay_out, read("frames"))
        for precision in precisions:
            padded = read("padded gauge"), read("padded frames") if self.links(precision).framed else None
            for parity in (EVEN, ODD):
                yield Run(self._links, SITES, *padded, precision, parity, makes=link_names(precision, parity))
            yield from self.faces(precision).make()
        if any(self.action.clover):
            yield from self._clover(precisions)

    def _padded(self, name: str, widths: tuple[int, int]) -> Iterator[Phase]:
        shadow = Shadow(self.distribution, [widths] * 4)
        yield Run(shadow.pad, read(name), makes=f"padded {name}", label="prepare")
        yield from Schedule(shadow, boundary="periodic", orthogonal=True).phases(f"padded {name}")

    def _clover(self, precisions: Sequence[str]) -> Iterator[Phase]:
        def made(name: str, precision: str, parity: int, *how: Any, **static: Any) -> Phase:
            return _shared_field(
                f"{name} {precision}", diagonal.MATRICES, self.shared(precision), parity, *how, **static
            )

        terms = read("strength"), self._mass, tuple(map(float, self.action.clover))
        yield from (made(f"diagonal {parity}", DOUBLE, parity, diagonal.clover, *terms) for parity in (EVEN, ODD))
        yield made("half inverse", DOUBLE, ODD, diagonal.invert, read(f"diagonal 1 {DOUBLE}"), scale=0.5)
        for name, parity in (("diagonal 0", EVEN), ("half inverse", ODD)) if self.inner in precisions else ():
            yield made(name, self.inner, parity, frames.turn_diagonal, read(f"{name} {DOUBLE}"), self.frames(parity))

    def faces(self, precision: str) -> Faces:
        return Faces(self.distribution, self.layout.split_axes, precision)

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
    def _mass(self) -> complex:
        return complex(self.action.diagonal, self.action.twisted_mass)

    def _number(self, precision: str, factor: float, power: int) -> Any:
        number, dtype = factor * self._mass**power, np.result_type(precision, SINGLE)
        return np.result_type(dtype, 1j).type(number) if number.imag else dtype.type(number.real)

    def _links(
        self, block: Block, sites: Sites, gauge: Array, frames: Array | None, precision: str, parity: int
    ) -> tuple[Array, ...]:
        links, first, dtype = self.links(precision), sites.origin[0], self.shared(precision)
        out = tuple(block.device.empty((sites.counts[parity], self.layout.reals(n)), dtype) for n in links.components)
        ends = self.distribution.shape[0] - 1 - first, -first
        args = out, gauge, frames, sites.shape, ends, float(TIME_BOUNDARIES[self.action.time_boundary])
        sweep(block, sites, *args, at_site=read_links, parity=parity, precision=None, links=links)
        return out


def link_names(precision: str, parity: int) -> tuple[str, ...]:
    return tuple(f"links in {which} {precision} {parity}" for which in ("space", "time"))


def _shared_field(
    name: str, count: int, precision: str, parity: int, at_site: SiteFunction, *args: Any, **static: Hashable
) -> Phase:
    """A phase in which `at_site(site, out, *args)` makes a field that all columns share."""
    return Run(_shared, SITES, count, precision, parity, at_site, static, *args, makes=name, label="prepare")


def _shared(
    block: Block, sites: Sites, count: int, precision: str, parity: int, at_site: SiteFunction, static: Any, *args: Any
) -> Array:
    out = block.device.empty((sites.counts[parity], sites.layout.reals(count)), precision)
    sweep(block, sites, out, *args, at_site=at_site, parity=parity, precision=None, **static)
    return out


def make_spinor(name: str, precision: str, parity: int) -> Phase:
    """A phase that makes a field of zeros."""
    return Run(_spinor, SITES, precision, parity, makes=name, label="prepare")


def _spinor(block: Block, sites: Sites, precision: str, parity: int) -> Array:
    return block.device.zeros(sites.layout.spinor_shape(sites.counts[parity]), precision)
