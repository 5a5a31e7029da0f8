"""The client's side of the gang lowering: submitting a program's bursts, and following them."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, zip_longest
from statistics import fmean
from typing import Any

from distributed import Future

from hpcflow.contexts import submit_gang
from hpcflow.contexts.client.gangs import follow_gang
from hpcflow.contexts.client.planning_thread import in_planning_thread
from hpcflow.program.lowering import gang_member
from hpcflow.program.lowering.member_programs import member_programs
from hpcflow.program.lowering.routing import owners_of
from hpcflow.program.lowering.submitting import Submission, finished, results
from hpcflow.program.lowering.worker_traits import WorkerTraits, reaches_of
from hpcflow.program.phases import Outcome, Program

WIDE_GANG = 32
"""A gang of more members than this has longer bursts, since Dask spends most of a millisecond on each task."""
SECONDS_A_MEMBER = 0.1
"""What each member adds to the length of a wide gang's burst."""
_POLLS_A_BURST = 50


class GangTasks:
    """The tasks of one program on the workers of `team`: one for each member and burst, and one for each output."""

    def __init__(self, program: Program, submission: Submission, team: Mapping[str, WorkerTraits]) -> None:
        self.program, self.submission = program, submission
        self.workers, self.traits = list(team), list(team.values())
        self.token = f"{submission.name}-{uuid.uuid4().hex}"
        self.owners = owners_of(program.blocks, len(team))
        self.held = [list(blocks) for _, blocks in groupby(range(program.blocks), self.owners.__getitem__)]
        self.longest = SECONDS_A_MEMBER * len(team) if len(team) > WIDE_GANG and program.loops else 0.0

    def first_burst(self) -> list[Future[Any]]:
        """The members keep the program's state for as long as these futures live."""
        programs, reaches = member_programs(self.program, self.held), reaches_of(self.traits, self.program.transport)
        calls = [
            (
                self.token,
                gang_member.Assignment(program, self.submission.device, reach, self.longest),
                self._inputs(blocks),
            )
            for program, reach, blocks in zip(programs, reaches, self.held, strict=True)
        ]
        return self._submit(
            gang_member.first_burst, calls, self.workers, holds_state=True, interruptible=bool(self.longest)
        )

    def burst(self, generation: int, pause: bool) -> list[Future[Any]]:
        calls = [(self.token, generation, pause)] * len(self.workers)
        return self._submit(gang_member.burst, calls, self.workers, interruptible=bool(self.longest))

    async def follow(self, futures: Sequence[Future[Any]], pausing: bool) -> None:
        """Wait for a burst. A long one shows its progress, and is interrupted if it should be `pausing` and is not."""
        if not self.longest:
            return await finished(futures)
        ended, poll = (
            asyncio.create_task(finished(futures)),
            max(gang_member.BURST_SECONDS, self.longest / _POLLS_A_BURST),
        )
        try:
            while not (await asyncio.wait([ended], timeout=poll))[0]:
                interrupt = not pausing and await self.submission.should_pause()
                if watched := await follow_gang(self.submission.client, futures, interrupt):
                    self.show(watched)
            await ended
        finally:
            ended.cancel()

    def show(self, watched: Mapping[str, Mapping[int, Any]]) -> None:
        values = {name: by_block[0] for name, by_block in watched.items() if by_block[0] is not None}
        self.submission.observer.progress(self.program.name, values)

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
    gang, generation, pausing = GangTasks(program, submission, team), 1, False
    holders = futures = await in_planning_thread(gang.first_burst)  # It pickles the program, which may be large.
    try:
        await gang.follow(futures, pausing)
        # A program with no loop has ended, so its outputs need not wait for the reports to come.
        outputs = {} if program.loops else gang.hand_over(generation)
        # Each report costs the scheduler a call, so those of a wide gang wait until the first says that it is done.
        asked = 1 if gang.longest else len(futures)
        while not (reports := await results(submission.client, futures[:asked]))[0].done:
            gang.show(reports[0].scalars)
            pausing = await submission.should_pause() or pausing
            futures = gang.burst(generation, pausing)
            generation += 1
            await gang.follow(futures, pausing)
        outputs = outputs or gang.hand_over(generation)
        if others := futures[asked:]:
            reports += await results(submission.client, others)
        await finished(future for each in outputs.values() for future in each)
    finally:
        for future in (*holders, *futures):
            future.release()
    return gang.outcome(outputs, reports)
