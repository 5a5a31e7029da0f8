"""The client's side of the graph lowering: submitting a program's tasks, a stretch at a time."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Sequence
from typing import Any

from distributed import Future

from hpcflow.contexts import annotate
from hpcflow.program.control_flow import ControlFlow, PassEnd, Question
from hpcflow.program.lowering.agreement import agreed
from hpcflow.program.lowering.graph_builder import GraphBuilder
from hpcflow.program.lowering.submitting import Submission, finished, results
from hpcflow.program.phases import Outcome, Program

_TASKS_A_GRAPH = 400


async def run_as_graph(program: Program, submission: Submission) -> Outcome:
    """Submit the tasks in stretches, each ending where a loop's test is needed or enough have gathered."""
    client, flow, blocks = submission.client, ControlFlow(program), range(program.blocks)
    builder = GraphBuilder(program, submission.name, uuid.uuid4().hex, submission.device)
    held: dict[Hashable, Future[Any]] = {
        block.key: block for blocks in program.inputs.values() for block in blocks if isinstance(block, Future)
    }

    def present(names: Sequence[str], on: Sequence[int]) -> list[tuple[str, int]]:
        return [(name, block) for name in names for block in on if name in builder.refs[block]]

    async def compute(keep: set[Hashable], wanted: Sequence[tuple[str, int]]) -> dict[tuple[str, int], Any]:
        nonlocal held
        answer = [builder.scalars(wanted)] if wanted else []
        keys = [key for key in (*keep, *answer) if key in builder.tasks]
        with annotate(submission.context, device=submission.device):
            futures = dict(zip(keys, client.get(builder.tasks, keys, sync=False), strict=True)) if keys else {}
        held = {key: futures.get(key) or held[key] for key in keep}
        builder.tasks, builder.effects = {}, []
        await finished(futures.values())
        return dict(zip(wanted, (await results(client, [futures[answer[0]]]))[0], strict=True)) if answer else {}

    for event in flow:
        if isinstance(event, Question) or (isinstance(event, PassEnd) and len(builder.tasks) > _TASKS_A_GRAPH):
            tested = [(event.name, block) for block in blocks] if isinstance(event, Question) else []
            values = await compute(builder.live_keys(), [*tested, *present(program.watch, [0])])
            if isinstance(event, Question):
                event.answer = agreed(event.name, (values[each] for each in tested))
            submission.observer.progress(
                program.name, {name: values[name, 0] for name in program.watch if (name, 0) in values}
            )
            flow.pause = flow.pause or await submission.should_pause()
        else:
            builder.add(event)
    keys = {name: [builder.output(name, block) for block in blocks] for name in program.outputs}
    keep = {key for each in keys.values() for key in each if key is not None}.union(builder.effects)
    values = await compute(keep, present(program.scalars, blocks))
    outputs = {name: tuple(held.get(key) for key in each) for name, each in keys.items()}
    return Outcome(
        outputs, {name: tuple(values.get((name, b)) for b in blocks) for name in program.scalars}, flow.paused
    )
