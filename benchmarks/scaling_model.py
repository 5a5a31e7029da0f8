"""A model of a solve and of a product on many hosts, from the programs and plans that hpcflow makes for them.

A solve's iteration is followed phase by phase on one block. Its messages and their sizes come from the program's own
exchanges and buffers, and its blocks' hosts from the rule that places a gang. A product's time is that of its plan.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from hpcflow import qcd, tensor
from hpcflow.field import Distribution, Field
from hpcflow.program import AllReduce, Finish, Job, Outcome, Part, Phase, Program, Repeat, Resources, Run, Start, Survey
from hpcflow.program.driver.running_job import RunningJob
from hpcflow.program.phases import flatten
from hpcflow.program.spreading import hosts_of_blocks
from hpcflow.tensor.planning.calibration import typical_rates
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Constraints
from hpcflow.tensor.request import Request


class Link(NamedTuple):
    """The seconds for a message, and the bytes a second that one worker sends while it receives as many."""

    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Hardware:
    """A kernel takes `launch` seconds, and passes once over its arrays at `memory` bytes a second."""

    memory: float
    launch: float
    within_host: Link
    between_hosts: Link


class Iteration(NamedTuple):
    """The seconds in kernels, in waiting for faces and in reductions, and the bytes that go to other hosts."""

    kernels: float
    faces: float
    reductions: float
    sent: float

    @property
    def seconds(self) -> float:
        return self.kernels + self.faces + self.reductions


class _OnWorker:
    """Stands for a block that a worker holds."""

    def result(self) -> None:
        raise AssertionError("the model computes nothing")


def solve_program(dims: Sequence[int], resources: Resources, blocks: Sequence[int] | None = None) -> Program:
    """The program that `qcd.propagator` makes for a Wilson solve on these workers, with no field in memory."""
    cut = Distribution.balanced(dims[::-1], resources.workers, unit=2)
    gauge, quark = (
        Field(cut, (_OnWorker(),) * len(cut), np.dtype(complex), cell) for cell in [(4, 3, 3), (4, 4, 3, 3)]
    )
    job = qcd.propagator.job(
        qcd.Gauge(gauge, 0.5, open_time=False),
        qcd.Propagator(quark, (0, 0, 0, 0), "antiperiodic"),
        qcd.Action(kappa=0.13),
        blocks=blocks,
        policy="fused",
    )
    steps = RunningJob(looping_program(job))
    for request in steps:
        if isinstance(request, Program):
            steps.answer(Outcome(dict.fromkeys(request.outputs, (_OnWorker(),) * request.blocks), {}))
        else:
            steps.answer(resources if isinstance(request, Survey) else None)
    return steps.result


def looping_program(job: Job) -> Job[Program]:
    """Run a job up to its first program with a loop, and give that program."""
    request = next(job)
    while not (isinstance(request, Program) and request.loops):
        request = job.send((yield request))
    return request


def iteration_phases(program: Program) -> Sequence[Phase]:
    """The phases of one iteration of a solve. A GPU's loop has several iterations in each pass."""
    body = next(phase for phase in flatten(program.phases) if isinstance(phase, Repeat) and phase.replayable).body
    return body[: len(body) // sum(phase is body[0] for phase in body)]


def iteration(program: Program, hosts: Sequence[int], hardware: Hardware) -> Iteration:
    """One iteration on the slowest block of the first host, where host `h` has `hosts[h]` blocks."""
    where = hosts_of_blocks(program.distribution, hosts)
    body = iteration_phases(program)
    first_host = [block for block, host in enumerate(where) if host == 0]
    return max((_follow(program, body, block, where, hardware) for block in first_host), key=lambda each: each.seconds)


def _follow(
    program: Program, phases: Sequence[Phase], block: int, where: Sequence[int], hardware: Hardware
) -> Iteration:
    runs = (phase for phase in flatten(program.phases) if isinstance(phase, Run))
    buffers = {buffer.name: buffer for run in runs for buffer in run.creates}

    def size(part: Part) -> int:
        buffer = buffers[part.name]
        return part.of(np.broadcast_to(np.zeros((), buffer.dtype), buffer.shape_on(part.block))).nbytes

    def link(other: int) -> Link:
        return hardware.within_host if where[other] == where[block] else hardware.between_hosts

    cut = zip(program.distribution.block_shape(block), program.distribution.grid, strict=True)
    interior = math.prod(max(length - 2, 0) / length for length, count in cut if count > 1)
    shares = {"interior": interior, "exterior": 1 - interior}
    kernels = faces = reductions = sent = 0.0
    arrivals = {}
    for phase in phases:
        now = kernels + faces + reductions
        match phase:
            case Run():
                sizes = {name: size(Part(block, name)) for name in phase.needs if name in buffers}
                passed = sum(sizes.values()) + sum(sizes.get(name, 0) for name in phase.updates)
                if phase.label == "pack":  # It reads only the sites of the faces, for twice their packed size.
                    passed = 3 * sum(sizes[name] for name in phase.updates)
                elif phase.label == "reduce":
                    passed = 0
                kernels += hardware.launch + shares.get(phase.label, 1) * passed / hardware.memory
            case Start(exchange):
                messages = sorted((link(m.source.block), size(m.target)) for m in exchange.arriving(block))
                loads = {each: sum(n for _, n in some) for each, some in groupby(messages, lambda pair: pair[0])}
                arrivals[exchange] = now + max(each.latency + load / each.bandwidth for each, load in loads.items())
                sent += sum(size(m.source) for m in exchange.leaving(block) if where[m.target.block] != where[block])
            case Finish(exchange):
                faces += max(arrivals.pop(exchange) - now, 0)
            case AllReduce(name):
                # A step for each doubling of the blocks. One that stays inside a host is counted as leaving it.
                each = hardware.between_hosts if max(where) else hardware.within_host
                steps = math.ceil(math.log2(program.blocks))
                reductions += steps * (each.latency + size(Part(block, name)) / each.bandwidth)
    return Iteration(kernels, faces, reductions, sent)


def product_plan(side: int, machine: tensor.Machine, link: Link) -> tensor.Plan:
    """The plan for two matrices in fp64, in slabs as `array.random` leaves them. All bytes take the `link`."""
    steps = Request("ik,kj->ij", [np.broadcast_to(0.0, (side, side))] * 2).steps
    slabs = Placement.even((side, side), np.dtype(float), machine.workers)
    machine = replace(machine, rates=replace(machine.rates, **link._asdict()))
    return tensor.Plan.of(steps, [slabs, slabs], machine, Constraints())


GPUS_A_HOST, GPU_MEMORY, GPU_FLOPS = 4, 80 * 10**9, 3e13
GPU = Hardware(memory=1.5e12, launch=5e-6, within_host=Link(5e-6, 1e11), between_hosts=Link(1e-5, 2.5e10))
"""An assumed cluster: GPUs with NVLink inside a host, and a link of 200 Gbit/s for each."""


def gpus(count: int) -> Resources:
    hosts = (GPUS_A_HOST,) * (count // GPUS_A_HOST)
    return Resources(count, "gpu", 1, GPU_MEMORY, 32, len(hosts) == 1, hosts)


def solve_table(dims: Sequence[int], counts: Sequence[int]) -> Iterator[list[str]]:
    yield ["GPUs", "blocks (x, y, z, t)", "MB to other hosts", "kernels", "faces", "reductions", "ms", "efficiency"]
    first = None
    for count in counts:
        program = solve_program(dims, resources := gpus(count))
        assert program.blocks == count
        each = iteration(program, resources.hosts, GPU)
        first = first or count * each.seconds
        grid = " x ".join(map(str, program.distribution.grid[::-1]))
        times = (f"{1e3 * seconds:.2f}" for seconds in (*each[:3], each.seconds))
        yield [f"{count:,}", grid, f"{each.sent / 1e6:.0f}", *times, f"{first / (count * each.seconds):.0%}"]


def product_table(side: int, counts: Sequence[int]) -> Iterator[list[str]]:
    yield ["GPUs", "grid", "GB received", "GB held", "seconds", "share of the GPUs' rate"]
    for count in counts:
        machine = tensor.Machine.of(resources := gpus(count))
        machine = replace(machine, rates=replace(typical_rates(resources), flops=GPU_FLOPS))
        plan = product_plan(side, machine, GPU.within_host if resources.one_host else GPU.between_hosts)
        sizes = (f"{size / 1e9:.1f}" for size in (plan.bytes_moved, plan.memory))
        share = plan.flops / (plan.seconds * count * GPU_FLOPS)
        yield [f"{count:,}", str(plan.strategies[0].grid), *sizes, f"{plan.seconds:.2f}", f"{share:.0%}"]


if __name__ == "__main__":
    for table in (
        solve_table((96, 96, 96, 192), [32, 64, 128, 256, 512, 1024]),
        product_table(65536, [4, 16, 64, 256, 1024]),
    ):
        header, *rows = (f"| {' | '.join(row)} |" for row in table)
        print(header, "|---" * (header.count("|") - 1) + "|", *rows, "", sep="\n")
