"""`hpcflow doctor`: tries each part that a run depends on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import typer

from hpcflow.errors import DeviceError
from hpcflow_cli.printing import AsJson, show_json, show_table, size


def _versions() -> str:
    import platform
    from importlib.metadata import version

    packages = ("dask-hpcflow", "distributed", "numpy", "llvmlite")
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in packages)])


def _machine() -> str:
    import platform

    from distributed.system import MEMORY_LIMIT

    from hpcflow.machine import usable_cores

    return f"{platform.system()} {platform.machine()}, {usable_cores()} usable cores, {size(MEMORY_LIMIT)} of memory"


def _ops() -> str:
    from pkgutil import resolve_name

    from hpcflow.ops import all_ops

    return f"all {len([resolve_name(op.declared.runs) for op in all_ops().values()])} load"


def _kernel(kind: str) -> str:
    import numpy as np

    from hpcflow.kernel import get_device, launch, par
    from hpcflow.kernel.arrays import to_host

    def double(thread: Any, x: Any, n: Any) -> None:
        for i in thread.partition(n):
            x[i] = x[i] + x[i]

    values = get_device(kind).xp.arange(1000.0)
    launch(double, par(), values, values.size)
    if not np.array_equal(to_host(values), 2 * np.arange(1000.0)):
        raise ArithmeticError("a kernel gave a wrong result")
    return "a kernel compiled, and gave the right result"


def _cluster() -> str:
    import numpy as np

    from hpcflow.cluster import local_cluster
    from hpcflow.field import Distribution, Field
    from hpcflow.program import redistribute, run

    whole = np.arange(16.0).reshape(4, 4)
    rows, columns = Field.from_numpy(whole, Distribution.even([4, 4], [2, 1])), Distribution.even([4, 4], [1, 2])
    with local_cluster(workers=2, device="cpu", dashboard=False):
        if not np.array_equal(run(lambda: redistribute.job(rows, columns), "gang"), whole):
            raise ArithmeticError("an exchange between two workers gave a wrong result")
    return "two workers started, and exchanged blocks as a gang"


def _folder() -> str:
    import shutil
    import tempfile
    from contextlib import closing
    from pathlib import Path

    from hpcflow.store import Locks

    with tempfile.TemporaryDirectory(dir=".") as folder, closing(Locks(Path(folder, "lock"))) as locks:
        locks.take()
    locking = (
        "has locks" if locks.real else "has no locks, so runs that share a store here may repeat each other's work"
    )
    return f"is writable, {locking}, and has {size(shutil.disk_usage('.').free)} free"


_CHECKS: dict[str, Callable[[], str]] = {
    "versions": _versions,
    "machine": _machine,
    "this folder": _folder,
    "cluster": _cluster,
    "ops": _ops,
    "cpu": lambda: _kernel("cpu"),
    "gpu": lambda: _kernel("gpu"),
}


def doctor(as_json: AsJson = False) -> None:
    """Check that this machine can run workflows."""
    found = {}
    for name, check in _CHECKS.items():
        try:
            found[name] = {"state": "ok", "detail": check()}
        except Exception as error:
            optional = name == "gpu" and isinstance(error, DeviceError)
            found[name] = {"state": "none" if optional else "FAILED", "detail": str(error)}
    if as_json:
        show_json(found)
    else:
        show_table(["check", "", ""], ([name, *outcome.values()] for name, outcome in found.items()))
    raise typer.Exit(int(any(outcome["state"] == "FAILED" for outcome in found.values())))
