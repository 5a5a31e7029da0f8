"""Scheduling contexts, beside plain Dask on the same kind of cluster."""

import logging
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, get_worker, wait

import hpcflow
from benchmarks.harness import Row, cluster, interleaved, main, peak_memory, seconds
from hpcflow import qcd
from hpcflow.contexts import annotate
from hpcflow.contexts.rules import lifecycle
from hpcflow.contexts.rules.decision_round import decide, tick
from hpcflow.contexts.rules.dispatch import events
from hpcflow.contexts.rules.state.records import TaskRecord, WorkerInfo, WorkerRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState


@contextmanager
def dask_cluster(saturation: float = 1.1) -> Iterator[Client]:
    """Two workers of one thread, as Dask starts them."""
    with dask.config.set({"distributed.scheduler.worker-saturation": saturation}):
        options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
        local = LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=logging.CRITICAL, **options)
    with local, Client(local, set_as_default=False) as client:
        yield client


def nothing(_: object) -> None:
    pass


def stamp(length: float) -> tuple[str, float]:
    """Sleep for `length` seconds, and return the worker's address and the time at which the task started."""
    start = time.time()
    time.sleep(length)
    return get_worker().address, start


def spin(length: float) -> None:
    end = time.thread_time() + length
    while time.thread_time() < end:
        np.sin(np.ones(20_000))


def settle(client: Client) -> None:
    """Let the scheduler forget the last measure's tasks before the next is timed."""
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.02)


def beside_dask(_: str) -> Iterator[Row]:
    def rate(client: Client, count: int = 2000) -> float:
        elapsed = seconds(lambda: wait_for(client, client.map(nothing, range(count), pure=False)))
        settle(client)
        return count / elapsed

    def wait_for(client: Client, futures: list) -> None:
        with client.as_current():
            wait(futures)

    def memory(client: Client) -> float:
        a, b = (da.random.default_rng(k).random((16, 2000, 2000), chunks=(1, 2000, 2000)) for k in (1, 2))
        with peak_memory() as risen:
            client.compute((a * b).mean(axis=0).sum()).result()
        settle(client)
        return risen() / 1e6

    def inside(measure, client: Client) -> float:
        with hpcflow.context("measured", client=client):
            return measure(client)

    with dask_cluster() as plain, dask_cluster(float("inf")) as eager, dask_cluster() as ours:
        rates = interleaved(
            {"dask": partial(rate, plain), "inf": partial(rate, eager), "context": partial(inside, rate, ours)}, 3
        )
        peaks = interleaved({"dask": partial(memory, plain), "context": partial(inside, memory, ours)}, 3)
    note = ", ".join(f"{name} {value:.0f}" for name, value in rates.items()) + " tasks/s"
    yield Row("no-op throughput in a context", rates["context"] / rates["dask"], "x Dask", 1.5, note=note)
    yield Row("the same, against worker-saturation: inf", rates["context"] / rates["inf"], "x", 0.9)
    note = f"Dask {peaks['dask']:.0f} MB, context {peaks['context']:.0f} MB"
    yield Row("peak memory of (a * b).mean(axis=0)", peaks["context"] / peaks["dask"], "x Dask", 1.2, True, note)


def resize(device: str) -> Iterator[Row]:
    """Time a resize: from the call until the new worker has started a task and the old one has started its last."""
    with cluster(device) as client:
        addresses, calls = list(client.nthreads()), []
        with hpcflow.context("moved", addresses=addresses[:1], paused=True) as context:
            futures = client.map(stamp, [0.001] * 12_000, pure=False)
            context.status()
            context.resume()
            for turn in range(1, 10):
                time.sleep(0.15)
                calls.append((time.time(), addresses[turn % 2]))
                context.set(addresses=addresses[turn % 2])
            time.sleep(0.15)
            context.pause()
            pending = context.status().counters.ready_tasks
            starts = client.gather([future for future in futures if future.done()])
    delays = []
    for called, new in calls:
        during = [(address, start - called) for address, start in starts if 0 <= start - called < 0.15]
        arrived = min((delay for address, delay in during if address == new), default=0.15)
        delays.append(1e3 * max([arrived, *(delay for address, delay in during if address != new)]))
    note = f"slowest of {len(delays)}: {max(delays):.0f} ms; {pending:,} still pending"
    yield Row("a resize takes effect", statistics.median(delays), "ms", 50, True, note)


def pending(device: str) -> Iterator[Row]:
    """Compare the scheduler's cost for a task with 10,000 and with 100,000 tasks pending."""

    def cost(context: hpcflow.contexts.Context) -> float:
        before = context.status().counters.finished_tasks
        elapsed = seconds(lambda: (context.resume(), time.sleep(0.3), context.pause()))
        finished = context.status().counters.finished_tasks - before
        time.sleep(0.1)
        return 1e6 * elapsed / finished

    with ExitStack() as stack:
        measures, kept = {}, []
        for count in (10_000, 100_000):
            client = stack.enter_context(cluster(device))
            context = hpcflow.context("full", client=client, paused=True)
            with annotate("full"):
                graph = {("nothing", k): (nothing, k) for k in range(count + 3000)}
                kept.append(client.get(graph, list(graph), sync=False))
            measures[f"{count:,}"] = partial(cost, context)
        costs = interleaved(measures, 5)
    note = ", ".join(f"{value:.0f} us with {count}" for count, value in costs.items())
    yield Row(
        "cost of a task, 100,000 against 10,000 pending", costs["100,000"] / costs["10,000"], "x", 1.1, True, note
    )


