"""Checking and converting the fields that a job gets as arguments.

A `Gauge` or a `Propagator` may be made inside a job, where its constructor cannot wait for a cluster. So blocks that
are on workers are taken unchecked. The job that uses the field then converts, checks and fingerprints them in place.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

import numpy as np

from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.program import Block, Job, Program, Run, read, redistribute
from hpcflow.qcd.fields import (
    COMPLEX,
    GAUGE_CELL,
    QUARK_CELL,
    Gauge,
    Propagator,
    Source,
    configuration_fingerprint,
    is_cut_by_site,
    require,
    require_finite,
)
from hpcflow.qcd.unitarity import ARRAY_ADVICE, distance, require_unitary

AnyQuark = TypeVar("AnyQuark", bound=Source | Propagator)


def accept_gauge(gauge: Gauge, name: str = "gauge") -> Job[Gauge]:
    """The gauge field in complex128 and cut by site, with its links checked and its fingerprint known."""
    require(Gauge, **{name: gauge})
    if not is_cut_by_site(gauge.links, GAUGE_CELL):
        links, worst = yield from _converted(gauge.links, GAUGE_CELL)
        require_unitary(worst, "this field", ARRAY_ADVICE)
        gauge = replace(gauge, links=links)
    if gauge.configuration is not None:
        return gauge
    phases, blocks = [Run(block_fingerprint, read("links"), makes="fingerprint")], gauge.links.blocks
    outcome = yield Program("fingerprint", len(blocks), phases, {"links": blocks}, [], ["fingerprint"])
    return replace(
        gauge, configuration=next(float(value) for value in outcome.scalars["fingerprint"] if not np.isnan(value))
    )


def accept_propagator(quark: Propagator, name: str = "quark") -> Job[Propagator]:
    """The propagator in complex128 and cut by site, once its numbers are known to be finite."""
    require(Propagator, **{name: quark})
    if is_cut_by_site(quark.values, QUARK_CELL):
        return quark
    values, largest = yield from _converted(quark.values, QUARK_CELL)
    require_finite(largest, "propagator")
    return replace(quark, values=values)


def accept_quark(quark: AnyQuark) -> Job[AnyQuark]:
    """As `accept_propagator`, for an argument that may also be a source."""
    if isinstance(quark, Source):
        return quark
    return (yield from accept_propagator(quark))  # type: ignore[return-value]


def _converted(field: Field, cell: tuple[int, ...]) -> Job[tuple[Field, float]]:
    """The field in complex128 and cut by site, and a number to check it by.

    For a gauge field that is the worst link's distance from SU(3), and for a propagator the largest entry.
    """
    sites = Distribution(tuple(tuple(filter(None, lengths)) for lengths in field.full_cut.chunks[:4]))
    wanted = Field(sites, (), COMPLEX, cell)
    moved = yield from redistribute.job(Field(field.full_cut, field.blocks, field.dtype), wanted.full_cut)
    phases = [Run(_convert, read("given"), cell == GAUGE_CELL, makes=("converted", "worst"))]
    outcome = yield Program("convert", len(sites), phases, {"given": moved.blocks}, ["converted"], ["worst"])
    return replace(wanted, blocks=outcome.outputs["converted"]), float(np.max(outcome.scalars["worst"]))


def block_fingerprint(block: Block, links: Array) -> float:
    """A phase that gives a block's `configuration_fingerprint`, or NaN for an empty block."""
    return configuration_fingerprint(links) if links.size else np.nan


def _convert(block: Block, given: Array, is_gauge: bool) -> tuple[Array, float]:
    values = block.device.xp.ascontiguousarray(given, COMPLEX)
    return values, distance(block.device, values) if is_gauge else float(abs(values).max())
