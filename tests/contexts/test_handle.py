"""`hpcflow.context` on clusters that know nothing of it."""

import asyncio
import json
import queue
import subprocess
import sys
import threading
import time
import types

import dask
import dask.array as da
import dask.bag as db
import distributed
import numpy as np
import pytest
from distributed import Client, wait

import hpcflow
from hpcflow.contexts import Context, ContextError, Policy, PolicyError, annotate, contexts, current_context
from tests.contexts.plain import plain_cluster, where


def held(context):
    return {worker.address for worker in context.status().workers}


def names(client):
    return [status.name for status in contexts(client)]


def nap(seconds, *_):
    time.sleep(seconds)
    return where()


def test_every_kind_of_collection_stays_in_its_context(plain):
    dd = pytest.importorskip("dask.dataframe")
    frame = dd.from_dict({"key": np.arange(60) % 7, "value": np.arange(60)}, npartitions=4)
    with hpcflow.context("one", workers=1) as context:
        assert current_context() == "one"
        assert plain.submit(abs, -1).result() == 1
        assert dask.delayed(sum)([dask.delayed(abs)(-k) for k in range(9)]).compute() == 36
        assert db.range(20, 5).map(abs).sum().compute() == 190
        assert da.ones((20, 20), chunks=(2, 20)).rechunk((20, 2), method="p2p").sum().compute() == 400
        assert frame.shuffle("key", shuffle_method="p2p").value.sum().compute() == 1770
        (address,) = held(context)
    assert current_context() is None
    executed = {worker.address: worker.state.executed_count for worker in plain.cluster.workers.values()}
    assert executed.pop(address) > 40 and list(executed.values()) == [0]


def test_a_collection_runs_where_it_is_submitted_not_where_it_was_built(plain):
    with annotate("elsewhere"):
        array = da.ones(10, chunks=5)
    assert array.sum().compute() == 10
    with hpcflow.context("paused", paused=True):
        doubled = 2 * array
        with hpcflow.context("running"):
            assert plain.compute(doubled.sum(), optimize_graph=False).result(20) == 20


def test_urgent_work_overtakes_tasks_that_were_there_before_the_plugin(plain):
    bulk = plain.map(nap, [0.02] * 300, range(300))
    wait(bulk[0])
    with hpcflow.context("urgent", priority=10, workers=2):
        assert len(set(plain.gather(plain.map(nap, [0.01] * 10, range(1000, 1010))))) == 2
    assert sum(future.done() for future in bulk) < 150
    plain.cancel(bulk[150:])
    assert len(plain.gather(bulk[:150])) == 150


def test_a_context_outlives_its_block_until_it_has_drained(plain):
    closed, go = queue.Queue(), distributed.Event()
    heir = hpcflow.context("heir", workers=1)
    with hpcflow.context("a", workers=1, inheritor="heir", data={"job": 7}) as context:
        context.on_close(closed.put)
        with annotate("a", flops=5):
            future = plain.submit(go.wait)
    assert (context.status().state, len(held(heir))) == ("finishing", 1)
    go.set()
    last = closed.get(timeout=20)
    assert (last.state, last.settings.data, future.result()) == ("closed", {"job": 7}, True)
    assert (last.counters.finished_tasks, last.counters.finished_flops) == (1, 5)
    assert len(held(heir)) == 2 and names(plain) == ["default", "heir"]


def test_pause_resize_wait_and_counters(plain):
    with hpcflow.context("a", workers=0) as context:
        first = plain.map(where, range(10))
        last = plain.submit(len, first)
        counters = context.status().counters
        assert (counters.submitted_tasks, counters.ready_tasks, counters.finished_tasks) == (11, 10, 0)
        context.pause()
        context.resize(1)
        with pytest.raises(TimeoutError):
            context.wait(timeout=0.3)
        assert context.status().counters.idle_seconds > 0
        context.resume()
        context.wait()
        assert set(plain.gather(first)) == held(context) and last.result() == 10
        (old,) = held(context)
        (new,) = set(plain.nthreads()) - {old}
        context.add_workers(new)
        context.remove_workers(old)
        assert set(plain.gather(plain.map(where, range(10, 20)))) == {new}
        context.advertise(3, 14)
        context.account(remaining=5e9, finished=2e9)
        counters = context.status().counters
        assert (counters.iteration, counters.finished_flops) == ((3, 14), 2e9)


def test_waiting_for_ready_tasks_ignores_those_that_wait_for_others(plain):
    with hpcflow.context("held", paused=True) as other:
        blocked = plain.submit(abs, 1)
    with hpcflow.context("a") as context:
        later, now = plain.submit(abs, blocked), plain.submit(nap, 0.05)
        context.wait(ready=True)
        assert context.status().counters.finished_tasks == 1
    other.delete()
    assert later.result() == 1 and now.result()


