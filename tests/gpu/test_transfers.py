"""Device arrays between workers, and from them to the command."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import hpcflow
from hpcflow import halo, qcd, stats, stencil, tensor
from hpcflow.contexts.worker.green_contexts import on_part_of_gpu
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import get_device, par, self_test
from hpcflow.program import Exchange, Message, Part, Program, Run, redistribute
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering.worker_traits import WorkerTraits, transports_of
from hpcflow.workflow import run_workflow
from tests.program.test_lowerings import ring_by_numpy, ring_job
from tests.simulated_gpu import event_log


def worker(card, reachable, host="a"):
    return WorkerTraits(1, 128, host, card, frozenset(reachable))


@pytest.mark.parametrize(
    ("team", "expected"),
    [
        ([worker("0", "01"), worker("1", "01")], ["cuda-ipc"] * 2),
        ([worker("0", "0"), worker("0", "0")], ["cuda-ipc"] * 2),
        ([worker("0", "0"), worker("1", "1")], ["shared-memory"] * 2),
        ([worker("0", "01"), worker("1", "1")], ["shared-memory"] * 2),
        ([worker("0", "01"), worker("1", "01"), worker("2", "23")], ["shared-memory"] * 3),
        ([worker("0", "01"), worker("1", "01"), worker("2", "2", "b")], ["cuda-ipc", "cuda-ipc", "connections"]),
        ([worker("", ""), worker("", "")], ["shared-memory"] * 2),
    ],
)
def test_ipc_is_chosen_where_every_member_reaches_every_others_card(team, expected):
    assert list(transports_of(team)) == expected


def test_ipc_cannot_be_forced_on_cards_that_do_not_see_each_other():
    with pytest.raises(InputError, match="choose shared-memory"):
        transports_of([worker("0", "0"), worker("1", "1")], "cuda-ipc")


@pytest.fixture
def gpus(two_gpu_workers):
    with two_gpu_workers.as_current():
        yield two_gpu_workers


@pytest.mark.gpu
def test_a_field_on_cards_arrives_as_numpy_arrays(gpus):
    whole = np.arange(12.0).reshape(4, 3)
    field = redistribute(Field.from_numpy(whole), Distribution.even([4, 3], [2, 1]))
    assert [block.type.__module__ for block in field.blocks] == ["cupy"] * 2
    np.testing.assert_array_equal(field, whole)
    assert type(total := field.to_dask().sum(axis=0).compute()) is np.ndarray and total.tolist() == [18, 22, 26]


def on_the_card(count):
    values = get_device("gpu").xp.arange(float(count))
    spread = redistribute(Field.from_numpy(np.arange(1e4)), Distribution.even([10_000], [2]))
    return {"small": values[:3], "large": values, "number": values.sum(), "field": spread}


@pytest.mark.gpu
def test_a_python_step_may_return_what_is_on_its_card(gpus, tmp_path):
    steps = {"own": {"op": "python", "call": on_the_card, "with": {"count": 1000}}}
    result = run_workflow({"hpcflow": 1, "steps": steps}, out=tmp_path, client=gpus).value("own")
    assert result["small"].tolist() == [0, 1, 2] and result["number"] == result["large"].sum() == 499500
    np.testing.assert_array_equal(result["field"], np.arange(1e4))


def dawdle(block):
    time.sleep(0.2 * block.index)


def growing(transport):
    """Ever larger messages to a receiver that lags, so that each mailbox is outgrown while it is still open."""
    phases = []
    for size in (1, 100, 10_000):
        part = (slice(size),)
        exchange = Exchange((Message(Part(0, "x", part), Part(1, "x", part)),))
        phases += [Run(dawdle), *exchange.phases]
    inputs = {"x": [np.arange(1e4), np.zeros(10_000)]}
    outcome = yield Program("grow", 2, phases, inputs, scalars=["x"], transport=transport)
    return outcome.scalars["x"][1]


def bytes_in_use():
    return get_device("gpu").xp.get_default_memory_pool().used_bytes()


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["cuda-ipc", "shared-memory"])
def test_outgrown_mailboxes_go_back_to_the_pool(gpus, eventually, transport):
    before = gpus.run(bytes_in_use)
    np.testing.assert_array_equal(Driver(gpus, "gang").run_blocking(partial(growing, transport)), np.arange(1e4))
    eventually(lambda: all(used <= before[address] for address, used in gpus.run(bytes_in_use).items()))


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_mailbox_is_freed_only_after_its_receiver_has_closed_it(gpus):
    Driver(gpus, "gang").run_blocking(partial(growing, "cuda-ipc"))
    entries = event_log.read(Path(os.environ["SIMULATED_GPU_LOG"]))
    assert [each for each in entries if each.event == "fault" or each.detail == "from the driver"] == []


@pytest.mark.gpu
@pytest.mark.parametrize("lowering", ["gang", "graph"])
@pytest.mark.parametrize("transport", ["cuda-ipc", "shared-memory", "connections"])
def test_a_gang_on_parts_of_cards_keeps_its_streams_in_order(gpus, lowering, transport):
    """There, kernels run on a stream that nothing waits for unless it is told to."""
    with hpcflow.context("part", multiprocessors=8):
        assert Driver(gpus, lowering).run_blocking(partial(ring_job, 2, 5, transport)) == ring_by_numpy(2, 5)


def double(thread, target, source):
    target[0] = 2 * source[0]


@pytest.mark.gpu
def test_launches_aside_come_after_earlier_ones_and_before_later_ones():
    gpu = get_device("gpu")
    first, second, third, fourth = (gpu.asarray(np.ones(1)) for _ in range(4))
    gpu.launch(double, par(1), second, first)
    join = gpu.aside(lambda: gpu.launch(double, par(1), third, second))
    join()
    gpu.launch(double, par(1), fourth, third)
    assert fourth.item() == 8


@pytest.mark.gpu
def test_launches_aside_work_with_a_driver_that_has_no_green_contexts(monkeypatch):
    from hpcflow.kernel.cuda.gpu import Gpu, cupy

    monkeypatch.setattr(cupy.cuda.runtime, "driverGetVersion", lambda: 12020)
    monkeypatch.delattr("cuda.bindings.driver.cuStreamGetGreenCtx")
    gpu, values = Gpu(), cupy.arange(3.0)
    gpu.aside(lambda: gpu.launch(self_test._double, par(), values, 3))()
    assert values.tolist() == [0, 2, 4]


@pytest.mark.gpu
def test_a_task_on_part_of_a_card_sees_what_was_still_being_made():
    values = get_device("gpu").xp.arange(3.0)
    with on_part_of_gpu(0, 8):
        doubled = 2 * values
    assert doubled.tolist() == [0, 2, 4]


@pytest.mark.gpu
def test_a_device_array_can_stand_wherever_a_numpy_array_does():
    cupy = get_device("gpu").xp
    u, signal, links = np.arange(12.0).reshape(3, 4), np.arange(3.0), np.broadcast_to(np.eye(3), (2, 2, 2, 2, 4, 3, 3))
    calls = [
        lambda on: stencil.evolve(fields={"u": on(u)}, update="u = u / 2", steps=3)["u"],
        lambda on: stencil.evolve(
            fields={"u": u}, update="u = u / 2", steps=3, sources=[{"at": [1, 1], "signal": on(signal)}]
        )["u"],
        lambda on: halo.reflect(on(u), 1, periodic=True),
        lambda on: tensor.contract("ij->j", u, alpha=on(np.array(2.0))),
        lambda on: qcd.Gauge(on(links.astype(complex))),
        lambda on: stats.mean(on(u)).value,
    ]
    for call in calls:
        np.testing.assert_array_equal(np.asarray(call(cupy.asarray)), np.asarray(call(np.asarray)))
