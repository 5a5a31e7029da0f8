"""The rules, in simulated time."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow.contexts import ContextError, Policy, PolicyError, WorkerLost
from hpcflow.contexts.rules import feasibility, lifecycle
from hpcflow.contexts.rules.dispatch import events, gangs
from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.resizing.hypervisor import rebalance
from hpcflow.contexts.rules.resizing.shares import Claim, divide
from hpcflow.contexts.rules.state.records import Restrictions
from tests.contexts.simulation import Simulation


def worker_time(sim, since=0.0, by=lambda task: task.context.name):
    used = Counter()
    for start, task, _ in sim.ran:
        used[by(task)] += sim.seconds[task] * (start >= since)
    return used


def order(sim):
    return [task for _, task, _ in sim.ran]


class Step:
    """A job in bursts, as the driver runs one: on up to `most` of the context's workers, moving when they change."""

    def __init__(self, sim, name, most=math.inf):
        self.sim, self.context, self.most, self.sizes, self.members = sim, sim.state.contexts[name], most, [], []
        self.context.history.planned_at = sim.time
        rebalance(sim.state)
        self.go()

    def go(self):
        if all(member in self.sim.outcomes for member in self.members) and self.context.workers:
            workers = sorted(self.context.workers, key=lambda worker: worker.number)
            self.sizes.append(min(len(workers), self.most))
            self.members = self.sim.gang(self.context.name, workers[: self.sizes[-1]], holds_state=True)
        self.sim.later(0.01, self.go)


claims = st.builds(
    lambda low, more, priority, weight: Claim(low, low + more, priority, weight),
    st.integers(0, 3),
    st.sampled_from([0, 1, 5, math.inf]),
    st.integers(0, 1),
    st.sampled_from([0.5, 1, 3]),
)


@given(st.integers(0, 20), st.lists(claims, min_size=1, max_size=6))
def test_shares_use_the_capacity_by_priority_then_weight(capacity, claims):
    shares = divide(capacity, claims)
    lows, highs = sum(claim.low for claim in claims), sum(claim.high for claim in claims)
    assert sum(shares) == pytest.approx(max(lows, min(capacity, highs)))
    for claim, share in zip(claims, shares, strict=True):
        assert claim.low <= share <= claim.high
        for other, its in zip(claims, shares, strict=True):
            if share < claim.high - 1e-9 and its > other.low + 1e-9:  # it wants more, and the other could give
                assert (other.priority, -its / other.weight) >= (claim.priority, -share / claim.weight - 1e-9)


@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize("weights", [(3, 1), (1, 1, 1), (5, 2, 1)])
def test_worker_time_follows_the_weights_whatever_the_tasks_lengths(workers, weights):
    sim = Simulation(workers)
    for k, weight in enumerate(weights):
        sim.define(f"c{k}", weight=weight)
        sim.submit(f"c{k}", 250 * workers, 0.05 * (k + 1))
    sim.advance(12)
    used = worker_time(sim, since=2)
    for k, weight in enumerate(weights):
        assert used[f"c{k}"] / used.total() == pytest.approx(weight / sum(weights), rel=0.1)
    assert used.total() > 0.95 * 10 * workers


def test_a_late_context_gets_its_share_and_no_arrears():
    sim = Simulation(1)
    sim.define("early"), sim.define("late")
    sim.submit("early", 300)
    sim.advance(10)
    sim.submit("late", 300)
    sim.advance(4)
    assert worker_time(sim, since=10)["early"] == pytest.approx(2, abs=0.4)


def test_two_clients_of_one_context_share_it_fairly():
    sim = Simulation(2)
    sim.submit("default", 500, client="first")
    sim.advance(5)
    sim.submit("default", 500, 0.2, client="second")
    sim.advance(10)
    used = worker_time(sim, 5, lambda task: task.client)
    assert used["first"] == pytest.approx(used["second"], rel=0.1)


def test_changing_a_priority_reorders_what_is_submitted():
    sim = Simulation(2)
    sim.define("a", priority=1), sim.define("b")
    first, second = sim.submit("a", 100), sim.submit("b", 20)
    sim.advance(1)
    assert not any(sim.runs[task] for task in second[2:])
    sim.define("b", priority=2)
    assert sim.finish(second) < 2.3
    assert sum(task in sim.outcomes for task in first) < 30


