"""A wide gang's long bursts, on two workers that are made to count as one."""

import time

import numpy as np
import pytest

import hpcflow
from hpcflow.contexts import annotate
from hpcflow.program import Program, Repeat, Run, update
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.lowering import gang_client
from hpcflow.program.observer import Observer

pytestmark = pytest.mark.timeout(60)


@pytest.fixture(autouse=True)
def bursts(monkeypatch):
    """A burst would last ten minutes. Gives the `pause` of each one after the first."""
    monkeypatch.setattr(gang_client, "WIDE_GANG", 1)
    monkeypatch.setattr(gang_client, "SECONDS_A_MEMBER", 300)
    monkeypatch.setattr(gang_client, "_POLLS_A_BURST", 10**6)
    submitted, burst = [], gang_client.GangTasks.burst

    def noted(gang, generation, pause):
        submitted.append(pause)
        return burst(gang, generation, pause)

    monkeypatch.setattr(gang_client.GangTasks, "burst", noted)
    return submitted


def count(block, passes):
    time.sleep(0.01)
    passes += 1


def endless():
    phases = [Run(lambda block: np.zeros(1), makes="n"), Repeat([Run(count, update("n"))], pausable=True)]
    return (yield Program("count", 2, phases, scalars=["n"], watch=["n"]))


class Following(Observer):
    def __init__(self, is_due):
        self.seen, self.is_due = [], is_due

    def progress(self, program, values):
        self.seen.append(values["n"].item())

    def checkpoint_due(self):
        return self.is_due(self)


def test_a_long_burst_shows_its_progress_and_ends_for_a_checkpoint(client, bursts):
    observer = Following(lambda self: len(set(self.seen)) > 1)
    outcome = client.sync(Driver(client).run, endless, observer=observer)
    assert outcome.paused and bursts == [True]
    assert outcome.scalars["n"][0] == outcome.scalars["n"][1] > observer.seen[0] > 0


def test_a_long_burst_ends_for_urgent_work(client):
    urgent = []

    def is_due(observer):
        if observer.seen and not urgent:
            with annotate("urgent"):
                urgent.append(client.submit(abs, -1, pure=False))
        return bool(urgent) and urgent[0].done()

    with hpcflow.context("urgent", priority=5):
        outcome = client.sync(Driver(client).run, endless, observer=Following(is_due))
    assert outcome.paused and urgent[0].result() == 1
