"""Checking and converting the fields that a job gets as arguments.

A `Gauge` or a `Propagator` may be made inside a job, where its constructor cannot wait for a cluster. So blocks that
are on workers are taken unchecked. The job that uses the field then converts, checks and fingerprints them in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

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
    closes_time,
    configuration_fingerprint,
    ends_time,
    is_cut_by_site,
    require,
    require_finite,
)
from hpcflow.qcd.unitarity import ARRAY_ADVICE, LinkCheck, check_links, require_unitary

AnyQuark = TypeVar("AnyQuark", bound=Source | Propagator)


def accept_gauge(gauge: Gauge, name: str = "gauge") -> Job[Gauge]:
    """The gauge field in complex128 and cut by site, with its links checked, and its fingerprint and boundary known."""
    require(Gauge, **{name: gauge})
    if not is_cut_by_site(gauge.links, GAUGE_CELL):
        links, checks = yield from _converted(gauge.links, GAUGE_CELL)
        gauge = Gauge(links, gauge.configuration, require_unitary(checks, "this field", ARRAY_ADVICE))
    if gauge.configuration is not None and gauge.knows_boundary:
        return gauge
    links, scalars = gauge.links, ["fingerprint", "closes"]
    phases = [
        Run(block_fingerprint, read("links"), makes="fingerprint"),
        Run(_closes_time, read("links"), links.distribution, makes="closes"),
    ]
    found = (yield Program("fingerprint", len(links.blocks), phases, {"links": links.blocks}, [], scalars)).scalars
    own = next(float(value) for value in found["fingerprint"] if not np.isnan(value))
    return Gauge(links, own if gauge.configuration is None else gauge.configuration, not any(found["closes"]))


def links_fingerprint(gauge: Gauge) -> Job[float | None]:
    """The fingerprint of these very links. Unlike the `configuration`, it changes when they are smeared."""
    return (yield from accept_gauge(Gauge(gauge.links, open_time=gauge.open_time))).configuration


def _closes_time(block: Block, links: Array, distribution: Distribution) -> bool:
    return closes_time(links, distribution, block.index)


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


def _converted(field: Field, cell: tuple[int, ...]) -> Job[tuple[Field, Sequence[Any]]]:
    """The field in complex128 and cut by site, and something to check each block by.

    For a gauge field that is a `LinkCheck`, and for a propagator the largest entry.
    """
    sites = Distribution(tuple(tuple(filter(None, lengths)) for lengths in field.full_cut.chunks[:4]))
    wanted = Field(sites, (), COMPLEX, cell)
    moved = yield from redistribute.job(Field(field.full_cut, field.blocks, field.dtype), wanted.full_cut)
    phases = [Run(_convert, read("given"), sites, cell == GAUGE_CELL, makes=("converted", "worst"))]
    outcome = yield Program("convert", len(sites), phases, {"given": moved.blocks}, ["converted"], ["worst"])
    return replace(wanted, blocks=outcome.outputs["converted"]), outcome.scalars["worst"]


def block_fingerprint(block: Block, links: Array) -> float:
    """A phase that gives a block's `configuration_fingerprint`, or NaN for an empty block."""
    return configuration_fingerprint(links) if links.size else np.nan


def _convert(block: Block, given: Array, sites: Distribution, is_gauge: bool) -> tuple[Array, LinkCheck | float]:
    values = block.device.xp.ascontiguousarray(given, COMPLEX)
    if is_gauge:
        return values, check_links(block.device, values, ends_time(sites, block.index))
    return values, float(abs(values).max())
