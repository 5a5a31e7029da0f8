"""How far a propagator has got, and the program that takes one batch of its columns further."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.program import Job, Outcome, Phase, Program, Run, read, redistribute
from hpcflow.qcd.dirac import reliable
from hpcflow.qcd.dirac.krylov import Method
from hpcflow.qcd.dirac.layout import DOUBLE, EVEN, ODD, SINGLE
from hpcflow.qcd.dirac.ledger import accounts, entry, new_ledger
from hpcflow.qcd.dirac.operator import Operator, make_spinor
from hpcflow.qcd.dirac.plain import from_plain, to_plain
from hpcflow.qcd.dirac.site import SITES
from hpcflow.qcd.fields import QUARK_CELL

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
    method: Method,
    inputs: dict[str, Sequence[Any]],
    tolerance: float,
    most: int,
    transport: str | None,
    device: str,
) -> Job[Progress]:
    """Run a round until it ends, or pauses for a checkpoint or to leave 16 bits."""
    progress, distribution = (yield from _fitted(progress, operator)), operator.distribution
    blocks, unrolled = len(distribution), _GPU_UNROLLED if device == "gpu" else 1
    goal, partly = progress.fall or tolerance, progress.watched is not None
    phases = [
        *_beginning(operator, method, progress),
        *reliable.solve(operator, method, progress.first, goal, most, unrolled, partly),
    ]
    carried = {name: field.blocks for name, field in vars(progress).items() if isinstance(field, Field)}
    carried["ledger"] = (new_ledger() if progress.ledger is None else progress.ledger,) * blocks
    if progress.watched is not None:
        carried["watched"] = tuple(progress.watched[distribution.region(block)[0]] for block in range(blocks))
    program = Program(
        method.name,
        blocks,
        phases,
        {**inputs, **carried},
        outputs=["sites", "x 0", "x 1", "p"],
        scalars=["ledger"],
        watch=["residual", "iterations"],
        transport=transport,
    )
    return (yield from _collect(program, operator, progress))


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


def _collect(program: Program, operator: Operator, progress: Progress) -> Job[Progress]:
    """Run a batch, and bring what it found into the plain layout."""
    outcome: Outcome = yield program
    ledger = outcome.scalars["ledger"][0]
    coarse = bool(entry(ledger, "coarse")[: operator.layout.columns].any())
    paused = outcome.paused or coarse
    if coarse:  # What 16 bits failed to gain does not count against 32.
        entry(ledger := np.array(ledger), "stalls")[:] = 0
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
