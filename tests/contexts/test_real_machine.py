"""Random histories against a real scheduler and workers, with Dask's validation on."""

import itertools
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import distributed
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

import hpcflow
from hpcflow.contexts import Context, ContextError, GangAborted, WorkerLost, annotate, contexts, current_member
from hpcflow.contexts import submit_gang as submit_named
from tests.contexts.plain import plain_cluster

RUNS, ARRIVED, LOCK = Counter(), Counter(), threading.Lock()
names = st.sampled_from(["a", "b"])
picks = st.integers(0, 1000)


def work(number, seconds, *inputs):
    with LOCK:
        RUNS[number] += 1
    time.sleep(seconds)
    return number


def member(*inputs):
    """Returns only if all of the gang runs at once."""
    me = current_member()
    with LOCK:
        RUNS[me.epoch, me.rank] += 1
        ARRIVED[me.epoch] += 1
    while ARRIVED[me.epoch] < len(me.workers):
        if me.aborted.wait(0.001):
            raise GangAborted("stopped")


class PlacementChecker(distributed.SchedulerPlugin):
    """Checks each start against what the contexts report, from outside the plugin."""

    name = "checker"

    def __init__(self, scheduler):
        self.scheduler, self.strays = scheduler, []

    def transition(self, key, start, finish, *args, **kwargs):
        ts = self.scheduler.tasks[key]
        if finish == "processing" and "hpcflow_member_address" not in ts.annotations:
            context = self.scheduler.plugins["hpcflow-contexts"].tasks[key].context
            inside = ts.processing_on.address in {worker.address for worker in context.workers}
            if context.spec.paused or not inside:
                self.strays.append((key, context.name))


class RealCluster(RuleBasedStateMachine):
    numbers = itertools.count()

    def __init__(self):
        super().__init__()
        RUNS.clear()
        self.stack = ExitStack()
        self.client = self.stack.enter_context(plain_cluster(2, {"distributed.scheduler.allowed-failures": 100}))
        self.cluster, self.tasks, self.members, self.deaths = self.client.cluster, {}, [], 0
        hpcflow.context("a", workers=1), hpcflow.context("b", priority=1)
        self.checker = PlacementChecker(self.cluster.scheduler)
        self.cluster.scheduler.add_plugin(self.checker)
        self.submit("a", 20, 0.01, 0)

    def inputs(self, number):
        alive = [future for future in self.tasks.values() if not future.cancelled()]
        return [alive[number % len(alive)]] if alive and number % 2 else []

    @rule(name=names | st.just("default"), count=st.integers(1, 30), seconds=st.sampled_from([0, 0.01]), number=picks)
    def submit(self, name, count, seconds, number):
        inputs = self.inputs(number)
        with annotate(name):
            for each in itertools.islice(self.numbers, count):
                self.tasks[each] = self.client.submit(work, each, seconds, *inputs)

    @rule(name=names, named=st.booleans(), number=picks)
    def gang(self, name, named, number):
        workers = list(self.client.nthreads())[: 1 + number % 3]
        if named and workers:
            arguments = [self.inputs(number + k) for k in range(len(workers))]
            self.members += submit_named(self.client, member, arguments, workers, name="named", context=name)
        else:
            with suppress(ContextError):
                self.members += Context(name).gang(member, *self.inputs(number), size=2)

    @rule(number=picks)
    def cancel(self, number):
        futures = self.members if self.members and number % 2 else list(self.tasks.values())
        self.client.cancel(futures[-1 - number % min(len(futures), 10)])

    @rule(name=names, size=st.sampled_from([0, 1, 2, (0, None)]))
    def resize(self, name, size):
        with suppress(ContextError):
            hpcflow.context(name, workers=size)

    @rule(name=names, paused=st.booleans())
    def pause(self, name, paused):
        hpcflow.context(name, paused=paused)

    @rule(name=names)
    def delete(self, name):
        with suppress(ContextError):
            Context(name).delete()

    @precondition(lambda self: len(self.cluster.workers) < 4)
    @rule()
    def add_worker(self):
        self.cluster.scale(len(self.cluster.workers) + 1)
        self.client.sync(self.cluster._correct_state)

    @precondition(lambda self: self.cluster.workers)
    @rule(number=picks)
    def kill_worker(self, number):
        name = list(self.cluster.workers)[number % len(self.cluster.workers)]
        del self.cluster.worker_spec[name]
        self.client.sync(self.cluster.workers.pop(name).close, executor_wait=False)
        self.deaths += 1

    def teardown(self):
        with self.stack:
            while len(self.cluster.workers) < 2:
                self.add_worker()
            for status in contexts(self.client)[1:]:
                Context(status.name).set(paused=False, workers=None)
            Context("default").wait(timeout=30)
            for number, future in self.tasks.items():
                with suppress(distributed.client.FutureCancelledError):
                    assert future.result(30) == number
            for future in self.members:
                with suppress(distributed.client.FutureCancelledError, GangAborted, WorkerLost):
                    future.result(30)
            assert not self.checker.strays
            assert all(runs <= 1 + self.deaths * isinstance(key, int) for key, runs in RUNS.items())


TestRealCluster = RealCluster.TestCase
TestRealCluster.settings = settings(
    max_examples=10, stateful_step_count=20, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
