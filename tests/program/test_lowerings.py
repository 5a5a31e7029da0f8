import os
import signal
import threading
import time
from functools import partial

import dask
import numpy as np
import pytest

from hpcflow.cluster import local_cluster
from hpcflow.errors import DeviceError, InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import par
from hpcflow.program import (
    AllReduce,
    Checkpoint,
    Exchange,
    Finish,
    Message,
    Part,
    Program,
    Rename,
    Repeat,
    Restore,
    Run,
    Start,
    gather,
    read,
    redistribute,
    run,
    update,
)
from hpcflow.program.driver.in_process import run_inline
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering.graph_builder import lazy_graph
from hpcflow.program.observer import Observer

START = np.arange(24.0) ** 2 % 17


def workspace(block, u):
    return block.device.zeros(u.shape, "f8"), block.device.zeros(1, "f8"), block.device.zeros(1, "f8")


def mix_kernel(thread, new, u, left, total, n):
    for i in thread.partition(n):
        new[i] = (u[i] + left[0] + total[0]) % 101


def mix(block, new, u, left, total):
    block.device.launch(mix_kernel, par(), new, u, left, total, u.size)


def first_kernel(thread, total, u):
    total[0] = u[0]


def first(block, total, u):
    block.device.launch(first_kernel, par(1), total, u)


def ring(field, passes, transport=None):
    """A program with every kind of phase."""
    n = len(field.blocks)
    pass_on = Exchange(tuple(Message(Part(b, "u", (slice(-1, None),)), Part((b + 1) % n, "left")) for b in range(n)))
    half = [
        Start(pass_on),
        Run(first, update("total"), read("u")),
        AllReduce("total"),
        Finish(pass_on),
        Run(mix, update("new"), read("u"), read("left"), read("total")),
        Rename({"u": "new", "new": "u"}),
    ]
    phases = [
        Run(workspace, read("u"), makes=("new", "left", "total")),
        Repeat(half * 2, limit=passes, replayable=True),
    ]
    return Program("ring", n, phases, {"u": field.blocks}, ["u"], ["total"], transport=transport)


def ring_by_numpy(blocks, passes):
    parts = np.array_split(START, blocks)
    for _ in range(2 * passes):
        total = sum(part[0] for part in parts)
        parts = [(part + parts[b - 1][-1] + total) % 101 for b, part in enumerate(parts)]
    return np.concatenate(parts).tolist(), [total] * blocks


def ring_job(blocks, passes, transport=None):
    field = Field.from_numpy(START, Distribution.even([24], [blocks]))
    outcome = yield ring(field, passes, transport)
    whole = yield from gather.job(Field(field.distribution, outcome.outputs["u"], field.dtype))
    return whole.tolist(), [total.item() for total in outcome.scalars["total"]]


@pytest.mark.parametrize("blocks", [1, 3])
def test_inline(device, blocks):
    assert run_inline(ring_job(blocks, 4), device) == ring_by_numpy(blocks, 4)


@pytest.mark.parametrize("blocks", [1, 2, 5])
@pytest.mark.parametrize(
    ("lowering", "transport"), [("graph", None), ("gang", "shared-memory"), ("gang", "connections")]
)
def test_lowerings_agree(client, lowering, transport, blocks):
    assert run(partial(ring_job, blocks, 4, transport), lowering) == ring_by_numpy(blocks, 4)


@pytest.mark.gpu
def test_gpu_transports_agree(two_gpu_workers):
    for lowering, transport in [("graph", None), *(("gang", t) for t in ("shared-memory", "cuda-ipc", "connections"))]:
        for blocks in (2, 5):
            found = Driver(two_gpu_workers, lowering).run_blocking(partial(ring_job, blocks, 20, transport))
            assert found == ring_by_numpy(blocks, 20)


def test_a_lazy_graph_runs_on_any_scheduler():
    tasks, keys = lazy_graph(ring(Field.from_numpy(START, Distribution.even([24], [3])), 2), "token")
    assert np.concatenate(dask.get(tasks, keys["u"])).tolist() == ring_by_numpy(3, 2)[0]