def test_a_resize_recalls_what_was_sent_ahead_and_runs_nothing_twice(plain):
    with hpcflow.context("a") as context:
        futures = plain.map(abs, range(600))
        for address in list(plain.nthreads()) * 10:
            context.set(addresses=[address])
        assert plain.gather(futures) == list(range(600))
    assert sum(worker.state.executed_count for worker in plain.cluster.workers.values()) == 600


def test_a_child_draws_only_on_its_parents_workers(plain):
    with hpcflow.context("outer", workers=1) as outer, hpcflow.context("inner", parent="outer"):
        assert set(plain.gather(plain.map(nap, [0.005] * 10, range(10)))) == held(outer)


def test_a_tasks_own_restrictions_hold():
    with plain_cluster(1) as client:
        options = client.cluster.new_spec["options"]
        options["resources"] = {"licence": 1}
        client.cluster.scale(2)
        client.wait_for_workers(2)
        ordinary, licensed = (worker.address for worker in client.cluster.workers.values())
        with hpcflow.context("both", workers=2):
            assert set(client.gather(client.map(where, range(8), resources={"licence": 1}))) == {licensed}
            assert set(client.gather(client.map(where, range(8, 16), workers=[ordinary]))) == {ordinary}
        with hpcflow.context("one", addresses=[ordinary]):
            assert client.submit(where, "a", workers=[licensed]).result() == licensed
            assert client.submit(where, "b", workers=[licensed], allow_other_workers=True).result() == ordinary


def test_threads_actors_retries_and_tasks_that_submit_tasks_still_work():
    class Counter:
        def twice(self, x):
            return 2 * x

    def fibonacci(n):
        if n < 2:
            return n
        with distributed.worker_client() as inner:
            return sum(inner.gather(inner.map(fibonacci, [n - 1, n - 2])))

    with plain_cluster(1, threads_per_worker=2) as client, hpcflow.context("a") as context:
        MEETING.reset()
        assert sorted(client.gather(client.map(meet, range(2)))) == [0, 1]
        assert client.submit(Counter, actor=True).result().twice(4).result() == 8
        assert client.submit(fibonacci, 5).result() == 5
        assert context.status().counters.finished_tasks >= 3 + 6, "tasks' own tasks stay in the context"
        ATTEMPTS.clear()
        assert client.submit(third_time_lucky, retries=2).result() == 3


MEETING, ATTEMPTS = threading.Barrier(2), []


def meet(_):
    return MEETING.wait(20)


def third_time_lucky():
    ATTEMPTS.append(None)
    return 3 // (len(ATTEMPTS) // 3)


def test_a_departed_clients_contexts_go_unless_they_stand(plain, eventually):
    with Client(plain.cluster, set_as_default=False) as other:
        hpcflow.context("passing", client=other)
        hpcflow.context("standing", client=other, standing=True)
        hpcflow.context("joint", client=other)
        hpcflow.context("joint")
    eventually(lambda: names(plain) == ["default", "standing", "joint"])


class Broken(Policy):
    def order(self, task):
        raise KeyError("oops")


def test_mistakes_fail_visibly_and_the_scheduler_goes_on(plain):
    with hpcflow.context("a", policy=Broken), pytest.raises(PolicyError, match=r"Broken of context 'a'.*oops"):
        plain.submit(abs, plain.submit(abs, 1)).result()
    with annotate("defualt"), pytest.raises(ContextError, match="did you mean 'default'"):
        plain.submit(abs, 2).result()
    with pytest.raises(ContextError, match="at least 3 CPU workers, but the cluster cannot grow beyond 2"):
        hpcflow.context("big", workers=3)
    with pytest.raises(ContextError, match="no context 'b'"):
        Context("b").pause()
    with pytest.raises(ContextError, match="cannot be deleted"):
        Context("default").delete()
    assert plain.submit(abs, -3).result() == 3


def test_parked_tasks_mislead_neither_adaptive_scaling_nor_the_timeouts():
    with plain_cluster(1, {"distributed.scheduler.no-workers-timeout": "100ms"}) as client:
        with hpcflow.context("a", workers=(0, 1), paused=True) as context:
            parked = client.map(nap, [0.001] * 200, range(200))
            stranded = client.submit(abs, 1, resources={"nothing": 1})
            assert isinstance(stranded.exception(), distributed.scheduler.NoValidWorkerError)
            assert client.sync(client.scheduler.adaptive_target) <= 1
            client.sync(client.scheduler.check_idle)
            assert client.sync(client.scheduler.check_idle) is not None
            context.resume()
            assert client.sync(client.scheduler.adaptive_target, target_duration="1ms") == 1
        assert len(client.gather(parked)) == 200


