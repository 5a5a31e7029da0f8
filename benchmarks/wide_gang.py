"""The scheduler's and the client's share of a burst of 1,024 members, as CPU time over the burst's length.

The scheduler, its plugin, the driver and the connections are real, and the workers are mocks. Everything that the
scheduler does meanwhile counts, such as answering heartbeats.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple
from unittest.mock import patch

from distributed import Security
from distributed.utils import sync

from benchmarks.harness import Row, main
from benchmarks.mock_workers import mock_workers
from hpcflow.cluster.scheduler import event_loop, private_client, private_scheduler, set_up_scheduler
from hpcflow.program import AllReduce, Program, Repeat, Survey
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering.gang_client import GangTasks

MEMBERS = 1024


class Burst(NamedTuple):
    """The seconds that the members run for, and the CPU seconds from the burst's submission to that of the next."""

    length: float
    scheduler: float
    client: float


class Measured(Exception):
    """Ends the program, once a whole burst has been measured."""


def endless():
    yield Program(
        "loop", (yield Survey()).workers, [Repeat([AllReduce("residual")], pausable=True)], watch=["residual"]
    )


def measure(members: int) -> Burst:
    """The second burst of a program. The scheduler and the client have a thread each, whose CPU time is read."""
    with ExitStack() as stack:
        security, loop = Security.temporary(), stack.enter_context(event_loop())
        scheduler = stack.enter_context(private_scheduler(loop, security, host="127.0.0.1"))
        sync(loop, set_up_scheduler, scheduler, False, "", {"cpu": members})
        client = stack.enter_context(private_client(scheduler.address, security))
        stack.enter_context(mock_workers(scheduler.address, security, members, bursts=4))
        while len(scheduler.running) < members:
            time.sleep(0.1)
        clock, marks, submit = time.pthread_getcpuclockid(scheduler.thread_id), [], GangTasks.burst

        def marked(gang: GangTasks, generation: int, pause: bool):
            marks.append((gang.longest, time.clock_gettime(clock), time.thread_time()))
            if generation == 2:
                raise Measured
            return submit(gang, generation, pause)

        stack.enter_context(patch.object(GangTasks, "burst", marked))
        with suppress(Measured):
            Driver(client).run_blocking(endless)
        (length, *before), (_, *after) = marks
        return Burst(length, after[0] - before[0], after[1] - before[1])


def share(device: str) -> Iterator[Row]:
    burst = measure(MEMBERS)
    yield Row(f"a burst of {MEMBERS:,} members", burst.length, "s")
    for who, seconds in (("scheduler", burst.scheduler), ("client", burst.client)):
        yield Row(f"the {who}'s share of it", 100 * seconds / burst.length, "%", 5, True, f"{seconds:.2f} s of CPU")


if __name__ == "__main__":
    main({"share": share})
