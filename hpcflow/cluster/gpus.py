"""Finding this machine's GPUs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from hpcflow.errors import DeviceError


@dataclass(frozen=True)
class Card:
    """A GPU, with its `index` as CUDA_VISIBLE_DEVICES spells it."""

    index: str
    name: str
    memory: int


def find_cards() -> list[Card]:
    """The GPUs on which CuPy works, or a DeviceError that says why there is none.

    Another process tries them, so that this one holds no CUDA context and survives a broken driver.
    """
    if find_spec("cupy") is None:
        raise DeviceError("CuPy is not installed (it comes with the extra cuda12 or cuda13)")
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.report()"
    try:
        probe = subprocess.run([sys.executable, "-c", code, *sys.path], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        raise DeviceError("the CUDA driver did not answer in 120 s") from None
    if probe.returncode:
        raise DeviceError((probe.stderr.strip().splitlines() or ["the CUDA driver crashed"])[-1])
    return [Card(*card) for card in json.loads(probe.stdout.splitlines()[-1])]


def report() -> None:
    try:
        import cupy
        from cuda.bindings import driver  # noqa: F401  (the kernels launch through it)

        runtime, visible = cupy.cuda.runtime, os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = [runtime.getDeviceProperties(number) for number in range(runtime.getDeviceCount())]
        cupy.empty(1)
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    indices = visible.split(",") if visible else range(len(cards))
    found = [(str(k).strip(), c["name"].decode(), c["totalGlobalMem"]) for k, c in zip(indices, cards, strict=False)]
    print(json.dumps(found))
