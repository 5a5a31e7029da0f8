"""Generating quenched gauge fields by heatbath and overrelaxation, with checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.lattice import Expression, compute, identity, iterate, ones
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.geometry import cut
from hpcflow.lattice.kernels.philox import key_for
from hpcflow.program import Block, Checkpoint, Job, Program, Restore, Run, job, read
from hpcflow.qcd.argument_rules import check_continuation, check_generation
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.heatbath import random_links, sweep

_CENTRES = {"hot": 0.0, "weak": 10.0}
"""The multiple of the identity to which a random start adds Gaussian noise."""


@job
def generate(
    dims: Sequence[int] | None = None,
    seed: int | None = None,
    start: str | Gauge = "cold",
    beta: float | None = None,
    sweeps: int | None = None,
    overrelaxation: int = 4,
    blocks: Sequence[int] | None = None,
) -> Job[Gauge]:
    """A field that starts "cold", "hot", "weak" or as another, after some sweeps with the Wilson action.

    A sweep is one heatbath update of every link, and then `overrelaxation` reflections of every link. The result
    is the same, bit for bit, however the lattice is cut. Without a `seed`, a `start` that `generate` made goes on with
    its own random numbers, so that two calls give the bits of one longer call.
    """
    if not isinstance(start, str | Gauge):
        raise InputError(f"start is cold, hot, weak or a Gauge, not a {type(start).__name__}")
    dims = check_generation(dims, seed, start if isinstance(start, str) else start.dims, beta, sweeps, overrelaxation)
    if isinstance(start, Gauge):
        start = yield from accept_gauge(start, "start")
        check_continuation(seed, sweeps, start.random_state is not None, start.open_time)
    continued = start.random_state if isinstance(start, Gauge) and seed is None else None
    last = (continued[1] if continued else 0) + (sweeps or 0)
    if sweeps and (state := (yield Restore())):
        gauge, key, done = Gauge(state["links"]), int(state["key"]), int(state["done"])
    elif isinstance(start, str):
        gauge = yield from _start((yield from cut(dims, blocks)), start, key_for("start", str(seed)))
        key, done = key_for("sweeps", str(seed), start), 0
    else:
        # The start's bits enter a new key, so that a chain that goes on with its seed does not reuse random numbers.
        gauge, (key, done) = start, continued or (key_for("sweeps", str(seed), (yield from _checksum(start.links))), 0)
    while done < last:
        distribution = yield from cut(dims, blocks)
        gauge, done = yield from _sweep(gauge, distribution, float(beta or 0), overrelaxation, key, done, last)
        if done < last:
            yield Checkpoint({"links": gauge.links, "key": str(key), "done": done})
    return gauge.with_random_state((key, done) if continued or seed is not None else None)


def _new_gauge(
    links: Sequence[Expression], distribution: Distribution, name: str, also: Any = None
) -> Job[tuple[Gauge, Any]]:
    """A configuration of its own, and some other value that is computed with it."""
    field, also = yield from compute.job([plain_array(links), also], name, distribution)
    return (yield from accept_gauge(Gauge(field, open_time=False))), also


def _start(distribution: Distribution, start: str, key: int) -> Job[Gauge]:
    dims = distribution.shape[::-1]
    links = [ones(dims) * identity] * 4 if start == "cold" else random_links(dims, key, _CENTRES[start])
    return (yield from _new_gauge(links, distribution, "start"))[0]


def _sum_of_bits(block: Block, links: Array) -> int:
    return int(links.view(np.uint64).sum())


def _checksum(links: Field) -> Job[int]:
    """The sum of the links' bits, which does not depend on how they are cut."""
    phases = [Run(_sum_of_bits, read("links"), makes="sum")]
    outcome = yield Program("checksum", len(links.blocks), phases, {"links": links.blocks}, scalars=["sum"])
    return int(sum(outcome.scalars["sum"]) % 2**64)


def _sweep(
    gauge: Gauge, distribution: Distribution, beta: float, reflections: int, key: int, done: int, sweeps: int
) -> Job[tuple[Gauge, int]]:
    """Go on until `sweeps` are done or the driver asks for a pause."""

    def step(state: dict[str, Any]) -> dict[str, Any]:
        return {"links": sweep(state["links"], beta, reflections, key, state["sweep"]), "sweep": state["sweep"] + 1}

    last = iterate(step, {"links": gauge, "sweep": done}, sweeps - done, pausable=True)
    return (yield from _new_gauge(last["links"], distribution, "heatbath", last["sweep"]))
