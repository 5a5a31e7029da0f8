"""The part of cuda-core that dask-cuda and green contexts use."""

from types import SimpleNamespace

from tests.simulated_gpu import cards as _cards
from tests.simulated_gpu import streams as _streams

ContextOptions = SMResourceOptions = SimpleNamespace


class _Multiprocessors:
    def __init__(self, count):
        self.sm_count = count

    def split(self, options):
        if (left := self.sm_count - sum(options.count)) < 0:
            raise RuntimeError("CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION")
        return list(map(_Multiprocessors, options.count)), _Multiprocessors(left)


class Device:
    def __init__(self, number=None):
        self._number = _cards.current_number() if number is None else number
        self.name = _cards.visible()[self._number].name
        self.resources = SimpleNamespace(sm=_Multiprocessors(_cards.MULTIPROCESSORS))

    def set_current(self):
        _cards.choose(self._number)

    def create_context(self, options):
        def create_stream():
            stream = _streams.Stream(non_blocking=True)
            stream.multiprocessors = sum(part.sm_count for part in options.resources)
            return SimpleNamespace(handle=stream.ptr, owned=stream)

        return SimpleNamespace(create_stream=create_stream)
