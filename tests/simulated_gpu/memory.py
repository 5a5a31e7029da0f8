"""Device memory, pinned memory and IPC. Kernels and copies may use only addresses that are known here."""

import ctypes
import fcntl
import json
import mmap
import os
import weakref

import numpy as np
from sortedcontainers import SortedDict

from tests.simulated_gpu import cards, event_log, streams
from tests.simulated_gpu.cards import CUDARuntimeError

RUBBISH = 0x7FFF
"""Repeated, this is NaN in every precision, and a huge integer."""
POOL_OFFSET = 512
"""A pool hands out parts of what it got from the driver, so its addresses are not where an IPC handle points."""

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_regions = SortedDict()
_imports = {}


class OutOfMemoryError(MemoryError):
    pass


class Region:
    """Bytes that the card can reach. Work in a stream keeps them mapped, but does not keep them from being freed."""

    used = 0

    def __init__(self, data):
        self.bytes, self.start, self.descriptor, self.freed = data, data.ctypes.data, None, False
        with streams.lock:
            _regions[self.start] = weakref.ref(self)

    def scribble(self):
        self.bytes.view(np.uint16).fill(RUBBISH)


def region_of(address, size=0):
    with streams.lock:
        start = next(_regions.irange(maximum=address, reverse=True), None)
        while start is not None and (region := _regions[start]()) is None:
            del _regions[start]
            start = next(_regions.irange(maximum=address, reverse=True), None)
    if start is None or region.freed or address + size > start + region.bytes.size:
        raise CUDARuntimeError(f"cudaErrorIllegalAddress: the card cannot reach {size} bytes at {address:#x}")
    return region


class Allocation:
    """Freed with its last reference. As in CuPy's pool, the next work of its stream may then overwrite it."""

    def __init__(self, size, offset=POOL_OFFSET):
        streams.refuse_during_capture("allocation")
        card = cards.current()
        if Region.used + size > card.memory:
            raise OutOfMemoryError(
                f"Out of memory allocating {size:,} bytes (allocated so far: {Region.used:,} bytes)."
            )
        event_log.note("allocate", card.place, "from the pool" if offset else "from the driver")
        pages = -(-(offset + size + 1) // mmap.PAGESIZE)
        self.region = Region(np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8))
        self.region.scribble()
        self.ptr, Region.used = self.region.start + offset, Region.used + size
        weakref.finalize(self, _free, self.region, size, streams.current(), card.place).atexit = False


def _free(region, size, stream, place):
    region.freed, Region.used = True, Region.used - size
    if region.descriptor is not None:
        try:
            fcntl.flock(region.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            event_log.note("fault", place, "memory was freed before its importer had closed its IPC handle")
        os.close(region.descriptor)
    stream.enqueue_cleanup(region.scribble)


class MemoryPointer:
    def __init__(self, mem, offset=0):
        self.mem, self.ptr = mem, mem.ptr + offset


def bytes_at(address, size):
    region = region_of(address, size)
    return region.bytes[address - region.start :][:size]


def copy_async(target, source, size, kind, stream):
    if size:
        target, source = bytes_at(target, size), bytes_at(source, size)
        streams.by_handle(stream).enqueue(lambda: np.copyto(target, source))


_pinned = {}


def pin(address, size, flags):
    """The region is a bare view: using it after the host has unmapped it crashes, as it would on a card."""
    event_log.note("pin", cards.current().place)
    _pinned[address] = Region(np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)))


class _PinnedMemory(mmap.mmap):
    """The card can reach it until its last view has gone."""


def allocate_pinned(size):
    event_log.note("allocate pinned", cards.current().place)
    memory = _PinnedMemory(-1, size + size % 2)
    address = np.frombuffer(memory, np.uint8).ctypes.data
    memory.region = Region(np.ctypeslib.as_array((ctypes.c_uint8 * len(memory)).from_address(address)))
    memory.region.scribble()
    return memory


def unpin(address):
    _pinned.pop(address).freed = True


def export(address):
    """A handle of the driver's whole allocation, which moves to a file that other processes can map."""
    region = region_of(address)
    if region.descriptor is None:
        region.descriptor = os.memfd_create("simulated-gpu")
        os.write(region.descriptor, region.bytes)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        _libc.mmap(region.start, region.bytes.size, access, flags, region.descriptor, 0)
    inode = os.fstat(region.descriptor).st_ino
    return json.dumps([cards.current().place, os.getpid(), region.descriptor, inode]).encode()


def open_handle(handle):
    """An importer holds a shared lock on the file, by which `_free` knows of it."""
    place, process, descriptor, inode = json.loads(handle)
    if place not in (card.place for card in cards.visible()) or process == os.getpid():
        raise CUDARuntimeError("cudaErrorInvalidValue: invalid argument")
    path = f"/proc/{process}/fd/{descriptor}"
    if not os.path.exists(path) or os.stat(path).st_ino != inode:  # noqa: PTH110, PTH116
        event_log.note("fault", place, "an IPC handle was opened after its memory had been freed")
        raise CUDARuntimeError("cudaErrorInvalidResourceHandle: invalid resource handle")
    event_log.note("open IPC handle", cards.current().place, place)
    descriptor = os.open(path, os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    region = Region(np.frombuffer(mmap.mmap(descriptor, 0), np.uint8))
    _imports[region.start] = region, descriptor
    return region.start


def close_handle(address):
    region, descriptor = _imports.pop(address)
    region.freed = True
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
