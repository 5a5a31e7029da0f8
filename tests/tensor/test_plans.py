"""The planner's choices, and its figures against what a run really does."""

import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import zarr

from hpcflow import tensor
from hpcflow.errors import DeviceError, InputError
from hpcflow.field import Distribution, Field
from hpcflow.program import Finish, Repeat, Run, Start
from hpcflow.program.driver.in_process import run_inline
from hpcflow.program.phases import flatten
from hpcflow.tensor import Machine, Rates
from hpcflow.tensor.local.indexed_arrays import shape_of
from hpcflow.tensor.operands import locate

MATRICES = "ik,kj->ij"
CLUSTER = Machine(512, one_host=False)


def field(shape, counts):
    return Field.from_numpy(np.broadcast_to(1.0, shape), Distribution.even(shape, counts))


def phases_of(plan, *operands):
    return next(plan.job(run_inline(locate(operands, plan.machine.workers)))).phases


@pytest.mark.parametrize(
    ("lengths", "stays"), [((4000, 4000, 40), "A"), ((40, 4000, 4000), "B"), ((4000, 40, 4000), "C")]
)
def test_the_largest_operand_stays(lengths, stays):
    i, k, j = lengths
    plan = tensor.plan(MATRICES, field((i, k), (2, 2)), field((k, j), (2, 2)), machine=Machine(4))
    assert f"{stays} stays" in str(plan)
    assert plan.bytes_moved <= 8 * 4000 * 40 * 2


def test_layers_cut_traffic_where_memory_allows():
    n = 32768
    flat = tensor.plan(MATRICES, (n, n), (n, n), machine=CLUSTER, layers=1)
    roomy = tensor.plan(MATRICES, (n, n), (n, n), machine=CLUSTER)
    tight = tensor.plan(MATRICES, (n, n), (n, n), machine=CLUSTER, memory=10**8)
    assert 24 * n**2 * (1 / 8**2 - 1 / 8**3) <= roomy.bytes_moved < tight.bytes_moved <= flat.bytes_moved
    assert roomy.bytes_moved < 0.6 * flat.bytes_moved
    assert "layers" in [level.kind for level in roomy.trees[0]]
    assert tight.memory <= 10**8 < roomy.memory


def test_slow_messages_widen_the_panels():
    def steps(latency):
        machine = replace(CLUSTER, workers=16, rates=Rates(latency=latency))
        return list(tensor.plan(MATRICES, (8192, 8192), (8192, 8192), machine=machine).trees[0])[-1].count

    assert steps(1.0) < steps(1e-6)


def test_a_plan_that_cannot_fit_is_refused_with_the_bytes():
    with pytest.raises(DeviceError, match=r"needs at least 1,200,000,000 bytes .* can spare 1,000,000,000"):
        tensor.plan(MATRICES, (10**4, 10**4), (10**4, 10**4), machine=Machine(2, 10**9))


def test_a_level_adds_its_own_figures_to_its_childs():
    tree = tensor.plan(
        MATRICES, (800, 800), (800, 800), machine=Machine(8), grid=dict.fromkeys("ijk", 2), panels={"k": 100}
    ).trees[0]
    grid, layers, panels, product = tree
    assert (grid.count, layers.count, panels.count, product.count) == (8, 2, 4, 4)
    assert (layers.moving, panels.moving) == (("C",), ("A", "B"))
    assert panels.buffers["A"] >= 2 * 8 * 400 * 100
    assert layers.total_seconds == pytest.approx(layers.seconds + panels.seconds + product.seconds)
    assert layers.total_memory == layers.memory + panels.total_memory
    assert len(str(tree).splitlines()) == 4


