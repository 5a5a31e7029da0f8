"""Streams, events and graphs. Work waits in its stream until something forces it to run.

So whoever reads a result without the synchronisation that CUDA requires reads what was there before.
"""

import itertools
import threading
import weakref
from collections import deque

from tests.simulated_gpu import cards
from tests.simulated_gpu.cards import CUDARuntimeError

LONGEST_QUEUE = 1024

lock = threading.RLock()
_handles = itertools.count(16)
_streams = weakref.WeakValueDictionary()


class _Thread(threading.local):
    def __init__(self):
        self.entered, self.capturing = [], None


_thread = _Thread()


def refuse_during_capture(what):
    if _thread.capturing:
        raise CUDARuntimeError(f"cudaErrorStreamCaptureUnsupported: {what} is not permitted when stream is capturing")


class Stream:
    """`multiprocessors` is set for the stream of a green context."""

    multiprocessors = None

    def __init__(self, null=False, non_blocking=False):
        if not null:
            cards.current()
        if not (null or non_blocking):
            raise NotImplementedError("streams that wait for the default stream are not simulated")
        self.ptr = 0 if null else next(_handles)
        self._queue, self._awaited, self._done, self._captured = deque(), deque(), 0, None
        _streams[self.ptr] = self

    def __enter__(self):
        _thread.entered.append(self)
        return self

    def __exit__(self, *_):
        _thread.entered.pop()

    def enqueue(self, work):
        with lock:
            if self._captured is not None:
                self._captured.append(work)
                return
            self._queue.append(work)
            self.run_until(self._done + len(self._queue) - LONGEST_QUEUE)

    def enqueue_cleanup(self, work):
        """As `enqueue`, for a finaliser: it may interrupt anything, so it runs nothing and is never captured."""
        self._queue.append(work)

    def run_until(self, position):
        """What it waits for runs first, so that this too comes before work here for which nobody waited."""
        with lock:
            while self._awaited and self._awaited[0][0] < position:
                self._awaited.popleft()[1].reach()
            while self._done < position:
                self._done += 1
                self._queue.popleft()()

    def record(self):
        with lock:
            return Event(self, self._done + len(self._queue))

    def wait_event(self, event):
        with lock:
            if self._captured is None:
                self._awaited.append((self._done + len(self._queue), event))
            self.enqueue(event.reach)

    def synchronize(self):
        self.record().synchronize()

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self._captured, _thread.capturing = [], self

    def end_capture(self):
        graph, self._captured, _thread.capturing = Graph(self._captured), None, None
        return graph


class Event:
    def __init__(self, stream, position):
        self._stream, self._position = stream, position

    def reach(self):
        self._stream.run_until(self._position)

    def synchronize(self):
        refuse_during_capture("synchronisation")
        self.reach()


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self):
        for work in self._work:
            current().enqueue(work)


DEFAULT = Stream(null=True)


def current():
    return _thread.entered[-1] if _thread.entered else DEFAULT


def by_handle(handle):
    return _streams[int(handle)]


def synchronize_all():
    for stream in list(_streams.values()):
        stream.synchronize()
