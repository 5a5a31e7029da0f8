"""Which waits can still end."""

import asyncio
from types import SimpleNamespace

import dask
import pytest

from hpcflow.contexts.client import wait_monitor
from hpcflow.contexts.rules import wait_reasons
from hpcflow.contexts.work_status import ScalingStatus, WorkStatus
from tests.contexts.simulation import Simulation


@pytest.mark.parametrize(
    ("settings", "ceiling", "lost", "stranded", "for_good"),
    [
        ({"gpus": 1}, {"cpu": 1, "gpu": 1}, "gpu", True, False),
        ({"workers": 1}, {"cpu": 1, "gpu": 1}, "cpu", True, False),
        ({"workers": 0, "gpus": 1}, {}, "gpu", True, False),
        ({"workers": 0, "gpus": 1}, {"cpu": 4}, "gpu", True, True),
        ({"gpus": 0}, {}, "cpu", True, False),
        ({}, {"cpu": 1, "gpu": 1}, "gpu", False, False),
        ({"workers": 0}, {}, "gpu", False, False),
    ],
)
def test_a_context_whose_kind_of_worker_has_gone(settings, ceiling, lost, stranded, for_good):
    sim = Simulation()
    workers = {device: sim.add_worker(device) for device in ("cpu", "gpu")}
    sim.state.ceiling = ceiling
    context = sim.define("a", **settings)
    assert not wait_reasons.of_context(sim.state, context).stranded
    sim.kill(workers[lost])
    sim.submit("a")
    wait = wait_reasons.of_context(sim.state, context)
    assert (wait.stranded, wait.for_good) == (stranded, for_good)
    assert (f"{lost.upper()} worker for the context 'a'" in wait.reason) == stranded


def test_no_queue_brings_back_the_workers_that_a_context_names(monkeypatch):
    sim = Simulation(1)
    named = sim.add_worker()
    sim.define("a", addresses=[named.address])
    child = sim.define("b", parent="a")
    sim.kill(named)

    async def ask(*_):
        return WorkStatus(waits={"step": wait_reasons.of_context(sim.state, child)}, scaling=ScalingStatus(True))

    monkeypatch.setattr(wait_monitor, "_ask", ask)
    monkeypatch.setattr(wait_monitor, "POLL_SECONDS", 0.01)
    client, alarm = SimpleNamespace(scheduler_comm=None, status="running"), SimpleNamespace(reschedule=abs)
    with dask.config.set({"hpcflow.timeouts.no-workers": "0.05s"}):
        reason = asyncio.run(asyncio.wait_for(wait_monitor._watch(client, "", wait_monitor.Listener(), alarm), 10))
    assert "the context 'a' names, which have all left. No worker came" in reason
