"""The cluster of a launcher's ranks. Its scheduler runs in rank 0's command or script, and lasts as long as that."""

from __future__ import annotations

import atexit
import os
import time
from contextlib import ExitStack
from functools import cache

import dask
from distributed import Client, Security
from distributed.utils import sync

from hpcflow.cluster.ranks.ending_mpirun import end_mpirun_later
from hpcflow.cluster.ranks.rank_process import START_SECONDS, RankProcess
from hpcflow.cluster.ranks.rank_specs import addresses_of, divide_hosts
from hpcflow.cluster.scheduler import event_loop, private_client, private_scheduler, set_up_scheduler
from hpcflow.cluster.workers.process import WorkerOptions
from hpcflow.cluster.workers.worker_specs import count_by_device, note_on_gpus, require_device
from hpcflow.contexts import protocol
from hpcflow.errors import HpcflowError, InputError


class _RankCluster:
    """A rank cannot be started twice, so all of a script's clients share one cluster."""

    def __init__(self, process: RankProcess) -> None:
        self.process, self.running = process, False

    def start(self, threads: int | None, device: str, dashboard: bool, memory: int | None) -> None:
        self.process.send(device)
        ranks = self.process.receive()
        self.specs, self.memory = divide_hosts(ranks, threads, memory), memory
        alone = len({rank.host for rank in ranks}) == 1
        hosts = ["127.0.0.1"] * len(ranks) if alone else addresses_of(ranks, dask.config.get("hpcflow.interface", None))
        if ranks[0].cores:  # The scheduler would otherwise take all of its time from the worker of rank 0.
            os.sched_setaffinity(0, frozenset().union(*(rank.cores for rank in ranks if rank.host == ranks[0].host)))
        note = note_on_gpus((card for rank in ranks for card in rank.cards), ranks[0].why_no_gpu)
        self.at_exit = stack = ExitStack()
        atexit.register(stack.close)
        self.security, self.loop = Security.temporary(), stack.enter_context(event_loop())
        self.scheduler = scheduler = stack.enter_context(private_scheduler(self.loop, self.security, host=hosts[0]))
        sync(self.loop, set_up_scheduler, scheduler, dashboard, note, count_by_device(self.specs))
        self.watchdog = scheduler.plugins[protocol.PLUGIN].watchdog  # type: ignore[attr-defined]
        self.watchdog.needs_all = True
        stack.callback(self._end_a_broken_world)
        options = [WorkerOptions(scheduler.address, self.security, "", host) for host in hosts]
        self.process.send(list(zip(self.specs, options, strict=True)))
        self.running = True
        self._wait_for_workers([rank.host for rank in ranks])

    def require(self, threads: int | None, device: str, memory: int | None) -> None:
        """Refuse settings other than those with which the workers were started."""
        spec = self.specs[0]
        kind = "gpu" if spec.cards else "cpu"
        if threads not in (None, spec.threads) or device not in ("auto", kind) or memory not in (None, self.memory):
            raise InputError(
                f"The launcher's ranks are already {kind.upper()} workers with threads={spec.threads}, and stay so "
                "until the script ends. Give each of its clusters the same threads, device and memory."
            )

    def _wait_for_workers(self, hosts: list[str]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while len(self.scheduler.running) < len(hosts):
            if self.watchdog.fatal_loss or self.process.has_news() or time.monotonic() > deadline:
                joined = {str(ws.name).partition("-")[0] for ws in list(self.scheduler.running)}
                absent = {host: None for host, spec in zip(hosts, self.specs, strict=True) if spec.name not in joined}
                self.process.kill()
                raise HpcflowError(
                    f"The workers on {', '.join(absent)} did not reach the scheduler at {self.scheduler.address}. "
                    "Name a network that joins all hosts, as in DASK_HPCFLOW__INTERFACE=ib0, "
                    "or set HPCFLOW_LOG=info to see why."
                )
            time.sleep(0.002)

    def _end_a_broken_world(self) -> None:
        """MPI cannot end in order without all of its ranks, so there is nothing to wait for."""
        if self.watchdog.fatal_loss:
            self.process.kill()
            end_mpirun_later()


_cluster_of = cache(_RankCluster)


def rank_cluster(
    process: RankProcess, workers: int | None, threads: int | None, device: str, dashboard: bool, memory: int | None
) -> Client:
    """A new client of the ranks' workers, which the first call starts."""
    require_device(device)
    if workers not in (None, size := process.launch.size):
        raise InputError(
            f"The launcher started {size} ranks, each of which is a worker, but {workers} workers were asked for. "
            "Leave that number out, and give it to the launcher."
        )
    if not (cluster := _cluster_of(process)).running:
        cluster.start(threads, device, dashboard, memory)
    cluster.require(threads, device, memory)
    client = private_client(cluster.scheduler.address, cluster.security, cluster.loop)
    cluster.at_exit.callback(client.close)  # One that is still open must close before its scheduler does.
    return client
