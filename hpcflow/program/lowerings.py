"""The client's side of the two lowerings: submitting a program's tasks and following them."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, product, zip_longest
from typing import Any

from distributed import Client, Future

from hpcflow.contexts import GangAborted, WorkerLost, annotate, submit_gang
from hpcflow.program import member
from hpcflow.program.control import Lap, Test, Walk
from hpcflow.program.graph import GraphBuilder
from hpcflow.program.observer import Observer
from hpcflow.program.phases import Outcome, Program
from hpcflow.program.workers import Traits, transports_of

_TASKS_A_GRAPH = 400


@dataclass(frozen=True)
class Setting:
    """Where a job's programs run, and who hears of them."""

    client: Client
    name: str
    context: str | None
    device: str
    observer: Observer
    should_pause: Callable[[], Awaitable[bool]]


async def finished(futures: Iterable[Future[Any]]) -> None:
    """Wait for all of them, and raise the failure that caused the others."""
    errors = [error for future in futures if (error := await future.exception())]
    if errors:
        raise min(errors, key=lambda error: (isinstance(error, GangAborted), isinstance(error, WorkerLost)))


async def results(client: Client, futures: Sequence[Future[Any]]) -> list[Any]:
    await finished(futures)
    return list(await client.gather(futures, asynchronous=True, direct=False))


async def run_as_graph(program: Program, setting: Setting) -> Outcome:
    """Submit the tasks in stretches, each ending where a loop's test is needed or enough have gathered."""
    client, walk = setting.client, Walk(program)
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
            tested = [event.name] if isinstance(event, Test) else []
            values = await compute(builder.live_keys(), [(name, 0) for name in (*tested, *program.watch)])
            if isinstance(event, Test):
                event.answer = bool(values[event.name, 0])
            setting.observer.progress(
                program.name, {name: values[name, 0] for name in program.watch if (name, 0) in values}
            )
            walk.pause = walk.pause or await setting.should_pause()
        else:
            builder.add(event)
    blocks = range(program.blocks)
    keys = {name: [builder.output(name, block) for block in blocks] for name in program.outputs}
    keep = {key for each in keys.values() for key in each if key is not None}.union(builder.effects)
    values = await compute(keep, [(name, block) for name in program.scalars for block in blocks])
    outputs = {name: tuple(held.get(key) for key in each) for name, each in keys.items()}
    return Outcome(
        outputs, {name: tuple(values.get((name, b)) for b in blocks) for name in program.scalars}, walk.paused
    )


def owners_of(blocks: int, members: int) -> tuple[int, ...]:
    return tuple(block * members // blocks for block in range(blocks))


async def run_as_gang(program: Program, setting: Setting, team: Mapping[str, Traits]) -> Outcome:
    """One task for each member and burst, and then one for each output."""
    token, workers = f"{setting.name}-{uuid.uuid4().hex}", list(team)
    owners = owners_of(program.blocks, len(workers))
    held = [[block for block, owner in enumerate(owners) if owner == rank] for rank in range(len(workers))]
    transports = transports_of(list(team.values()), program.transport)
    neighbourhoods = tuple(traits.neighbourhood for traits in team.values())
    assignment = member.Assignment(replace(program, inputs={}), owners, setting.device, transports, neighbourhoods)

    def submit(
        function: Any, arguments: Sequence[tuple[Any, ...]], on: Sequence[str], **more: Any
    ) -> list[Future[Any]]:
        name = f"{setting.name}.{program.name}"
        return submit_gang(setting.client, function, arguments, on, name=name, context=setting.context, **more)

    def inputs(blocks: Sequence[int]) -> dict[str, dict[int, Any]]:
        return {name: {b: each[b] for b in blocks if each[b] is not None} for name, each in program.inputs.items()}

    def hand_over(generation: int) -> dict[str, list[Any]]:
        outputs: dict[str, list[Any]] = {name: [None] * program.blocks for name in program.outputs}
        for (name, each), row in product(outputs.items(), zip_longest(*held)):
            blocks = [block for block in row if block is not None]
            calls = [(token, generation, name, block) for block in blocks]
            submitted = submit(member.hand_over, calls, [workers[owners[block]] for block in blocks])
            for block, future in zip(blocks, submitted, strict=True):
                each[block] = future
        return outputs

    holders = futures = submit(
        member.first_burst, [(token, assignment, inputs(b)) for b in held], workers, holds_state=True
    )
    try:
        await finished(futures)
        outputs = None if program.loops else hand_over(1)  # With no loop it has ended, whatever it reports.
        for generation in count(1):
            reports: list[member.Report] = await results(setting.client, futures)
            if reports[0].done:
                outputs = outputs or hand_over(generation)
                break
            watched = {name: values[0] for name, values in reports[0].scalars.items() if values[0] is not None}
            setting.observer.progress(program.name, watched)
            futures = submit(member.burst, [(token, generation, await setting.should_pause())] * len(workers), workers)
        assert outputs is not None
        await finished(future for each in outputs.values() for future in each)
    finally:
        for future in (*holders, *futures):
            future.release()
    scalars = {
        name: tuple(reports[owners[b]].scalars[name][b] for b in range(program.blocks)) for name in program.scalars
    }
    labels = dict.fromkeys(label for report in reports for label in report.seconds)
    seconds = {label: sum(report.seconds.get(label, 0) for report in reports) / len(reports) for label in labels}
    return Outcome({name: tuple(each) for name, each in outputs.items()}, scalars, reports[0].paused, seconds)
