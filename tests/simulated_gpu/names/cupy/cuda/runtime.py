from tests.simulated_gpu import cards as _cards
from tests.simulated_gpu import memory as _memory
from tests.simulated_gpu import streams as _streams

CUDARuntimeError = _cards.CUDARuntimeError
memcpyDefault = 4
streamCaptureModeThreadLocal = 1

driverGetVersion, getDevice, setDevice = _cards.driver_version, _cards.current_number, _cards.choose
deviceSynchronize, memcpyAsync = _streams.synchronize_all, _memory.copy_async
hostRegister, hostUnregister = _memory.pin, _memory.unpin
ipcGetMemHandle, ipcOpenMemHandle, ipcCloseMemHandle = _memory.export, _memory.open_handle, _memory.close_handle

_allocations = {}


def getDeviceCount():
    return len(_cards.visible())


def getDeviceProperties(number):
    card = _cards.visible()[number]
    major, minor = _cards.CAPABILITIES[card.model]
    return {
        "name": card.name.encode(),
        "major": major,
        "minor": minor,
        "multiProcessorCount": _cards.MULTIPROCESSORS,
        "sharedMemPerBlockOptin": 163 << 10,
        "totalGlobalMem": card.memory,
    }


def deviceGetPCIBusId(number):
    return f"0000:{_cards.visible()[number].slot + 1:02x}:00.0"


def deviceCanAccessPeer(number, other):
    return int(_cards.visible()[number] != _cards.visible()[other])


def malloc(size):
    allocation = _memory.Allocation(size, offset=0)
    _allocations[allocation.ptr] = allocation
    return allocation.ptr


def free(address):
    _cards.current()
    if address:
        deviceSynchronize()
        del _allocations[address]
