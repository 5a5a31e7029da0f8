"""`hpcflow doctor`: tries each part that a run depends on."""

from __future__ import annotations

from collections.abc import Iterator

import typer

from hpcflow.errors import DeviceError
from hpcflow_cli.findings import Finding, attempt
from hpcflow_cli.printing import AsJson, show_json, show_table, size
from hpcflow_cli.workflows import Cluster, DeviceKind


def _versions() -> str:
    import platform

    import distributed
    import llvmlite
    import numpy

    import hpcflow

    versions = (f"{package.__name__} {package.__version__}" for package in (hpcflow, distributed, numpy, llvmlite))
    return ", ".join([f"Python {platform.python_version()}", *versions])


def _machine() -> str:
    import platform

    from distributed.system import MEMORY_LIMIT

    from hpcflow.machine import usable_cores

    return f"{platform.system()} {platform.machine()}, {usable_cores()} usable cores, {size(MEMORY_LIMIT)} of memory"


def _ops() -> str:
    from pkgutil import resolve_name

    from hpcflow.ops import all_ops

    return f"all {len([resolve_name(op.declared.runs) for op in all_ops().values()])} load"


def _cpu() -> str:
    from hpcflow.kernel import get_device
    from hpcflow.kernel.self_test import try_device

    try_device(get_device("cpu"))
    return "a kernel compiled, and gave the right result"


def _gpu(required: bool) -> Finding:
    from hpcflow.cluster.workers.gpu_probe import find_cards

    try:
        cards = find_cards()
    except DeviceError as error:
        return Finding("gpu", "FAILED" if required else "none", str(error))
    return Finding("gpu", "ok", ", ".join(f"{card.name} with {size(card.memory)}" for card in cards))


def _folder() -> str:
    import shutil
    import tempfile
    from contextlib import closing
    from pathlib import Path

    from hpcflow.store import FileLocks

    with tempfile.TemporaryDirectory(dir=".") as folder, closing(FileLocks(Path(folder, "lock"))) as locks:
        locks.take()
    locking = (
        "has locks" if locks.real else "has no locks, so runs that share a store here may repeat each other's work"
    )
    return f"is writable, {locking}, and has {size(shutil.disk_usage('.').free)} free"


def _findings(cluster: str | None, device: str) -> Iterator[Finding]:
    from hpcflow.cluster import local_cluster, open_cluster
    from hpcflow.cluster.ranks.rank_process import join_ranks
    from hpcflow_cli.doctor_cluster import examine_cluster

    for name, check in {"versions": _versions, "machine": _machine, "this folder": _folder, "ops": _ops}.items():
        yield attempt(name, check)
    if cluster is not None:
        yield from examine_cluster(lambda: open_cluster(cluster, device=device), device, cluster)
        return
    if device != "cpu":
        yield (gpu := _gpu(required=device == "gpu"))
        device = "gpu" if gpu.state == "ok" else "cpu"
    # Two CPU workers are the fewest that exchange anything. They are forked, so they start before any kernel runs here.
    workers = 2 if device == "cpu" and not join_ranks() else None
    yield from examine_cluster(lambda: local_cluster(workers, None, device, False), device)
    yield attempt("cpu", _cpu)


def doctor(cluster: Cluster = None, device: DeviceKind = "auto", as_json: AsJson = False) -> None:
    """Check that this machine, or a cluster, can run workflows."""
    findings = list(_findings(cluster, device))
    if as_json:
        show_json({name: {"state": state, "detail": detail} for name, state, detail in findings})
    else:
        show_table(["check", "", ""], findings)
    raise typer.Exit(int(any(finding.state == "FAILED" for finding in findings)))