def urgent(device: str, dims: tuple[int, ...] = (16, 16, 16, 32), kappa: float = 0.125) -> Iterator[Row]:
    """Time the start of short urgent tasks during a solve on both workers. One long task also takes a worker."""
    delays, solved = [], threading.Event()

    def interrupt(client: Client, bulk: hpcflow.contexts.Context) -> None:
        while not solved.wait(0.7):
            if bulk.status().counters.running_tasks == 2:
                with hpcflow.context("urgent", client=client, priority=10):
                    asked = time.time()
                    delays.append(client.submit(stamp, 0.01, pure=False).result()[1] - asked)
                    if len(delays) == 3:
                        client.submit(stamp, 3.0).result()

    with cluster(device) as client:
        action = qcd.Action(kappa=kappa)
        gauge = qcd.generate(dims, seed=1, start="weak")
        source = qcd.source(gauge, (0, 0, 0, 0))
        qcd.propagator(gauge, source, action, tolerance=0.1, solver="cg")  # compiles and tunes
        with hpcflow.context("bulk") as bulk:
            (interrupting := threading.Thread(target=interrupt, args=(client, bulk))).start()
            start = time.perf_counter()
            quark = qcd.propagator(gauge, source, action, solver="cg")
            length = time.perf_counter() - start
            solved.set()
            interrupting.join()
        error = np.asarray(qcd.dslash(gauge, quark, action)) - np.asarray(source)
    note = f"the slowest of {len(delays)}, during a solve of {length:.0f} s"
    yield Row("an urgent step starts", max(delays), "s", 1, True, note)
    yield Row("that solve's |M x - b| / |b|", np.linalg.norm(error) / np.sqrt(12), "", 1e-10, True)


def weights(device: str) -> Iterator[Row]:
    """Compare the worker time of two contexts with weights 3 and 1, whose tasks differ in length."""
    lengths = {"heavy": 0.02, "light": 0.05}
    with cluster(device) as client:
        futures = {}
        for name, weight in (("heavy", 3), ("light", 1)):
            with hpcflow.context(name, weight=weight):
                futures[name] = client.map(stamp, [lengths[name]] * 1000, pure=False)
        begin = time.time()
        time.sleep(4)
        used = Counter()
        for name, each in futures.items():
            starts = client.gather([future for future in each if future.done()])
            used[name] = lengths[name] * sum(begin < start < begin + 3.9 for _, start in starts)
    ratio = used["heavy"] / used["light"]
    yield Row("weights 3 and 1: error in the ratio", 100 * abs(ratio / 3 - 1), "%", 10, True, f"{ratio:.2f} to 1")


def hypervisor(device: str) -> Iterator[Row]:
    length, sizes = 0.2, {"big": 28, "small": 4}

    def makespan(workers: int | None, policy: str = "idle") -> float:
        hpcflow.contexts.Context("default").set(hypervisor=policy)
        start, futures = time.perf_counter(), []
        for name, size in sizes.items():
            with hpcflow.context(name, workers=workers), annotate(name, flops=1e9):
                futures += client.map(spin, [length] * size, pure=False)
        wait(futures)
        return time.perf_counter() - start

    with cluster(device) as client:
        client.run(spin, length)
        times = {"even": makespan(1), "idle": makespan(None), "finish": makespan(None, "finish")}
    ideal = length * sum(sizes.values()) / 2
    for policy in ("idle", "finish"):
        note = f"{times[policy]:.2f} s; even split {times['even']:.2f} s, ideal {ideal:.2f} s; tasks of {length} s"
        yield Row(f"jobs of 7 to 1, hypervisor {policy}", times["even"] / times[policy], "x sooner", 1.5, note=note)
        yield Row("  over the ideal", 100 * (times[policy] / ideal - 1), "%", 10, True)


def simulation(_: str, workers: int = 1000, contexts: int = 100) -> Iterator[Row]:
    """Time the rules without Dask, with every worker busy and 50,000 tasks ready."""
    now, random = 0.0, np.random.default_rng(1)
    state = SchedulerState(lambda: now)
    for k in range(workers):
        events.worker_joined(state, WorkerRecord(WorkerInfo(f"w{k}", f"node{k // 16}"), domains=(f"node{k // 16}",)))
    lifecycle.define(state, {f"c{k}": {"weight": 1 + k % 7, "workers": (1, None)} for k in range(contexts)})
    for k in range(50_000):
        events.task_ready(state, TaskRecord(k, state.contexts[f"c{k % contexts}"], "work", priority=(0, k)))
    everyone = list(state.workers.values())
    decide(state)

    def next_task() -> float:
        task = next(iter(random.choice([worker for worker in everyone if worker.sent]).sent))
        return seconds(lambda: (events.task_finished(state, task, 0.1), decide(state)))

    def hypervisor_round() -> float:
        nonlocal now
        now += 0.1
        lifecycle.define(state, {f"c{random.integers(contexts)}": {"weight": 1 + random.integers(7)}})
        for worker in everyone:
            worker.progress_at = now
        return seconds(lambda: (tick(state), decide(state)))

    size = f"{workers:,} workers, {contexts} contexts"
    yield Row(
        "deciding a worker's next task", 1e6 * statistics.median(next_task() for _ in range(500)), "us", note=size
    )
    yield Row(
        "one round of the hypervisor", 1e3 * statistics.median(hypervisor_round() for _ in range(20)), "ms", note=size
    )


if __name__ == "__main__":
    sections = {each.__name__: each for each in (beside_dask, resize, pending, urgent, weights, hypervisor, simulation)}
    if "urgent_minute" in sys.argv:  # too long to run unless it is named
        sections["urgent_minute"] = partial(urgent, dims=(20, 20, 20, 80))
    main(sections)
