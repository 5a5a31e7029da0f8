"""The program that solves one batch of a propagator's right-hand sides, and the memory that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.kernel import Array, to_host
from hpcflow.program import (
    Block,
    Create,
    If,
    Job,
    Phase,
    Prepared,
    Program,
    Run,
    create_field,
    footprint,
    read,
    redistribute,
    update,
    zeros,
)
from hpcflow.qcd.fermions.dslash import schur
from hpcflow.qcd.fermions.dslash.layout_conversion import from_plain, to_plain
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, EVEN, ODD, SINGLE
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.fermions.preparation import prepared_from
from hpcflow.qcd.fields import QUARK_CELL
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
    carried = {f"earlier {name}": field.blocks for name, field in vars(progress).items() if isinstance(field, Field)}
    carried["scalars"] = (new_scalars() if progress.scalars is None else progress.scalars,) * blocks
    if progress.slice_mask is not None:
        carried["slice_mask"] = tuple(progress.slice_mask[distribution.region(block)[0]] for block in range(blocks))
    program = _solver_program(operator, method, progress, tolerance, max_iterations, unrolled)
    program = replace(program, inputs={**source, **carried}, transport=transport, distribution=distribution)
    return (yield from _collect(program, operator, prepared, progress))


@lru_cache(64)
def solve_bytes(operator: DiracOperator, method: KrylovMethod) -> int:
    """The most memory that a solve holds at once on a block, beyond its inputs, by the buffers that it declares."""
    prepared = prepared_from(operator, (), [DOUBLE, operator.sloppy])
    one_batch = footprint(prepared.before(_solver_program(operator, method, Progress(), 1e-10, 1, 1))).peak
    solution = _plain_buffer(operator, "solution").nbytes(0)
    whole = solution * PROPAGATOR_RHS // operator.layout.rhs_count
    last_batch = whole - solution + one_batch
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
        *_final_phases(operator, progress.first),
    ]
    outputs, watch = list(_PLAIN_TYPES), ["residual", "iterations"]
    return Program(
        method.name, len(operator.distribution), phases, outputs=outputs, scalars=["scalars", "goes on"], watch=watch
    )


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
        ("x 0", "earlier solution", DOUBLE, progress.scalars is not None),
        ("p", "earlier direction", operator.sloppy, progress.direction is not None),
    ):
        spinor = operator.spinor(name, precision, EVEN)
        yield from_plain(spinor, EVEN, field, cell_of(operator.layout.rhs_count)) if resumes else zeros(spinor)
    if progress.direction is None and progress.slice_mask is None:
        yield from reliable_updates.measure_source(progress.first)


def _final_phases(operator: DiracOperator, first: int) -> Iterator[Phase]:
    """Phases that bring the solution into the plain layout, and the search direction too if the batch will go on.

    The odd sites are computed once more from the even ones. So "x 1" is freed before the plain solution is allocated,
    which would otherwise be the moment at which a solve takes the most memory.
    """
    rhs_count = operator.layout.rhs_count
    cell, source = cell_of(rhs_count), reliable_updates.source_arguments(first)
    yield to_plain(_plain_buffer(operator, "solution"), "x 0", cell)
    odd = update("solution"), operator.half_inverse(DOUBLE), source
    yield from operator.dslash(schur.reconstruct_odd, ODD, "x 0", DOUBLE, *odd, cell=QUARK_CELL, plain_cell=cell)
    yield Run(_goes_on, read("finished"), read("scalars"), rhs_count, makes="goes on", label="reduce")
    yield If("goes on", [to_plain(_plain_buffer(operator, "direction"), "p", cell, zeroed=True)])


def _plain_buffer(operator: DiracOperator, name: str) -> Create:
    return create_field(name, operator.distribution, _PLAIN_TYPES[name], cell_of(operator.layout.rhs_count))


def _goes_on(block: Block, finished: Array, scalars: Array, rhs_count: int) -> bool:
    """Whether the iteration only paused, or stopped in order to leave 16 bits."""
    return not to_host(finished)[0] or _half_is_too_coarse(to_host(scalars), rhs_count)


def _half_is_too_coarse(scalars: NDArray[Any], rhs_count: int) -> bool:
    return bool(scalar_row(scalars, "half_too_coarse")[:rhs_count].any())


def _collect(program: Program, operator: DiracOperator, prepared: Prepared, progress: Progress) -> Job[Progress]:
    """Run a batch's program, and give the progress after it."""
    outcome, rhs_count = (yield from prepared.run(program)), operator.layout.rhs_count
    scalars = np.array(outcome.scalars["scalars"][0])
    if coarse := _half_is_too_coarse(scalars, rhs_count):  # Updates that stalled in 16 bits do not count against 32.
        scalar_row(scalars, "stalled_updates")[:] = 0
    solution, direction = (
        Field(operator.distribution, outcome.outputs[name], dtype, cell_of(rhs_count))
        for name, dtype in _PLAIN_TYPES.items()
    )
    return replace(
        progress,
        solution=solution,
        direction=direction if outcome.scalars["goes on"][0] else None,
        scalars=scalars,
        needs_single=progress.needs_single or coarse,
        rhs_count=rhs_count,
        layout=layout_signature(operator),
    )
