"""Quark fields that hold only some of a propagator's twelve right-hand sides, as a batch's solution does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hpcflow.field import Field
from hpcflow.kernel import Array
from hpcflow.program import Block, Job, Program, Run, create_field, read
from hpcflow.qcd.fields import QUARK_CELL

PROPAGATOR_RHS = 12


def cell_of(rhs_count: int) -> tuple[int, ...]:
    """The shape at a site. Fewer than twelve right-hand sides are all counted as source spins."""
    return QUARK_CELL if rhs_count == PROPAGATOR_RHS else (4, rhs_count, 3, 1)


def select(field: Field, first: int, count: int) -> Job[Field]:
    """Some consecutive right-hand sides of a field."""
    return (yield from _gathered([field], first, count))


def join(fields: Sequence[Field]) -> Job[Field]:
    """All twelve right-hand sides, from fields that hold them in order and are cut alike."""
    return fields[0] if len(fields) == 1 else (yield from _gathered(fields, 0, PROPAGATOR_RHS))


def _gathered(fields: Sequence[Field], first: int, count: int) -> Job[Field]:
    model, inputs = fields[0], {f"part {k}": field.blocks for k, field in enumerate(fields)}
    out = create_field("out", model.distribution, model.dtype, cell_of(count))
    copying = Run(_copy, out, tuple(map(read, inputs)), first, label="layout")
    outcome = yield Program("layout", len(model.blocks), [copying], inputs, outputs=["out"])
    return replace(model, blocks=outcome.outputs["out"], cell=cell_of(count))


def _copy(block: Block, out: Array, parts: Sequence[Array], first: int) -> None:
    sources = [rhs for part in parts for rhs in _each_rhs(part)]
    for target, source in zip(_each_rhs(out), sources[first:], strict=False):
        target[...] = source


def _each_rhs(array: Array) -> list[Array]:
    return [array[..., spin, :, colour] for spin in range(array.shape[-3]) for colour in range(array.shape[-1])]