def test_urgent_work_overtakes_a_wide_window():
    sim = Simulation(1)
    sim.define("urgent", priority=1)
    sim.submit("default", 2000, 0.001)
    sim.advance(0.5)
    assert len(next(iter(sim.state.workers.values())).sent) > 20
    (task,) = sim.submit("urgent")
    sim.finish([task])
    assert next(start for start, ran, _ in sim.ran if ran is task) < 0.515


def test_task_priorities_are_clamped_to_the_range():
    sim = Simulation(1)
    sim.define("a", paused=True)
    tasks = [sim.submit("a", priority=priority)[0] for priority in (-5, 0, 1, 9)]
    sim.define("a", paused=False)
    sim.finish()
    assert order(sim) == [tasks[k] for k in (2, 3, 0, 1)]


def test_tasks_wait_for_a_context_without_workers():
    sim = Simulation(2)
    sim.define("a", workers=0)
    sim.submit("a", 3)
    sim.advance(5)
    assert not sim.ran
    sim.define("a", workers=1)
    sim.finish()
    assert len({worker for _, _, worker in sim.ran}) == 1


def test_a_task_goes_to_its_inputs_unless_another_worker_would_idle():
    sim = Simulation(2)
    holder = list(sim.state.workers.values())[1]
    sim.finish(sim.submit("default", inputs={holder.address: 10**6}))
    assert sim.ran[0][2] is holder
    assert sim.finish(sim.submit("default", 10, 1.0, inputs={holder.address: 10**6})) < 5.5


def test_a_task_does_not_wait_behind_one_that_turns_out_long():
    sim = Simulation(2)
    sim.finish(sim.submit("default", 10, 0.001, kind="same"))
    sim.submit("default", 1, 60, kind="same")
    assert sim.finish(sim.submit("default", 40, 0.001, kind="same")) < 1


@pytest.mark.parametrize("fetch", [0.01, 3])
def test_tasks_that_wait_for_their_inputs_are_not_recalled_for_ever(fetch):
    sim = Simulation(2, fetch)
    sim.finish(sim.submit("default", 2))
    sim.submit("default", 4)
    sim.gang("default", 2)
    sim.finish(limit=30)


def test_earliest_finish_keeps_the_last_tasks_off_a_slow_worker():
    def makespan(policy):
        sim = Simulation(1)
        sim.add_worker(speed=0.1)
        sim.define("a", policy=policy, workers=2)
        start = sim.finish(sim.submit("a", 2, 1.0))
        return sim.finish(sim.submit("a", 4, 1.0)) - start

    assert makespan("earliest_finish") < 4.5 < 10 < makespan("dask")


class Longest(Policy):
    def order(self, task):
        return -task.flops


class Raises(Policy):
    def order(self, task):
        return 1 / 0


class Unordered(Policy):
    def order(self, task):
        return object()


class Elsewhere(Policy):
    def place(self, task, workers, queued):
        return "nowhere"


def test_a_users_policy_orders_the_tasks():
    sim = Simulation(1)
    sim.define("a", paused=True)
    tasks = [sim.submit("a", flops=flops)[0] for flops in (1, 3, 2)]
    sim.define("a", paused=False, policy=Longest)
    sim.finish()
    assert order(sim) == [tasks[1], tasks[2], tasks[0]]


@pytest.mark.parametrize("policy", [Raises, Unordered, Elsewhere])
def test_a_faulty_policy_fails_its_own_tasks_until_it_is_replaced(policy):
    sim = Simulation(1)
    sim.define("a", policy=policy)
    bad, good = sim.submit("a", 5), sim.submit("default", 5)
    sim.finish()
    assert all(isinstance(sim.outcomes[task], PolicyError) for task in bad)
    sim.define("a", policy="fifo")
    good += sim.submit("a", 5)
    sim.finish()
    assert {sim.outcomes[task] for task in good} == {"done"}


@pytest.mark.parametrize("strategy", ["idle", "finish"])
@pytest.mark.parametrize("workers", [2, 8])
def test_the_hypervisor_finishes_unequal_jobs_near_the_ideal(strategy, workers):
    sim = Simulation(workers)
    sim.define("default", hypervisor=strategy), sim.define("big"), sim.define("small")
    sim.submit("big", 70 * workers, flops=1e9)
    small = sim.submit("small", 10 * workers, flops=1e9)
    first, last = sim.finish(small), sim.finish()
    assert last < 8 * 1.05
    assert first > 7 if strategy == "finish" else first < 3
    assert len(sim.state.resizes) < workers + 25


def test_under_application_only_a_request_resizes():
    sim = Simulation(4)
    sim.define("default", hypervisor="application")
    context = sim.define("a", workers=(1, None))
    sim.submit("a", 500)
    sim.advance(3)
    assert len(context.workers) == 1
    rebalance(sim.state, "asked")
    sim.advance(3)
    assert len(context.workers) == 4


