"""The propagator: twelve solves, in batches, with checkpoints and a second method to fall back on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import ConvergenceError, InputError
from hpcflow.field import Distribution, Field
from hpcflow.program import (
    Checkpoint,
    Job,
    Outcome,
    Phase,
    Program,
    Resources,
    Restore,
    Run,
    Survey,
    job,
    read,
    redistribute,
)
from hpcflow.qcd.dirac import faint, reliable
from hpcflow.qcd.dirac.action import BATCHES, SOLVERS, Action, solve_bytes
from hpcflow.qcd.dirac.apply import check_arguments
from hpcflow.qcd.dirac.bicgstab import BICGSTAB
from hpcflow.qcd.dirac.cg import CG
from hpcflow.qcd.dirac.layout import EVEN, ODD, Layout
from hpcflow.qcd.dirac.ledger import accounts, entry, new_ledger
from hpcflow.qcd.dirac.operator import (
    DOUBLE,
    SINGLE,
    SITES,
    Operator,
    decompose,
    from_plain,
    gauge_inputs,
    inner_precision,
    make_spinor,
    to_plain,
)
from hpcflow.qcd.dirac.policy import with_policy
from hpcflow.qcd.dirac.slices import source_inputs
from hpcflow.qcd.fields import QUARK_CELL, Gauge, Propagator, Source

COLUMNS = 12
_MEMORY_SHARE = 0.8
_GPU_UNROLLED = 4
"""Iterations that a GPU runs between two looks at whether it is done."""


@dataclass(frozen=True)
class _Progress:
    """All that a checkpoint holds. Columns before `first` are solved, and a `ledger` belongs to the batch in hand.

    A `direction` belongs to a paused one. A round on faint slices has `watched` and `fall`, and after the last of
    those a batch is `clear`.
    """

    first: int = 0
    attempt: int = 0
    needs_single: bool = False
    iterations: int = 0
    residual: float = 0.0
    solution: Field | None = None
    columns: int = 0
    direction: Field | None = None
    ledger: NDArray[Any] | None = None
    layout: str = ""
    watched: NDArray[Any] | None = None
    fall: float = 0.0
    clear: bool = False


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
    check_arguments(gauge, source, action, policy)
    if solver not in SOLVERS:
        raise InputError(f"a solver is one of {', '.join(SOLVERS)}, not {solver!r}")
    if not 0 < tolerance < 1 or max_iterations < 1:
        raise InputError(
            f"expected a tolerance between 0 and 1 and some iterations, but got {tolerance} and {max_iterations}"
        )
    methods = {"cg": [CG], "bicgstab": [BICGSTAB], "auto": [CG] if action.twisted_mass else [BICGSTAB, CG]}[solver]
    progress, distribution = _Progress(**((yield Restore()) or {})), None
    inputs: dict[str, Sequence[Any]] = {}
    while progress.first < COLUMNS:
        resources: Resources = yield Survey()
        if distribution != (distribution := decompose(gauge.dims, blocks, resources, COLUMNS)):
            inputs = (yield from gauge_inputs(gauge, action, distribution)) | (
                yield from source_inputs(source, distribution)
            )
        columns = progress.columns or _batch(action, distribution, resources, COLUMNS - progress.first)
        inner = inner_precision(distribution, columns, resources)
        operator = Operator(
            distribution,
            Layout.choose(distribution, columns, resources),
            action,
            SINGLE if progress.needs_single else inner,
        )
        operator, transport = yield from with_policy(operator, policy, resources)
        method = methods[progress.attempt]
        progress = yield from _fitted(progress, operator)
        unrolled = _GPU_UNROLLED if resources.device == "gpu" else 1
        goal, partly = progress.fall or float(tolerance), progress.watched is not None
        phases = [
            *_beginning(operator, method, progress),
            *reliable.solve(operator, method, progress.first, goal, int(max_iterations), unrolled, partly),
        ]
        ledger = new_ledger() if progress.ledger is None else progress.ledger
        carried = {name: field.blocks for name, field in vars(progress).items() if isinstance(field, Field)}
        if progress.watched is not None:
            carried["watched"] = tuple(progress.watched[distribution.region(b)[0]] for b in range(len(distribution)))
        program = Program(
            method.name,
            len(distribution),
            phases,
            {**inputs, **carried, "ledger": [ledger] * len(distribution)},
            outputs=["sites", "x 0", "x 1", "p"],
            scalars=["ledger"],
            watch=["residual", "iterations"],
            transport=transport,
        )
        progress = yield from _collect(program, operator, progress)
        if progress.direction is None:
            progress = yield from _conclude(progress, action, tolerance, max_iterations, methods)
        if progress.first < COLUMNS:
            yield Checkpoint({name: value for name, value in vars(progress).items() if value is not None})
    assert progress.solution is not None
    return Propagator(progress.solution, source.origin, action.time_boundary, progress.iterations, progress.residual)


def _batch(action: Action, distribution: Distribution, resources: Resources, left: int) -> int:
    """The most columns that fit in a worker's memory, beside its blocks of the gauge field."""
    sites = math.prod(distribution.block_shape(0)) * -(-len(distribution) // resources.workers)
    room = _MEMORY_SHARE * resources.memory - sites * 36 * 16
    return next((n for n in BATCHES if n <= left and solve_bytes([sites], action, n) <= room), 1)


def _signature(operator: Operator) -> str:
    return repr((operator.distribution.chunks, operator.layout))


def _fitted(progress: _Progress, operator: Operator) -> Job[_Progress]:
    """The progress so far, on the operator's blocks. On other blocks than before, the method starts afresh."""
    fields: dict[str, Any] = {}
    for name, field in vars(progress).items():
        if isinstance(field, Field):
            fields[name] = yield from redistribute.job(field, operator.distribution)
    if progress.ledger is not None and progress.layout != _signature(operator):
        fields["ledger"] = ledger = np.array(progress.ledger)
        entry(ledger, "keep")[:] = 0
    return replace(progress, **fields)


def _beginning(operator: Operator, method: reliable.Method, progress: _Progress) -> Iterator[Phase]:
    yield from operator.prepare(DOUBLE, operator.inner)
    yield from (make_spinor("x 1", DOUBLE, ODD), make_spinor("t", operator.inner, ODD), accounts())
    yield from (make_spinor("e", SINGLE, EVEN), make_spinor("r", operator.inner, EVEN), *method.prepare(operator))
    for name, field, precision, resumes in (
        ("x 0", "solution", DOUBLE, progress.ledger is not None),
        ("p", "direction", operator.inner, progress.direction is not None),
    ):
        empty = make_spinor(name, precision, EVEN)
        yield from_plain(name, precision, EVEN, field, progress.first, QUARK_CELL) if resumes else empty
    if progress.direction is None and progress.watched is None:
        yield from reliable.measure_source(progress.first)


def _collect(program: Program, operator: Operator, progress: _Progress) -> Job[_Progress]:
    """Run a batch, and bring what it found into the plain layout."""
    outcome: Outcome = yield program
    ledger = outcome.scalars["ledger"][0]
    coarse = bool(entry(ledger, "coarse")[: operator.layout.columns].any())
    paused = outcome.paused or coarse
    inputs = {name: blocks for name, blocks in outcome.outputs.items() if name != "p" or paused}
    del outcome
    if progress.solution is not None:
        inputs["others"] = progress.solution.blocks
    others = read("others") if "others" in inputs else None
    phases = [Run(to_plain, SITES, (read("x 0"), read("x 1")), progress.first, QUARK_CELL, others, makes="solution")]
    if paused:
        phases.append(Run(to_plain, SITES, (read("p"),), progress.first, QUARK_CELL, makes="direction"))
    plain = yield Program("layout", program.blocks, phases, inputs, [phase.makes[0] for phase in phases])
    dtypes: dict[str, np.dtype[Any]] = {"solution": np.dtype(np.complex128), "direction": np.dtype(np.complex64)}
    fields = {
        name: Field(operator.distribution, blocks, dtypes[name], QUARK_CELL) for name, blocks in plain.outputs.items()
    }
    return replace(
        progress,
        solution=fields["solution"],
        direction=fields.get("direction"),
        ledger=ledger,
        needs_single=progress.needs_single or coarse,
        columns=operator.layout.columns,
        layout=_signature(operator),
    )


def _conclude(
    progress: _Progress, action: Action, tolerance: float, most: int, methods: Sequence[reliable.Method]
) -> Job[_Progress]:
    """After a round has ended: go on to the next round, batch or method, or fail."""
    assert progress.ledger is not None and progress.solution is not None
    names = "true", "odd", "iterations", "source", "entries"
    even, odd, counts, norms, entries = (entry(progress.ledger, name)[: progress.columns] for name in names)
    if not ((entries == 0) | ((norms > 1e-240) & (norms < 1e240))).all():
        raise InputError("the norm of a source's column must be zero or from 1e-120 to 1e120: rescale the source")
    residual, iterations, goal = float(np.hypot(even, odd).max()), int(counts.max()), progress.fall or tolerance
    if residual <= goal and tolerance <= faint.LOOSEST and not progress.clear:
        left = np.hypot(even, odd) * np.sqrt(norms)
        if more := (yield from faint.next_round(progress.solution, action, progress.first, left)):
            return replace(progress, ledger=reliable.restarted(counts, left), **more._asdict())
        if progress.fall:  # Convergence is claimed on all slices, as they are now.
            return replace(progress, ledger=reliable.restarted(counts, 0 * left), watched=None, fall=0.0, clear=True)
    progress = replace(progress, ledger=None, columns=0, layout="", watched=None, fall=0.0, clear=False)
    progress = replace(progress, iterations=max(progress.iterations, iterations))
    if residual <= goal:
        return replace(progress, first=progress.first + len(counts), residual=max(progress.residual, residual))
    if progress.attempt + 1 < len(methods):
        return replace(progress, attempt=progress.attempt + 1, needs_single=True)
    if iterations >= most:
        cause = "it ran out of iterations: raise max_iterations, or check that the mass is above its critical value"
    elif residual < 1e-12:
        cause = "that is as far as double precision goes here: raise the tolerance"
    else:
        cause = "it stopped making progress: " + (
            "try solver: cg" if methods[-1] is BICGSTAB else "the operator may be singular"
        )
    raise ConvergenceError(
        f"the solve did not converge: after {iterations} iterations of {methods[-1].name} the residual is "
        f"{residual:.1e}, not {goal:g}{' of its last value on the faintest time slices' * (goal != tolerance)}, "
        f"and {cause}"
    )
