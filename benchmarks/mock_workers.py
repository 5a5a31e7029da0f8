"""Mock workers, a thousand to a process, which speak Dask's protocol over TLS to a real scheduler and compute nothing.

Each has its own listener and its own connections, and sends heartbeats as often as the scheduler asks. A member of a
gang waits as long as its burst would last, shows progress if it is the first, and returns early when it is interrupted.
"""

import asyncio
import pickle
import random
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distributed import Scheduler, Security, Worker
from distributed.comm import CommClosedError, connect, listen
from distributed.protocol import to_serialize
from distributed.versions import get_versions

from hpcflow.contexts import protocol
from hpcflow.contexts.handshake_terms import own_code
from hpcflow.program.lowering import gang_member
from hpcflow.program.lowering.worker_traits import WorkerTraits

WATCHED = {"residual": {0: 1e-3}}


class Gang:
    """What the members of the one running program agree on. One with a loop goes on until it is paused."""

    def __init__(self) -> None:
        self.loops, self.longest = False, 0.0
        self.ends: dict[str, asyncio.Event] = {}
        self.interrupted: set[str] = set()

    async def run(self, epoch: str, first: "MockWorker", key, generation: int) -> None:
        """The first burst is short, as it includes the program's start and is not the one to measure."""
        end = time.monotonic() + (self.longest if generation else 0)
        while True:
            await asyncio.sleep(gang_member.BURST_SECONDS)
            if epoch in self.interrupted or time.monotonic() > end:
                return
            await first.send(op=protocol.SHOW, key=key, value=pickle.dumps(WATCHED))


class MockWorker:
    def __init__(self, number: int, security: Security, gang: Gang, metrics: dict) -> None:
        self.number, self.security, self.gang, self.metrics = number, security, gang, metrics
        self.data, self.running = {}, {}

    async def run(self, scheduler: str, joining: asyncio.Lock, versions: dict) -> None:
        arguments = self.security.get_connection_args("worker")
        async with joining:
            listener = await listen("tls://127.0.0.1:0", self.serve, **self.security.get_listen_args("worker"))
            self.address, self.stream = listener.contact_address, await connect(scheduler, **arguments)
            names = dict.fromkeys(["name", "server_id", "stimulus_id"], f"mock-{self.number}")
            facts = {"status": "running", "nthreads": 1, "resources": {}, "memory_limit": 2**36, "nanny": None}
            facts |= {"local_directory": "", "services": {}, "extra": {}, "versions": versions, "metrics": self.metrics}
            await self.stream.write(
                {"op": "register-worker", "reply": False, "address": self.address, "now": time.time()} | names | facts
            )
            await self.stream.read()
            await self.send(op=protocol.HELLO, code=own_code(), host="mock", space="mock")
            beating = asyncio.create_task(self.beat(await connect(scheduler, **arguments)))
        with suppress(CommClosedError):
            while True:
                for message in await self.stream.read():
                    self.take(message)
        beating.cancel()

    async def send(self, **message) -> None:
        await self.stream.write([message])

    async def beat(self, comm) -> None:
        phase = random.Random(self.number).random()
        while True:
            facts = {"address": self.address, "now": time.time(), "metrics": self.metrics, "extensions": {}}
            await comm.write({"op": "heartbeat_worker", "executing": dict.fromkeys(self.running, 1.0), **facts})
            await asyncio.sleep((await comm.read())["heartbeat-interval"] * phase)
            phase = 1

    def take(self, message: dict) -> None:
        if message["op"] == "compute-task":
            self.running[message["key"]] = asyncio.create_task(self.compute(**message))
        elif message["op"] == protocol.MEMBER and message["event"] == "interrupt":
            self.gang.interrupted.add(message["epoch"])
        elif message["op"] == "free-keys":
            for key in message["keys"]:
                self.data.pop(key, None)

    async def compute(self, key, run_id, run_spec, **_) -> None:
        gang, start = self.gang, time.time()
        function, epoch, rank, arguments = (
            each({}) if hasattr(each, "dependencies") else each for each in run_spec.args
        )
        if function is gang_member.first_burst:
            gang.loops, gang.longest, generation, pause = arguments[1].program.loops, arguments[1].longest, 0, False
        else:
            _, generation, pause = arguments
        ended = gang.ends.setdefault(epoch, asyncio.Event())
        if rank == 0:
            await gang.run(epoch, self, key, generation)
            ended.set()
        await ended.wait()
        self.data[key] = gang_member.Report(pause or not gang.loops, pause, WATCHED, {"gpu": 1.0})
        del self.running[key]
        await self.send(
            op="task-finished",
            status="OK",
            key=key,
            run_id=run_id,
            nbytes=48,
            type=pickle.dumps(gang_member.Report),
            typename="Report",
            metadata={},
            thread=1,
            startstops=[{"action": "compute", "start": start, "stop": time.time()}],
            stimulus_id=f"task-finished-{time.time()}",
        )

    async def serve(self, comm) -> None:
        """Answer the scheduler's calls for results, and for the worker's traits."""
        with suppress(CommClosedError):
            while (call := await comm.read())["op"] != "close":
                if call["op"] == "get_data":
                    await comm.write(
                        {"status": "OK", "data": {key: to_serialize(self.data[key]) for key in call["keys"]}}
                    )
                    await comm.read()
                else:
                    traits = WorkerTraits(1, 64, f"host {self.number // 4}")
                    await comm.write({"status": "OK", "result": to_serialize(traits)})
        await comm.close()


async def _serve(scheduler: str, security: Security, count: int) -> None:
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(dashboard=False, **local) as own, Worker(own.address, nthreads=1, **local) as real:
        metrics = await real.get_metrics()  # A heartbeat is as large as a real worker's.
    gang, joining, versions = Gang(), asyncio.Lock(), get_versions()
    await asyncio.gather(
        *(MockWorker(k, security, gang, metrics).run(scheduler, joining, versions) for k in range(count))
    )


@contextmanager
def mock_workers(scheduler: str, security: Security, count: int) -> Iterator[None]:
    """Inside, so many workers join the scheduler."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with subprocess.Popen([sys.executable, "-m", __spec__.name], stdin=subprocess.PIPE) as process:
        try:
            with process.stdin as pipe:
                pickle.dump((scheduler, security, count), pipe)
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    from hpcflow.cluster.dask_settings import quiet_dask

    with quiet_dask():
        asyncio.run(_serve(*pickle.load(sys.stdin.buffer)))
