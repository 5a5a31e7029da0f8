"""The worker plugin: it tracks gangs' members, gives back recalled tasks, and answers the scheduler's checks."""

from __future__ import annotations

import asyncio
import pickle
import socket
import time
import zlib
from collections.abc import Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import psutil
from dask.typing import Key
from distributed.core import Status
from distributed.diagnostics.plugin import WorkerPlugin
from distributed.worker import Worker
from distributed.worker_state_machine import FreeKeysEvent
from tornado.ioloop import PeriodicCallback

from hpcflow.contexts import protocol
from hpcflow.contexts.gpu_transfers import fail_dependents, serialise_device_arrays
from hpcflow.contexts.handshake_terms import examine, own_code
from hpcflow.contexts.worker.gang_member import Member
from hpcflow.contexts.worker.green_contexts import on_part_of_gpu
from hpcflow.contexts.worker.heartbeat import BEAT_SECONDS, HeartbeatProcess
from hpcflow.contexts.worker.host import process_space
from hpcflow.contexts.worker.input_checks import check_inputs

LONGEST_NOTICE = 600  # A worker starts to hand over its work at most this many seconds before its lifetime ends.


@dataclass(frozen=True)
class _Prepared:
    """Wraps a task's `run_spec`, to prepare for the task on its own thread.

    It checks the task's input `files`, and makes the stream of the task's `part` of a GPU the current one.
    """

    task: Any
    worker: str
    files: tuple[Any, ...] | None
    part: tuple[int, int] | None

    def __call__(self, inputs: Any) -> Any:
        if self.files:
            check_inputs(self.worker, *self.files)
        with on_part_of_gpu(*self.part) if self.part else nullcontext():
            return self.task(inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)


class ContextsWorkerPlugin(WorkerPlugin):
    """The scheduler makes this plugin and sends it to each worker.

    Transports enter in `awaited` the peer of each message that is still on its way, so that broken links are noticed.
    """

    name = protocol.PLUGIN

    def __init__(self) -> None:
        self.scheduler_space = process_space()

    async def setup(self, worker: Worker) -> None:
        self.worker = worker
        self.members: dict[tuple[str, int], Member] = {}
        worker.stream_handlers[protocol.MEMBER] = self._on_member_event
        worker.stream_handlers[protocol.RECALL] = self._recall
        worker.handlers[protocol.EXAMINE] = self._examine
        worker.handlers[protocol.CALL] = self._call
        self.awaited: dict[Hashable, str] = {}
        self._awaited_before: set[tuple[Hashable, str]] = set()
        self._heartbeat = None
        if process_space() != self.scheduler_space:
            self._heartbeat = HeartbeatProcess(
                worker.scheduler.address, worker.contact_address or worker.address, worker.security
            )
        self._beats = PeriodicCallback(self._beat, 1000 * BEAT_SECONDS)
        self._beats.start()
        from_dask_cuda = any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)
        if from_dask_cuda and "GPU" not in worker.state.total_resources:
            await worker.set_resources(GPU=1)
        a_cpu_of_ours = "hpcflow" in worker.startup_information and "GPU" not in worker.state.total_resources
        serialise_device_arrays(to_card=not a_cpu_of_ours)
        facts = {"code": own_code(), "host": socket.gethostname(), "space": process_space()}
        worker.batched_send({"op": protocol.HELLO, **facts})
        if worker.lifetime:
            notice = min(worker.lifetime / 4, LONGEST_NOTICE)
            age = 0 if worker.status == Status.init else time.time() - psutil.Process().create_time()
            worker.loop.call_later(max(worker.lifetime - age - notice, 0), self._give_notice)

    def transition(self, key: Key, start: str, finish: str, **_: Any) -> None:
        if (start, finish) == ("flight", "error"):
            self._hang_up(self.worker.state.tasks[key].who_has)
            fail_dependents(self.worker, key)
        elif finish == "executing":
            ts: Any = self.worker.state.tasks[key]
            files, part = ts.annotations.get(protocol.INPUTS), ts.annotations.get(protocol.GPU_PART)
            if (files or part) and not ts.run_spec.is_coro:
                ts.run_spec = _Prepared(ts.run_spec, self.worker.address, files, part)

    def _hang_up(self, peers: Iterable[str]) -> None:
        """Close the connections of a failed transfer, whose sender would take the next request for its receipt."""
        for peer in peers:
            for connection in self.worker.rpc.available[peer]:
                connection.abort()

    def _beat(self) -> None:
        """Show the heartbeat process that the event loop runs, and report the peers awaited since the last beat."""
        if self._heartbeat:
            self._heartbeat.beat()
        fetching = self.worker.state.in_flight_workers
        awaited = {*self.awaited.items(), *((key, peer) for peer, keys in fetching.items() for key in keys)}
        if peers := {peer for _, peer in awaited & self._awaited_before}:
            self.worker.batched_send({"op": protocol.AWAITS, "peers": list(peers)})
        self._awaited_before = awaited

    async def _examine(self, terms: bytes) -> list[str]:
        return await asyncio.to_thread(examine, pickle.loads(terms))

    async def _call(self, peer: str) -> bool:
        """Test the connection to another worker, and say whether it answered."""
        try:
            return bool(await self.worker.rpc(peer).identity())
        except OSError:
            return False

    def _give_notice(self) -> None:
        self.worker.batched_send({"op": protocol.LEAVING})

    def teardown(self, worker: Worker) -> None:
        self._beats.stop()
        if self._heartbeat:
            self._heartbeat.close()
            self._heartbeat = None
        for epoch, rank in list(self.members):
            self._on_member_event("release", epoch, rank)

    def _on_member_event(self, event: str, epoch: str, rank: int, **details: Any) -> None:
        """Carry out a `NotifyMember` instruction."""
        if event == "register":
            workers = tuple(zlib.decompress(details.pop("workers")).decode().split("\n"))
            self.members[epoch, rank] = Member(epoch, rank, workers, **details)
        elif member := self.members.get((epoch, rank)):
            if event == "interrupt":
                member.interrupted.set()
                return
            member.aborted.set()
            if event == "release":
                del self.members[epoch, rank]
                member.release_hold("future")

    def _recall(self, runs: Iterable[tuple[Key, int]], if_blocked: bool) -> None:
        """Give back those of the tasks that have not started, and tell the scheduler which they are."""
        if if_blocked and self.worker.state.executing_count < self.worker.state.nthreads:
            return  # A thread is free, so the tasks are only waiting for their inputs.
        tasks = self.worker.state.tasks
        unstarted = [
            (key, run)
            for key, run in runs
            if (ts := tasks.get(key)) and ts.run_id == run and ts.state in ("waiting", "ready", "constrained")
        ]
        if unstarted:
            self.worker.handle_stimulus(FreeKeysEvent(keys=[key for key, _ in unstarted], stimulus_id=protocol.RECALL))
            self.worker.batched_send({"op": protocol.RECALLED, "runs": unstarted})
