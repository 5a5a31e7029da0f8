"""The part of NVML that distributed and dask-cuda use. It ignores CUDA_VISIBLE_DEVICES, as the real one does."""

import os as _os
from types import SimpleNamespace as _Values

from tests.simulated_gpu import cards as _cards

NVML_DEVICE_MIG_DISABLE, NVML_DEVICE_MIG_ENABLE = 0, 1


class NVMLError(Exception):
    pass


NVMLError_LibraryNotFound, NVMLError_DriverNotLoaded, NVMLError_Unknown, NVMLError_NotSupported = (
    type(name, (NVMLError,), {}) for name in ("LibraryNotFound", "DriverNotLoaded", "Unknown", "NotSupported")
)


def nvmlInit():
    if not _cards.installed():
        raise NVMLError_LibraryNotFound


def nvmlDeviceGetCount():
    return len(_cards.installed())


def nvmlDeviceGetHandleByIndex(index):
    if not 0 <= int(index) < nvmlDeviceGetCount():
        raise NVMLError("Invalid Argument")
    return _cards.installed()[int(index)]


def nvmlDeviceGetHandleByUUID(uuid):
    [card] = (card for card in _cards.installed() if card.uuid == _os.fsdecode(uuid))
    return card


def nvmlDeviceGetName(card):
    return card.name


def nvmlDeviceGetUUID(card):
    return card.uuid


def nvmlDeviceIsMigDeviceHandle(card):
    return False


def nvmlDeviceGetMemoryInfo(card):
    return _Values(total=card.memory, used=0, free=card.memory)


def nvmlDeviceGetUtilizationRates(card):
    return _Values(gpu=0)


def nvmlDeviceGetMigMode(card):
    return [NVML_DEVICE_MIG_DISABLE] * 2


def nvmlDeviceGetComputeRunningProcesses(card):
    return []


def nvmlDeviceGetCpuAffinity(card, words):
    """Every core is near every card, unless the machine does not tell, as some virtual ones do not."""
    if "SIMULATED_GPU_NO_AFFINITY" in _os.environ:
        raise NVMLError_NotSupported
    return [(2 ** _os.cpu_count() - 1) >> 64 * k & 2**64 - 1 for k in range(words)]
