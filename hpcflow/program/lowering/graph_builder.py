"""The graph lowering: one Dask task for each phase and block, none of which changes its inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from hpcflow.kernel import get_device
from hpcflow.program.control_flow import ControlFlow, Event, Free, Question, Replay
from hpcflow.program.device_values import borrowed, for_client, owned
from hpcflow.program.exchanges import Exchange, Finish, Message, Start
from hpcflow.program.phases import AllReduce, Block, Program, Rename, Run, Values


class Ref(NamedTuple):
    """A task's result or, where the task gave several values, one of them."""

    key: Hashable
    item: Hashable = None


@dataclass(frozen=True)
class _Call:
    """Dask looks inside tuples and lists for its own objects, so a task's constants travel in here."""

    function: Any
    items: tuple[Hashable, ...]
    constants: tuple[Any, ...]

    def __call__(self, *results: Any) -> Any:
        values = [result if item is None else result[item] for result, item in zip(results, self.items, strict=True)]
        return self.function(*self.constants, *values)


def _run(run: Run, index: int, kind: str, *needed: Any) -> Any:
    device = get_device(kind)
    values = {
        name: (owned if name in run.updates else borrowed)(v, device) for name, v in zip(run.needs, needed, strict=True)
    }
    run(Block(index, device), values)
    device.synchronize()
    written = {name: values[name] for name in run.writes}
    return written.popitem()[1] if len(written) == 1 else written


def _send(messages: Sequence[Message], *arrays: Any) -> list[Any]:
    return [message.source.of(array).copy() for message, array in zip(messages, arrays, strict=True)]


def _receive(messages: Sequence[Message], kind: str, array: Any, *parts: Any) -> Any:
    device = get_device(kind)
    array = owned(array, device)
    for message, part in zip(messages, parts, strict=True):
        message.land(device.asarray(part), array)
    return array


def _reduce(phase: AllReduce, kind: str, *arrays: Any) -> Any:
    device = get_device(kind)
    return phase(device, [device.asarray(array) for array in arrays])


def _scalars(*values: Any) -> list[Any]:
    return [for_client(value) for value in values]


def _same(value: Any) -> Any:
    return value


class GraphBuilder:
    """Turns a program's events into tasks. An input is a value, or a future or `TaskRef` that stands for one."""

    def __init__(self, program: Program, name: str, token: str, device: str) -> None:
        self.tasks: dict[Hashable, Any] = {}
        self.effects: list[Hashable] = []
        self.refs: list[dict[str, Ref]] = [Values() for _ in range(program.blocks)]
        self._name, self._token, self._device, self._serial = name, token, device, count()
        self._travelling: dict[Exchange, list[tuple[Message, Ref]]] = {}
        for input_name, blocks in program.inputs.items():
            for refs, block in zip(self.refs, blocks, strict=True):
                if isinstance(block, TaskRef):
                    refs[input_name] = Ref(block.key)
                elif block is not None:
                    refs[input_name] = Ref(key := self._key("input"))
                    self.tasks[key] = DataNode(key, block)

    def add(self, event: Event) -> None:
        match event:
            case Run():
                self._add_run(event)
            case Start(exchange):
                self._travelling[exchange] = list(self._add_sends(exchange))
            case Finish(exchange):
                self._add_receives(self._travelling.pop(exchange))
            case AllReduce(name) if len(self.refs) > 1:
                total = Ref(self._task("reduce", _reduce, (event, self._device), [refs[name] for refs in self.refs]))
                for refs in self.refs:
                    refs[name] = total
            case Rename():
                for refs in self.refs:
                    event(refs)
            case Free(names):
                self.refs = [Values(item for item in refs.items() if item[0] not in names) for refs in self.refs]
            case Replay(loop):
                for step in loop.body:
                    self.add(step)  # type: ignore[arg-type]

    def live_keys(self) -> set[Hashable]:
        """What later phases may need, and the tasks that run only for what they do."""
        held = [ref for refs in self.refs for ref in refs.values()]
        held += [ref for parts in self._travelling.values() for _, ref in parts]
        return {ref.key for ref in held}.union(self.effects)

    def output(self, name: str, block: int) -> Hashable | None:
        """The key whose result is a block's value."""
        if (ref := self.refs[block].get(name)) is None:
            return None
        return ref.key if ref.item is None else self._task(name, _same, (), [ref])

    def scalars(self, wanted: Sequence[tuple[str, int]]) -> Hashable:
        """The key of a list of some blocks' values, on the host."""
        return self._task("scalars", _scalars, (), [self.refs[block][name] for name, block in wanted])

    def _key(self, label: str) -> Hashable:
        return (f"{self._name}.{label}-{self._token}", next(self._serial))

    def _task(self, label: str, function: Any, constants: tuple[Any, ...], refs: Sequence[Ref]) -> Hashable:
        key, call = self._key(label), _Call(function, tuple(ref.item for ref in refs), constants)
        self.tasks[key] = Task(key, call, *(TaskRef(ref.key) for ref in refs))  # type: ignore[arg-type]
        return key

    def _add_run(self, run: Run) -> None:
        written = run.writes
        for index, refs in enumerate(self.refs):
            if run.runs_on(index):
                key = self._task(run.label, _run, (run, index, self._device), [refs[name] for name in run.needs])
                refs.update({name: Ref(key, name if len(written) > 1 else None) for name in written})
                if not written:
                    self.effects.append(key)

    def _add_sends(self, exchange: Exchange) -> Iterator[tuple[Message, Ref]]:
        """A task for each pair of blocks. Gives each message, in the order of landing, with its copy of the source."""
        for target in range(len(self.refs)):
            arriving, by_source = list(exchange.arriving(target)), defaultdict(list)
            for message in arriving:
                by_source[message.source.block].append(message)
            sent = {}
            for source, messages in by_source.items():
                key = self._task("send", _send, (messages,), [self.refs[source][m.source.name] for m in messages])
                sent[source] = iter([Ref(key, item) for item in range(len(messages))])
            yield from ((message, next(sent[message.source.block])) for message in arriving)

    def _add_receives(self, parts: Sequence[tuple[Message, Ref]]) -> None:
        targets = defaultdict(list)
        for message, ref in parts:
            targets[message.target.block, message.target.name].append((message, ref))
        for (block, name), landing in targets.items():
            messages, refs = zip(*landing, strict=True)
            key = self._task("receive", _receive, (messages, self._device), [self.refs[block][name], *refs])
            self.refs[block][name] = Ref(key)


def lazy_graph(program: Program, token: str, device: str = "cpu") -> tuple[dict[Hashable, Any], dict[str, list[Any]]]:
    """A whole program as tasks for any Dask scheduler, and the keys of its outputs. It may test no value."""
    builder = GraphBuilder(program, program.name, token, device)
    for event in ControlFlow(program):
        if isinstance(event, Question):
            raise ValueError(f"{program.name} tests {event.name!r} as it runs, so it is no single graph")
        builder.add(event)
    keys = {name: [builder.output(name, block) for block in range(program.blocks)] for name in program.outputs}
    return builder.tasks, keys
