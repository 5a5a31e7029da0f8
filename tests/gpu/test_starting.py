"""Finding cards, starting workers on them, and reaching those that others started."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from tests.cluster import slurm

OLDER_EXTRA = "install this project with its extra cuda12"
FLOW = """
hpcflow: 1
steps:
  x: {op: array.random, shape: [8, 8], seed: 1, blocks: [2, 1]}
  heat: {op: stencil.evolve, fields: {u: $x}, update: [u = u + 0.1 * laplace(u)], steps: 3, blocks: [2, 1]}
outputs: {peak.json: $(max(heat.u))}
"""


@pytest.fixture
def flow(simulation):
    (simulation.folder / "flow.yaml").write_text(FLOW)
    return "run", "flow.yaml", "--json", "--out", "out"


@pytest.mark.parametrize(
    ("cards", "variables", "message"),
    [
        ("0:V100", {}, f"V100 is an sm_70, which CUDA 13 cannot compile for: {OLDER_EXTRA}"),
        ("0", {"SIMULATED_GPU_DRIVER": "12080"}, f"driver is for CUDA 12, but CUDA 13 is installed: {OLDER_EXTRA}"),
        ("0", {"CUDA_VISIBLE_DEVICES": ""}, "CUDA finds no card"),
        ("", {}, "this machine has no CUDA driver"),
    ],
)
def test_a_card_that_cannot_be_used_is_refused_with_the_fix(simulation, flow, cards, variables, message):
    assert message in simulation.hpcflow(cards, *flow, "--device", "gpu", expect=2, **variables).stderr


def test_auto_passes_over_a_card_that_is_too_old(simulation, flow):
    assert "CPU worker" in json.loads(simulation.hpcflow("0:V100", *flow).stdout)["cluster"]
    assert "1 GPU worker" in json.loads(simulation.hpcflow("0:V100,1", *flow, "--out", "other").stdout)["cluster"]
    assert {card[-1] for card in simulation.cards_that("launch")} == {"1"}


def test_a_card_may_be_named_by_its_uuid_where_its_nearest_cores_are_unknown(simulation, dask_cuda, flow):
    card = f"{socket.gethostname()}:1"
    simulation.hpcflow(
        "0,1", *flow, "--device", "gpu", CUDA_VISIBLE_DEVICES=f"GPU-{card}", SIMULATED_GPU_NO_AFFINITY="1"
    )
    assert simulation.cards_that("launch") == {card}


def test_a_dask_cuda_that_cannot_be_imported_is_named(simulation, flow):
    (simulation.folder / "dask_cuda.py").write_text("from distributed.utils import something_long_gone")
    failed = simulation.hpcflow("0", *flow, "--device", "gpu", expect=2)
    assert "dask-cuda cannot be imported" in failed.stderr and "extra cuda12 or cuda13" in failed.stderr


SPILLING = """
import sys, cupy, distributed, hpcflow

def places(dask_worker):
    return [len(getattr(dask_worker.data, place)) for place in ("device", "host", "disk")]

with hpcflow.cluster.open_cluster("site.yaml") as client:
    held = []
    for count in (3, 5):
        while len(held) < count:
            distributed.wait(future := client.submit(cupy.full, 40_000_000, len(held), "u1"))
            held.append(future)
        print(*client.run(places).values())
    print([client.submit(lambda x: int(x[-1]), future).result() for future in held])
"""


@pytest.mark.skipif(bool(slurm.obstacle()), reason=slurm.obstacle())
def test_a_batch_workers_results_on_its_card_do_not_count_against_the_host(simulation, dask_cuda):
    profile = "kind: slurm\nhost: 127.0.0.1\nwalltime: 5m\nmemory: 150MB\ndevice: gpu\nsetup: [export SIMULATED_GPUS=0]"
    (simulation.folder / "site.yaml").write_text(profile)
    with slurm.single_node() as configuration:
        done = simulation.python("", "-c", SPILLING, SLURM_CONF=str(configuration), SIMULATED_GPU_BYTES="240000000")
    assert done.stdout.splitlines() == ["[3, 0, 0]", "[4, 1, 0]", "[0, 1, 2, 3, 4]"]


@pytest.mark.parametrize(("started", "asked"), [("cpu", "gpu"), ("gpu", "cpu")])
def test_a_standing_cluster_without_the_device_is_refused(simulation, flow, started, asked):
    simulation.hpcflow("0", "cluster", "start", "--device", started, "--workers", 1)
    try:
        refused = simulation.hpcflow("0", *flow, "--cluster", "default", "--device", asked, expect=2)
    finally:
        simulation.hpcflow("0", "cluster", "stop")
    assert f"no {asked.upper()} worker" in refused.stderr


def test_the_device_picks_among_a_standing_clusters_workers(simulation, flow):
    (simulation.folder / "mixed.yaml").write_text("kind: cuda\ncpu_workers: 1")
    simulation.hpcflow("0", "cluster", "start", "--profile", "mixed.yaml")
    try:
        for device in ("cpu", "gpu"):
            simulation.hpcflow("", *flow, "--cluster", "default", "--device", device, "--out", device)
            assert bool(simulation.cards_that("launch")) == (device == "gpu")
    finally:
        simulation.hpcflow("0", "cluster", "stop")


FETCHING = """
import sys, numpy
sys.modules["cupy"] = None
from hpcflow.cluster import open_cluster
from hpcflow.field import Field
from hpcflow.program import gather, redistribute

with open_cluster("site.yaml") as client:
    field = redistribute(Field.from_numpy(numpy.arange(4.0)))
    print(client.gather([client.submit(lambda block: type(block).__module__, block) for block in field.blocks]))
    print(numpy.asarray(field), gather(field))
"""


def test_workers_of_dask_cudas_own_serve_a_command_that_has_no_cupy(simulation, dask_cuda, flow):
    """As on a laptop that reaches a cluster, nothing that arrives may need CuPy."""
    where = ["--scheduler-file", "scheduler.json", "--host", "127.0.0.1", "--no-dashboard"]
    commands = {
        "": ["-m", "distributed.cli.dask_scheduler", "--port", "0"],
        "0,1": ["-c", "from dask_cuda.cli import worker; worker()"],
    }
    (simulation.folder / "site.yaml").write_text("kind: scheduler\nfile: scheduler.json\ntimeout: 60s")
    without_cupy = "import sys; sys.modules['cupy'] = None; from hpcflow_cli.main import main; main()"
    joining = "import distributed; distributed.Client(scheduler_file='scheduler.json').wait_for_workers(2, 120)"
    with ExitStack() as stack:
        for cards, command in commands.items():
            process = subprocess.Popen(
                [sys.executable, *command, *where], env=simulation.environment(cards), cwd=simulation.folder
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
        simulation.python("", "-c", joining)
        done = simulation.python("", "-c", without_cupy, *flow, "--cluster", "site.yaml", "--device", "gpu")
        fetched = simulation.python("", "-c", FETCHING)
    assert fetched.stdout.splitlines() == ["['cupy', 'cupy']", "[0. 1. 2. 3.] [0. 1. 2. 3.]"]
    assert "2 GPU workers" in json.loads(done.stdout)["cluster"]
    assert len(simulation.cards_that("launch")) == 2 and simulation.transports() == {"cuda-ipc"}
    simulation.hpcflow("", *flow, "--device", "cpu", "--out", "cpu")
    found, expected = (json.loads((simulation.folder / out / "peak.json").read_text()) for out in ("out", "cpu"))
    np.testing.assert_allclose(found, expected, 1e-14)
