"""Running a program in place: one member's share of a gang, or the whole of it in one process."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from hpcflow.kernel import Device
from hpcflow.program.control_flow import ControlFlow, Free, PassEnd, Question, Replay
from hpcflow.program.device_values import borrowed, for_client, owned
from hpcflow.program.exchanges import Exchange, Finish, Start
from hpcflow.program.lowering.agreement import AgreementCheck, agreed
from hpcflow.program.lowering.routing import Router
from hpcflow.program.lowering.views import copy_views, views_to_check
from hpcflow.program.phases import AllReduce, Block, Program, Rename, Repeat, Run, mentioned, written_in_place


@dataclass(frozen=True)
class _Recording:
    """The launches of one pass of a loop. They can be repeated for as long as the loop works on the same `values`."""

    values: list[Any]
    steps: list[tuple[str, Callable[[], None]]]


class Executor:
    """Holds the values of the blocks that the `router` calls its own, and runs the program's phases on them."""

    def __init__(
        self,
        program: Program,
        device: Device,
        router: Router,
        inputs: Mapping[str, Mapping[int, Any]],
        agreement: AgreementCheck | None = None,
    ) -> None:
        self.program, self.device, self.router = program, device, router
        self.blocks = [Block(index, device) for index in router.mine]
        self.values = router.values
        self.seconds: dict[str, float] = defaultdict(float)
        self.flow = ControlFlow(program)
        self._recordings: dict[Repeat, tuple[list[str], _Recording]] = {}
        self._views = views_to_check(program.phases)
        self._aside: list[Callable[[], object]] = []
        self._agreement, self._on_cpu = agreement, device.kind == "cpu"
        written = written_in_place(program.phases)
        for name, by_block in inputs.items():
            for index, value in by_block.items():
                self.values[index][name] = (owned if name in written else borrowed)(value, device)

    def burst(self, seconds: float = math.inf) -> bool:
        """Go on for about this long, and say whether the program ended. All members stop after the same pass."""
        start, passes, next_check = time.perf_counter(), 0, 1
        # By the identity of a phase, which the program keeps alive. Matching it anew would slow a small exchange.
        steps: dict[int, tuple[str, Callable[[], None]]] = {}
        for event in self.flow:
            if step := steps.get(id(event)):
                self._timed(*step)
                continue
            match event:
                case Question(name):
                    self._timed("wait", self.device.synchronize)
                    event.answer = agreed(name, (values[name] for values in self.values.values()))
                    if self._agreement:
                        self._agreement.record(name, event.answer)
                case Replay(loop):
                    self._replay(loop)
                case Free(names):
                    self._recordings.clear()
                    for values in self.values.values():
                        for name in names:
                            values.pop(name, None)
                case PassEnd():
                    passes += 1
                    if passes == next_check and seconds < math.inf:
                        elapsed = self._slowest(start)
                        if elapsed * (1 + 0.5 / passes) >= seconds:
                            self._settle()
                            return False
                        # Comparing clocks costs a reduction, so skip about as many passes as will fit.
                        next_check += max(1, min(passes, int(passes * (seconds / elapsed - 1))))
                case _:
                    self._timed(*steps.setdefault(id(event), self._step(event)))
        self._timed("wait", self.device.synchronize)
        self._settle()
        return True

    def _settle(self) -> None:
        self.router.settle()
        if self._agreement:
            self._agreement.conclude()

    def scalars(self, names: Sequence[str]) -> dict[str, dict[int, Any]]:
        return {name: {index: for_client(v.get(name)) for index, v in self.values.items()} for name in names}

    def _slowest(self, start: float) -> float:
        """The seconds since `start` on the slowest member. All members get the same number, and so decide alike."""
        self._timed("wait", self.device.synchronize)
        return self.largest(time.perf_counter() - start)

    def largest(self, number: float) -> float:
        """The largest of the numbers that the members give."""
        numbers = [self.device.asarray(np.array([number], np.float64))] * len(self.blocks)
        return float(self.router.reduce(self.device.xp.maximum, numbers)[0])

    def _timed(self, label: str, action: Callable[[], None]) -> None:
        start = time.perf_counter()
        action()
        # A GPU runs behind the host, so the host's time says nothing about single phases.
        self.seconds[label if self._on_cpu else "gpu"] += time.perf_counter() - start

    def _step(self, step: object) -> tuple[str, Callable[[], None]]:
        match step:
            case Run():
                return step.label, partial(self._run, step)
            case Start(exchange):
                return "send", partial(self.router.start, exchange)
            case Finish(exchange):
                return "wait", partial(self._finish, exchange)
            case AllReduce():
                return "reduce", partial(self._reduce, step)
            case Rename():
                return "rename", partial(self._rename, step)
        raise TypeError(f"{step!r} is not a phase that can stand here")

    def _run(self, run: Run) -> None:
        for block in self.blocks:
            if run.runs_on(block.index):
                run(block, self.values[block.index])
                if run in self._views:
                    copy_views(self._views[run], self.values[block.index], self.device)

    def _rename(self, rename: Rename) -> None:
        for values in self.values.values():
            rename(values)

    def _reduce(self, phase: AllReduce) -> None:
        if self.program.blocks > 1:
            arrays = [values[phase.name] for values in self.values.values()]
            total = self.router.reduce(phase.on_pair(self.device), arrays)
            for array in arrays:
                array[...] = total

    def _replay(self, loop: Repeat) -> None:
        """One pass of a loop, from its recording if its values are still the same arrays, or else recorded anew."""
        names, recording = self._recordings.get(loop) or (sorted(mentioned(loop)), None)
        now = [values.get(name) for values in self.values.values() for name in names]
        if recording and all(a is b for a, b in zip(now, recording.values, strict=True)):
            for step in recording.steps:
                self._timed(*step)
        else:
            self._recordings[loop] = names, _Recording(now, list(self._record(loop)))

    def _record(self, loop: Repeat) -> Iterator[tuple[str, Callable[[], None]]]:
        """Run one pass, and give the steps that repeat it. A GPU takes each stretch of kernels as one."""

        def matters(step: object) -> bool:
            if isinstance(step, Start | Finish):
                return bool(step.exchange)
            return self.program.blocks > 1 or not isinstance(step, AllReduce)

        def stretch(step: object) -> tuple[str, bool] | None:
            if not isinstance(step, Run):
                return None
            return step.label if self.device.kind == "cpu" else "gpu", step.aside

        joins: list[tuple[str, Callable[[], None]]] = []
        for kernels, group in groupby(filter(matters, loop.body), stretch):
            actions = [(step, self._step(step)) for step in group]
            with self.device.recording() as launches:
                for _, action in actions:
                    self._timed(*action)
            if kernels is None:
                for step, action in actions:
                    yield action
                    while joins and isinstance(step, Finish):
                        yield joins.pop()
            else:
                (label, aside), replay = kernels, self.device.replayer(launches)
                joins += [(label, self._join)] * aside
                yield label, partial(self._set_aside, replay) if aside else replay
        yield from joins

    def _set_aside(self, launches: Callable[[], None]) -> None:
        self._aside.append(self.device.aside(launches))

    def _join(self) -> None:
        while self._aside:
            self._aside.pop()()

    def _finish(self, exchange: Exchange) -> None:
        try:
            self.router.finish(exchange)
        except BaseException:
            self._join()
            raise
