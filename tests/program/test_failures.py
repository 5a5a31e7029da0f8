"""What goes wrong between workers fails the job with its cause, once."""

import asyncio
import os
import time

import numpy as np
import pytest
from distributed import Client

from hpcflow.contexts import GangAborted
from hpcflow.errors import HpcflowError, InputError
from hpcflow.field import Distribution, Field
from hpcflow.program import AllReduce, Exchange, Finish, Message, Part, Program, Run, Start, run
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.transports.shared_memory import SharedMemory


def refuse_on_second(block):
    if block.index == 1:
        raise InputError("no good")
    time.sleep(0.3)


def test_a_member_that_raises_after_a_start_gives_its_error_once(client):
    tries = []

    def failing():
        tries.append(None)
        swap = Exchange(tuple(Message(Part(b, "x"), Part(1 - b, "y")) for b in range(2)))
        phases = [Start(swap), Run(refuse_on_second), Finish(swap)]
        yield Program("failing", 2, phases, {"x": [np.ones(1)] * 2, "y": [np.ones(1)] * 2})

    with pytest.raises(InputError, match="no good"):
        run(failing, "gang")
    assert len(tries) == 1


class Letters:
    """Stands in for Dask's connections."""

    def __init__(self):
        self.posted = []

    def post(self, peer, topic, contents):
        self.posted.append(contents)

    def collect(self, peer, topic):
        return self.posted.pop(0)


def test_a_mailbox_whose_descriptor_was_reused_by_another_gang_is_not_read():
    ours, theirs = Letters(), Letters()
    (failed := SharedMemory(ours)).send(1, 0, [np.array([1.0])])
    failed.close()
    (other := SharedMemory(theirs)).send(1, 0, [np.array([2.0])])
    assert ours.posted[0][:2] == theirs.posted[0][:2] == (os.getpid(), ours.posted[0][1])
    with pytest.raises(GangAborted):
        SharedMemory(ours).receive(0, 0, [np.zeros(1)])
    other.close()


class Immovable:
    def __reduce_ex__(self, protocol):
        return refuse_to_arrive, ()


def refuse_to_arrive():
    raise ImportError("No module named 'needed'")


def test_a_result_that_cannot_be_sent_fails_the_tasks_that_need_it(client):
    first, second = client.nthreads()
    stuck = client.submit(Immovable, workers=[first])
    with pytest.raises(HpcflowError, match=r"could not be sent to the worker.*needed"):
        client.submit(id, stuck, workers=[second]).result(timeout=20)
    assert client.submit(abs, client.submit(int, -7, workers=[first]), workers=[second]).result(timeout=20) == 7


def test_a_field_of_an_asynchronous_client_says_how_to_wait_for_it():
    async def use():
        async with Client(asynchronous=True, processes=False, n_workers=1, dashboard_address=None) as client:
            field = Field(Distribution.even([3]), (client.submit(np.arange, 3.0),), np.dtype(float))
            with pytest.raises(InputError, match=r"await client\.compute"):
                np.asarray(field)
            return await client.compute(field.to_dask()), await asyncio.to_thread(np.asarray, field)

    assert [found.tolist() for found in asyncio.run(use())] == [[0, 1, 2]] * 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_gang_with_an_input_that_has_already_failed_raises_its_error(client, order):
    failed = client.submit(int, "no number", pure=False)
    failed.exception()

    def summing():
        yield Program("sum", 2, [AllReduce("x")], {"x": [failed, np.ones(1)][::order]}, outputs=["x"])

    for _ in range(10):
        with pytest.raises(ValueError, match="no number"):
            client.sync(Driver(client, "gang").run, summing, callback_timeout=20)
