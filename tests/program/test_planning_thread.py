"""The scheduler answers while the command plans, although on a local cluster the two share an event loop."""

import asyncio
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from hpcflow import tensor
from hpcflow.contexts.client.planning_thread import in_planning_thread
from hpcflow.field import Distribution, Field
from hpcflow.ops.builtin.tensor import Contract
from hpcflow.program import Survey, redistribute, run
from hpcflow.tensor.execution.plans import Plan
from hpcflow.workflow import run_workflow
from hpcflow.workflow.plan.sweep_graph import SweepGraph

pytestmark = pytest.mark.timeout(60)


@contextmanager
def asking_during(client, monkeypatch, owner, name):
    """Each call of the method lasts until the scheduler has answered a question from another thread."""
    answered, method = [], getattr(owner, name)

    def slow(*arguments, **keywords):
        if threading.current_thread() is not threading.main_thread():
            answered.append(pool.submit(client.nthreads).exception(timeout=10) is None)
        return method(*arguments, **keywords)

    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr(owner, name, slow)
        yield
    assert answered and all(answered)


def test_during_a_contractions_search(client, monkeypatch):
    a = Field.from_numpy(np.eye(6), Distribution.even((6, 6), (2, 1)))
    with asking_during(client, monkeypatch, Plan, "of"):
        assert np.array_equal(tensor.contract("ik,kj->ij", a, a), np.eye(6))


def test_while_a_workflow_prices_its_steps(client, monkeypatch, tmp_path):
    steps = {
        "a": {"op": "array.random", "shape": [4, 4], "seed": 1},
        "b": {"op": "tensor.contract", "spec": "ik,kj->ij", "operands": ["$a", "$a"]},
    }
    with asking_during(client, monkeypatch, Contract, "cost"):
        run_workflow({"hpcflow": 1, "steps": steps}, out=tmp_path, client=client)


def test_while_a_step_that_gathers_a_sweep_is_checked(client, monkeypatch, tmp_path):
    monkeypatch.setattr("hpcflow.workflow.execute.execute_step._MANY_USES", 2)
    steps = {
        "x": {"op": "array.random", "shape": [2], "seed": "$n"},
        "mean": {"op": "stats.mean", "values": "$x", "over": "n"},
    }
    with asking_during(client, monkeypatch, SweepGraph, "instantiate"):
        run_workflow({"hpcflow": 1, "sweep": {"n": [1, 2, 3, 4]}, "steps": steps}, out=tmp_path, client=client)


def test_a_job_may_wait_for_another_job_and_keeps_its_context_variables(client):
    def outer():
        with np.errstate(divide="raise"):
            yield Survey()
            inner = np.asarray(redistribute(Field.from_numpy(np.arange(4.0)), Distribution.even([4], [2])))
            return inner.tolist(), np.geterr()["divide"]

    assert run(outer) == ([0, 1, 2, 3], "raise")


@pytest.mark.parametrize(("error", "raised"), [(StopIteration, RuntimeError), (CancelledError, CancelledError)])
def test_any_error_of_slow_planning_reaches_its_caller(error, raised):
    def plan():
        time.sleep(0.05)
        raise error

    with pytest.raises(raised):
        asyncio.run(asyncio.wait_for(in_planning_thread(plan), 20))
