"""How far a propagator's solve has got, and how a checkpoint stores that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.program import Job, Restore
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.solvers.partial_fields import cell_of, select

# These two tables are the format of a checkpoint. They stay as they are when the code's own names change.
_STORED_NAMES = {
    "first": "first",
    "iterations": "iterations",
    "residual": "residual",
    "solved": "solved",
    "solution": "solution",
    "attempt": "attempt",
    "needs_single": "needs_single",
    "rhs_count": "columns",
    "scalars": "ledger",
    "layout": "layout",
    "direction": "direction",
    "slice_mask": "watched",
    "reduction": "fall",
    "slices_resolved": "clear",
}
_STORED_LAYOUT = "({}, Layout(lane_grid={}, split={}, columns={}, interleaved={}, abreast={}))"


@dataclass(frozen=True)
class Progress:
    """All that a solve needs to go on. The fields from `rhs_count` on describe the batch that is being solved."""

    first: int = 0
    """The right-hand sides before this one are solved."""
    iterations: int = 0
    """The most iterations that any finished batch took."""
    residual: float = 0.0
    """The largest true residual among the solved right-hand sides."""
    solved: Sequence[Field] | None = None
    """The solution of each finished batch."""
    attempt: int = 0
    """How many Krylov methods have failed."""
    needs_single: bool = False
    """Whether the sloppy precision must be 32 bits, because 16 proved too coarse or a method failed."""

    rhs_count: int = 0
    """How many right-hand sides the batch has, or 0 between two batches."""
    solution: Field | None = None
    """Its solution so far."""
    scalars: NDArray[Any] | None = None
    """The batch's solver scalars, as solver_scalars.py lays them out."""
    layout: str = ""
    """The `layout_signature` of the operator with which the scalars were computed."""
    direction: Field | None = None
    """The search direction, if the iteration was paused."""
    slice_mask: NDArray[Any] | None = None
    """In a heavy-quark restart, 1 for each time slice and right-hand side whose residual counts."""
    reduction: float = 0.0
    """The factor by which that restart must reduce the residual, or 0 outside a restart."""
    slices_resolved: bool = False
    """Whether the heavy-quark restarts are over."""

    def without_batch(self) -> Progress:
        return Progress(self.first, self.iterations, self.residual, self.solved, self.attempt, self.needs_single)

    def to_checkpoint(self) -> dict[str, Any]:
        return {_STORED_NAMES[name]: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_checkpoint(cls, state: Mapping[str, Any]) -> Progress:
        return cls(**{name: state[stored] for name, stored in _STORED_NAMES.items() if stored in state})


def restore() -> Job[Progress]:
    """The progress in the job's checkpoint, or none yet.

    Release 0.1.0 stored all batches in one field of twelve right-hand sides. Such a checkpoint is taken apart here.
    """
    progress = Progress.from_checkpoint((yield Restore()) or {})
    if progress.solution is None or progress.solution.cell == cell_of(progress.rhs_count):
        return progress
    parts: dict[str, Any] = {
        "solved": [(yield from select(progress.solution, 0, progress.first))] if progress.first else None
    }
    for name, field in {"solution": progress.solution, "direction": progress.direction}.items():
        parts[name] = (
            (yield from select(field, progress.first, progress.rhs_count)) if field and progress.rhs_count else None
        )
    return replace(progress, **parts)


def layout_signature(operator: DiracOperator) -> str:
    """The blocks and the SIMD layout, as text. A search direction is only valid where they are the same."""
    chunks, layout = operator.distribution.chunks, operator.layout
    return _STORED_LAYOUT.format(
        chunks, layout.lane_grid, layout.split, layout.rhs_count, layout.interleaved, layout.rhs_per_vector
    )
