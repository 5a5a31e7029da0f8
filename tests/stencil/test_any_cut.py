"""Random stencils give NumPy's bits, however they are cut into blocks, passes, trapezoids and tiles."""

import os
from dataclasses import replace

import numpy as np
import pytest

from hpcflow.field import Distribution
from hpcflow.kernel import get_device
from hpcflow.program import run
from hpcflow.program.driver.in_process import run_inline
from hpcflow.stencil import evolution, evolve
from hpcflow.stencil.schedule import tuning
from hpcflow.stencil.schedule.work_table import Tiling
from hpcflow.stencil.stepping import stepper
from tests.halo.padding import random_chunks
from tests.stencil import twin

CASES = int(os.environ.get("HPCFLOW_STENCIL_CASES", "40"))


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 4
    shape = rng.integers(1, [700, 90, 36, 12][rank - 1], rank).tolist()
    problem = twin.random_problem(rng, shape, rng.choice([np.float32, np.float64]), 1 + (rng.random() < 0.4))
    blocks = Distribution(random_chunks(rng, shape)) if rng.random() < 0.25 else rng.integers(1, 3, rank).tolist()
    return rng, problem, blocks


def check(result, problem):
    for name, expected in twin.evolve(**problem).items():
        if name in problem["reduce"]:
            assert result[name] == pytest.approx(expected, rel=1e-6, abs=1e-9), name
        else:
            np.testing.assert_array_equal(np.asarray(result[name]), expected, name)


@pytest.mark.parametrize("seed", range(CASES))
def test_any_blocks_depth_threads_and_tiles_give_the_same_bits(seed, monkeypatch):
    rng, problem, blocks = random_case(seed)
    rank, depth = 1 + seed % 4, int(rng.integers(1, 7))
    tile = (*rng.integers(0, 7, rank - 1).tolist(), 16 * int(rng.integers(3)))
    tiling = Tiling(
        int(rng.integers(1, 5)),
        tile,
        (*rng.integers(1, 3, rank - 1).tolist(), 1),
        prefetch_distance=800 * (seed % 3 == 1),
    )
    monkeypatch.setattr(tuning, "_on_cpu", lambda *_: [tiling])
    monkeypatch.setattr(stepper, "threads_for", lambda device, _: device.threads)
    monkeypatch.setattr(evolution, "choose_layout", lambda *a: replace(tuning.choose_layout(*a), wanted_depth=depth))
    check(run_inline(evolve.job(**problem, blocks=blocks), get_device("cpu", 1 + seed % 3)), problem)


@pytest.mark.parametrize("seed", range(100, 100 + CASES // 10))
def test_every_device_gives_the_same_bits(seed, device):
    _, problem, blocks = random_case(seed)
    check(run_inline(evolve.job(**problem, blocks=blocks), device), problem)


@pytest.mark.parametrize("lowering", ["graph", "gang"])
@pytest.mark.parametrize("seed", [1, 2, 5])
def test_every_lowering_gives_the_same_bits(seed, lowering, client):
    _, problem, _ = random_case(seed)
    blocks = [3] + [1] * (seed % 4)
    check(run(lambda: evolve.job(**problem, blocks=blocks), lowering), problem)


def test_a_wide_stencil_that_outgrows_the_cache_gives_the_same_bits(monkeypatch):
    monkeypatch.setattr(tuning, "_IN_CACHE", 0)
    u = np.random.default_rng(0).random((9, 20, 40))
    fields = {"u": {"init": u, "boundary": "periodic"}}
    found = evolve(fields=fields, update="u = u[-2,0,0] + u[0,2,-1]", steps=5)
    for _ in range(5):
        u = np.roll(u, 2, 0) + np.roll(u, (-2, 1), (1, 2))
    np.testing.assert_array_equal(found["u"], u)
