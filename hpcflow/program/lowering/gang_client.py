"""The client's side of the gang lowering: submitting a program's bursts, and following them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest
from statistics import fmean
from typing import Any

from distributed import Future

from hpcflow.contexts import submit_gang
from hpcflow.program.lowering import gang_member
from hpcflow.program.lowering.routing import owners_of
from hpcflow.program.lowering.submitting import Submission, finished, results
from hpcflow.program.lowering.worker_traits import WorkerTraits, neighbourhoods_of, transports_of
from hpcflow.program.phases import Outcome, Program


class GangTasks:
    """The tasks of one program on the workers of `team`: one for each member and burst, and one for each output."""

    def __init__(self, program: Program, submission: Submission, team: Mapping[str, WorkerTraits]) -> None:
        self.program, self.submission = program, submission
        self.workers, self.traits = list(team), list(team.values())
        self.token = f"{submission.name}-{uuid.uuid4().hex}"
        self.owners = owners_of(program.blocks, len(team))
        self.held = [list(blocks) for _, blocks in groupby(range(program.blocks), self.owners.__getitem__)]

    def first_burst(self) -> list[Future[Any]]:
        """The members keep the program's state for as long as these futures live."""
        program, assignments = self.program, dict[int, gang_member.Assignment]()
        bare, transports = replace(program, inputs={}), transports_of(self.traits, program.transport)
        for ranks in neighbourhoods_of(self.traits):
            assignment = gang_member.Assignment(bare, self.submission.device, transports[ranks[0]], frozenset(ranks))
            assignments |= dict.fromkeys(ranks, assignment)
        calls = [(self.token, assignments[rank], self._inputs(blocks)) for rank, blocks in enumerate(self.held)]
        return self._submit(gang_member.first_burst, calls, self.workers, holds_state=True)

    def burst(self, generation: int, pause: bool) -> list[Future[Any]]:
        return self._submit(gang_member.burst, [(self.token, generation, pause)] * len(self.workers), self.workers)

    def hand_over(self, generation: int) -> dict[str, tuple[Future[Any], ...]]:
        """The outputs, once the program has ended after that many bursts."""
        outputs = {}
        for name in self.program.outputs:
            futures: dict[int, Future[Any]] = {}
            for row in zip_longest(*self.held):
                blocks = [block for block in row if block is not None]
                calls = [(self.token, generation, name, block) for block in blocks]
                submitted = self._submit(gang_member.hand_over, calls, [self.workers[self.owners[b]] for b in blocks])
                futures.update(zip(blocks, submitted, strict=True))
            outputs[name] = tuple(futures[block] for block in range(self.program.blocks))
        return outputs

    def outcome(self, outputs: Mapping[str, tuple[Future[Any], ...]], reports: Sequence[gang_member.Report]) -> Outcome:
        scalars = {
            name: tuple(reports[owner].scalars[name][block] for block, owner in enumerate(self.owners))
            for name in self.program.scalars
        }
        labels = dict.fromkeys(label for report in reports for label in report.seconds)
        seconds = {label: fmean(report.seconds.get(label, 0) for report in reports) for label in labels}
        return Outcome(outputs, scalars, reports[0].paused, seconds)

    def _inputs(self, blocks: Sequence[int]) -> dict[str, dict[int, Any]]:
        return {
            name: {block: values[block] for block in blocks if values[block] is not None}
            for name, values in self.program.inputs.items()
        }

    def _submit(
        self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], workers: Sequence[str], **more: Any
    ) -> list[Future[Any]]:
        client, name = self.submission.client, f"{self.submission.name}.{self.program.name}"
        return submit_gang(client, function, calls, workers, name=name, context=self.submission.context, **more)


async def run_as_gang(program: Program, submission: Submission, team: Mapping[str, WorkerTraits]) -> Outcome:
    gang, generation = GangTasks(program, submission, team), 1
    holders = futures = gang.first_burst()
    try:
        await finished(futures)
        # A program with no loop has ended, so its outputs need not wait for the reports to come.
        outputs = {} if program.loops else gang.hand_over(generation)
        while not (reports := await results(submission.client, futures))[0].done:
            watched = {name: values[0] for name, values in reports[0].scalars.items() if values[0] is not None}
            submission.observer.progress(program.name, watched)
            futures = gang.burst(generation, await submission.should_pause())
            generation += 1
        outputs = outputs or gang.hand_over(generation)
        await finished(future for each in outputs.values() for future in each)
    finally:
        for future in (*holders, *futures):
            future.release()
    return gang.outcome(outputs, reports)
