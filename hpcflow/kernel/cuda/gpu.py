"""A CUDA device, through CuPy. Kernels go to CuPy's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.errors import DeviceError
from hpcflow.kernel.arrays import Array, on_gpu
from hpcflow.kernel.cache import cached
from hpcflow.kernel.cuda.codegen import PRELUDE, cuda_source, entry, options, shared_bytes
from hpcflow.kernel.device import CompiledKernel, Device
from hpcflow.kernel.ir.form import Form
from hpcflow.kernel.ir.recorder import TraceError

try:
    import cupy
    from cuda.bindings import driver

    from hpcflow.kernel.cuda import nvrtc
except ImportError as error:
    raise DeviceError(f"a GPU needs {error.name}: install this project with its extra cuda12 or cuda13") from None

_GREEN_CONTEXTS_SINCE = 12040  # A driver for less than CUDA 12.4 lacks even the call that asks about them.


def checked(answer: tuple[Any, ...]) -> Any:
    """The value that a call of the CUDA driver returned, unless its status is an error."""
    if answer[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the CUDA driver reports {answer[0].name}")
    return answer[-1]


def count_cards() -> int:
    """How many cards this process sees. If there is none, the error says what is missing."""
    runtime = cupy.cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if not (driver_version := runtime.driverGetVersion()):
            raise DeviceError("this machine has no CUDA driver") from None
        if (supported := driver_version // 1000) < (installed := nvrtc.version()[0]):
            fix = "install this project with its extra cuda12" if supported == 12 else "the driver needs an update"
            raise DeviceError(f"the driver is for CUDA {supported}, but CUDA {installed} is installed: {fix}") from None
        raise DeviceError(f"CUDA finds no card ({error})") from None


def supported_card(number: int) -> dict[str, Any]:
    """A card's properties, if the installed NVRTC can compile for it."""
    card: dict[str, Any] = cupy.cuda.runtime.getDeviceProperties(number)
    capability, known = 10 * card["major"] + card["minor"], nvrtc.capabilities()
    if capability in known:
        return card
    installed = nvrtc.version()[0]
    if capability > min(known):
        fix = "install this project with its extra cuda13" if installed < 13 else "install a later nvidia-cuda-nvrtc"
    else:
        fix = "install this project with its extra cuda12" if installed > 12 else "it is too old for this project"
    raise DeviceError(
        f"the {card['name'].decode()} is an sm_{capability}, which CUDA {installed} cannot compile for: {fix}"
    )


class _GpuKernel:
    def __init__(self, form: Form, disjoint: bool, cooperative: bool, gpu: Gpu) -> None:
        self._threads, self._shared = form.slots * form.lanes, shared_bytes(form)
        if self._shared > gpu.shared_limit:
            raise TraceError(f"a block has {gpu.shared_limit} bytes of scratch memory, but asks for {self._shared}")
        key = f"{nvrtc.version()} {gpu.architecture} {options(form)} {PRELUDE} {cuda_source(form, disjoint)}"
        cubin = cached("kernels", key, lambda: nvrtc.compile_cuda(form, gpu.architecture, disjoint).cubin)
        cupy.cuda.runtime.free(0)  # Makes the device's context current on this thread.
        self._function = checked(
            driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), entry(form).encode())
        )
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, attribute, self._shared))
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, self._threads, self._shared)
        self._per_multiprocessor, self._cooperative, self._gpu = int(checked(occupancy)), cooperative, gpu
        self._types = tuple(
            ctypes.c_void_p if p.is_buffer else np.ctypeslib.as_ctypes_type(p.type) for p in form.parameters
        )

    @property
    def resident_groups(self) -> int:
        return self._per_multiprocessor * self._gpu.multiprocessors()

    def __call__(self, groups: int, arguments: Sequence[Any]) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        launch = (self._function, groups, 1, 1, self._threads, 1, 1, self._shared, stream)
        values = (tuple(value.item() if isinstance(value, np.generic) else value for value in arguments), self._types)
        if not self._cooperative:
            checked(driver.cuLaunchKernel(*launch, values, 0))
        elif groups <= self.resident_groups:
            checked(driver.cuLaunchCooperativeKernel(*launch, values))
        else:
            raise TraceError(f"an outer con level of {groups} cannot run at once: {self.resident_groups} blocks fit")


class Gpu(Device):
    kind = "gpu"
    xp = cupy
    threads = 1
    vector_bytes = 128
    default_lanes = 256

    def __init__(self) -> None:
        super().__init__()
        count_cards()
        card = supported_card(cupy.cuda.runtime.getDevice())
        self.name, self.architecture = card["name"].decode(), f"sm_{card['major']}{card['minor']}"
        self._multiprocessors, self.shared_limit = int(card["multiProcessorCount"]), int(card["sharedMemPerBlockOptin"])
        self._memory, self._aside = int(card["totalGlobalMem"]), cupy.cuda.Stream(non_blocking=True)
        self._has_green_contexts = cupy.cuda.runtime.driverGetVersion() >= _GREEN_CONTEXTS_SINCE

    def reach(self) -> tuple[str, frozenset[str]]:
        runtime, own = cupy.cuda.runtime, cupy.cuda.runtime.getDevice()
        peers = [k for k in range(count_cards()) if k == own or runtime.deviceCanAccessPeer(own, k)]
        # The instances of a partitioned card share its address, and not its memory.
        return runtime.deviceGetPCIBusId(own), frozenset(
            () if "MIG" in self.name else map(runtime.deviceGetPCIBusId, peers)
        )

    def multiprocessors(self) -> int:
        """How many the current stream may use, which in a green context is only a part of the card."""
        stream = cupy.cuda.get_current_stream().ptr
        if not (stream and self._has_green_contexts) or not int(green := checked(driver.cuStreamGetGreenCtx(stream))):
            return self._multiprocessors
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        return int(checked(driver.cuGreenCtxGetDevResource(green, kind)).sm.smCount)

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        return cupy.empty(shape, dtype)

    def asarray(self, array: Array) -> Array:
        return cupy.asarray(array, order="C", blocking=True)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def aside(self, launches: Callable[[], None]) -> Callable[[], object]:
        main = cupy.cuda.get_current_stream()
        # Another stream would reach beyond a green context's part of the card.
        with self._aside if self.multiprocessors() == self._multiprocessors else main as stream:
            stream.wait_event(main.record())
            launches()
            return partial(main.wait_event, stream.record())

    def memory(self) -> int:
        return self._memory

    def replayer(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """A CUDA graph, which costs one launch."""
        # A graph runs in the context of the stream that captured it. The default streams, 0 to 2, cannot capture.
        current = cupy.cuda.get_current_stream()
        with current if current.ptr > 2 else cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
            super().replayer(launches)()
            graph = stream.end_capture()

        def replay(_keep_alive: object = launches) -> None:
            graph.launch()

        return replay

    def address(self, array: Array) -> int:
        if not on_gpu(array):
            raise TraceError("a kernel on the GPU was given a NumPy array: move it with device.asarray")
        return int(array.data.ptr)

    def _compile(self, form: Form, disjoint: bool, cooperative: bool) -> CompiledKernel:
        return _GpuKernel(form, disjoint, cooperative, self)
