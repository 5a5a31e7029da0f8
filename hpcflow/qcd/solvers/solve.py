"""The propagator: twelve solves, in batches, with checkpoints and a second method to fall back on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcflow.errors import ConvergenceError, InputError
from hpcflow.field import Distribution
from hpcflow.machine import MEMORY_SHARE
from hpcflow.program import Checkpoint, Job, Resources, Restore, Survey, job
from hpcflow.qcd.action import BATCHES, SOLVERS, Action
from hpcflow.qcd.fermions.apply import check_arguments
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, SINGLE, SimdLayout
from hpcflow.qcd.fermions.dslash_policy import with_policy
from hpcflow.qcd.fermions.operator import Operator, decompose, inner_precision
from hpcflow.qcd.fermions.preparation import prepare
from hpcflow.qcd.fermions.source_slices import source_inputs
from hpcflow.qcd.field_arguments import accept_gauge, accept_quark
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, Gauge, Propagator, Source
from hpcflow.qcd.solvers import heavy_quark_residual, reliable_updates
from hpcflow.qcd.solvers.bicgstab import BICGSTAB
from hpcflow.qcd.solvers.cg import CG
from hpcflow.qcd.solvers.krylov import Method
from hpcflow.qcd.solvers.rounds import COLUMNS, Progress, advance, solve_bytes
from hpcflow.qcd.solvers.solver_scalars import entry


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
    """Solve M x = b until the true |M x - b| / |b| of every column, in double precision, is within `tolerance`.

    Where a heavy quark is fainter than such a residual, it goes on until each time slice stands well above it.
    "auto" takes BiCGStab and falls back on CG, or with a twisted mass takes CG at once.
    """
    gauge, source = (yield from accept_gauge(gauge)), (yield from accept_quark(source))
    check_arguments(gauge, source, action, policy)
    if solver not in SOLVERS:
        raise InputError(f"a solver is one of {', '.join(SOLVERS)}, not {solver!r}")
    if not 0 < tolerance < 1 or max_iterations < 1:
        raise InputError(
            f"expected a tolerance between 0 and 1 and some iterations, but got {tolerance} and {max_iterations}"
        )
    methods, progress = _methods(solver, action), Progress(**((yield Restore()) or {}))
    operator: Operator | None = None
    while progress.first < COLUMNS:
        resources: Resources = yield Survey()
        distribution, method = decompose(gauge.dims, blocks, resources, COLUMNS), methods[progress.attempt]
        if operator is None or operator.distribution != distribution:
            slices = yield from source_inputs(source, distribution)
        if operator != (operator := _operator(action, distribution, resources, method, progress)):
            prepared = yield from prepare(operator, gauge, DOUBLE, operator.inner)
        tuned, transport = yield from with_policy(operator, policy, resources)
        limits = float(tolerance), int(max_iterations)
        progress = yield from advance(progress, tuned, prepared, method, slices, *limits, transport, resources.device)
        if progress.direction is None:
            progress = yield from _conclude(progress, action, tolerance, max_iterations, methods)
        if progress.first < COLUMNS:
            yield Checkpoint({name: value for name, value in vars(progress).items() if value is not None})
    assert progress.solution is not None
    return Propagator(
        progress.solution,
        source.origin,
        iterations=progress.iterations,
        residual=progress.residual,
        action=action,
        source=source.source,
        configuration=gauge.configuration,
    )


def least_solve_bytes(dims: Sequence[int], action: Action, solver: str) -> int:
    """The memory that `propagator` needs beyond its inputs, when it takes one column at a time."""
    return solve_bytes(Operator.for_planning(dims, action, 1), _methods(solver, action)[0])


def _methods(solver: str, action: Action) -> list[Method]:
    return {"cg": [CG], "bicgstab": [BICGSTAB], "auto": [CG] if action.twisted_mass else [BICGSTAB, CG]}[solver]


def _operator(
    action: Action, distribution: Distribution, resources: Resources, method: Method, progress: Progress
) -> Operator:
    """For the batch in hand, or else for the most columns that fit in a worker's memory beside the gauge field."""
    blocks_a_worker = -(-len(distribution) // resources.workers)
    gauge_bytes = math.prod(distribution.block_shape(0) + GAUGE_CELL) * COMPLEX.itemsize
    room = MEMORY_SHARE * resources.memory / blocks_a_worker - gauge_bytes
    for columns in [progress.columns] if progress.columns else [n for n in BATCHES if n <= COLUMNS - progress.first]:
        inner = SINGLE if progress.needs_single else inner_precision(distribution, columns, resources)
        operator = Operator(distribution, SimdLayout.choose(distribution, columns, resources), action, inner)
        if solve_bytes(operator, method) <= room:
            break
    return operator


def _conclude(
    progress: Progress, action: Action, tolerance: float, most: int, methods: Sequence[Method]
) -> Job[Progress]:
    """After a round has ended: go on to the next round, batch or method, or fail."""
    assert progress.ledger is not None and progress.solution is not None
    names = "true", "odd", "iterations", "source", "entries"
    even, odd, counts, norms, entries = (entry(progress.ledger, name)[: progress.columns] for name in names)
    if not ((entries == 0) | ((norms > 1e-240) & (norms < 1e240))).all():
        raise InputError("the norm of a source's column must be zero or from 1e-120 to 1e120: rescale the source")
    residuals, goal = np.hypot(even, odd), progress.fall or tolerance
    residual, iterations = float(residuals.max()), int(counts.max())
    if residual <= goal and tolerance <= heavy_quark_residual.LOOSEST and not progress.clear:
        left = residuals * np.sqrt(norms)
        if more := (yield from heavy_quark_residual.next_round(progress.solution, action, progress.first, left)):
            return replace(
                progress, ledger=reliable_updates.restarted(counts, left), watched=more.watched, fall=more.fall
            )
        if progress.fall:  # Convergence is claimed on all slices, as they are now.
            return replace(
                progress, ledger=reliable_updates.restarted(counts, 0 * left), watched=None, fall=0.0, clear=True
            )
    ended = replace(progress.without_batch(), iterations=max(progress.iterations, iterations))
    if residual <= goal:
        return replace(ended, first=ended.first + len(counts), residual=max(ended.residual, residual))
    if ended.attempt + 1 < len(methods):
        return replace(ended, attempt=ended.attempt + 1, needs_single=True)
    where = " of its last value on the faintest time slices" if progress.fall else ""
    raise ConvergenceError(
        f"the solve did not converge: after {iterations} iterations of {methods[-1].name} the residual is "
        f"{residual:.1e}, not {goal:g}{where}, and {_cause(methods[-1], residual, iterations >= most)}"
    )


def _cause(method: Method, residual: float, exhausted: bool) -> str:
    if exhausted:
        return "it ran out of iterations: raise max_iterations, or check that the mass is above its critical value"
    if residual < 1e-12:
        return "that is as far as double precision goes here: raise the tolerance"
    return "it stopped making progress: " + ("try solver: cg" if method is BICGSTAB else "the operator may be singular")
