"""Quark sources on one time slice."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array, Buffer, Thread, Value, select
from hpcflow.lattice.kernels.philox import Stream, key_for
from hpcflow.program import Block, Exchange, Job, Message, Part, Phase, Program, Run, job, read
from hpcflow.qcd.argument_rules import check_smearing, check_source, source_name
from hpcflow.qcd.fermions.quark_smearing import smear_slices
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, QUARK_CELL, Coordinates, Gauge, Source, site
from hpcflow.qcd.plain_layout import each_site, launch_on_sites


def z2_noise(thread: Thread, count: Value, signs: Buffer, key: Value, time: Value) -> None:
    for index, _ in each_site(thread, count):
        signs[index] = select(Stream(key, index, time).uniform(0)[0] < 0.5, -1.0, 1.0)


def _slice_of_links(block: Block, space: Sequence[int]) -> Array:
    return block.device.empty((1, *space, *GAUGE_CELL), COMPLEX)


def _source(
    block: Block,
    space: Sequence[int],
    at: Coordinates,
    kind: str,
    key: int,
    links: Array | None = None,
    smear: Mapping[str, Any] | None = None,
) -> Array:
    """Every source is the identity in spin, so one colour matrix a site is enough to smear."""
    device, xp = block.device, block.device.xp
    profile = device.zeros((1, *space, 1, 1), float)
    if kind == "z2":
        launch_on_sites(device, z2_noise, math.prod(space), profile, key, at[3])
    else:
        profile[(0, *at[2::-1]) if kind == "point" else ...] = 1
    colour = profile * xp.eye(3, dtype=COMPLEX)
    if links is not None and smear:
        t = at[3] if len(links) > 1 else 0
        colour = smear_slices(device, colour, links[t : t + 1], smear["width"], smear["steps"])
    values = device.zeros((1, *space, *QUARK_CELL), COMPLEX)
    for spin in range(4):
        values[..., spin, spin, :, :] = colour
    return values


@job
def source(
    gauge: Gauge,
    at: Sequence[int] = (0, 0, 0, 0),
    smear: Mapping[str, Any] | None = None,
    kind: str = "point",
    seed: int | None = None,
) -> Job[Source]:
    """The identity in spin and colour: at a "point", on its whole time slice as a "wall", or there with "z2" signs.

    `smear` gives the `width` and `steps` of Gaussian smearing.
    """
    gauge = yield from accept_gauge(gauge)
    origin, links = site(at, gauge.dims), gauge.links
    check_source(kind, seed)
    space, t = links.distribution.shape[1:], origin[3]
    arguments = (space, origin, kind, key_for("z2", str(seed)))
    phases: list[Phase] = []
    inputs, home = {}, 0
    if smear is not None:
        if not isinstance(smear, Mapping) or set(smear) - {"steps"} != {"width"}:
            raise InputError(f"smear needs a width and steps, and nothing else, but got {smear!r:.60}")
        check_smearing(**smear)
        inputs = {"links": links.blocks} if smear["width"] else {}
    if inputs and len(links.blocks) > 1:
        parts = list(links.distribution.overlaps((slice(t, t + 1), *(slice(0, length) for length in space))))
        home = parts[0][0]
        messages = tuple(Message(Part(b, "links", there), Part(home, "slice", here)) for b, there, here in parts)
        phases += [Run(_slice_of_links, space, makes="slice", only=[home]), *Exchange(messages).phases]
    used = read("slice" if phases else "links") if inputs else None
    phases.append(Run(_source, *arguments, used, smear, makes="source", only=[home]))
    outcome = yield Program("source", len(links.blocks) if inputs else 1, phases, inputs, ["source"])
    values = Field(Distribution.even((1, *space)), (outcome.outputs["source"][home],), COMPLEX, QUARK_CELL)
    return Source(values, (t,), gauge.dims, origin, source_name(kind, seed))
