"""A stand-in for a GPU: compiles each kernel with NVRTC, then runs the same CUDA source on the host.

Every CUDA thread is a coroutine, which yields at barriers and shuffles.
"""

import ctypes
import hashlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from hpcflow.kernel import nvrtc
from hpcflow.kernel.cache import cached
from hpcflow.kernel.cpu import Cpu
from hpcflow.kernel.cuda import PRELUDE, c_type, cuda_source, entry, options, shared_bytes
from hpcflow.kernel.form import walk

ARCHITECTURES = ("sm_80", "sm_90")
COMPILED = {}
"""The most registers and spilled bytes seen for each kernel and architecture."""

HOST = r"""
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __launch_bounds__(...)
struct Fiber { ucontext_t context; unsigned x, block; bool done; char* stack; };
struct Barrier { unsigned waiting, round; };
struct Group { Barrier all, rows[1024]; long long words[1024]; alignas(16) unsigned char memory[SHARED + 16]; };
static Fiber* self;
static Group* groups;
static unsigned first_block;
static ucontext_t scheduler;
static struct { unsigned x; } threadIdx, blockIdx;
#define group (groups[blockIdx.x - first_block])
#define scratch (group.memory)
static void yield() { swapcontext(&self->context, &scheduler); }
static void meet(Barrier& b, unsigned count) {
  unsigned round = b.round;
  if (++b.waiting == count) { b.waiting = 0; b.round++; }
  while (b.round == round) yield();
}
static void __syncthreads() { meet(group.all, THREADS); }
static void __syncwarp(unsigned mask) {
  if (!(mask >> threadIdx.x % 32 & 1)) abort();
  meet(group.rows[threadIdx.x / 32 * 32 + __builtin_ctz(mask)], __builtin_popcount(mask));
}
static void __threadfence() { if (self) yield(); }
template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width) {
  memcpy(&group.words[threadIdx.x], &value, sizeof value);
  __syncwarp(mask);
  memcpy(&value, &group.words[threadIdx.x / width * width + lane % width], sizeof value);
  __syncwarp(mask);
  return value;
}
template <class T> T atomicAdd(T* place, T value) { T old = *place; *place += value; return old; }
static float widen(unsigned short h) { _Float16 x; memcpy(&x, &h, 2); return x; }
static unsigned short narrow(float f) { _Float16 x = f; unsigned short h; memcpy(&h, &x, 2); return h; }
static void (*body)();
static void start() { body(); self->done = true; }
static void run_blocks(unsigned first, unsigned count) {
  first_block = first;
  if (!MEETS) {
    static Group alone;
    groups = &alone, blockIdx.x = first;
    for (threadIdx.x = 0; threadIdx.x < THREADS; threadIdx.x++) body();
    return;
  }
  const unsigned total = count * THREADS, stack = 1 << 17;
  groups = (Group*)calloc(count, sizeof(Group));
  Fiber* fibers = (Fiber*)calloc(total, sizeof(Fiber));
  static char* stacks; static unsigned room;
  if (room < total) stacks = (char*)realloc(stacks, size_t(room = total) * stack);
  for (unsigned k = 0; k < total; k++) {
    Fiber& f = fibers[k];
    getcontext(&f.context);
    f.x = k % THREADS, f.block = first + k / THREADS;
    f.context.uc_stack.ss_sp = stacks + size_t(k) * stack, f.context.uc_stack.ss_size = stack;
    f.context.uc_link = &scheduler;
    makecontext(&f.context, start, 0);
  }
  for (bool busy = true; busy;) {
    busy = false;
    for (self = fibers; self < fibers + total; self++)
      if (!self->done) {
        busy = true, threadIdx.x = self->x, blockIdx.x = self->block;
        swapcontext(&scheduler, &self->context);
      }
  }
  self = 0;
  free(fibers), free(groups);
}
"""


def host_source(form, disjoint, cooperative):
    meets = any(op.name in ("sync", "permute") for op in walk(form.body))
    types = [c_type(p.type) + "*" * p.is_buffer for p in form.parameters]
    names = [f"a{k}" for k in range(len(types))]
    blocks = "run_blocks(0, grid);" if cooperative and meets else "for (long b = 0; b < grid; b++) run_blocks(b, 1);"
    return "\n".join([
        f"#define THREADS {form.slots * form.lanes}\n#define SHARED {shared_bytes(form)}\n#define MEETS {int(meets)}",
        HOST,
        cuda_source(form, disjoint),
        *(f"static {kind} {name};" for kind, name in zip(types, names, strict=True)),
        f'extern "C" void launch(long grid, {", ".join(f"{t} in_{n}" for t, n in zip(types, names, strict=True))}) {{',
        *(f"  {name} = in_{name};" for name in names),
        f"  body = [] {{ {entry(form)}({', '.join(names)}); }};\n  {blocks}\n}}",
    ])  # fmt: skip


def build(source):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-O0", "-ffp-contract=off", "-shared", "-fPIC", "-w"]
        subprocess.run(["g++", *flags, "-x", "c++", "-", "-o", f"{folder}/k.so"], input=source.encode(), check=True)
        return Path(folder, "k.so").read_bytes()


def check_with_nvrtc(form, disjoint, architecture):
    def usage():
        binary = nvrtc.compile_cuda(form, architecture, disjoint)
        return f"{binary.registers} {binary.spilled_bytes}".encode()

    key = f"{architecture} {options(form)} {PRELUDE} {cuda_source(form, disjoint)}"
    found = map(int, cached("usage", key, usage).split())
    COMPILED[form.name, architecture] = tuple(map(max, found, COMPILED.get((form.name, architecture), (0, 0))))


class HostFunction:
    resident_groups = 3

    def __init__(self, form, disjoint, cooperative):
        source = host_source(form, disjoint, cooperative)
        with ThreadPoolExecutor() as pool:
            library = pool.submit(cached, "shim", source, partial(build, source))
            list(pool.map(partial(check_with_nvrtc, form, disjoint), ARCHITECTURES))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, hashlib.sha256(source.encode()).hexdigest() + ".so")
            path.write_bytes(library.result())
            self.launch = ctypes.CDLL(str(path)).launch
        types = [ctypes.c_void_p if p.is_buffer else np.ctypeslib.as_ctypes_type(p.type) for p in form.parameters]
        self.launch.argtypes, self.launch.restype = [ctypes.c_long, *types], None

    def __call__(self, groups, arguments):
        self.launch(groups, *arguments)


class ShimGpu(Cpu):
    """Has a GPU's layouts and launch shapes, and NumPy's arrays."""

    kind = "gpu"

    def __init__(self):
        super().__init__()
        self.name, self.vector_bytes, self.default_lanes = "CUDA on the host", 128, 64

    def _compile(self, form, disjoint, cooperative):
        return HostFunction(form, disjoint, cooperative)
