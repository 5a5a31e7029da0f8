"""Preparing a Dirac operator: its links and its clover term, in the layout that the Dslash reads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from hpcflow.halo import Schedule, Shadow
from hpcflow.kernel import Array
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Create, Job, Phase, Prepared, Run, create_field, read, redistribute, scope
from hpcflow.qcd.action import BOUNDARY_FACTORS
from hpcflow.qcd.fermions.dslash import clover_term, temporal_gauge
from hpcflow.qcd.fermions.dslash.links import GAUGE_SHADOW, TRANSFORM_SHADOW, read_links
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, EVEN, ODD, SINGLE
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, SiteFunction, launch_site_kernel
from hpcflow.qcd.fermions.dslash.site_tables import SiteTables
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, Gauge
from hpcflow.qcd.gauge.field_strength import strength_phases


def prepare(operator: DiracOperator, gauge: Gauge, *precisions: str) -> Job[Prepared]:
    """The values that the Dslash reads in these precisions. The first program that uses them makes them."""
    links = yield from redistribute.job(gauge.links, operator.distribution)
    return prepared_from(operator, links.blocks, precisions)


def prepared_from(operator: DiracOperator, links: Sequence[Any], precisions: Sequence[str]) -> Prepared:
    """As `prepare`, from the blocks of a gauge field that is cut as the operator is."""
    phases = [operator.find_sites(), *_links(operator, precisions), *_clover(operator, precisions)]
    laid_out = [run for run in phases if isinstance(run, Run) and "sites" in run.needs]
    names = ["sites", *(buffer.name for run in laid_out for buffer in run.creates)]
    return Prepared("operator", phases, {"gauge": links}, names)


def _links(operator: DiracOperator, precisions: Sequence[str]) -> Iterator[Phase]:
    yield from _padded(operator, "gauge", GAUGE_SHADOW, GAUGE_CELL)
    if any(operator.links(precision).in_temporal_gauge for precision in precisions):
        yield Run(
            temporal_gauge.compute_transform,
            create_field("transform", operator.distribution, COMPLEX, (3, 3)),
            read("gauge"),
        )
        yield from _padded(operator, "transform", TRANSFORM_SHADOW, (3, 3))
        for parity in (EVEN, ODD):
            field = operator.shared_field(f"transform {parity}", su3.ELEMENTS, SINGLE, parity)
            yield _filling(field, parity, temporal_gauge.lay_out, read("transform"))
    for precision in precisions:
        padded = read("padded gauge"), read("padded transform") if operator.links(precision).in_temporal_gauge else None
        for parity in (EVEN, ODD):
            fields = operator.link_fields(precision, parity)
            yield Run(_lay_out_links, SITES, fields, *padded, operator, precision, parity, label="links")


def _padded(operator: DiracOperator, name: str, widths: tuple[int, int], cell: tuple[int, ...]) -> Iterator[Phase]:
    shadow = Shadow(operator.distribution, [widths] * 4)
    yield shadow.padding(f"padded {name}", name, COMPLEX, cell)
    yield from Schedule(shadow, boundary="periodic", orthogonal=True).phases(f"padded {name}")


def _lay_out_links(
    block: Block,
    sites: SiteTables,
    fields: tuple[Array, ...],
    gauge: Array,
    transform: Array | None,
    operator: DiracOperator,
    precision: str,
    parity: int,
) -> None:
    action, ends = operator.action, _ends(operator, sites)
    angles = action.link_angles(operator.distribution.shape[::-1])
    twists = tuple((math.cos(angle), math.sin(angle)) for angle in angles) if action.boundary_twist else None
    args = fields, gauge, transform, sites.shape, ends, float(BOUNDARY_FACTORS[action.time_boundary]), twists
    launch_site_kernel(
        block, sites, *args, at_site=read_links, parity=parity, precision=None, links=operator.links(precision)
    )


def _ends(operator: DiracOperator, sites: SiteTables) -> tuple[int, int]:
    """The first and the last time slice of the quarks, counted from the start of the block."""
    times = operator.action.quark_times(operator.distribution.shape[0])
    return times[0] - sites.origin[0], times[-1] - sites.origin[0]


def _lay_out_diagonal(
    block: Block, sites: SiteTables, field: Array, strength: Array, operator: DiracOperator, parity: int
) -> None:
    action = operator.action
    terms = operator.mass, tuple(map(float, action.clover)), _ends(operator, sites), float(action.cf - 1)
    launch_site_kernel(block, sites, field, strength, *terms, at_site=clover_term.clover, parity=parity, precision=None)


def _clover(operator: DiracOperator, precisions: Sequence[str]) -> Iterator[Phase]:
    action, sloppy = operator.action, operator.sloppy
    if not action.has_site_matrices:
        return

    def matrices(name: str, precision: str, parity: int, *how: Any, **static: Any) -> Phase:
        field = operator.shared_field(
            f"{name} {precision}", clover_term.MATRICES, operator.shared_precision(precision), parity
        )
        return _filling(field, parity, *how, **static)

    strength = strength_phases(operator.distribution, open_in_time=action.is_open)
    yield from scope("strength", strength, {"links": "gauge", "F": "F"})
    for parity in (EVEN, ODD):
        field = operator.shared_field(f"diagonal {parity} {DOUBLE}", clover_term.MATRICES, DOUBLE, parity)
        yield Run(_lay_out_diagonal, SITES, field, read("F"), operator, parity, label="prepare")
    yield matrices("half inverse", DOUBLE, ODD, clover_term.invert, read(f"diagonal 1 {DOUBLE}"), scale=0.5)
    for name, parity in (("diagonal 0", EVEN), ("half inverse", ODD)) if sloppy in precisions else ():
        yield matrices(
            name,
            sloppy,
            parity,
            temporal_gauge.transform_diagonal,
            read(f"{name} {DOUBLE}"),
            operator.transform(parity),
        )


def _filling(field: Create, parity: int, at_site: SiteFunction, *args: Any, **static: Any) -> Run:
    """A phase in which `at_site(site, field, *args)` fills a field that all right-hand sides share."""
    return Run(
        launch_site_kernel,
        SITES,
        field,
        *args,
        at_site=at_site,
        parity=parity,
        precision=None,
        label="prepare",
        **static,
    )
