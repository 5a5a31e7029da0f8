"""How far a propagator has got, and the program that takes one batch of its columns further."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.program import Job, Phase, Prepared, Program, create_field, footprint, redistribute, zeros
from hpcflow.qcd.fermions.dslash.layout_conversion import from_plain, to_plain
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, EVEN, ODD, SINGLE
from hpcflow.qcd.fermions.operator import Operator
from hpcflow.qcd.fermions.preparation import prepared_from
from hpcflow.qcd.fields import QUARK_CELL
from hpcflow.qcd.solvers import reliable_updates
from hpcflow.qcd.solvers.krylov import Method
from hpcflow.qcd.solvers.solver_scalars import accounts, entry, new_ledger

COLUMNS = 12
_PLAIN_TYPES: dict[str, np.dtype[Any]] = {"solution": np.dtype(np.complex128), "direction": np.dtype(np.complex64)}
_GPU_UNROLLED = 4
"""Iterations that a GPU runs between two looks at whether it is done."""


@dataclass(frozen=True)
class Progress:
    """All that a checkpoint holds."""

    first: int = 0
    """The columns before this are solved, in at most `iterations` and to at most `residual`."""
    iterations: int = 0
    residual: float = 0.0
    solution: Field | None = None
    attempt: int = 0
    """How many methods have failed."""
    needs_single: bool = False

    columns: int = 0
    """The size of the batch in hand, whose `ledger` was kept on this `layout`."""
    ledger: NDArray[Any] | None = None
    layout: str = ""
    direction: Field | None = None
    """The search direction of a paused round."""
    watched: NDArray[Any] | None = None
    """With `fall`, a round on faint slices. After the last of those the batch is `clear`."""
    fall: float = 0.0
    clear: bool = False

    def without_batch(self) -> Progress:
        return Progress(self.first, self.iterations, self.residual, self.solution, self.attempt, self.needs_single)


def advance(
    progress: Progress,
    operator: Operator,
    prepared: Prepared,
    method: Method,
    source: Mapping[str, Sequence[Any]],
    tolerance: float,
    most: int,
    transport: str | None,
    device: str,
) -> Job[Progress]:
    """Run a round until it ends, or pauses for a checkpoint or to leave 16 bits."""
    progress, distribution = (yield from _fitted(progress, operator)), operator.distribution
    blocks, unrolled = len(distribution), _GPU_UNROLLED if device == "gpu" else 1
    carried = {name: field.blocks for name, field in vars(progress).items() if isinstance(field, Field)}
    carried["ledger"] = (new_ledger() if progress.ledger is None else progress.ledger,) * blocks
    if progress.watched is not None:
        carried["watched"] = tuple(progress.watched[distribution.region(block)[0]] for block in range(blocks))
    program = _round(operator, method, progress, tolerance, most, unrolled)
    program = replace(program, inputs={**source, **carried}, transport=transport)
    return (yield from _collect(program, operator, prepared, progress))


@lru_cache(64)
def solve_bytes(operator: Operator, method: Method) -> int:
    """The most that a solve holds at once on a block, beyond its inputs, going by the buffers that it declares."""
    prepared = prepared_from(operator, (), [DOUBLE, operator.inner])
    iterating = footprint(prepared.before(_round(operator, method, Progress(), 1e-10, 1, 1)))
    solution = footprint(_into_plain_layout(operator, 0, {}, with_direction=False)).outputs
    earlier_batches = solution if operator.layout.columns < COLUMNS else 0
    return earlier_batches + max(iterating.peak, prepared.nbytes() + iterating.outputs + solution)


def _round(
    operator: Operator, method: Method, progress: Progress, tolerance: float, most: int, unrolled: int
) -> Program:
    goal, partly = progress.fall or tolerance, progress.watched is not None
    phases = [
        *_beginning(operator, method, progress),
        *reliable_updates.solve(operator, method, progress.first, goal, most, unrolled, partly),
    ]
    outputs, watch = ["x 0", "x 1", "p"], ["residual", "iterations"]
    return Program(method.name, len(operator.distribution), phases, outputs=outputs, scalars=["ledger"], watch=watch)


def _signature(operator: Operator) -> str:
    return repr((operator.distribution.chunks, operator.layout))


def _fitted(progress: Progress, operator: Operator) -> Job[Progress]:
    """The progress so far, on the operator's blocks. On other blocks than before, the method starts afresh."""
    fields: dict[str, Any] = {}
    for name, field in vars(progress).items():
        if isinstance(field, Field):
            fields[name] = yield from redistribute.job(field, operator.distribution)
    if progress.ledger is not None and progress.layout != _signature(operator):
        fields["ledger"] = ledger = np.array(progress.ledger)
        entry(ledger, "keep")[:] = 0
    return replace(progress, **fields)


def _beginning(operator: Operator, method: Method, progress: Progress) -> Iterator[Phase]:
    inner = operator.inner
    yield from (*operator.faces(DOUBLE).make(), *operator.faces(inner).make(), accounts(operator))
    yield zeros(operator.spinor("x 1", DOUBLE, ODD), operator.spinor("t", inner, ODD))
    yield zeros(operator.spinor("e", SINGLE, EVEN), operator.spinor("r", inner, EVEN))
    yield from method.prepare(operator)
    for name, field, precision, resumes in (
        ("x 0", "solution", DOUBLE, progress.ledger is not None),
        ("p", "direction", operator.inner, progress.direction is not None),
    ):
        spinor = operator.spinor(name, precision, EVEN)
        yield from_plain(spinor, EVEN, field, progress.first, QUARK_CELL) if resumes else zeros(spinor)
    if progress.direction is None and progress.watched is None:
        yield from reliable_updates.measure_source(progress.first)


def _collect(program: Program, operator: Operator, prepared: Prepared, progress: Progress) -> Job[Progress]:
    """Run a batch, and bring what it found into the plain layout."""
    outcome = yield from prepared.run(program)
    ledger = outcome.scalars["ledger"][0]
    coarse = bool(entry(ledger, "coarse")[: operator.layout.columns].any())
    paused = outcome.paused or coarse
    if coarse:  # What 16 bits failed to gain does not count against 32.
        entry(ledger := np.array(ledger), "stalls")[:] = 0
    inputs = {name: blocks for name, blocks in outcome.outputs.items() if name != "p" or paused}
    del outcome
    if progress.solution is not None:
        inputs["others"] = progress.solution.blocks
    plain = yield from prepared.run(_into_plain_layout(operator, progress.first, inputs, with_direction=paused))
    fields = {
        name: Field(operator.distribution, blocks, _PLAIN_TYPES[name], QUARK_CELL)
        for name, blocks in plain.outputs.items()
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


def _into_plain_layout(
    operator: Operator, first: int, inputs: Mapping[str, Sequence[Any]], with_direction: bool
) -> Program:
    """If the `inputs` have "others", that is the solution so far, whose other columns are kept."""
    solution, direction = (
        create_field(name, operator.distribution, dtype, QUARK_CELL) for name, dtype in _PLAIN_TYPES.items()
    )
    phases = {
        "solution": to_plain(solution, ["x 0", "x 1"], first, QUARK_CELL, "others" if "others" in inputs else None)
    }
    if with_direction:
        phases["direction"] = to_plain(direction, ["p"], first, QUARK_CELL)
    return Program("layout", len(operator.distribution), list(phases.values()), inputs, outputs=list(phases))
