"""The client's side of the graph lowering: submitting a program's tasks, a stretch at a time."""

from __future__ import annotations

import uuid
from collections.abc import Hashable, Sequence
from typing import Any

from distributed import Future

from hpcflow.contexts import annotate
from hpcflow.program.control_flow import Lap, Test, Walk
from hpcflow.program.lowering.agreement import agreed
from hpcflow.program.lowering.graph_builder import GraphBuilder
from hpcflow.program.lowering.submitting import Setting, finished, results
from hpcflow.program.phases import Outcome, Program

_TASKS_A_GRAPH = 400


async def run_as_graph(program: Program, setting: Setting) -> Outcome:
    """Submit the tasks in stretches, each ending where a loop's test is needed or enough have gathered."""
    client, walk, blocks = setting.client, Walk(program), range(program.blocks)
    builder = GraphBuilder(program, setting.name, uuid.uuid4().hex, setting.device)
    held: dict[Hashable, Future[Any]] = {
        block.key: block for blocks in program.inputs.values() for block in blocks if isinstance(block, Future)
    }

    async def compute(keep: set[Hashable], wanted: Sequence[tuple[str, int]]) -> dict[tuple[str, int], Any]:
        nonlocal held
        wanted = [(name, block) for name, block in wanted if name in builder.refs[block]]
        answer = [builder.scalars(wanted)] if wanted else []
        keys = [key for key in (*keep, *answer) if key in builder.tasks]
        with annotate(setting.context, device=setting.device):
            futures = dict(zip(keys, client.get(builder.tasks, keys, sync=False), strict=True)) if keys else {}
        held = {key: futures.get(key) or held[key] for key in keep}
        builder.tasks, builder.effects = {}, []
        await finished(futures.values())
        return dict(zip(wanted, (await results(client, [futures[answer[0]]]))[0], strict=True)) if answer else {}

    for event in walk:
        if isinstance(event, Test) or (isinstance(event, Lap) and len(builder.tasks) > _TASKS_A_GRAPH):
            tested = [(event.name, block) for block in blocks] if isinstance(event, Test) else []
            values = await compute(builder.live_keys(), [*tested, *((name, 0) for name in program.watch)])
            if isinstance(event, Test):
                event.answer = agreed(event.name, (values[each] for each in tested))
            setting.observer.progress(
                program.name, {name: values[name, 0] for name in program.watch if (name, 0) in values}
            )
            walk.pause = walk.pause or await setting.should_pause()
        else:
            builder.add(event)
    keys = {name: [builder.output(name, block) for block in blocks] for name in program.outputs}
    keep = {key for each in keys.values() for key in each if key is not None}.union(builder.effects)
    values = await compute(keep, [(name, block) for name in program.scalars for block in blocks])
    outputs = {name: tuple(held.get(key) for key in each) for name, each in keys.items()}
    return Outcome(
        outputs, {name: tuple(values.get((name, b)) for b in blocks) for name in program.scalars}, walk.paused
    )
