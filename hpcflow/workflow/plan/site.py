"""A cluster as an estimate sees it, from its profile alone."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from hpcflow.cluster.profile import Batch, Local, read_profile, resized
from hpcflow.errors import InputError
from hpcflow.machine import usable_cores, usable_memory
from hpcflow.program import Resources
from hpcflow.program.spreading import fill_hosts

_USUAL_GPU_MEMORY = 40 * 10**9


@dataclass(frozen=True)
class Site:
    """At most `nodes` nodes, which are paid for in jobs of `nodes_per_job` that last up to `walltime` seconds.

    A node has `workers` workers, each with `memory` bytes. `guessed` says what the profile left open.
    """

    device: str
    nodes: int
    nodes_per_job: int
    workers: int
    threads: int
    memory: int
    walltime: float | None
    guessed: tuple[str, ...] = ()

    def resources(self, workers: int) -> Resources:
        """So many workers, on as few of its nodes as possible."""
        hosts = fill_hosts([self.workers] * self.nodes_for(workers), workers)
        return Resources(workers, self.device, self.threads, self.memory, 32, len(hosts) == 1, hosts)

    def nodes_for(self, workers: int) -> int:
        return -(-workers // self.workers)


def read_site(path: str | os.PathLike[str], workers: int | None = None) -> Site:
    """The site that a profile describes. `workers` replaces those of a local profile."""
    wanted = "an estimate reaches no cluster, so it needs a profile that describes the nodes, such as one of kind slurm"
    if "://" in os.fspath(path) or not (Path(path).suffix or Path(path).exists()):
        raise InputError(f"'{path}' is not a profile's file: {wanted}")
    profile = resized(read_profile(Path(path)), workers=workers)
    if not isinstance(profile, Batch | Local):
        raise InputError(f"{path} only says where a scheduler is: {wanted}")
    on_gpus, threads, guessed = profile.device == "gpu", profile.threads or 1, []
    on_gpus |= (profile.kind, profile.device) == ("cuda", "auto")
    count = profile.workers or (1 if on_gpus else max(1, usable_cores() // threads))
    if on_gpus and not profile.workers:
        guessed.append("the machine has one GPU; the profile's `workers` can say")
    if on_gpus and not profile.gpu_memory:
        guessed.append(f"a GPU has {_USUAL_GPU_MEMORY / 1e9:.0f} GB; the profile's `gpu_memory` can say")
    memory = (profile.gpu_memory or _USUAL_GPU_MEMORY) if on_gpus else (profile.memory or usable_memory()) // count
    each, jobs, walltime = (
        (profile.nodes, profile.jobs.max, profile.walltime) if isinstance(profile, Batch) else (1, 1, None)
    )
    return Site(
        "gpu" if on_gpus else "cpu", each * jobs, each, count, threads, max(memory, 1), walltime, tuple(guessed)
    )
