"""An evolution that is paused, moved or restarted ends as one that was not."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from hpcflow.program import Checkpoint, Program, Repeat, Restore, Survey, run
from hpcflow.program.driver.in_process import run_inline
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.observer import Observer
from hpcflow.stencil import evolve
from hpcflow.stencil.schedule import tuning

PROBLEM = {
    "shape": [48, 40],
    "fields": {"u": {"boundary": ["periodic", "edge"]}, "old": 0, "c": "0.1 + i / 480"},
    "update": "u, old = 2 * u - old + c * laplace(u, order=4) + n * 1e-6, u",
    "sources": [{"at": [23.5, 7], "signal": "sin(n / 3)"}],
    "receivers": {"line": {"at": {"from": [0, 9], "to": [47, 9], "count": 5}}},
    "snapshots": {"film": {"every": 7}, "rows": {"every": 10, "at": [30, None]}},
    "reduce": {"top": "max(u - old)"},
    "steps": 45,
}


def check(result):
    for name, expected in run_inline(evolve.job(**PROBLEM)).items():
        np.testing.assert_array_equal(result[name], expected, name)


def interrupted(job, workers, saved, stop_after=None):
    """Pause at every second stop, with another number of workers each time."""
    answer = None
    while len(saved) != stop_after:
        try:
            request = job.send(answer)
        except StopIteration as stop:
            return stop.value
        match request:
            case Survey():
                answer = replace((yield request), workers=workers.pop(0))
            case Restore():
                answer = saved[-1] if saved else None
            case Checkpoint(state):
                answer = saved.append(dict(state))
            case Program(phases=phases):
                short = [replace(p, limit=2) if isinstance(p, Repeat) and p.pausable else p for p in phases]
                answer = yield replace(request, phases=short)
    return None


@pytest.mark.parametrize("stop_after", [1, 3])
def test_it_follows_resizes_and_resumes_on_any_number_of_workers(stop_after, monkeypatch):
    monkeypatch.setattr(tuning, "_CELLS_PER_BLOCK", {"cpu": 1})
    monkeypatch.setattr(tuning, "_UPDATES_PER_BLOCK", {"cpu": 1})
    saved, workers = [], [2, 3, 1, 4, 2, 5, 1]
    assert run_inline(interrupted(evolve.job(**PROBLEM), workers, saved, stop_after)) is None
    result = run_inline(interrupted(evolve.job(**PROBLEM), workers, saved))
    assert [(state["steps"], len(state["u"].blocks)) for state in saved] == [
        (10, 2),
        (20, 3),
        (28, 1),
        (35, 4),
        (42, 2),
    ]
    check(result)


class AlwaysDue(Observer):
    def __init__(self):
        self.steps = []

    def checkpoint_due(self):
        return True

    async def save(self, state):
        self.steps.append(state["steps"])


def test_the_driver_can_pause_it_for_checkpoints(client):
    observer = AlwaysDue()
    result = client.sync(Driver(client, "graph").run, lambda: evolve.job(**PROBLEM, blocks=[2, 1]), observer=observer)
    assert observer.steps[:2] == [7, 10]
    check(result)


@pytest.mark.parametrize("lowering", ["graph", "gang"])
def test_snapshots_of_a_slice_that_some_blocks_have_no_part_of(client, lowering):
    start = np.arange(36.0).reshape(6, 6)
    snapshots = {"row": {"every": 2, "at": [4, None]}}
    halving = partial(evolve.job, fields={"u": start}, update="u = u / 2", steps=4, snapshots=snapshots, blocks=[2, 1])
    np.testing.assert_array_equal(np.asarray(run(halving, lowering)["row"]), [start[4] / 4, start[4] / 16])
