"""Dslash policies: how the halo exchange overlaps the interior, and which transport it takes. All give equal bits."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hpcflow.kernel.tuner import remember, remembered, winner
from hpcflow.program import Job, Phase, Program, Repeat, Resources, Run, read, update, zeros
from hpcflow.program.timing_phase import clock
from hpcflow.qcd.argument_rules import OVERLAPS
from hpcflow.qcd.fermions.dslash.schur import eliminate_odd
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, ODD
from hpcflow.qcd.fermions.operator import DiracOperator

_WORTH_TUNING = 16**4 * 6
"""A block with fewer sites times right-hand sides than this takes the default policy."""
_HOPS = 2


def with_policy(operator: DiracOperator, policy: str, resources: Resources) -> Job[tuple[DiracOperator, str | None]]:
    """The operator with a policy's overlap, and the policy's transport. "auto" is timed once, and remembered."""
    if policy == "auto":
        policy = yield from _fastest(operator, resources)
    overlap, _, transport = policy.partition("/")
    return replace(operator, overlap=overlap), transport or None


def _fastest(operator: DiracOperator, resources: Resources) -> Job[str]:
    distribution, layout = operator.distribution, operator.layout
    if not layout.split_axes or np.prod(distribution.block_shape(0)) * layout.rhs_count < _WORTH_TUNING:
        return OVERLAPS[0]
    overlaps = [overlap for overlap in OVERLAPS if overlap != "by-dimension" or len(layout.split_axes) > 1]
    if resources.device == "cpu" and resources.one_host:
        overlaps.remove("threaded")  # The same cores would do the copying.
    # A GPU's default transport is CUDA IPC where that works. Within a host, Dask's connections never win.
    transports = ["", "/shared-memory"] if resources.device == "gpu" else [""]
    key = ("policy", platform.node(), replace(resources, memory=0), distribution, layout, operator.sloppy)
    candidates = [overlap + transport for transport in transports for overlap in overlaps]
    if (best := remembered(key, candidates)) is None:
        timings: dict[str, list[float]] = {}
        for transport in transports:
            phases = list(_trials(operator, overlaps))
            outcome = yield Program(
                "tune", len(distribution), phases, scalars=overlaps, transport=transport[1:] or None
            )
            timings |= {overlap + transport: [max(outcome.scalars[overlap])] for overlap in overlaps}
        remember(key, candidates, best := winner(candidates[0], timings))
    return best


def _trials(operator: DiracOperator, overlaps: list[str]) -> Iterator[Phase]:
    """Phases that time a few Dslashes with each overlap. The seconds go to a value that is named after the overlap."""
    sloppy = operator.sloppy
    yield operator.find_sites()
    yield zeros(
        *operator.link_fields(sloppy, ODD), operator.spinor("x", sloppy, EVEN), operator.spinor("t", sloppy, ODD)
    )
    yield from operator.halo(sloppy).make()
    for overlap in overlaps:
        hop = replace(operator, overlap=overlap).dslash(
            eliminate_odd, ODD, "x", sloppy, update("t"), np.float32(1), None
        )
        loop = Repeat(hop, limit=_HOPS, replayable=True)  # The first run compiles and records it, untimed.
        yield from (loop, Run(clock, makes="start"), loop, Run(clock, read("start"), makes=overlap))
