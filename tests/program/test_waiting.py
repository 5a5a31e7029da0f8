"""Gangs beside other people's long tasks, and members that disagree."""

import ctypes
import os
import signal
import time

import dask
import distributed
import numpy as np
import pytest

from hpcflow import stencil
from hpcflow.cluster import local_cluster
from hpcflow.contexts import connect, submit_gang
from hpcflow.errors import InputError
from hpcflow.program import AllReduce, Exchange, Message, Part, Program, Repeat, Run, read, run, update
from hpcflow.program.driver.in_process import run_inline
from tests.contexts.plain import plain_cluster, where

pytestmark = pytest.mark.timeout(60)


def until(path):
    path.with_suffix(f".{time.time_ns()}").touch()
    deadline = time.monotonic() + 40
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return path.exists()


def counted(blocks=2):
    phases = [Run(lambda block: np.array([block.index + 1]), makes="x"), AllReduce("x"), Run(where, makes="at")]
    outcome = yield Program("count", blocks, phases, scalars=["x", "at"])
    return outcome.scalars["x"][0].item(), set(outcome.scalars["at"])


@pytest.mark.parametrize(("threads", "long_tasks", "members"), [(2, 1, 2), (2, 2, 2), (1, 1, 1)])
def test_a_gang_runs_on_what_long_tasks_leave_free(tmp_path, eventually, threads, long_tasks, members):
    with plain_cluster(threads_per_worker=threads) as client:
        workers = list(client.nthreads())[:long_tasks]
        long = [client.submit(until, tmp_path / "go", workers=[address], pure=False) for address in workers]
        eventually(lambda: len(list(tmp_path.iterdir())) == long_tasks)
        total, used = run(counted)
        (tmp_path / "go").touch()
        assert all(client.gather(long)), "the gang waited for the long tasks"
        assert (total, len(used)) == (3, members)


def test_an_evolution_beside_a_long_task_has_the_same_bits(tmp_path, eventually):
    def evolve():
        u = np.random.default_rng(5).random((1000, 1000))
        return np.asarray(stencil.evolve(update="u += 0.1*laplace(u)", fields={"u": u}, steps=3)["u"])

    with plain_cluster() as client:
        alone = evolve()
        long = client.submit(until, tmp_path / "go")
        eventually(lambda: list(tmp_path.iterdir()))
        beside = evolve()
        (tmp_path / "go").touch()
        assert long.result() and np.array_equal(alone, beside)


def test_other_tasks_go_on_while_a_gang_waits_for_a_long_task(tmp_path, eventually):
    with plain_cluster() as client:
        client.sync(connect, client)
        workers = list(client.nthreads())
        long = client.submit(until, tmp_path / "go")
        eventually(lambda: list(tmp_path.iterdir()))
        members = submit_gang(client, where, [(), ()], workers, name="gang", context=None)
        time.sleep(0.2)
        client.submit((tmp_path / "go").touch).result()
        assert long.result() and client.gather(members) == workers


def test_a_worker_that_holds_the_gil_holds_up_no_other_job():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        first, second = pids = client.run(os.getpid)
        held = client.submit(lambda: ctypes.PyDLL(None).sleep(40), workers=[first])
        time.sleep(0.5)
        assert run(counted) == (3, {second}) and not held.done()
        os.kill(pids[first], signal.SIGKILL)


def _advance(block, count, limits):
    count += 1
    return count[0] >= limits[block.index]


def looping(limits, talk):
    """Block k wants to leave its loop after `limits[k]` passes."""
    blocks = len(limits)
    ring = Exchange(tuple(Message(Part(b, "count"), Part((b + 1) % blocks, "other")) for b in range(blocks)))
    talking = {"exchange": ring.phases, "reduce": [AllReduce("other", "maximum")], "silent": []}[talk]
    phases = [
        Run(lambda block: (np.zeros(1), np.zeros(1), False), makes=("count", "other", "enough")),
        Repeat([Run(_advance, update("count"), limits, makes="enough"), *talking], until="enough"),
        Run(lambda block, count: count[0], read("count"), makes="passes"),
    ]
    return (yield Program("loop", blocks, phases, scalars=["passes"])).scalars["passes"]


@pytest.mark.parametrize("talk", ["exchange", "reduce", "silent"])
@pytest.mark.parametrize("limits", [[3, 5], [5, 3], [4, 4, 4, 2]], ids=str)
def test_blocks_that_disagree_on_until_are_an_error(client, talk, limits):
    for attempt in (lambda: run(lambda: looping(limits, talk), "gang"), lambda: run_inline(looping(limits, talk))):
        with pytest.raises(InputError, match="disagree on 'enough'"):
            attempt()
    assert run(lambda: looping([4, 4], talk), "gang") == (4, 4)


def test_only_a_clients_first_call_shakes_hands(monkeypatch):
    with plain_cluster() as client:
        run(counted)
        handlers, verbs = client.cluster.scheduler.handlers, []
        answer = handlers["hpcflow_request"]
        monkeypatch.setitem(handlers, "hpcflow_request", lambda **asked: verbs.append(asked["verb"]) or answer(**asked))
        monkeypatch.setitem(handlers, "broadcast", None)
        run(counted)
        assert set(verbs) - {"news"} == {"workers"}


def _hold_the_gil(block, seconds):
    ctypes.PyDLL(None).sleep(seconds * block.index)
    time.sleep(0.3 * (1 - block.index))
    return np.array([block.index + 1])


def test_a_member_may_hold_the_gil_for_longer_than_a_connection_takes_to_time_out(monkeypatch, caplog):
    def slow():
        phases = [Run(_hold_the_gil, 4, makes="x"), AllReduce("x")]
        return (yield Program("slow", 2, phases, scalars=["x"])).scalars["x"][0].item()

    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "2s")
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), local_cluster(2, device="cpu", dashboard=False):
        assert run(slow) == 3
    assert "starts again" not in caplog.text
