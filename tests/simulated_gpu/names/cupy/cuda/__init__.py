from cupy.cuda import runtime
from tests.simulated_gpu.memory import allocate_pinned as alloc_pinned_memory
from tests.simulated_gpu.streams import Stream
from tests.simulated_gpu.streams import by_handle as ExternalStream
from tests.simulated_gpu.streams import current as get_current_stream

__all__ = ["ExternalStream", "Stream", "alloc_pinned_memory", "get_current_stream", "runtime"]


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
