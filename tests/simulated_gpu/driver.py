"""The calls of the CUDA driver and of NVRTC that take the place of cuda-bindings' own. Each gives a status first.

NVRTC still compiles for real. Each of its cubins is made to carry its source, which is what the host then runs.
"""

import ctypes
import json
from types import SimpleNamespace

from cuda.bindings import nvrtc
from cuda.bindings.driver import CUresult

from tests.simulated_gpu import cards, event_log, kernels, memory, streams

OK = CUresult.CUDA_SUCCESS
SOURCE_FOLLOWS = b"\0simulated source\0"

_real = SimpleNamespace(**vars(nvrtc))
_programs = {}


def _trailer(program):
    return SOURCE_FOLLOWS + json.dumps(_programs[int(program)]).encode()


def nvrtcCreateProgram(source, *more):
    status, program = _real.nvrtcCreateProgram(source, *more)
    _programs[int(program)] = {"source": source.decode()}
    return status, program


def nvrtcCompileProgram(program, count, flags):
    _programs[int(program)]["flags"] = [flag.decode() for flag in flags]
    return _real.nvrtcCompileProgram(program, count, flags)


def nvrtcGetCUBINSize(program):
    status, size = _real.nvrtcGetCUBINSize(program)
    return status, size + len(_trailer(program))


def nvrtcGetCUBIN(program, cubin):
    cubin[-len(_trailer(program)) :] = _trailer(program)
    return _real.nvrtcGetCUBIN(program, cubin)


def cuModuleLoadData(cubin):
    program = json.loads(cubin.partition(SOURCE_FOLLOWS)[2])
    if "--gpu-architecture=sm_{}{}".format(*cards.CAPABILITIES[cards.current().model]) not in program["flags"]:
        return CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU, None
    return OK, program


def cuModuleGetFunction(module, name):
    return OK, kernels.HostFunction(name.decode(), module["source"], module["flags"])


def cuFuncSetAttribute(function, attribute, value):
    function.most_shared_bytes = value
    return (OK,)


def cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes):
    return OK, 1


def cuStreamGetGreenCtx(stream):
    return OK, streams.by_handle(stream).multiprocessors or 0


def cuGreenCtxGetDevResource(green, kind):
    return OK, SimpleNamespace(sm=SimpleNamespace(smCount=green))


def cuMemGetAddressRange(address):
    region = memory.region_of(int(address))
    return OK, region.start, region.bytes.size


def cuLaunchKernel(function, blocks, _y, _z, threads, _b, _c, shared_bytes, stream, arguments, extra, together=False):
    values, types = arguments
    fits = 0 < blocks < 2**31 and 0 < threads <= 1024 and shared_bytes <= function.most_shared_bytes
    if not fits or list(map(ctypes.sizeof, types)) != function.parameter_sizes:
        return (CUresult.CUDA_ERROR_INVALID_VALUE,)
    typed = [kind(value) for kind, value in zip(types, values, strict=True)]
    regions = [memory.region_of(each.value) for each in typed if isinstance(each, ctypes.c_void_p) and each.value]
    event_log.note("launch", cards.current().place, function.name)
    streams.by_handle(stream).enqueue(lambda _mapped=regions: function(blocks, threads, shared_bytes, together, typed))
    return (OK,)


def cuLaunchCooperativeKernel(*launch):
    blocks, stream = launch[1], streams.by_handle(launch[8])
    if blocks > (stream.multiprocessors or cards.MULTIPROCESSORS):
        return (CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,)
    return cuLaunchKernel(*launch, 0, together=True)