def test_a_cluster_that_can_grow_grows_to_a_minimum(eventually):
    with plain_cluster(1) as client:
        client.cluster.adapt(minimum=1, maximum=3, interval="20ms")
        context = hpcflow.context("a", workers=3)
        eventually(lambda: len(held(context)) == 3)


def test_work_resumes_with_its_paused_worker():
    with plain_cluster(1, {"distributed.worker.memory.pause": False}) as client, hpcflow.context("a"):

        def set_status(name, dask_worker):
            dask_worker.status = distributed.Status[name]

        client.run(set_status, "paused")
        future = client.submit(abs, -1)
        with pytest.raises(TimeoutError):
            future.result(0.2)
        client.run(set_status, "running")
        assert future.result(20) == 1


def test_a_worker_leaves_its_contexts_before_its_lifetime_ends(eventually):
    with plain_cluster(1) as client:
        lasting = {worker.address for worker in contexts(client)[0].workers}
        client.cluster.new_spec["options"]["lifetime"] = "4s"
        client.cluster.scale(2)
        state = client.cluster.scheduler.plugins["hpcflow-contexts"].state
        eventually(lambda: "a worker nears its wall time" in [resize.reason for resize in list(state.resizes)])
        assert held(Context("default")) == lasting


def test_dask_cudas_workers_count_as_gpus(monkeypatch, eventually):
    monkeypatch.setitem(sys.modules, "dask_cuda.initialize", types.ModuleType("dask_cuda.initialize"))
    card = {"gpu": lambda worker: {"memory-total": 80}}
    with plain_cluster(1, preload=["dask_cuda.initialize"], startup_information=card) as client:
        contexts(client)
        client.cluster.scale(2)
        eventually(lambda: len(contexts(client)[0].workers) == 2)
        assert {(worker.device, worker.memory) for worker in contexts(client)[0].workers} == {("gpu", 80)}


def test_an_asynchronous_client(plain):
    async def work():
        async with (
            Client(plain.scheduler.address, asynchronous=True, set_as_default=False) as client,
            hpcflow.context("a", client=client, workers=1) as context,
        ):
            return await client.submit(where), await context.status()

    address, status = asyncio.run(work())
    assert [worker.address for worker in status.workers] == [address]


def test_the_scheduler_can_preload_the_plugin(tmp_path):
    file, loopback = tmp_path / "scheduler.json", ["--host", "127.0.0.1", "--port", "0"]
    command = [sys.executable, "-m", "dask", "scheduler", "--preload", "hpcflow.contexts", "--scheduler-file", file]
    with subprocess.Popen([*command, *loopback, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]) as scheduler:
        try:
            with Client(scheduler_file=str(file), set_as_default=False) as client:
                assert "hpcflow-contexts" in client.run_on_scheduler(
                    lambda dask_scheduler: list(dask_scheduler.plugins)
                )
        finally:
            scheduler.kill()


def test_the_rules_import_without_dask():
    code = "import sys, hpcflow.contexts.rules.lifecycle; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_scheduler_is_reached_by_host_and_port(plain):
    with hpcflow.cluster.open_cluster(plain.scheduler.address.removeprefix("tcp://")) as client:
        assert client is not plain and client.nthreads() == plain.nthreads()


def test_numpy_numbers_as_settings_can_be_shown_as_json(plain):
    handle = hpcflow.context("a", priority=np.int64(2), weight=np.float32(0.5), task_priorities=np.arange(2))
    shown = json.loads(json.dumps(handle.status().as_json()))
    assert (shown["priority"], shown["weight"], shown["task_priorities"]) == (2, 0.5, [0, 1])


class OnlyHere:
    def __reduce__(self):
        return __import__, ("only_on_the_client",)


def test_mistaken_arguments_are_refused_before_they_reach_the_scheduler(plain):
    handle = hpcflow.context("a")
    for mistake, message in [
        (lambda: annotate(handle), "found <Context 'a'>"),
        (lambda: annotate("a", flops=float("nan")), "finite"),
        (lambda: handle.account(-1), "0 or more"),
        (lambda: handle.wait(5), "timeout=seconds"),
        (lambda: handle.set(priority=10**400), "finite"),
        (lambda: handle.set(data=OnlyHere()), "scheduler cannot load .* 'only_on_the_client'"),
    ]:
        with pytest.raises(ContextError, match=message):
            mistake()
    assert plain.gather(handle.gang(abs, -1, size=np.int64(2))) == [1, 1]
    with annotate("a", device="gpu"), pytest.raises(ContextError, match="this cluster has none"):
        plain.submit(abs, -2).result()
