"""Which cards a process sees.

`SIMULATED_GPUS` lists the slots of the cards that the process may open, as a job's control group does: "0,1,2,3" on a
whole node, "2" for a job that has the third card alone, and nothing on a login node. A slot may name its model, as in
"0:V100". NVML numbers them from 0, and `CUDA_VISIBLE_DEVICES` then picks by those numbers or by UUID.
"""

import os
import socket
import threading
from typing import NamedTuple

CAPABILITIES = {"V100": (7, 0), "A100": (8, 0)}
MULTIPROCESSORS = 16


class CUDARuntimeError(RuntimeError):
    pass


class Card(NamedTuple):
    slot: int
    model: str

    @property
    def name(self):
        return f"Simulated {self.model}"

    @property
    def place(self):
        return f"{socket.gethostname()}:{self.slot}"

    @property
    def uuid(self):
        return f"GPU-{self.place}"

    @property
    def memory(self):
        return int(os.environ.get("SIMULATED_GPU_BYTES", 4 << 30))


class _Process:
    pid, cards = None, ()


_thread = threading.local()


def installed():
    listed = (word.partition(":") for word in os.environ.get("SIMULATED_GPUS", "").split(",") if word)
    return [Card(int(slot), model or "A100") for slot, _, model in listed]


def driver_version():
    return int(os.environ.get("SIMULATED_GPU_DRIVER", 13000)) if installed() else 0


def visible():
    """CUDA reads its environment once, and does not survive a fork."""
    if _Process.pid is None:
        if driver_version() < 13000:
            raise CUDARuntimeError(
                "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version"
            )
        cards = installed()
        if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            named = {name: card for number, card in enumerate(cards) for name in (str(number), card.uuid)}
            cards = [named[name] for name in chosen.split(",") if name in named]
        _Process.pid, _Process.cards = os.getpid(), cards
    if _Process.pid != os.getpid():
        raise CUDARuntimeError("cudaErrorInitializationError: initialization error")
    if not _Process.cards:
        raise CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return _Process.cards


def current_number():
    visible()
    return getattr(_thread, "number", 0)


def choose(number):
    _thread.number = range(len(visible()))[number]


def current():
    return visible()[current_number()]