def test_contexts_share_only_when_no_worker_is_free():
    sim = Simulation(2)
    a, b, c = (sim.define(name, workers=1) for name in "abc")
    assert a.workers != b.workers and c.workers <= a.workers | b.workers
    sim.add_worker()
    assert len(a.workers | b.workers | c.workers) == 3


def test_growth_prefers_workers_that_share_a_cache():
    sim = Simulation()
    for k in range(8):
        sim.add_worker(domains=(f"numa{k % 2}", f"cache{k % 4}"))
    a, b = sim.define("a", workers=2), sim.define("b", workers=1)
    assert len({worker.domains for worker in a.workers}) == 1
    sim.define("b", workers=2)
    assert len({worker.domains for worker in b.workers}) == 1


def test_cpus_and_gpus_are_counted_apart():
    sim = Simulation(2)
    sim.add_worker("gpu"), sim.add_worker("gpu")
    context = sim.define("a", workers=1, gpus=(0, 1))
    sim.submit("a", 20, restrictions=Restrictions("gpu"))
    sim.finish()
    assert (len(context.on("cpu")), len(context.on("gpu"))) == (1, 1)
    assert {worker.info.device for _, _, worker in sim.ran} == {"gpu"}


def test_workers_counts_gpus_on_a_cluster_of_gpus():
    sim = Simulation()
    sim.add_worker("gpu"), sim.add_worker("gpu")
    assert len(sim.define("a", workers=1).on("gpu")) == 1


def test_a_step_in_bursts_yields_then_shrinks_then_grows_back():
    sim = Simulation(4)
    sim.define("bulk"), sim.define("urgent", priority=1, workers=(0, 2))
    step = Step(sim, "bulk")
    sim.advance(3)
    sim.finish(sim.submit("urgent", 2, 0.3))
    assert sim.time < 4
    sim.advance(3)
    assert set(step.sizes) == {4}, "a short visit moves nothing"
    sim.finish(sim.submit("urgent", 200))
    assert step.sizes[-1] == 2
    sim.advance(3)
    assert [size for k, size in enumerate(step.sizes) if size != step.sizes[k - 1] or not k] == [4, 2, 4]


def test_a_step_that_cannot_use_more_workers_stops_being_offered_them():
    sim = Simulation(4)
    sim.define("small", priority=1), sim.define("bulk")
    Step(sim, "small", most=1)
    sim.submit("bulk", 2000)
    sim.advance(40)
    assert not [resize for resize in sim.state.resizes if resize.time > 10]
    assert worker_time(sim, since=10)["bulk"] > 0.95 * 3 * 30


def test_a_long_task_does_not_slip_between_two_urgent_bursts():
    sim = Simulation(2)
    sim.define("urgent", priority=1)
    step = Step(sim, "urgent")
    sim.submit("default", 2, 100)
    sim.advance(10)
    assert len(step.sizes) > 15


def test_an_heir_gets_the_workers_of_a_drained_context():
    sim = Simulation(3)
    heir, context = sim.define("heir", workers=1), sim.define("a", workers=2, inheritor="heir")
    sim.submit("a", 4)
    lifecycle.finish(sim.state, context)
    sim.advance(0.1)
    assert len(heir.workers) == 1
    sim.finish()
    assert len(heir.workers) == 3 and "a" not in sim.state.contexts


def test_a_worker_that_stays_paused_fails_its_gang():
    sim = Simulation(2)
    workers = list(sim.state.workers.values())
    events.worker_changed(sim.state, workers[0], "paused", "paused")
    members = sim.gang("default", workers)
    assert 10 < sim.finish() < 11
    assert not sim.ran and all(isinstance(sim.outcomes[task], WorkerLost) for task in members)


@pytest.mark.parametrize("seconds", [3, 20])
def test_a_gang_is_not_starved_by_the_long_tasks_that_it_lets_pass(seconds):
    sim = Simulation(3)
    for _ in range(3):
        sim.submit("default", seconds=seconds)
        sim.advance(seconds / 3.3)
    began, members = sim.time, sim.gang("default", list(sim.state.workers.values()))
    sim.submit("default", 200, seconds)
    assert sim.finish(members) - began < 5 * seconds


