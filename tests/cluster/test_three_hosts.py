"""A solve, a stencil and a contraction across three test hosts: over MPI by `mpirun`, and over TLS by SLURM."""

import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

from tests.cluster import slurm
from tests.cluster.launching import PYTHON
from tests.cluster.site import wait_for
from tests.hosts import network

# Measuring a simulated GPU's rates takes minutes, and rates measured under load could change the contraction's plan.
WITH_FIXED_RATES = """
import dataclasses, json
from hpcflow.tensor.planning import calibration
from hpcflow_cli.main import main
calibration.recall = lambda *_: json.dumps(dataclasses.asdict(calibration.Rates())).encode()
main()
"""
RUN = [*PYTHON, "-c", "; ".join(WITH_FIXED_RATES.strip().splitlines()), "run", "flow.yaml", "--out", "out"]

# The solve and the stencil have their blocks from the file. The contraction stays where its operands lie.
FLOW = """
steps:
  gauge: {op: qcd.generate, dims: [4, 4, 4, 12], seed: 1, start: weak}
  source: {op: qcd.source, gauge: $gauge, at: [0, 0, 0, 0]}
  solve: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: 0.1, blocks: [1, 1, 1, 3]}
  pion: {op: qcd.meson, quark: $solve, gamma: g5}
  stencil:
    op: stencil.evolve
    shape: [48, 16]
    fields: {u: {init: sin(i * j), boundary: periodic}}
    update: u = u + 0.001 * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1] - 4 * u)
    steps: 600
    blocks: [3, 1]
  a: {op: array.random, shape: [12, 240000], seed: 1, blocks: [1, 3]}
  contraction: {op: tensor.contract, spec: "ik,jk->ij", operands: [$a, $a]}
outputs: {pion.npy: $pion, u.npy: $stencil.u, product.npy: $contraction}
"""
PROFILE = """
kind: slurm
host: node0
walltime: 10m
memory: 4GB
dashboard: false
directives: [--exclusive]
jobs: {min: 3, max: 3}
"""
BRISK = {"DASK_HPCFLOW__TIMEOUTS__NOTICE": "1s", "DASK_HPCFLOW__TIMEOUTS__SILENCE": "5s"}
HOSTS = ["node0", "node1", "node2"]


@pytest.fixture(scope="module")
def on_one_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-host")
    (folder / "flow.yaml").write_text(f"hpcflow: 1\n{FLOW}")
    subprocess.run([*RUN, "--workers", "1", "--device", "cpu"], cwd=folder, check=True)
    return folder / "out"


@pytest.fixture(params=["mpi", "tls"])
def route(request):
    return request.param


@pytest.fixture
def three(route, folder, monkeypatch):
    """The network, and a function that gives the command line for a run on some of its hosts."""
    if route == "tls" and (missing := slurm.missing_programs()):
        pytest.skip(missing)
    folder.flow(FLOW)
    (folder.path / "site.yaml").write_text(PROFILE)
    with ExitStack() as stack:
        made = stack.enter_context(network(3))
        if route == "tls":
            monkeypatch.setenv("SLURM_CONF", str(stack.enter_context(slurm.across(made.hosts))))

        def command(*options, hosts=None):
            if route == "tls":
                return made.hosts[0].command(*RUN, "--cluster", "site.yaml", *options)
            return made.mpirun(*RUN, *options, hosts=hosts)

        yield made, command


def assert_results_of_one_host(folder, expected):
    for name, tolerance in {"pion.npy": 1e-7, "u.npy": 1e-13, "product.npy": 1e-12}.items():
        found, wanted = np.load(folder.path / "out" / name), np.load(expected / name)
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * abs(wanted).max())


@pytest.mark.parametrize("kind", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_steps_that_span_the_hosts_give_the_results_of_one(three, folder, kind, on_one_host):
    folder.run(three[1]("--device", kind))
    made = folder.provenance()
    assert [made[step]["hosts"] for step in ("solve", "stencil", "contraction")] == [HOSTS] * 3
    assert folder.record()["cluster"].startswith(f"3 {kind.upper()} workers")
    assert_results_of_one_host(folder, on_one_host)


@pytest.mark.parametrize("fault", ["crashed host", "cut link"])
def test_they_survive_a_fault(three, route, folder, fault, on_one_host):
    """SLURM's other jobs finish the run. An MPI world ends, and the same command goes on where it stopped."""
    made, command = three
    options = ["--device", "cpu", "--checkpoint", 0]
    process = folder.start(command(*options), **BRISK)
    wait_for(folder.checkpoints)
    made.crash(made.hosts[2]) if fault == "crashed host" else made.cut(*made.hosts[1:])
    printed = folder.finish(process, 0 if route == "tls" else None, seconds=60)
    assert ("on node2, which did not answer" if fault == "crashed host" else "on node2, which was cut off") in printed
    if route == "mpi":
        assert "A lost rank ends the run" in printed
        made.heal()
        folder.run(command(*options, hosts=made.hosts[:2] if fault == "crashed host" else None))
    assert any(each["resumed"] for each in folder.provenance().values())
    assert_results_of_one_host(folder, on_one_host)