@pytest.mark.parametrize("lowering", ["graph", "gang"])
def test_redistribution(client, lowering):
    whole = np.arange(7 * 5 * 2).reshape(7, 5, 2)

    def there_and_back():
        field = Field.from_numpy(whole, Distribution(((3, 0, 4), (5,))))
        for chunks in [((7,), (1, 4)), ((2, 2, 3), (2, 3)), ((7,), (5,))]:
            field = yield from redistribute.job(field, Distribution(chunks))
            np.testing.assert_array_equal((yield from gather.job(field)), whole)
        return field

    np.testing.assert_array_equal(np.asarray(run(there_and_back, lowering)), whole)


def fail_on_second(block, error):
    if block.index == 1:
        raise error


def open_mailboxes():
    paths = (f"/proc/self/fd/{descriptor}" for descriptor in os.listdir("/proc/self/fd"))  # noqa: PTH208
    return sum("hpcflow-mailbox" in os.path.realpath(path) for path in paths)


@pytest.mark.parametrize("lowering", ["graph", "gang"])
@pytest.mark.parametrize(
    ("error", "kind", "message"),
    [(InputError("no good"), InputError, "no good"), (MemoryError(), DeviceError, "of memory")],
)
def test_a_failure_reaches_the_caller_and_leaves_nothing(client, eventually, lowering, error, kind, message):
    def failing():
        phases = [AllReduce("x"), Run(fail_on_second, error), AllReduce("x")]
        yield Program("failing", 2, phases, {"x": [np.ones(1)] * 2})

    with pytest.raises(kind, match=message):
        run(failing, lowering)
    eventually(lambda: not any(client.run(open_mailboxes).values()))
    eventually(
        lambda: (
            not any(client.run(lambda dask_worker: len(dask_worker.extensions.get("hpcflow-programs", ()))).values())
        )
    )


def test_a_job_inside_a_task_runs_there(client):
    assert client.submit(run, partial(ring_job, 2, 1)).result() == ring_by_numpy(2, 1)


def tick(block, count, pids):
    time.sleep(0.02)
    count += 1
    pids[block.index] = os.getpid()
    return count[0] >= 90


def counting():
    state = (yield Restore()) or {"count": np.zeros(1)}
    while True:
        body = [Run(tick, update("count"), update("pids"), makes="done"), AllReduce("pids", "maximum")]
        inputs = {"count": [state["count"]] * 3, "pids": [np.zeros(3, int)] * 3, "done": [False] * 3}
        phases = [Repeat(body, until="done", pausable=True)]
        outcome = yield Program("count", 3, phases, inputs, scalars=["count"], watch=["count", "pids"])
        state = {"count": outcome.scalars["count"][0]}
        if not outcome.paused:
            return state["count"].item()
        yield Checkpoint(state)


class Killer(Observer):
    """Takes one checkpoint, and kills a worker in the middle of the burst after it."""

    def __init__(self):
        self.saved, self.loaded, self.killed = None, [], False

    def checkpoint_due(self):
        return self.saved is None

    async def save(self, state):
        self.saved = state

    async def load(self):
        self.loaded.append(self.saved)
        return self.saved

    def progress(self, program, values):
        if self.saved and not self.killed:
            self.killed = True
            threading.Timer(0.1, os.kill, (int(values["pids"][1]), signal.SIGKILL)).start()


def test_three_members_and_a_job_that_resumes_when_one_dies():
    with local_cluster(workers=3, device="cpu", dashboard=False) as client:
        assert Driver(client, "gang").run_blocking(partial(ring_job, 4, 3)) == ring_by_numpy(4, 3)
        kept = run(partial(redistribute.job, Field.from_numpy(START), Distribution.even([24], [2])))
        killer = Killer()
        assert client.sync(Driver(client).run, counting, observer=killer) == 90
    assert killer.loaded[0] is None and 0 < killer.loaded[1]["count"] < 90
    with pytest.raises(InputError, match="cluster that has closed"):
        gather(kept)


def test_a_brief_program_runs_in_the_client_unless_it_is_placed_or_its_inputs_are_away(client):
    def process(value, brief=True):
        phases = [Run(lambda block, _: os.getpid(), read("x"), makes="pid")]
        return (yield Program("where", 1, phases, {"x": [value]}, scalars=["pid"], brief=brief)).scalars["pid"][0]

    assert run(partial(process, 1)) == os.getpid()
    assert run(partial(process, 1, brief=False)) != os.getpid()
    assert run(partial(process, 1), "gang") != os.getpid()
    assert run(partial(process, client.submit(int))) != os.getpid()
