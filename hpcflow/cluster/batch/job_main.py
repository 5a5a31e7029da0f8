"""What a batch job runs with `python -m`, with dask-jobqueue's arguments and `--orders FILE`."""

from __future__ import annotations

import argparse
import pickle
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from hpcflow.cluster.workers.process import Contact
from hpcflow.cluster.workers.supervisor import POLL, on_sigterm, supervise
from hpcflow.cluster.workers.worker_specs import choose_cards, divide_machine
from hpcflow.errors import HpcflowError


@dataclass(frozen=True)
class Orders:
    """They hold the cluster's key, so they travel in a private file rather than on a command line."""

    contact: Contact
    device: str
    workers: int
    threads: int
    memory: int
    lifetime: float


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--name", required=True)
    parser.add_argument("--orders", type=Path, required=True)
    parser.add_argument("--started", type=float, required=True, help="when the job's script began")
    options = parser.parse_known_args()[0]
    if not options.orders.exists():
        sys.exit(f"There is no {options.orders}: the run has ended, or this node does not share that folder.")
    orders: Orders = pickle.loads(options.orders.read_bytes())
    try:
        seats = divide_machine(choose_cards(orders.device)[0], orders.workers, orders.threads, memory=orders.memory)
    except HpcflowError as error:
        sys.exit(str(error))
    terminated = on_sigterm()

    def wanted() -> bool:
        time.sleep(POLL)
        return not terminated.is_set()

    with tempfile.TemporaryDirectory(prefix="hpcflow-") as folder:
        contact = replace(orders.contact, folder=folder, retire_at=options.started + orders.lifetime)
        served = supervise([replace(seat, name=f"{options.name}-{seat.name}") for seat in seats], contact, wanted)
    sys.exit(0 if served else "The workers could not start.")


if __name__ == "__main__":
    main()
