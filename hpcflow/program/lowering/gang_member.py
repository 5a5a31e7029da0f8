"""The worker's side of the gang lowering: a table of running programs, and the tasks that advance them."""

from __future__ import annotations

import time
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import get_worker

from hpcflow.contexts import WorkerLost, current_member
from hpcflow.kernel import get_device
from hpcflow.program.lowering.agreement import AgreementCheck
from hpcflow.program.lowering.executor import Executor
from hpcflow.program.lowering.parts_check import PartsCheck
from hpcflow.program.lowering.routing import Router, owners_of
from hpcflow.program.lowering.worker_traits import Reach
from hpcflow.program.phases import Program
from hpcflow.program.transports import make_transport
from hpcflow.program.transports.connections import Connections

BURST_SECONDS = 0.5


@dataclass(frozen=True)
class Assignment:
    """A member's program, without its inputs, and how it reaches the other members.

    A burst lasts `BURST_SECONDS`, or else for `longest` seconds, unless it is interrupted.
    """

    program: Program
    device: str
    reach: Reach
    longest: float = 0.0


@dataclass(frozen=True)
class Report:
    """A burst's result. `scalars` has the watched values or, once the program is `done`, those that it gives back."""

    done: bool
    paused: bool
    scalars: Mapping[str, Mapping[int, Any]]
    seconds: Mapping[str, float]


@dataclass
class _State:
    """A running program on this worker, after `generation` bursts.

    Both the worker's table and a running burst refer to it. Its transports are closed when neither does any more.
    """

    executor: Executor
    connections: Connections
    longest: float
    generation: int = 0

    def __post_init__(self) -> None:
        weakref.finalize(self, _close, self.executor.router, self.connections).atexit = False


def _close(router: Router, connections: Connections) -> None:
    router.close()
    connections.close()


def _table() -> dict[str, _State]:
    return get_worker().extensions.setdefault("hpcflow-programs", {})  # type: ignore[no-any-return]


def _state(token: str, generation: int) -> _State:
    state = _table().get(token)
    if state is None or state.generation != generation:
        raise WorkerLost(f"worker {get_worker().address} no longer holds the state of {token}")
    return state


def first_burst(token: str, assignment: Assignment, inputs: Mapping[str, Mapping[int, Any]]) -> Report:
    """Set the program up. Its state lasts as long as this task's future."""
    member, table, device = current_member(), _table(), get_device(assignment.device)
    connections, members, reach = Connections(get_worker(), token), len(member.workers), assignment.reach
    names = {rank: reach.transport_to(rank) for rank in range(members) if rank != member.rank}
    made = {
        name: make_transport(name, device, get_worker(), connections, reach.mpi_ranks) for name in set(names.values())
    }
    agreement = AgreementCheck(connections, member.rank, members) if members > 1 else None
    owners, transports = owners_of(assignment.program.blocks, members), {k: made[name] for k, name in names.items()}
    router = Router(owners, member.rank, transports, PartsCheck(connections))
    connections.while_waiting.append(router.flush)
    try:
        table[token] = _State(
            Executor(assignment.program, device, router, inputs, agreement), connections, assignment.longest
        )
    except BaseException:
        _close(router, connections)
        raise
    member.on_release(partial(table.pop, token, None))
    return burst(token, 0, pause=False)


def burst(token: str, generation: int, pause: bool) -> Report:
    try:
        return _advance(_state(token, generation), pause)
    except BaseException as error:
        # Dask keeps a failed task's traceback, whose frames would keep the program's memory.
        _table().pop(token, None)
        traceback.clear_frames(error.__traceback__)
        raise


def _advance(state: _State, pause: bool) -> Report:
    executor, member, end = state.executor, current_member(), time.monotonic() + state.longest
    executor.flow.pause |= pause
    while not (done := executor.burst(BURST_SECONDS)) and state.longest:
        if executor.largest(member.interrupted.is_set() or time.monotonic() > end):
            executor.router.flush()
            break
        if member.rank == 0:
            member.show(executor.scalars(executor.program.watch))
    state.generation += 1
    if done:
        executor.router.retire()
    names = executor.program.scalars if done else executor.program.watch
    return Report(done, executor.flow.paused, executor.scalars(names), dict(executor.seconds))


def hand_over(token: str, generation: int, name: str, block: int) -> Any:
    """An output of a program that has ended, which nothing writes to again."""
    return _state(token, generation).executor.values[block].get(name)
