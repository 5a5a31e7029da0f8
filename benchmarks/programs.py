"""What it costs to start a gang of 1,024 members, on 256 hosts: the client's time, and the bytes that a member gets.

The client and the scheduler are real. There are no workers, so the tasks only wait, and so do the blocks of the inputs.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np
from distributed import Client, LocalCluster, protocol
from distributed.protocol.serialize import ToPickle

from benchmarks.harness import Row, main
from hpcflow import qcd, stencil
from hpcflow.field import Distribution, Field
from hpcflow.program import Job, Outcome, Program, Resources, Survey
from hpcflow.program.lowering.gang_client import GangTasks
from hpcflow.program.lowering.submitting import Submission
from hpcflow.program.lowering.worker_traits import WorkerTraits
from hpcflow.program.observer import Observer
from hpcflow.qcd.gauge import generation

MEMBERS = 1024
TEAM = {f"tls://10.10.{k // 4}.100:{40000 + k}": WorkerTraits(1, 64, f"host {k // 4}") for k in range(MEMBERS)}
RESOURCES = Resources(MEMBERS, "cpu", 1, 2**33, 64, one_host=False)


def jobs(blocks) -> dict[str, Callable[[], Job]]:
    """By the name of their main program. `blocks` stand for the blocks of a field."""
    lattice, volume = (
        Distribution.balanced((128, 64, 64, 64), MEMBERS, unit=2),
        Distribution.even([2048] * 3, [16, 8, 8]),
    )
    links = Field(lattice, blocks, np.dtype(complex), (4, 3, 3))
    gauge, u = qcd.Gauge(links, 0.5, open_time=False), Field(volume, blocks, np.dtype("f4"))
    quark = qcd.Propagator(Field(lattice, blocks, np.dtype(complex), (4, 4, 3, 3)), (0, 0, 0, 0), "antiperiodic")
    update = "u = u + 0.1 * laplace(u) + 0.01 * u[1, 1, 1]"
    return {
        "evolve": lambda: stencil.evolve.job(
            fields={"u": {"init": u, "boundary": "periodic"}}, update=update, steps=100, blocks=volume.grid
        ),
        "heatbath": lambda: generation._sweep(gauge, lattice, 6.0, 4, key=1, done=0, sweeps=10),
        "bicgstab": lambda: qcd.propagator.job(gauge, quark, qcd.Action(kappa=0.13, csw=1.0), policy="fused"),
    }


def submit_until(client: Client, job: Job, name: str, blocks) -> list:
    """Submit the job's programs up to the one of that name, and give that one's first tasks."""
    submission, answer = Submission(client, "start", None, "cpu", Observer(), None), None
    while True:
        request = job.send(answer)
        answer = RESOURCES if isinstance(request, Survey) else None
        if isinstance(request, Program):
            assert request.blocks == MEMBERS
            futures = GangTasks(request, submission, TEAM).first_burst()
            if request.name == name:
                return futures
            answer = Outcome(dict.fromkeys(request.outputs, blocks), {})


def bytes_for(key, dask_scheduler) -> int:
    """The scheduler's message that starts a member, and the list of the gang's workers that it sends before."""
    if key not in dask_scheduler.tasks:
        return 0
    task = dask_scheduler.tasks[key]
    messages = [{"run_spec": ToPickle(task.run_spec), "annotations": task.annotations}, list(TEAM)]
    return sum(memoryview(frame).nbytes for frame in protocol.dumps(messages))


def measure() -> Iterator[tuple[str, float, int]]:
    """Each program's name, the seconds until the scheduler has its tasks, and the bytes for a member."""
    with LocalCluster(n_workers=0, processes=False, dashboard_address=None) as cluster, Client(cluster) as client:
        blocks = tuple(client.map(abs, range(MEMBERS)))
        for name, start in jobs(blocks).items():
            began = time.perf_counter()
            futures = submit_until(client, start(), name, blocks)
            while not (size := client.run_on_scheduler(bytes_for, futures[MEMBERS // 2].key)):
                time.sleep(0.01)
            yield name, time.perf_counter() - began, size


def starting(device: str) -> Iterator[Row]:
    for name, seconds, size in measure():
        yield Row(f"building and sending '{name}' for {MEMBERS:,} blocks", seconds, "s", 1.0, at_most=True)
        yield Row(f"'{name}' for {MEMBERS:,} blocks, to each member", size / 1e3, "kB", 100, at_most=True)


if __name__ == "__main__":
    main({"starting": starting})
