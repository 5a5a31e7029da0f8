"""Applying the Dirac operator M once, in double precision: `qcd.dslash` and `qcd.linear_operator`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.kernel import Array, to_host
from hpcflow.lattice.time_slices import dense
from hpcflow.program import (
    Block,
    Job,
    Phase,
    Prepared,
    Program,
    Run,
    Survey,
    create_field,
    footprint,
    job,
    read,
    uninitialised,
    update,
)
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.action import Action
from hpcflow.qcd.argument_rules import POLICIES, check_choice, check_same_lattice
from hpcflow.qcd.fermions.dslash import schur
from hpcflow.qcd.fermions.dslash.layout_conversion import Cell, from_plain
from hpcflow.qcd.fermions.dslash.simd_layout import DOUBLE, EVEN, ODD, SimdLayout
from hpcflow.qcd.fermions.dslash_policy import with_policy
from hpcflow.qcd.fermions.operator import DiracOperator, decompose
from hpcflow.qcd.fermions.preparation import prepare, prepared_from
from hpcflow.qcd.field_arguments import accept_gauge, accept_quark
from hpcflow.qcd.fields import COMPLEX, QUARK_CELL, Gauge, Propagator, Source, require

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def check_arguments(gauge: Gauge, quark: Source | Propagator | None, action: Action, policy: str = "auto") -> None:
    require(Gauge, gauge=gauge)
    require(Action, action=action)
    action.check_lattice(gauge.dims[3], gauge.open_time)
    if quark is not None:
        check_same_lattice(gauge=gauge.dims, quark=quark.dims)
    check_choice("policy", policy, POLICIES)


def _apply_phases(operator: DiracOperator, cell: Cell, dagger: bool) -> list[Phase]:
    """Phases that apply M to the value "quark" and make the value "result", both in the plain layout."""
    phases = list(operator.halo(DOUBLE).make())
    for parity in (EVEN, ODD):
        phases.append(from_plain(operator.spinor(f"in {parity}", DOUBLE, parity), parity, "quark", cell))
    phases.append(uninitialised(create_field("result", operator.distribution, COMPLEX, cell)))
    for parity in (EVEN, ODD):
        args = update("result"), read(f"in {parity}"), operator.diagonal(DOUBLE, parity)
        phases += operator.dslash(
            schur.apply_dirac, parity, f"in {1 - parity}", DOUBLE, *args, dagger=dagger, cell=cell
        )
    if operator.action.time_boundary == "openqcd":
        phases.append(Run(_clear_boundary, update("result"), operator))
    return phases


def _clear_boundary(block: Block, result: Array, operator: DiracOperator) -> None:
    """Zero the time slices on which no quark lives. No hop connects them to the others."""
    times = operator.action.quark_times(operator.distribution.shape[0])
    for k in range(len(result)):
        if operator.distribution.origin(block.index)[0] + k not in times:
            result[k] = 0


def dslash_bytes(dims: Sequence[int], action: Action) -> int:
    """The most memory that `dslash` holds at once, beyond its inputs."""
    operator = DiracOperator.for_planning(dims, action, 12)
    program = Program("dslash", 1, _apply_phases(operator, QUARK_CELL, dagger=False), outputs=["result"])
    return footprint(prepared_from(operator, (), [DOUBLE]).once_before(program)).peak


@job
def dslash(
    gauge: Gauge,
    quark: Source | Propagator,
    action: Action,
    *,
    blocks: Sequence[int] | None = None,
    policy: str = "auto",
) -> Job[Propagator]:
    """M times each of the twelve fields of a source or a propagator."""
    gauge, quark = (yield from accept_gauge(gauge)), (yield from accept_quark(quark))
    check_arguments(gauge, quark, action, policy)
    resources = yield Survey()
    distribution = decompose(gauge.dims, blocks, resources, 12)
    operator = DiracOperator(distribution, SimdLayout.choose(distribution, 12, resources), action)
    operator, transport = yield from with_policy(operator, "fused" if policy == "auto" else policy, resources)
    prepared = yield from prepare(operator, gauge, DOUBLE)
    inputs = {"quark": (yield from dense(quark.values, quark.times, distribution)).blocks}
    phases = _apply_phases(operator, QUARK_CELL, dagger=False)
    outcome = yield prepared.once_before(
        Program("dslash", len(distribution), phases, inputs, ["result"], transport=transport)
    )
    result = Field(distribution, outcome.outputs["result"], COMPLEX, QUARK_CELL)
    return Propagator(result, quark.origin, action=action, source=quark.source, configuration=gauge.configuration)


def linear_operator(gauge: Gauge, action: Action) -> LinearOperator:
    """M for SciPy, on flattened arrays of shape [t, z, y, x, spin, colour]. It runs in this process."""
    from scipy.sparse.linalg import LinearOperator

    check_arguments(gauge, None, action)
    cell = (4, 1, 3, 1)

    def set_up() -> Job[tuple[DiracOperator, Prepared]]:
        resources = yield Survey()
        distribution = decompose(gauge.dims, (1, 1, 1, 1), resources, 1)
        operator = DiracOperator(distribution, SimdLayout.choose(distribution, 1, resources), action)
        accepted = yield from accept_gauge(gauge)
        action.check_lattice(accepted.dims[3], accepted.open_time)
        prepared = yield from prepare(operator, accepted, DOUBLE)
        yield from prepared.run(Program("prepare", 1, []))
        return operator, prepared

    operator, prepared = run_inline(set_up())

    def multiply(vector: NDArray[Any], dagger: bool) -> Job[NDArray[Any]]:
        quark = np.asarray(vector, COMPLEX).reshape(operator.distribution.shape + cell)
        program = Program("dslash", 1, _apply_phases(operator, cell, dagger), {"quark": [quark]}, ["result"])
        outcome = yield from prepared.run(program)
        return to_host(outcome.outputs["result"][0]).ravel()

    size = 12 * math.prod(gauge.dims)
    return LinearOperator(
        (size, size), lambda x: run_inline(multiply(x, False)), lambda x: run_inline(multiply(x, True)), dtype=COMPLEX
    )
