"""Steps that the driver runs in bursts, under the hypervisor."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hpcflow
from hpcflow.program import AllReduce, Program, Repeat, Run, Survey, run, update


def nothing(block):
    return np.zeros(1)


def nap(block, value):
    time.sleep(0.01)


def test_a_step_shrinks_for_urgent_work_and_grows_back(client, eventually):
    sizes, enough = [], threading.Event()

    def endless():
        while not enough.is_set():
            sizes.append((yield Survey()).workers)
            loop = Repeat([Run(nap, update("x")), AllReduce("x")], limit=10**6, pausable=True)
            yield Program("endless", sizes[-1], [Run(nothing, makes="x"), loop], scalars=["x"])

    def bulk():
        with client.as_current(), hpcflow.context("bulk"):
            run(endless)

    with ThreadPoolExecutor() as pool:
        running = pool.submit(bulk)
        try:
            eventually(lambda: sizes == [2])
            with hpcflow.context("urgent", priority=1, workers=(0, 1)):
                stream = client.map(time.sleep, [0.05] * 1000, pure=False)
                eventually(lambda: sizes == [2, 1])
                client.cancel(stream)
            eventually(lambda: sizes == [2, 1, 2])
        finally:
            enough.set()
            hpcflow.contexts.Context("bulk").resize(1)
        running.result()
