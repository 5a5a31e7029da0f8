"""`qcd.propagator`: twelve solves, in batches, with checkpoints and a second Krylov method to fall back on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from hpcflow.errors import ConvergenceError, InputError
from hpcflow.field import Distribution
from hpcflow.lattice.time_slices import slice_inputs
from hpcflow.machine import MEMORY_SHARE
from hpcflow.program import Checkpoint, Job, Resources, Survey, job
from hpcflow.qcd.action import Action
from hpcflow.qcd.argument_rules import MAX_ITERATIONS, TOLERANCE, Solver, check_choice
from hpcflow.qcd.fermions.apply import check_arguments
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, SINGLE, SimdLayout
from hpcflow.qcd.fermions.dslash_policy import with_policy
from hpcflow.qcd.fermions.operator import DiracOperator, decompose, sloppy_precision
from hpcflow.qcd.fermions.preparation import prepare
from hpcflow.qcd.fermions.sources import check_smearing_links
from hpcflow.qcd.field_arguments import accept_gauge, accept_quark, links_fingerprint
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, Gauge, Propagator, Source
from hpcflow.qcd.quark_compatibility import check_backward_solve
from hpcflow.qcd.solvers import heavy_quark_residual, reliable_updates
from hpcflow.qcd.solvers.batch import advance, solve_bytes
from hpcflow.qcd.solvers.bicgstab import BICGSTAB
from hpcflow.qcd.solvers.cg import CG
from hpcflow.qcd.solvers.krylov import KrylovMethod
from hpcflow.qcd.solvers.partial_fields import PROPAGATOR_RHS, join
from hpcflow.qcd.solvers.progress import Progress, restore
from hpcflow.qcd.solvers.solver_scalars import scalar_row

BATCHES = (12, 6, 4, 3, 2, 1)
"""How many right-hand sides may be solved at once."""


@job
def propagator(
    gauge: Gauge,
    source: Source | Propagator,
    action: Action,
    *,
    tolerance: float = 1e-10,
    solver: str = "auto",
    max_iterations: int = 10_000,
    blocks: Sequence[int] | None = None,
    policy: str = "auto",
) -> Job[Propagator]:
    """Solve M x = b until the true |M x - b| / |b| of each right-hand side, in double precision, is within `tolerance`.

    Where a heavy quark is smaller than such a residual, the solve goes on until each time slice stands well above it.
    "auto" takes BiCGStab and falls back on CG, or with a twisted mass takes CG at once.
    """
    gauge, source = (yield from accept_gauge(gauge)), (yield from accept_quark(source))
    check_arguments(gauge, source, action, policy)
    if isinstance(source, Source) and len(source.times) == 1:
        action.check_time(source.times[0], gauge.dims[3])
        yield from check_smearing_links(source, gauge)
    check_backward_solve(source.for_contraction, action, gauge.configuration)
    check_choice("solver", solver, get_args(Solver))
    TOLERANCE.check(tolerance)
    MAX_ITERATIONS.check(max_iterations)
    methods, progress = _methods(solver, action), (yield from restore())
    operator: DiracOperator | None = None
    while progress.first < PROPAGATOR_RHS:
        resources: Resources = yield Survey()
        distribution, method = decompose(gauge.dims, blocks, resources, PROPAGATOR_RHS), methods[progress.attempt]
        if operator is None or operator.distribution != distribution:
            slices = yield from slice_inputs(
                source.values, source.times, distribution, action.quark_times(gauge.dims[3])
            )
        if operator != (operator := _operator(action, distribution, resources, method, progress)):
            prepared = yield from prepare(operator, gauge, DOUBLE, operator.sloppy)
        tuned, transport = yield from with_policy(operator, policy, resources)
        limits = float(tolerance), int(max_iterations)
        progress = yield from advance(progress, tuned, prepared, method, slices, *limits, transport, resources.device)
        if progress.direction is None:
            progress = yield from _conclude(progress, action, tolerance, max_iterations, methods)
        if progress.first < PROPAGATOR_RHS:
            yield Checkpoint(progress.to_checkpoint())
    del prepared  # Joining the batches needs its memory.
    assert progress.solved is not None
    return Propagator(
        (yield from join(progress.solved)),
        source.origin,
        iterations=progress.iterations,
        residual=progress.residual,
        action=action,
        source=source.source,
        source_smearing=source.source_smearing,
        configuration=gauge.configuration,
        solved_on=(yield from links_fingerprint(gauge)),
    )


def least_solve_bytes(dims: Sequence[int], action: Action, solver: str) -> int:
    """The memory that `propagator` needs beyond its inputs, when it takes one right-hand side at a time."""
    return solve_bytes(DiracOperator.for_planning(dims, action, 1), _methods(solver, action)[0])


def _methods(solver: str, action: Action) -> list[KrylovMethod]:
    return {"cg": [CG], "bicgstab": [BICGSTAB], "auto": [CG] if action.twisted_mass else [BICGSTAB, CG]}[solver]


def _operator(
    action: Action, distribution: Distribution, resources: Resources, method: KrylovMethod, progress: Progress
) -> DiracOperator:
    """The operator for the unfinished batch, or else for the largest batch that fits beside the gauge field."""
    blocks_a_worker = -(-len(distribution) // resources.workers)
    gauge_bytes = math.prod(distribution.block_shape(0) + GAUGE_CELL) * COMPLEX.itemsize
    room = MEMORY_SHARE * resources.memory / blocks_a_worker - gauge_bytes
    sizes = [progress.rhs_count] if progress.rhs_count else [n for n in BATCHES if n <= PROPAGATOR_RHS - progress.first]
    for rhs_count in sizes:
        sloppy = SINGLE if progress.needs_single else sloppy_precision(distribution, rhs_count, resources)
        operator = DiracOperator(distribution, SimdLayout.choose(distribution, rhs_count, resources), action, sloppy)
        if solve_bytes(operator, method) <= room:
            break
    return operator


def _conclude(
    progress: Progress, action: Action, tolerance: float, max_iterations: int, methods: Sequence[KrylovMethod]
) -> Job[Progress]:
    """Decide what follows a finished iteration: a heavy-quark restart, the next batch, the next method, or an error."""
    assert progress.scalars is not None and progress.solution is not None
    names = "even_residual", "odd_residual", "iterations", "b2", "b_nonzeros"
    even, odd, iteration_counts, b2, nonzeros = (
        scalar_row(progress.scalars, name)[: progress.rhs_count] for name in names
    )
    if not ((nonzeros == 0) | ((b2 > 1e-240) & (b2 < 1e240))).all():
        raise InputError(
            "the norm of each of a source's twelve fields must be zero or from 1e-120 to 1e120: rescale the source"
        )
    residuals, goal = np.hypot(even, odd), progress.reduction or tolerance
    residual, iterations = float(residuals.max()), int(iteration_counts.max())
    if residual <= goal and tolerance <= heavy_quark_residual.LOOSEST_TOLERANCE and not progress.slices_resolved:
        norms = residuals * np.sqrt(b2)
        if restart := (yield from heavy_quark_residual.next_restart(progress.solution, action, norms)):
            return replace(
                progress,
                scalars=reliable_updates.scalars_for_restart(iteration_counts, norms),
                slice_mask=restart.slice_mask,
                reduction=restart.reduction,
            )
        if progress.reduction:  # After the restarts, the residual is measured once more on all slices.
            return replace(
                progress,
                scalars=reliable_updates.scalars_for_restart(iteration_counts, 0 * norms),
                slice_mask=None,
                reduction=0.0,
                slices_resolved=True,
            )
    ended = replace(progress.without_batch(), iterations=max(progress.iterations, iterations))
    if residual <= goal:
        solved = [*(ended.solved or ()), progress.solution]
        return replace(
            ended, first=ended.first + len(iteration_counts), solved=solved, residual=max(ended.residual, residual)
        )
    if ended.attempt + 1 < len(methods):
        return replace(ended, attempt=ended.attempt + 1, needs_single=True)
    where = " of its last value on the time slices where the solution is smallest" if progress.reduction else ""
    raise ConvergenceError(
        f"the solve did not converge: after {iterations} iterations of {methods[-1].name} the residual is "
        f"{residual:.1e}, not {goal:g}{where}, and {_cause(methods[-1], residual, iterations >= max_iterations)}"
    )


def _cause(method: KrylovMethod, residual: float, exhausted: bool) -> str:
    if exhausted:
        return "it ran out of iterations: raise max_iterations, or check that the mass is above its critical value"
    if residual < 1e-12:
        return "that is as far as double precision goes here: raise the tolerance"
    return "it stopped making progress: " + ("try solver: cg" if method is BICGSTAB else "the operator may be singular")
