"""What a batch job runs with `python -m`. It starts its workers with `supervise`, just as a local cluster does."""

from __future__ import annotations

import argparse
import pickle
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from hpcflow.cluster.workers.process import WorkerOptions
from hpcflow.cluster.workers.supervisor import POLL, on_sigterm, supervise
from hpcflow.cluster.workers.worker_specs import choose_cards, divide_machine
from hpcflow.errors import HpcflowError


@dataclass(frozen=True)
class JobSpec:
    """The workers that one job starts. This holds the cluster's key, so it travels in a private file."""

    options: WorkerOptions
    device: str
    workers: int
    threads: int
    memory: int
    lifetime: float


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True)
    parser.add_argument("--job-spec", type=Path, required=True)
    parser.add_argument("--started", type=float, required=True, help="when the job's script began")
    arguments = parser.parse_known_args()[0]
    if not arguments.job_spec.exists():
        sys.exit(f"There is no {arguments.job_spec}: the run has ended, or this node does not share that folder.")
    job: JobSpec = pickle.loads(arguments.job_spec.read_bytes())
    try:
        specs = divide_machine(choose_cards(job.device)[0], job.workers, job.threads, memory=job.memory)
    except HpcflowError as error:
        sys.exit(str(error))
    terminated = on_sigterm()

    def wanted() -> bool:
        time.sleep(POLL)
        return not terminated.is_set()

    with tempfile.TemporaryDirectory(prefix="hpcflow-") as folder:
        options = replace(job.options, folder=folder, retire_at=arguments.started + job.lifetime)
        served = supervise([replace(spec, name=f"{arguments.name}-{spec.name}") for spec in specs], options, wanted)
    sys.exit(0 if served else "The workers could not start.")


if __name__ == "__main__":
    main()
