"""Runs a kernel's CUDA source on the host. Each CUDA thread is a coroutine, which yields at barriers and shuffles."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from hpcflow.kernel.cuda.codegen import PRELUDE
from tests.simulated_gpu import cards, event_log

OTHER_ARCHITECTURE = "sm_90"
"""The product compiles for its card, which is an sm_80. Each kernel is also compiled for this one."""

HOST = r"""
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define __global__
#define __device__
#define __launch_bounds__(...)
struct Fiber { ucontext_t context; void* resume[5]; unsigned x, block; bool started, done; };
struct Barrier { unsigned waiting, round; };
struct Group { Barrier all, rows[1024]; long long words[1024]; alignas(16) unsigned char memory[164 << 10]; };
static Fiber* self;
static Group* groups;
static unsigned first_block, threads, shared_bytes;
static void *scheduler[5], **arguments;
static struct { unsigned x; } threadIdx, blockIdx;
#define group (groups[blockIdx.x - first_block])
#define scratch (group.memory)
// These jumps, unlike swapcontext, make no system call.
__attribute__((noinline)) static void jump(void** place) { __builtin_longjmp(place, 1); }
static void yield() { if (!__builtin_setjmp(self->resume)) jump(scheduler); }
static void meet(Barrier& b, unsigned count) {
  unsigned round = b.round;
  if (++b.waiting == count) { b.waiting = 0; b.round++; }
  while (b.round == round) yield();
}
static void __syncthreads() { meet(group.all, threads); }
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

template <class... A> struct Call {
  Call(void (*kernel)(A...), A... values) { kernel(values...); }
};
template <class... A> void call(void (*kernel)(A...)) {
  int k = 0;
  Call<A...>{kernel, *(A*)arguments[k++]...};  // Braces evaluate from left to right.
}
template <class... A> int measure(void (*kernel)(A...), int* sizes) {
  int k = 0;
  ((sizes[k++] = sizeof(A)), ...);
  return k;
}
static void body();
static void start() { for (;;) { body(); self->done = true; yield(); } }
static void resume() {
  if (__builtin_setjmp(scheduler)) return;
  if (self->started) jump(self->resume);
  self->started = true;
  setcontext(&self->context);
}
static void run_blocks(Fiber* fibers, unsigned first, unsigned count) {
  first_block = blockIdx.x = first;
  for (unsigned b = 0; b < count; b++) memset(groups[b].memory, 0xff, shared_bytes);
  if (!fibers) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) body();
    return;
  }
  for (unsigned k = 0; k < count * threads; k++)
    fibers[k].x = k % threads, fibers[k].block = first + k / threads, fibers[k].done = false;
  for (bool busy = true; busy;) {
    busy = false;
    for (self = fibers; self < fibers + count * threads; self++)
      if (!self->done) busy = true, threadIdx.x = self->x, blockIdx.x = self->block, resume();
  }
  self = 0;
}
extern "C" void launch(unsigned blocks, unsigned width, unsigned shared, bool meets, bool together, void** given) {
  threads = width, shared_bytes = shared, arguments = given;
  const size_t at_once = meets && together ? blocks : 1, total = at_once * threads, stack = 1 << 17;
  static Fiber* fibers; static size_t room;
  if (meets && room < total) {
    fibers = (Fiber*)calloc(room = total, sizeof(Fiber));
    for (Fiber* f = fibers; f < fibers + total; f++) {
      getcontext(&f->context);
      f->context.uc_stack.ss_sp = malloc(stack), f->context.uc_stack.ss_size = stack;
      makecontext(&f->context, start, 0);
    }
  }
  groups = (Group*)calloc(at_once, sizeof(Group));
  for (unsigned first = 0; first < blocks; first += at_once) run_blocks(fibers, first, at_once);
  free(groups);
}
"""

ENTRY = """
static void body() {{ call({name}); }}
extern "C" int parameter_sizes(int* sizes) {{ return measure({name}, sizes); }}
"""


def _once(key, make):
    """The path of a file that `make` writes, once for all processes."""
    folder = Path(os.environ["HPCFLOW_CACHE"], "host")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / hashlib.sha256(key.encode()).hexdigest()
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                make(Path(scratch, "file"))
                Path(scratch, "file").replace(path)
    return path


def _library(source):
    command = ["g++", "-std=c++17", "-O0", "-ffp-contract=off", "-shared", "-fPIC", "-w", "-x", "c++", "-", "-o"]
    return _once(source, lambda path: subprocess.run([*command, path], input=source.encode(), check=True))


def _usage(source, flags):
    from hpcflow.kernel.cuda import nvrtc

    def compile_elsewhere(path):
        binary = nvrtc.compile_source(source, flags, OTHER_ARCHITECTURE)
        path.write_text(f"{binary.registers} {binary.spilled_bytes}")

    flags = [flag for flag in flags if not flag.startswith(("--gpu-architecture", "--ptxas"))]
    return _once(f"{OTHER_ARCHITECTURE} {flags} {source}", compile_elsewhere).read_text()


class HostFunction:
    most_shared_bytes = 48 << 10

    def __init__(self, name, source, flags):
        self.name = name
        self._meets = "__sync" in source or "__shfl" in source
        with ThreadPoolExecutor() as pool:
            library = pool.submit(_library, HOST + source.removeprefix(PRELUDE) + ENTRY.format(name=name))
            event_log.note("compile", cards.current().place, f"{name} {_usage(source, flags)}")
        self._library, sizes = ctypes.CDLL(str(library.result())), (ctypes.c_int * 4096)()
        self.parameter_sizes = sizes[: self._library.parameter_sizes(sizes)]

    def __call__(self, blocks, threads, shared_bytes, together, arguments):
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self._library.launch(blocks, threads, shared_bytes, self._meets, together, addresses)
