"""Random histories against the rules alone. test_real_machine.py has shorter ones against Dask."""

from collections import Counter
from contextlib import suppress

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from hpcflow.contexts import ContextError, GangAborted, WorkerLost
from hpcflow.contexts.rules import feasibility, lifecycle
from hpcflow.contexts.rules.dispatch import events
from hpcflow.contexts.rules.resizing.demand import limits
from hpcflow.contexts.rules.state.records import DEVICES, Restrictions
from tests.contexts.simulation import Simulation

names = st.sampled_from(["a", "b", "c", "d"])
any_name = st.sampled_from(["a", "b", "c", "d", "default"])
picks = st.integers(0, 1000)
sizes = st.sampled_from([None, 0, 1, 2, (0, 1), (1, None), (1, 3)])
choices = st.fixed_dictionaries(
    {},
    optional={
        "priority": st.integers(-1, 1),
        "weight": st.sampled_from([1, 3]),
        "workers": sizes,
        "gpus": sizes,
        "parent": st.none() | names,
        "inheritor": st.none() | names,
        "policy": st.sampled_from(["dask", "fifo", "earliest_finish"]),
        "hypervisor": st.sampled_from(["idle", "finish", "application"]),
    },
)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


class Cluster(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sim = Simulation(3, fetch=0.01)
        self.state, self.sim.on_start = self.sim.state, self.check_start
        self.sim.define("a")
        self.sim.define("b", workers=1)
        self.started_at = {}

    def check_start(self, task, worker):
        context = task.context
        assert not any(each.spec.paused for each in self.line(context))
        assert self.state.contexts[context.name] is context
        assert worker in context.workers or worker.address in (
            task.gang.addresses if task.gang else task.restrictions.workers
        )
        assert task.restrictions.device in (None, worker.info.device)
        if task.gang and not task.gang.solo:
            assert list(worker.sent) == [task]
            assert self.started_at.setdefault(task.gang, self.sim.time) == self.sim.time
            assert all(member.state == "sent" for member in task.gang.members)

    def line(self, context):
        return [context, *(self.line(context.parent) if context.parent and context.parent.parent else ())]

    def pending(self):
        return [task for task in self.sim.seconds if task not in self.sim.outcomes]

    def earlier(self, number):
        return [pick(self.pending(), number)] if number % 3 == 1 and self.pending() else []

    @rule(name=names, changes=choices)
    def define(self, name, changes):
        before = {name: context.spec for name, context in self.state.contexts.items()}
        try:
            self.sim.define(name, **changes)
        except ContextError:
            assert before == {name: context.spec for name, context in self.state.contexts.items()}

    @rule(name=names, size=sizes)
    def resize(self, name, size):
        self.define(name, {"workers": size})

    @rule(name=any_name, paused=st.booleans())
    def pause(self, name, paused):
        self.sim.define(name, paused=paused)

    @rule(name=names, now=st.booleans())
    def delete(self, name, now):
        if context := self.state.contexts.get(name):
            lifecycle.close(self.state, context, "deleted") if now else lifecycle.finish(self.state, context)
            self.sim.act()

    @rule(
        name=any_name,
        count=st.integers(1, 12),
        seconds=st.sampled_from([0.001, 0.03, 0.7]),
        device=st.sampled_from([None, None, *DEVICES]),
        number=picks,
    )
    def submit(self, name, count, seconds, device, number):
        held = {pick(self.state.workers, number): 100} if self.state.workers and number % 2 else None
        with suppress(ContextError):
            details = {
                "restrictions": Restrictions(device),
                "inputs": held,
                "client": str(number % 2),
                "kind": str(number % 3),
            }
            self.sim.submit(name, count, seconds, self.earlier(number), **details)

    @precondition(lambda self: self.state.workers)
    @rule(name=any_name, numbers=st.lists(picks, min_size=1, max_size=3), state=st.booleans())
    def gang_on_named_workers(self, name, numbers, state):
        workers = list(dict.fromkeys(pick(self.state.workers.values(), number) for number in numbers))
        with suppress(ContextError):
            self.sim.gang(name, workers, 0.2, self.earlier(numbers[0]), holds_state=state)

    @rule(name=any_name, size=st.integers(1, 3), parallel=st.booleans())
    def gang_anywhere(self, name, size, parallel):
        with suppress(ContextError):
            feasibility.check_gang(self.state, lifecycle.find(self.state, name).name, size, None)
            self.sim.gang(name, 1 if parallel else size, 0.2, parallel=parallel)

    @precondition(lambda self: self.pending())
    @rule(number=picks)
    def cancel(self, number):
        self.sim.cancel(pick(self.pending(), number))

    @rule(device=st.sampled_from(["cpu", "cpu", "gpu"]), slots=st.integers(1, 2))
    def add_worker(self, device, slots):
        self.sim.add_worker(device, slots)

    @precondition(lambda self: self.state.workers)
    @rule(number=picks, fate=st.sampled_from(["dies", "paused", "running"]))
    def change_worker(self, number, fate):
        worker = pick(self.state.workers.values(), number)
        self.sim.kill(worker) if fate == "dies" else events.worker_changed(self.state, worker, fate, fate)
        self.sim.act()

    @rule(seconds=st.sampled_from([0.001, 0.003, 0.05, 0.4, 2.5]))
    def wait(self, seconds):
        self.sim.advance(seconds)

    @invariant()
    def contexts_keep_within_their_parents_and_limits(self):
        for context in self.state.contexts.values():
            for device in DEVICES if context.parent else ():
                bounds, held = limits(self.state, context.spec, device), len(context.on(device))
                assert context.workers <= context.parent.workers
                assert min(bounds.min, len(context.parent.on(device))) <= held
                assert bounds.max is None or held <= bounds.max

    @invariant()
    def counters_agree_with_the_tasks(self):
        states = Counter((task.context, task.state) for task in self.pending())
        for context in self.state.contexts.values():
            counters = context.counters
            assert (counters.ready_tasks, counters.running_tasks) == (states[context, "ready"], states[context, "sent"])
            assert counters.pending_tasks == sum(states[context, state] for state in ("waiting", "ready", "sent"))
        assert all(state != "idle" and context.successor is None for context, state in states)

    @invariant()
    def nothing_runs_twice_unless_its_worker_died(self):
        for task, runs in self.sim.runs.items():
            assert runs <= 1 + (0 if task.gang else self.sim.lost_runs[task])

    def teardown(self):
        """Once nothing is paused or starved on purpose, every task ends."""
        sim, state = self.sim, self.state
        for device in ("cpu", "cpu", "cpu", "gpu"):
            sim.add_worker(device)
        for worker in list(state.workers.values()):
            events.worker_changed(state, worker, "running", "resumed")
        lifecycle.define(state, {name: {"paused": False, "workers": None, "gpus": None} for name in state.contexts})
        sim.finish()
        for task, outcome in sim.outcomes.items():
            assert outcome in ("done", "cancelled") or (task.gang and isinstance(outcome, GangAborted | WorkerLost))
        assert not any(worker.sent or worker.gang for worker in state.workers.values())
        assert not any(context.history.stateful_gangs for context in state.contexts.values())
        assert not (state.gangs or state.ready_gangs or state.queued)


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=120, stateful_step_count=40, suppress_health_check=list(HealthCheck))
