from cupy.cuda import runtime
from tests.simulated_gpu.streams import Stream
from tests.simulated_gpu.streams import by_handle as ExternalStream
from tests.simulated_gpu.streams import current as get_current_stream

__all__ = ["ExternalStream", "Stream", "get_current_stream", "runtime"]


def is_available():
    try:
        return runtime.getDeviceCount() > 0
    except runtime.CUDARuntimeError:
        return False
