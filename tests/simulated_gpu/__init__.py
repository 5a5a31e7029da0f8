"""A strict model of CUDA cards, for tests on machines that have none.

`names/` holds CuPy, NVML and the CUDA driver under their own names. A process with that folder on its path sees the
cards that `SIMULATED_GPUS` lists, and the product cannot tell them from real ones. Dask, dask-cuda and NVRTC are real.

| module | what it models |
|---|---|
| cards | which cards a process sees |
| streams | streams, events and graphs, whose work runs as late as CUDA allows |
| memory | device memory, which is limited and starts as rubbish; pinned memory; IPC |
| arrays | CuPy's arrays and functions, and what they refuse |
| driver, kernels | loading and launching kernels, whose CUDA C is compiled for the host |
| event_log | a record of what each card did, for tests to assert on |

It says nothing about speed, and is no proof that a card works.
"""

import os
from pathlib import Path

NAMES = Path(__file__).parent / "names"
ROOT = NAMES.parents[2]
DASK_CUDA = ROOT / ".venv/dask-cuda"
"""Where `make test` puts dask-cuda, with the Dask that it pins."""


def environment(cards, event_log, **more):
    """The environment of a process that sees the cards in these slots, such as "0,1"."""
    path = [NAMES, *[DASK_CUDA] * DASK_CUDA.is_dir(), ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "SIMULATED_GPUS": cards,
        "SIMULATED_GPU_LOG": str(event_log),
        "HPCFLOW_CACHE": str(ROOT / ".kernel_cache/simulated"),  # Its cubins would not suit a real card's runs.
    }
    return {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | ours | more
