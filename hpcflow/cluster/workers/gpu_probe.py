"""Finding the GPUs of this machine on which a worker would work."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import astuple, dataclass
from importlib import import_module
from importlib.util import find_spec

from hpcflow.errors import DeviceError

PROBE_SECONDS = 120


@dataclass(frozen=True)
class Card:
    """A GPU, with its `index` as CUDA_VISIBLE_DEVICES spells it.

    Ranks that are each confined to a card all call theirs 0, so only the address on the `bus` tells them apart.
    """

    index: str
    name: str
    memory: int
    bus: str = ""


def find_cards() -> list[Card]:
    """The GPUs that can run our kernels, or a DeviceError that says why there is none.

    Another process tries them, so that this one holds no CUDA context and survives a broken driver.
    """
    if find_spec("cupy") is None:
        raise DeviceError("CuPy is not installed (it comes with the extra cuda12 or cuda13)")
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.report()"
    command = [sys.executable, "-c", code, *sys.path]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the CUDA driver did not answer in {PROBE_SECONDS} s") from None
    if probe.returncode:
        raise DeviceError((probe.stderr.strip().splitlines() or ["the CUDA driver crashed"])[-1])
    return [Card(*card) for card in json.loads(probe.stdout.splitlines()[-1])]


def report() -> None:
    """Runs in the process that `find_cards` starts: print the usable cards as JSON, or exit with a reason."""
    try:
        cards = _usable_cards()
        _require_working_dask_cuda()
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    print(json.dumps(list(map(astuple, cards))))


def _usable_cards() -> list[Card]:
    """The cards that NVRTC compiles for. The first of them must also run a trial kernel."""
    from hpcflow.kernel.cuda import gpu
    from hpcflow.kernel.self_test import try_device

    count, visible = gpu.count_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    indices = [word.strip() for word in visible.split(",")] if visible else list(map(str, range(count)))
    runtime = import_module("cupy").cuda.runtime
    cards, refusals = dict[int, Card](), []
    for number in range(count):
        try:
            found = gpu.supported_card(number)
            bus = runtime.deviceGetPCIBusId(number)
            cards[number] = Card(indices[number], found["name"].decode(), found["totalGlobalMem"], bus)
        except DeviceError as refusal:
            refusals.append(refusal)
    if not cards:
        raise refusals[0]
    runtime.setDevice(min(cards))
    try_device(gpu.Gpu())
    return list(cards.values())


def _require_working_dask_cuda() -> None:
    """Refuse a dask-cuda that cannot be imported, such as the old one that pip pairs with the latest Dask."""
    try:
        if find_spec("dask_cuda"):
            import_module("dask_cuda.device_host_file")
    except Exception as error:
        raise DeviceError(
            f"dask-cuda cannot be imported ({error}): install this project again with its extra cuda12 or cuda13, "
            "which takes a dask-cuda and a Dask that fit each other"
        ) from None
