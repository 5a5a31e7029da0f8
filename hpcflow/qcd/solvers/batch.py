"""The program that solves one batch of a propagator's right-hand sides, and the memory that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from hpcflow.field import Field
from hpcflow.program import Job, Phase, Prepared, Program, create_field, footprint, redistribute, zeros
from hpcflow.qcd.fermions.dslash.layout_conversion import from_plain, to_plain
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, EVEN, ODD, SINGLE
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.fermions.preparation import prepared_from
from hpcflow.qcd.solvers import reliable_updates
from hpcflow.qcd.solvers.krylov import KrylovMethod
from hpcflow.qcd.solvers.partial_fields import PROPAGATOR_RHS, cell_of
from hpcflow.qcd.solvers.progress import Progress, layout_signature
from hpcflow.qcd.solvers.solver_scalars import new_scalars, reduction_buffers, scalar_row

_PLAIN_TYPES: dict[str, np.dtype[Any]] = {"solution": np.dtype(np.complex128), "direction": np.dtype(np.complex64)}
_GPU_UNROLLED = 4
"""A GPU runs this many iterations between two tests for convergence, because each test makes the host wait."""


def advance(
    progress: Progress,
    operator: DiracOperator,
    prepared: Prepared,
    method: KrylovMethod,
    source: Mapping[str, Sequence[Any]],
    tolerance: float,
    max_iterations: int,
    transport: str | None,
    device: str,
) -> Job[Progress]:
    """Iterate on the batch until it converges or fails, pauses for a checkpoint, or has to leave 16 bits."""
    progress, distribution = (yield from _on_blocks_of(progress, operator)), operator.distribution
    blocks, unrolled = len(distribution), _GPU_UNROLLED if device == "gpu" else 1
    carried = {name: field.blocks for name, field in vars(progress).items() if isinstance(field, Field)}
    carried["scalars"] = (new_scalars() if progress.scalars is None else progress.scalars,) * blocks
    if progress.slice_mask is not None:
        carried["slice_mask"] = tuple(progress.slice_mask[distribution.region(block)[0]] for block in range(blocks))
    program = _solver_program(operator, method, progress, tolerance, max_iterations, unrolled)
    program = replace(program, inputs={**source, **carried}, transport=transport)
    return (yield from _collect(program, operator, prepared, progress))


@lru_cache(64)
def solve_bytes(operator: DiracOperator, method: KrylovMethod) -> int:
    """The most memory that a solve holds at once on a block, beyond its inputs, by the buffers that it declares."""
    prepared = prepared_from(operator, (), [DOUBLE, operator.sloppy])
    iterating = footprint(prepared.before(_solver_program(operator, method, Progress(), 1e-10, 1, 1)))
    solution = footprint(_into_plain_layout(operator, {}, with_direction=False)).outputs
    whole = solution * PROPAGATOR_RHS // operator.layout.rhs_count
    last_batch = whole - solution + max(iterating.peak, prepared.nbytes() + iterating.outputs + solution)
    return last_batch if whole == solution else max(last_batch, 2 * whole)  # Joining the batches copies them.


def _solver_program(
    operator: DiracOperator,
    method: KrylovMethod,
    progress: Progress,
    tolerance: float,
    max_iterations: int,
    unrolled: int,
) -> Program:
    goal, masked = progress.reduction or tolerance, progress.slice_mask is not None
    phases = [
        *_initial_phases(operator, method, progress),
        *reliable_updates.solve(operator, method, progress.first, goal, max_iterations, unrolled, masked),
    ]
    outputs, watch = ["x 0", "x 1", "p"], ["residual", "iterations"]
    return Program(method.name, len(operator.distribution), phases, outputs=outputs, scalars=["scalars"], watch=watch)


def _on_blocks_of(progress: Progress, operator: DiracOperator) -> Job[Progress]:
    """The progress so far, on the operator's blocks. On other blocks than before, the method starts afresh."""
    fields: dict[str, Any] = {}
    for name, field in vars(progress).items():
        if isinstance(field, Field):
            fields[name] = yield from redistribute.job(field, operator.distribution)
    if progress.solved:
        fields["solved"] = []
        for field in progress.solved:
            fields["solved"].append((yield from redistribute.job(field, operator.distribution)))
    if progress.scalars is not None and progress.layout != layout_signature(operator):
        fields["scalars"] = scalars = np.array(progress.scalars)
        scalar_row(scalars, "direction_factor")[:] = 0
    return replace(progress, **fields)


def _initial_phases(operator: DiracOperator, method: KrylovMethod, progress: Progress) -> Iterator[Phase]:
    """Phases that allocate the solver's vectors, and fill them from the progress so far."""
    sloppy = operator.sloppy
    yield from (*operator.halo(DOUBLE).make(), *operator.halo(sloppy).make(), reduction_buffers(operator))
    yield zeros(operator.spinor("x 1", DOUBLE, ODD), operator.spinor("t", sloppy, ODD))
    yield zeros(operator.spinor("e", SINGLE, EVEN), operator.spinor("r", sloppy, EVEN))
    yield from method.prepare(operator)
    for name, field, precision, resumes in (
        ("x 0", "solution", DOUBLE, progress.scalars is not None),
        ("p", "direction", operator.sloppy, progress.direction is not None),
    ):
        spinor = operator.spinor(name, precision, EVEN)
        yield from_plain(spinor, EVEN, field, cell_of(operator.layout.rhs_count)) if resumes else zeros(spinor)
    if progress.direction is None and progress.slice_mask is None:
        yield from reliable_updates.measure_source(progress.first)


def _collect(program: Program, operator: DiracOperator, prepared: Prepared, progress: Progress) -> Job[Progress]:
    """Run a batch's program, and bring its solution, and its search direction if it paused, into the plain layout."""
    outcome = yield from prepared.run(program)
    scalars = outcome.scalars["scalars"][0]
    coarse = bool(scalar_row(scalars, "half_too_coarse")[: operator.layout.rhs_count].any())
    paused = outcome.paused or coarse
    if coarse:  # Updates that stalled in 16 bits do not count against 32.
        scalar_row(scalars := np.array(scalars), "stalled_updates")[:] = 0
    inputs = {name: blocks for name, blocks in outcome.outputs.items() if name != "p" or paused}
    del outcome
    plain = yield from prepared.run(_into_plain_layout(operator, inputs, with_direction=paused))
    fields = {
        name: Field(operator.distribution, blocks, _PLAIN_TYPES[name], cell_of(operator.layout.rhs_count))
        for name, blocks in plain.outputs.items()
    }
    return replace(
        progress,
        solution=fields["solution"],
        direction=fields.get("direction"),
        scalars=scalars,
        needs_single=progress.needs_single or coarse,
        rhs_count=operator.layout.rhs_count,
        layout=layout_signature(operator),
    )


def _into_plain_layout(operator: DiracOperator, inputs: Mapping[str, Sequence[Any]], with_direction: bool) -> Program:
    cell = cell_of(operator.layout.rhs_count)
    solution, direction = (
        create_field(name, operator.distribution, dtype, cell) for name, dtype in _PLAIN_TYPES.items()
    )
    phases = {"solution": to_plain(solution, ["x 0", "x 1"], cell)}
    if with_direction:
        phases["direction"] = to_plain(direction, ["p"], cell)
    return Program("layout", len(operator.distribution), list(phases.values()), inputs, outputs=list(phases))
