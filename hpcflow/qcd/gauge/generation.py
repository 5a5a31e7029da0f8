"""Generating quenched gauge fields by heatbath and overrelaxation, with checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.lattice.geometry import cut
from hpcflow.lattice.kernels.philox import key_for
from hpcflow.program import (
    Block,
    Checkpoint,
    Job,
    Phase,
    Program,
    Repeat,
    Restore,
    Run,
    allocate,
    job,
    read,
    redistribute,
    update,
)
from hpcflow.qcd.argument_rules import check_continuation, check_generation
from hpcflow.qcd.field_arguments import accept_gauge, block_fingerprint
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, Gauge
from hpcflow.qcd.gauge.heatbath import random_links, update_links
from hpcflow.qcd.plain_layout import Lattice, launch_on_sites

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
        links = yield from redistribute.job(gauge.links, (yield from cut(dims, blocks)))
        gauge, done = yield from _sweep(links, float(beta or 0), overrelaxation, key, done, last)
        if done < last:
            yield Checkpoint({"links": gauge.links, "key": str(key), "done": done})
    return gauge.with_random_state((key, done) if continued or seed is not None else None)


def _start_links(block: Block, distribution: Distribution, start: str, key: int) -> Array:
    links = allocate(block, distribution, COMPLEX, GAUGE_CELL)
    if start == "cold":
        links[...] = block.device.xp.eye(3)
    else:
        sites = Lattice(distribution).sites(block)
        launch_on_sites(block.device, random_links, len(sites), links, sites, key, _CENTRES[start])
    return links


def _start(distribution: Distribution, start: str, key: int) -> Job[Gauge]:
    phases = [
        Run(_start_links, distribution, start, key, makes="links"),
        Run(block_fingerprint, read("links"), makes="fingerprint", only=[0]),
    ]
    outcome = yield Program("start", len(distribution), phases, outputs=["links"], scalars=["fingerprint"])
    return Gauge(
        Field(distribution, outcome.outputs["links"], COMPLEX, GAUGE_CELL),
        float(outcome.scalars["fingerprint"][0]),
        False,
    )


def _sum_of_bits(block: Block, links: Array) -> int:
    return int(links.view(np.uint64).sum())


def _checksum(links: Field) -> Job[int]:
    """The sum of the links' bits, which does not depend on how they are cut."""
    phases = [Run(_sum_of_bits, read("links"), makes="sum")]
    outcome = yield Program("checksum", len(links.blocks), phases, {"links": links.blocks}, scalars=["sum"])
    return int(sum(outcome.scalars["sum"]) % 2**64)


def _random_state(block: Block, key: int, done: int) -> Array:
    """The random key and the number of the sweep, as an array that the loop advances on the device."""
    return block.device.asarray(np.array([key, done]))


def _count_sweep(block: Block, random_state: Array) -> int:
    random_state[1] += 1
    return int(random_state[1])


def _update(
    block: Block,
    links: Array,
    sites: tuple[Array, Array],
    random_state: Array,
    beta: float,
    updates: list[tuple[bool, int, int]],
) -> None:
    """Each of the `updates` says whether it is a heatbath step, and gives the direction and the parity of its links."""
    for heat, mu, parity in updates:
        launch_on_sites(
            block.device, update_links, len(sites[parity]), links, sites[parity], mu, beta, random_state, heat
        )


def _sweep(links: Field, beta: float, reflections: int, key: int, done: int, sweeps: int) -> Job[tuple[Gauge, int]]:
    """Go on until `sweeps` are done or the driver asks for a pause."""
    lattice = Lattice(links.distribution)
    reflect, along = lattice.reflect("padded"), [lattice.reflect("padded", mu) for mu in range(4)]
    updates = [(k == 0, mu, parity) for k in range(1 + reflections) for mu in range(4) for parity in range(2)]
    body: list[Phase] = []
    for group in [[step] for step in updates] if reflect else [updates]:
        body.append(Run(_update, update("padded"), (read("even"), read("odd")), read("random state"), beta, group))
        body += along[group[0][1]]
    phases = [
        Run(lattice.checkerboard, makes=("even", "odd")),
        Run(lattice.shadow.pad, read("links"), makes="padded"),
        Run(_random_state, key, done, makes="random state"),
        *reflect,
        Repeat([*body, Run(_count_sweep, update("random state"), makes="sweep")], limit=sweeps - done, pausable=True),
        Run(lattice.shadow.crop, read("padded"), makes="new"),
        Run(block_fingerprint, read("new"), makes="fingerprint", only=[0]),
    ]
    inputs = {"links": links.blocks}
    outcome = yield Program(
        "heatbath", len(links.blocks), phases, inputs, ["new"], ["random state", "fingerprint"], watch=["sweep"]
    )
    gauge = Gauge(replace(links, blocks=outcome.outputs["new"]), float(outcome.scalars["fingerprint"][0]), False)
    return gauge, int(outcome.scalars["random state"][0][1])
