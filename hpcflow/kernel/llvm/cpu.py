"""The CPU as a device: it compiles forms with LLVM, and runs them on a pool of threads with the GIL released."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import psutil
from numpy.typing import DTypeLike

from hpcflow.kernel.arrays import Array, to_host
from hpcflow.kernel.cache import cached
from hpcflow.kernel.device import CompiledKernel, Device
from hpcflow.kernel.ir.form import Form
from hpcflow.kernel.ir.recorder import TraceError
from hpcflow.kernel.llvm.codegen import ENTRY, llvm_source

_LINE, _HUGE_PAGE = 64, 2**21
_MAX_SCRATCH = 256 * 1024
_llvm_lock = threading.Lock()


@dataclass(frozen=True)
class Processor:
    triple: str
    model: str
    features: str = ""

    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(self.model, self.features, opt=3, jit=True)

    def optimise(self, source: str) -> Any:
        """The optimised module. LLVM's vectoriser and unroller are off, because the IR has had both already."""
        module, tuning = llvm.parse_assembly(source), llvm.create_pipeline_tuning_options(speed_level=2)
        module.verify()
        machine = self.machine()
        module.data_layout = str(machine.target_data)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, tuning)
        builder.getModulePassManager().run(module, builder)
        return module

    def object_code(self, source: str) -> bytes:
        return bytes(self.machine().emit_object(self.optimise(source)))


@cache
def host() -> Processor:
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())


class _CpuKernel:
    def __init__(self, form: Form, disjoint: bool, cooperative: bool, cpu: Cpu) -> None:
        source, processor = llvm_source(form, host().triple, host().features, disjoint), host()
        with _llvm_lock:
            code = cached(
                "kernels", f"{llvmlite.__version__} {processor} {source}", lambda: processor.object_code(source)
            )
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            address = self._engine.get_function_address(ENTRY)
        types = [ctypes.c_void_p if p.is_buffer else np.ctypeslib.as_ctypes_type(p.type) for p in form.parameters]
        self._call = ctypes.CFUNCTYPE(None, *types, ctypes.c_int64, ctypes.c_int64)(address)
        self._cooperative, self._pool = cooperative, cpu.pool
        self.resident_groups = cpu.threads

    def __call__(self, groups: int, arguments: Sequence[Any]) -> None:
        threads = groups if self._cooperative else min(groups, self.resident_groups)
        if threads == 1:
            self._call(*arguments, 0, groups)
            return
        pool = self._pool if threads <= self.resident_groups else ThreadPoolExecutor(threads - 1)
        shares = [(*arguments, k * groups // threads, (k + 1) * groups // threads) for k in range(threads)]
        others = [pool.submit(self._call, *share) for share in shares[1:]]
        self._call(*shares[0])
        for other in others:
            other.result()


class Cpu(Device):
    kind = "cpu"
    xp = np

    def __init__(self, threads: int = 1) -> None:
        super().__init__()
        features = host().features.split(",")
        self.name, self.threads = host().model, threads
        self.vector_bytes = 64 if "+avx512f" in features else 32 if "+avx2" in features else 16
        self.default_lanes = self.lanes(np.float32)
        self.pool = ThreadPoolExecutor(max(threads - 1, 1), "hpcflow-team")
        self._aside = ThreadPoolExecutor(1, "hpcflow-aside")

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        size = math.prod(np.atleast_1d(shape).astype(int).tolist()) * np.dtype(dtype).itemsize
        # Small pages are several times slower to touch first, so a large array takes whole huge ones where it can.
        unit = _HUGE_PAGE if size >= _HUGE_PAGE else _LINE
        raw = np.empty(size + unit + (-size % unit if -size % unit <= size // 8 else 0), np.uint8)
        return np.ndarray(shape, dtype, raw, -raw.ctypes.data % unit)

    def asarray(self, array: Array) -> Array:
        array = np.asarray(to_host(array), order="C")
        return array if array.flags.aligned else array.copy()  # What Dask deserialises may start at any byte.

    def synchronize(self) -> None:
        """A launch on a CPU has finished when it returns."""

    def aside(self, launches: Callable[[], None]) -> Callable[[], object]:
        return self._aside.submit(launches).result

    def memory(self) -> int:
        return int(psutil.virtual_memory().total)

    def address(self, array: Array) -> int:
        if not isinstance(array, np.ndarray):
            raise TraceError("a kernel on the CPU was given a GPU array: move it with device.asarray")
        return array.ctypes.data

    def _compile(self, form: Form, disjoint: bool, cooperative: bool) -> CompiledKernel:
        if form.scratch_bytes > _MAX_SCRATCH:
            raise TraceError(f"a block has {_MAX_SCRATCH} bytes of scratch memory, but asks for {form.scratch_bytes}")
        return _CpuKernel(form, disjoint and not cooperative, cooperative, self)