@pytest.mark.parametrize("grid", [{"i": 2, "j": 2}, {"i": 4}, {"i": 2, "k": 2}, {"k": 4}], ids=str)
def test_the_bytes_that_a_plan_states_are_those_of_its_messages(grid):
    operands = [field((400, 400), (2, 2))] * 2
    plan, received = tensor.plan(MATRICES, *operands, machine=Machine(4), grid=grid, panels={"k": 50}), Counter()
    for start in (phase for phase in phases_of(plan, *operands) if isinstance(phase, Start)):
        for message in (each for b in range(4) for each in start.exchange.leaving(b) if each.target.block != b):
            received[message.target.block] += 8 * np.prod(shape_of(message.target.region))
    assert max(received.values()) == pytest.approx(plan.bytes_moved)


def test_the_next_panel_travels_during_a_product_and_long_runs_can_be_interrupted():
    operands = [field((20_000, 20_000), (2, 1))] * 2
    phases = phases_of(
        tensor.plan(MATRICES, *operands, machine=Machine(2), grid={"i": 2}, panels={"k": 1000}), *operands
    )
    steps = [type(phase) for phase in flatten(phases) if getattr(phase, "label", "") != "allocate"]
    assert steps[steps.index(Finish) - 4 :][:10] == [Repeat, Start, Run, Run, Finish] * 2


def test_plans_are_cached_by_signature():
    first, second = (tensor.plan(MATRICES, (999, 999), (999, 999), machine=Machine(6)) for _ in range(2))
    assert first.strategies[0] is second.strategies[0]
    with pytest.raises(InputError, match="this plan is for"):
        first.run(np.eye(3), np.eye(3))


@pytest.mark.parametrize("spec", ["ik,kj->ij", "ki,jk->ji"])
def test_operands_on_disk_run_within_a_limit_far_below_their_size(tmp_path, spec):
    a = np.random.default_rng(0).random((400, 10_000))
    operands = [x.T if spec[0] == "k" else x for x in (a, a.T)]
    stored = [
        zarr.create_array(tmp_path / name, data=x, chunks=(200, 200), compressors=None)
        for name, x in zip("ab", operands, strict=True)
    ]
    plan = tensor.plan(spec, *stored, machine=Machine(1, a.nbytes // 2))
    plan.run(*stored)
    tracemalloc.start()
    try:
        found, peak = plan.run(*stored), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(found, a @ a.T)
    assert peak <= plan.memory <= a.nbytes // 2


def test_blocks_are_multiplied_where_they_lie(client):
    first, second = sorted(client.nthreads())
    a, b = np.random.default_rng(0).random((2, 800, 800))
    blocks = Field.from_numpy(a, Distribution.even(a.shape, (4, 1)))
    placed = [
        client.scatter(x, workers=[where])
        for x, where in zip(blocks.blocks, (second, first, first, second), strict=True)
    ]
    scattered = replace(blocks, blocks=tuple(placed))
    found = tensor.contract("ik,k->i", scattered, b[0])
    np.testing.assert_allclose(found, a @ b[0])
    assert [len(holders) for holders in client.who_has(placed).values()] == [1] * 4
    assert tensor.plan("ik,k->i", scattered, b[0]).bytes_moved == 0


def test_rates_are_measured_once(client, tmp_path, monkeypatch):
    monkeypatch.setenv("HPCFLOW_CACHE", str(tmp_path))
    measured = tensor.calibrate()
    assert measured == tensor.calibrate()
    assert measured.workers == 2
    assert all(
        0 < getattr(measured.rates, name) != getattr(Rates(), name) for name in ("flops", "bandwidth", "latency")
    )


def test_a_plan_runs_again_on_operands_that_lie_otherwise():
    a, b = np.random.default_rng(0).normal(size=(2, 11, 11))
    plan = tensor.plan(MATRICES, a, b, machine=Machine(4), grid={"i": 2, "j": 2}, panels={"k": 3})
    for scale, counts in enumerate([(2, 2), (4, 1), (2, 2)], 1):
        left = Field.from_numpy(scale * a, Distribution.even(a.shape, counts))
        np.testing.assert_allclose(plan.run(left, b), scale * a @ b)
    [strategy] = plan.strategies
    starts = [[box["k"].start for box in strategy.boxes(cell)] for cell in range(4)]
    assert {each[-1] for each in starts} == {9}
    assert len({each[0] for each in starts}) > 1
