"""What Dask needs in order to move results between the workers of a GPU cluster.

Its own serialisers for CuPy need Numba or RMM, and dask-cuda installs neither. And when a worker cannot receive a
result, Dask leaves the tasks that need it waiting for ever.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from distributed.core import error_message
from distributed.protocol import dask_deserialize, dask_serialize
from distributed.worker import Worker

from hpcflow.errors import HpcflowError


def serialise_device_arrays(to_card: bool = True) -> None:
    """Let this process send and receive CuPy arrays. Without a card, or without `to_card`, it receives NumPy's."""

    def register() -> None:
        import cupy

        with suppress(ImportError):  # Where Dask's own can be imported, they also cover UCX and sparse matrices.
            import_module("distributed.protocol.cupy")
        dask_serialize.register(cupy.ndarray, _to_frames)
        dask_deserialize.register(cupy.ndarray, partial(_from_frames, to_card))

    if sys.modules.get("cupy"):
        register()
    else:
        dask_serialize.register_lazy("cupy", register)
        dask_deserialize.register_lazy("cupy", register)


def _to_frames(array: Any) -> tuple[dict[str, Any], list[Any]]:
    """In the format of Dask's own serialiser, so that the other end may use either."""
    host = array.get(order="C")
    return {"shape": host.shape, "typestr": host.dtype.str, "strides": host.strides}, [host.ravel().view("u1").data]


def _from_frames(to_card: bool, header: dict[str, Any], frames: list[Any]) -> Any:
    import cupy

    host = np.ndarray(header["shape"], header["typestr"], frames[0], strides=header["strides"])
    return cupy.asarray(host, blocking=True) if to_card and cupy.cuda.is_available() else host


def fail_dependents(worker: Worker, key: Any) -> None:
    """Report the tasks that wait on this worker for a result whose transfer has failed."""
    missing = worker.state.tasks[key]
    cause = missing.exception_text[:2000]
    failure = error_message(HpcflowError(f"the result {key} could not be sent to the worker {worker.address}: {cause}"))
    for task in missing.dependents:
        if task.state == "waiting":
            where: dict[str, object] = {"key": task.key, "run_id": task.run_id, "thread": None, "startstops": []}
            worker.batched_send({"op": "task-erred", "stimulus_id": "hpcflow-transfer-failed", **where, **failure})
