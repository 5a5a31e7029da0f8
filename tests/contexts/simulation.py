"""A stand-in for Dask that drives the rules: a clock, and workers that get their messages late and in order."""

import heapq
import itertools
from collections import Counter, deque

from hpcflow.contexts.rules import lifecycle
from hpcflow.contexts.rules.decision_round import TICK, decide, tick
from hpcflow.contexts.rules.dispatch import events
from hpcflow.contexts.rules.state.instructions import FailTask, RecallTasks, StartTask
from hpcflow.contexts.rules.state.records import Gang, Restrictions, TaskRecord, WorkerInfo, WorkerRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState

LATENCY = 0.002


class Simulation:
    def __init__(self, workers=0, fetch=0.0):
        """A task waits `fetch` seconds on its worker for its inputs, and can be recalled meanwhile."""
        self.time, self.fetch, self._fetched = 0.0, fetch, {}
        self.state = SchedulerState(lambda: self.time)
        self.seconds, self.inputs, self.outcomes = {}, {}, {}  # by task
        self.runs, self.lost_runs, self.ran = Counter(), Counter(), []
        self.queues, self.running = {}, {}  # by worker
        self.on_start = lambda task, worker: None
        self._agenda, self._numbers, self._run_ids = [], itertools.count(), {}
        for _ in range(workers):
            self.add_worker()
        self.later(TICK, self._tick)

    def add_worker(self, device="cpu", slots=1, host="node", speed=1.0, domains=(), resources=None):
        info = WorkerInfo(f"w{next(self._numbers)}", host, device)
        worker = WorkerRecord(info, slots, resources or {}, domains=(host, *domains))
        worker.speed = speed
        self.queues[worker], self.running[worker] = deque(), set()
        events.worker_joined(self.state, worker)
        self.act()
        return worker

    def kill(self, worker):
        events.worker_changed(self.state, worker, "gone", "died")
        self.lost_runs.update(task for task, _ in self.running[worker])
        self.queues[worker].clear()
        self.running[worker].clear()
        for task in list(worker.sent):
            events.task_stopped(self.state, task, "was released", again=True)
            events.task_ready(self.state, task)
        self.act()

    def define(self, name, **settings):
        lifecycle.define(self.state, {name: settings})
        self.act()
        return self.state.contexts[name]

    def submit(self, name, count=1, seconds=0.1, after=(), gang=None, **details):
        context = lifecycle.find(self.state, name, closed=True)
        details.setdefault("kind", f"{name}{seconds}")
        priority, tasks = details.pop("priority", 0), []
        for _ in range(count):
            number = next(self._numbers)
            task = TaskRecord(number, context, priority=(-priority, number), gang=gang, **details)
            self.seconds[task], self.inputs[task] = seconds, {other for other in after if other not in self.outcomes}
            tasks.append(task)
        if gang:
            gang.members = tasks
        for task in tasks:
            events.task_waiting(self.state, task)
        for task in tasks:
            if not self.inputs[task]:
                events.task_ready(self.state, task)
        self.act()
        return tasks

    def gang(self, name, workers, seconds=0.5, after=(), **settings):
        """On these workers, or on so many."""
        addresses = () if isinstance(workers, int) else tuple(worker.address for worker in workers)
        gang = Gang(str(next(self._numbers)), len(addresses) or workers, addresses, **settings)
        restrictions = Restrictions(workers=frozenset(addresses)) if gang.solo else Restrictions()
        return self.submit(name, gang.size, seconds, after, gang, restrictions=restrictions)

    def cancel(self, task):
        self._end(task, "cancelled")
        self.act()

    def advance(self, seconds):
        end = self.time + seconds
        while self._agenda[0][0] <= end:
            self.time, _, action = heapq.heappop(self._agenda)
            action()
            self.act()
        self.time = end

    def finish(self, tasks=None, limit=600):
        """Run until the tasks have ended, and give the time."""
        deadline = self.time + limit
        pending = list(tasks or self.seconds)
        while pending := [task for task in pending if task not in self.outcomes]:
            assert self.time < deadline, f"stuck: {[(task.state, task.context.name) for task in pending[:5]]}"
            self.advance(0.05)
        return self.time

    def later(self, delay, action):
        heapq.heappush(self._agenda, (self.time + delay, next(self._numbers), action))

    def act(self):
        state = self.state
        while state.instructions or decide(state) or state.instructions:
            instructions, state.instructions = state.instructions, []
            for instruction in instructions:
                if isinstance(instruction, StartTask):
                    self.on_start(instruction.task, instruction.worker)
                    run = self._run_ids[instruction.task] = instruction.task, next(self._numbers)
                    self.later(LATENCY, lambda run=run, worker=instruction.worker: self._arrive(run, worker))
                elif isinstance(instruction, RecallTasks):
                    runs = [self._run_ids[task] for task in instruction.tasks]
                    self.later(
                        LATENCY,
                        lambda runs=runs, instruction=instruction: self._give_back(
                            runs, instruction.worker, instruction.if_blocked
                        ),
                    )
                elif isinstance(instruction, FailTask):
                    self._end(instruction.task, instruction.error)

    def _tick(self):
        tick(self.state)
        self.later(TICK, self._tick)

    def _current(self, run):
        return self._run_ids[run[0]] == run and run[0].state == "sent"

    def _arrive(self, run, worker):
        if worker.status != "gone":
            self.queues[worker].append(run)
            self._fetched[run] = self.time + self.fetch
            self.later(self.fetch, lambda: self._work(worker))

    def _work(self, worker):
        while self.queues[worker] and len(self.running[worker]) < worker.slots:
            if self._fetched[self.queues[worker][0]] > self.time:
                return
            run = task, _ = self.queues[worker].popleft()
            if task not in self.outcomes:
                self.running[worker].add(run)
                self.runs[task] += 1
                seconds = self.seconds[task] / worker.speed
                self.ran.append((self.time, task, worker))
                self.later(seconds, lambda run=run, seconds=seconds: self._ran(run, worker, seconds))

    def _ran(self, run, worker, seconds):
        if run in self.running[worker]:
            self.running[worker].remove(run)
            self._work(worker)
            self.later(LATENCY, lambda: self._report(run, seconds))

    def _report(self, run, seconds):
        task = run[0]
        if not self._current(run):
            self.lost_runs[task] += 1
            return
        events.task_finished(self.state, task, seconds)
        self.outcomes[task] = "done"
        events.task_stopped(self.state, task, "was released")
        self._free_dependents(task)

    def _give_back(self, runs, worker, if_blocked):
        if if_blocked and len(self.running[worker]) < worker.slots:
            return
        back = [run for run in runs if run in self.queues[worker]]
        for run in back:
            self.queues[worker].remove(run)

        def hear():
            for run in filter(self._current, back):
                events.task_recalled(self.state, run[0])
                events.task_ready(self.state, run[0])

        self.later(LATENCY, hear)

    def _end(self, task, outcome):
        if task not in self.outcomes:
            self.outcomes[task] = outcome
            events.task_stopped(self.state, task, "was released" if outcome == "cancelled" else "failed")
            self._free_dependents(task)

    def _free_dependents(self, ended):
        for task, inputs in [(task, inputs) for task, inputs in self.inputs.items() if ended in inputs]:
            inputs.remove(ended)
            if not inputs and task not in self.outcomes:
                events.task_ready(self.state, task)
        del self.inputs[ended]
