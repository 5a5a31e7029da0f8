"""The doctor's checks of a cluster: each worker, and each way in which arrays travel between workers."""

from __future__ import annotations

import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Client

from hpcflow.cluster import describe
from hpcflow.cluster.connecting import profile_of
from hpcflow.cluster.profile import Batch
from hpcflow.contexts import WorkerInfo, contexts
from hpcflow.contexts.client.handshake import handshake, shake_hands
from hpcflow.errors import InputError
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.driver.self_tests import pass_around
from hpcflow.program.lowering.worker_traits import WorkerTraits, are_one_world, transports_of, try_worker
from hpcflow.store import Store
from hpcflow_cli.findings import Finding, attempt
from hpcflow_cli.printing import counted

TIMEOUT_SECONDS = 120

_WORKER_FIXES = {
    "cpu": "Install this project again in that worker's environment.",
    "gpu": "Run `hpcflow doctor --device gpu` on that host, in the worker's environment.",
}
_ROUTE_FIXES = {
    "tasks": "Let the workers reach each other's ports, and give them all the same environment.",
    "connections": "Let the workers reach each other's ports, as by choosing another `interface` in the profile.",
    "mpi": "Let MPI use a network that joins all hosts. On GPUs, try DASK_HPCFLOW__MPI__DEVICE_BUFFERS=False.",
    "shared-memory": "Let this user's processes open each other's files under /proc, or raise `ulimit -l`.",
    "cuda-ipc": "Start a host's workers in one job or container, or let each see only its own card.",
}


def examine_cluster(
    start: Callable[[], AbstractContextManager[Client]], device: str, name: str | None = None
) -> Iterator[Finding]:
    """Start or reach a cluster, and check it. With a `device` of "cpu" or "gpu", only those workers are tried.

    `name` is the value of `--cluster`.
    """
    with ExitStack() as stack:
        try:
            client = stack.enter_context(start())
            _finish(client, shake_hands, client)
            (description := describe(client)).require(device)
        except Exception as error:
            yield Finding("cluster", "FAILED", str(error))
            return
        if not description.workers:
            yield Finding("cluster", "FAILED", "it has no worker to try. Try again once one has started.")
            return
        yield Finding("cluster", "ok", f"{description}, running this same hpcflow")
        if name and isinstance(profile := profile_of(name), Batch):
            yield _examine_jobs(profile, description.workers)
        yield attempt("shared folder", partial(_finish, client, _share_folder, client))
        workers = contexts(client)[0].workers
        for kind in sorted({worker.device for worker in workers} if device == "auto" else {device}):
            yield from _examine_workers(client, [worker for worker in workers if worker.device == kind])


def _examine_jobs(profile: Batch, workers: int) -> Finding:
    """Whether the jobs that the cluster starts with are whole, and enough to try the ways between jobs."""
    jobs = max(profile.jobs.min, 1)
    if workers < (expected := jobs * profile.workers_per_job):
        why = f"only {workers} of {expected} workers have joined. See the jobs' logs, and the profile's `interface`."
        return Finding("jobs", "FAILED", why)
    if jobs == 1 < profile.jobs.max:
        return Finding("jobs", "none", "only one was started. To try the ways between jobs too, set jobs.min to 2.")
    return Finding("jobs", "ok", f"every worker of {counted(jobs, 'job')} has joined")


def _finish(client: Client, work: Callable[..., Awaitable[Any]], *arguments: Any, **keywords: Any) -> Any:
    try:
        return client.sync(work, *arguments, callback_timeout=TIMEOUT_SECONDS, **keywords)
    except TimeoutError:
        raise TimeoutError(f"no answer came in {TIMEOUT_SECONDS} s, so the workers are busy or stuck") from None


async def _share_folder(client: Client) -> str:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        async with handshake(client, Store(Path(folder).resolve())):
            return "every worker can write to a store in this folder"


def _examine_workers(client: Client, workers: Sequence[WorkerInfo]) -> Iterator[Finding]:
    """Try a kernel on each of the `workers`, which are all of one kind, and then each route between them."""
    kind, traits = workers[0].device, list[WorkerTraits]()

    async def examine(worker: WorkerInfo) -> str:
        traits.extend((await client.run(try_worker, kind, workers=[worker.address])).values())
        return f"a kernel compiled for its {kind.upper()}, and gave the right result"

    for worker in workers:
        yield attempt(f"worker {worker.address}", partial(_finish, client, examine, worker), _WORKER_FIXES[kind])
    if len(traits) == len(workers):
        applies = {"cuda-ipc": kind == "gpu", "mpi": are_one_world(traits)}
        for route in _ROUTE_FIXES:
            if applies.get(route, True):
                yield _examine_route(client, kind, route, traits)


def _examine_route(client: Client, kind: str, route: str, traits: Sequence[WorkerTraits]) -> Finding:
    """Send arrays round the workers by one route: a gang's transport, or "tasks" for Dask's own transfers."""
    name, transport = f"{kind.upper()} {route}", None if route == "tasks" else route
    try:
        if transport and (len(traits) == 1 or transport not in transports_of(traits, transport)):
            return Finding(name, "none", "not needed, as no two workers could use it")
    except InputError:
        return Finding(name, "none", "not used, as the workers of a host do not all reach each other's cards")

    def send() -> str:
        driver = Driver(client, "gang" if transport else "graph", kind)
        _finish(client, driver.run, partial(pass_around, transport), name="doctor")
        return "arrays went from worker to worker and came back here unchanged"

    return attempt(name, send, _ROUTE_FIXES[route])
