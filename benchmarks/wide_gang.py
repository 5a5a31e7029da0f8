"""The scheduler's and the client's share of a burst of 1,024 members, as CPU time over the burst's length.

The scheduler, its plugin, the driver and the connections are real, and the workers are mocks. Everything that the
scheduler does meanwhile counts, such as answering heartbeats.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from distributed import Security
from distributed.utils import sync

from benchmarks.harness import Row, main
from benchmarks.mock_workers import mock_workers
from hpcflow.cluster.scheduler import event_loop, private_client, private_scheduler, set_up_scheduler
from hpcflow.program import AllReduce, Job, Phase, Program, Repeat, Survey
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering.gang_client import GangTasks

MEMBERS = 1024


class CpuSeconds(NamedTuple):
    scheduler: float
    client: float


class Measurement(NamedTuple):
    """A `burst` of this `length`, from its submission to that of the next, and a whole `program` that does nothing."""

    length: float
    burst: CpuSeconds
    program: CpuSeconds


class Measured(Exception):
    """Ends the endless program, once a whole burst has been measured."""


def on_all_workers(phase: Phase) -> Job[None]:
    yield Program("mock", (yield Survey()).workers, [phase], watch=["residual"])


def measure(members: int) -> Measurement:
    """The scheduler has a thread of its own, whose CPU time is read."""
    with ExitStack() as stack:
        security, loop = Security.temporary(), stack.enter_context(event_loop())
        scheduler = stack.enter_context(private_scheduler(loop, security, host="127.0.0.1"))
        sync(loop, set_up_scheduler, scheduler, False, "", {"cpu": members})
        client = stack.enter_context(private_client(scheduler.address, security))
        stack.enter_context(mock_workers(scheduler.address, security, members))
        deadline = time.monotonic() + 30 + members
        while len(scheduler.running) < members:
            assert time.monotonic() < deadline, "the mock workers did not join"
            time.sleep(0.1)
        clock, marks, submit = time.pthread_getcpuclockid(scheduler.thread_id), [], GangTasks.burst

        def mark() -> None:
            """The client's time is all of this process's that is not the scheduler's."""
            marks.append(np.array([used := time.clock_gettime(clock), time.process_time() - used]))

        def marked(gang: GangTasks, generation: int, pause: bool):
            mark()
            if generation == 2:
                raise Measured(gang.longest)
            return submit(gang, generation, pause)

        for _ in range(2):  # The first program also asks the workers for their traits.
            Driver(client).run_blocking(lambda: on_all_workers(AllReduce("residual")))
            mark()
        try:
            with patch.object(GangTasks, "burst", marked):
                Driver(client).run_blocking(lambda: on_all_workers(Repeat([AllReduce("residual")], pausable=True)))
        except Measured as ended:
            return Measurement(*ended.args, CpuSeconds(*marks[3] - marks[2]), CpuSeconds(*marks[1] - marks[0]))
    raise AssertionError("the endless program ended")


def share(device: str) -> Iterator[Row]:
    found = measure(MEMBERS)
    yield Row(f"a burst of {MEMBERS:,} members", found.length, "s")
    for who, burst, program in zip(CpuSeconds._fields, found.burst, found.program, strict=True):
        yield Row(f"the {who}'s share of it", 100 * burst / found.length, "%", 5, True, f"{burst:.2f} s of CPU")
        yield Row(f"the {who}'s CPU time to start and end a program", program, "s")


if __name__ == "__main__":
    main({"share": share})
