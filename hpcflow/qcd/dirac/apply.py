"""The Dirac operator alone, in double precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.kernel import to_host
from hpcflow.program import Job, Phase, Program, Run, Survey, job, read, update
from hpcflow.program.inline import run_inline
from hpcflow.qcd.accepting import accept_gauge, accept_quark
from hpcflow.qcd.dirac import stages
from hpcflow.qcd.dirac.action import POLICIES, Action
from hpcflow.qcd.dirac.layout import DOUBLE, EVEN, ODD, Layout
from hpcflow.qcd.dirac.operator import Operator, decompose, gauge_inputs, make_spinor
from hpcflow.qcd.dirac.plain import Cell, from_plain, to_plain
from hpcflow.qcd.dirac.policy import with_policy
from hpcflow.qcd.dirac.site import SITES
from hpcflow.qcd.dirac.slices import dense
from hpcflow.qcd.fields import COMPLEX, QUARK_CELL, Gauge, Propagator, Source, require
from hpcflow.qcd.rules import check_same_lattice

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


def check_arguments(gauge: Gauge, quark: Source | Propagator | None, action: Action, policy: str = "auto") -> None:
    require(Gauge, gauge=gauge)
    require(Action, action=action)
    if quark is not None:
        check_same_lattice(gauge=gauge.dims, quark=quark.dims)
    if policy not in POLICIES:
        raise InputError(f"a policy is one of {', '.join(POLICIES)}, not {policy!r}")


def _applying(operator: Operator, cell: Cell, dagger: bool) -> list[Phase]:
    """From the plain field "quark" to the plain field "result"."""
    phases = [from_plain(f"in {parity}", DOUBLE, parity, "quark", 0, cell) for parity in (EVEN, ODD)]
    for parity in (EVEN, ODD):
        args = update(f"out {parity}"), read(f"in {parity}"), operator.diagonal(DOUBLE, parity)
        phases.append(make_spinor(f"out {parity}", DOUBLE, parity))
        phases += operator.hop(stages.apply, parity, f"in {1 - parity}", DOUBLE, *args, dagger=dagger)
    return [*phases, Run(to_plain, SITES, (read("out 0"), read("out 1")), 0, cell, makes="result", label="layout")]


@job
def dslash(
    gauge: Gauge,
    quark: Source | Propagator,
    action: Action,
    *,
    blocks: Sequence[int] | None = None,
    policy: str = "auto",
) -> Job[Propagator]:
    """M times each of a quark field's twelve columns."""
    gauge, quark = (yield from accept_gauge(gauge)), (yield from accept_quark(quark))
    check_arguments(gauge, quark, action, policy)
    resources = yield Survey()
    distribution = decompose(gauge.dims, blocks, resources, 12)
    operator = Operator(distribution, Layout.choose(distribution, 12, resources), action)
    operator, transport = yield from with_policy(operator, "fused" if policy == "auto" else policy, resources)
    inputs = yield from gauge_inputs(gauge, action, distribution)
    inputs["quark"] = (yield from dense(quark, distribution)).blocks
    phases = [*operator.prepare(DOUBLE), *_applying(operator, QUARK_CELL, dagger=False)]
    outcome = yield Program("dslash", len(distribution), phases, inputs, ["result"], transport=transport)
    result = Field(distribution, outcome.outputs["result"], COMPLEX, QUARK_CELL)
    return Propagator(result, quark.origin, action=action, source=quark.source, configuration=gauge.configuration)


def linear_operator(gauge: Gauge, action: Action) -> LinearOperator:
    """M for SciPy, on flattened arrays of shape [t, z, y, x, spin, colour]. It runs in this process."""
    from scipy.sparse.linalg import LinearOperator

    check_arguments(gauge, None, action)
    cell = (4, 1, 3, 1)

    def prepare() -> Job[tuple[Operator, dict[str, Any]]]:
        resources = yield Survey()
        distribution = decompose(gauge.dims, (1, 1, 1, 1), resources, 1)
        operator = Operator(distribution, Layout.choose(distribution, 1, resources), action)
        inputs = yield from gauge_inputs((yield from accept_gauge(gauge)), action, distribution)
        phases = list(operator.prepare(DOUBLE))
        made = [name for phase in phases if isinstance(phase, Run) for name in phase.makes if name != "padded gauge"]
        return operator, dict((yield Program("prepare", 1, phases, inputs, made)).outputs)

    operator, prepared = run_inline(prepare())

    def multiply(vector: NDArray[Any], dagger: bool) -> Job[NDArray[Any]]:
        quark = np.asarray(vector, COMPLEX).reshape(operator.distribution.shape + cell)
        outcome = yield Program(
            "dslash", 1, _applying(operator, cell, dagger), {**prepared, "quark": [quark]}, ["result"]
        )
        return to_host(outcome.outputs["result"][0]).ravel()

    size = 12 * math.prod(gauge.dims)
    return LinearOperator(
        (size, size), lambda x: run_inline(multiply(x, False)), lambda x: run_inline(multiply(x, True)), dtype=COMPLEX
    )