def test_an_expiring_worker_leaves_once_another_can_take_over():
    sim = Simulation(1)
    (old,) = sim.state.workers.values()
    step, old.expiring = Step(sim, "default"), True
    sim.advance(1.2)
    assert sim.state.default.workers == {old} and gangs.holders(sim.state) == {old.address}
    assert demand.cluster_target(sim.state, 5) == 2
    new = sim.add_worker()
    sim.advance(1)
    assert sim.state.default.workers == {new} and step.members[0].gang.workers == (new,)


def test_the_clusters_target_respects_limits_and_pauses():
    sim = Simulation(1)
    sim.state.ceiling = {"cpu": 100}
    sim.define("capped", workers=(0, 3)), sim.define("paused", paused=True), sim.define("reserved", workers=2)
    sim.submit("capped", 5000), sim.submit("paused", 5000)
    assert demand.cluster_target(sim.state, 5) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"a": {"workers": 3}}, "needs at least 3 CPU workers, but the cluster cannot grow beyond 2"),
        ({"a": {"gpus": 1}}, "needs at least 1 GPU worker, but the cluster cannot grow beyond 0"),
        ({"a": {"workers": 2, "parent": "one"}}, "at least 2 CPU workers, but context 'one' may have at most 1"),
        ({"one": {"workers": 0}}, "'child' needs at least 1 CPU worker, but context 'one' may have at most 0"),
        ({"a": {"parent": "b"}, "b": {"parent": "a"}}, "parents form a cycle: a -> b -> a"),
        ({"a": {"inheritor": "a"}}, "inheritors form a cycle: a -> a"),
        ({"a": {"parent": "onee"}}, "'onee', which is no context; did you mean 'one'"),
        ({"a": {"addresses": ["nowhere"]}}, "no worker 'nowhere'"),
        ({"a": {"workers": (2, 1)}}, r"workers is \(2, 1\); expected"),
        ({"a": {"workers": 1.5}}, "whole numbers"),
        ({"a": {"workers": {"most": 1}}}, "expected a count"),
        ({"a": {"weight": 0}}, "weight is 0"),
        ({"a": {"priority": math.nan}}, "finite"),
        ({"a": {"priorty": 1}}, "did you mean 'priority'"),
        ({"a": {"policy": "fifi"}}, "did you mean 'fifo'"),
        ({"a": {"policy": "math:pi"}}, "subclass"),
        ({"a\nb": {}}, "printable"),
        ({"default": {"workers": 1}}, "holds every worker"),
        ({f"n{k}": {"parent": f"n{k - 1}" if k else None} for k in range(9)}, "nested 9 deep"),
    ],
)
def test_settings_that_cannot_work_are_refused_whole(settings, message):
    sim = Simulation(2)
    sim.define("one", workers=1), sim.define("child", parent="one", workers=1)
    with pytest.raises(ContextError, match=message):
        lifecycle.define(sim.state, settings)
    assert list(sim.state.contexts) == ["default", "one", "child"]


def test_a_gang_larger_than_its_context_is_refused():
    sim = Simulation(4)
    sim.define("a", workers=(0, 2))
    with pytest.raises(ContextError, match="needs 3 CPU workers, but context 'a' may have at most 2"):
        feasibility.check_gang(sim.state, "a", 3, None)


@pytest.mark.parametrize(("gpus", "devices"), [(0, ["cpu"]), ((0, 2), ["cpu"]), (0, ["cpu", "gpu"])])
def test_a_size_for_gpus_that_gives_none_leaves_the_cpus(gpus, devices):
    sim = Simulation()
    for device in devices:
        sim.add_worker(device)
    context = sim.define("a", gpus=gpus)
    sim.submit("a", 3)
    assert [worker.info.device for worker in context.workers] == ["cpu"]
    assert demand.cluster_target(sim.state, 0.1) > 0


@pytest.mark.parametrize(("priority", "at_once", "later"), [(2, True, True), (1, False, True), (0, False, False)])
@pytest.mark.parametrize("as_gang", [False, True])
def test_a_wide_gang_is_interrupted_for_urgent_work_at_once_and_for_equals_later(priority, at_once, later, as_gang):
    sim = Simulation(100)
    workers = list(sim.state.workers.values())
    sim.define("wide", priority=1, addresses=list(sim.state.workers))
    sim.define("other", priority=priority, addresses=[worker.address for worker in workers[-2:]])
    gang = sim.gang("wide", workers, seconds=60, interruptible=True)[0].gang
    sim.gang("other", workers[-2:]) if as_gang else sim.submit("other")
    sim.advance(0.3)
    assert gang.interruptible != at_once
    sim.advance(1)
    assert gang.interruptible != later
