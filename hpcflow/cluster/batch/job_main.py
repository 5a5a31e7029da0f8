"""What a batch job runs with `python -m`. Its workers start as a local cluster's do, or as a launcher's ranks."""

from __future__ import annotations

import argparse
import pickle
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from hpcflow.cluster.ranks.rank_process import join_ranks
from hpcflow.cluster.ranks.rank_specs import divide_hosts
from hpcflow.cluster.workers.process import WorkerOptions
from hpcflow.cluster.workers.supervisor import POLL, on_sigterm, supervise
from hpcflow.cluster.workers.worker_specs import WorkerSpec, choose_cards, divide_machine
from hpcflow.errors import HpcflowError

RETIREMENT_SECONDS = 120  # A rank that has retired waits this long for the others to hand over their results.


@dataclass(frozen=True)
class JobSpec:
    """The workers that one job starts. This holds the cluster's key, so it travels in a private file."""

    options: WorkerOptions
    device: str
    workers: int
    threads: int
    memory: int
    lifetime: float
    nodes: int


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True)
    parser.add_argument("--job-spec", type=Path, required=True)
    parser.add_argument("--started", type=float, required=True, help="when the job's script began")
    arguments = parser.parse_known_args()[0]
    if not arguments.job_spec.exists():
        sys.exit(f"There is no {arguments.job_spec}: the run has ended, or this node does not share that folder.")
    job: JobSpec = pickle.loads(arguments.job_spec.read_bytes())
    options = replace(job.options, retire_at=arguments.started + job.lifetime)
    try:
        sys.exit((_serve_as_ranks if job.nodes > 1 else _supervise_node)(job, arguments.name, options))
    except HpcflowError as error:
        sys.exit(str(error))


def _supervise_node(job: JobSpec, name: str, options: WorkerOptions) -> int:
    specs = divide_machine(choose_cards(job.device)[0], job.workers, job.threads, memory=job.memory)
    terminated = on_sigterm()

    def wanted() -> bool:
        time.sleep(POLL)
        return not terminated.is_set()

    with tempfile.TemporaryDirectory(prefix="hpcflow-") as folder:
        if not supervise(_named(name, specs), replace(options, folder=folder), wanted):
            raise HpcflowError("The workers could not start.")
    return 0


def _serve_as_ranks(job: JobSpec, name: str, options: WorkerOptions) -> int:
    if not (rank_zero := join_ranks(RETIREMENT_SECONDS, include_command=False)):
        raise HpcflowError("The profile's launcher started no ranks. Name one such as `srun --mpi=pmix` or `mpirun`.")
    rank_zero.send(job.device)
    specs = divide_hosts(rank_zero.receive(), job.threads, job.memory)
    rank_zero.send([(spec, options) for spec in _named(name, specs)])
    return rank_zero.serve()


def _named(job: str, specs: list[WorkerSpec]) -> list[WorkerSpec]:
    return [replace(spec, name=f"{job}-{spec.name}") for spec in specs]


if __name__ == "__main__":
    main()
