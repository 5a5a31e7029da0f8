"""Whole workflows through the command, on simulated cards in each arrangement that users have."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ruamel.yaml import YAML

from hpcflow.workflow import run_workflow
from tests.cluster import slurm
from tests.qcd.test_workflows import assert_is_chromas

pytestmark = pytest.mark.timeout(600)

WORKFLOWS = Path(__file__).parents[2] / "workflows"
BATCH = {"kind": "slurm", "host": "127.0.0.1", "walltime": "20m", "memory": "4GB", "dashboard": False}
NEW_HOST = ["unshare", "--map-root-user", "--uts", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture(scope="module")
def queue():
    if obstacle := slurm.obstacle():
        pytest.skip(obstacle)
    with slurm.single_node() as configuration:
        yield {"SLURM_CONF": str(configuration)}


class Arrangement:
    """`seen` is what the command itself sees of cards, and `count` is how many the workers have."""

    def __init__(self, simulation, seen, count, transports, profile=None, **variables):
        self.simulation, self.seen, self.count, self.transports = simulation, seen, count, transports
        self.variables, self.options = variables, ["--device", "gpu"]
        if profile:
            YAML().dump(profile, simulation.folder / "site.yaml")
            self.options += ["--cluster", "site.yaml"]

    def hpcflow(self, *arguments):
        return self.simulation.hpcflow(self.seen, *arguments, *self.options, **self.variables)

    def run(self, flow, *options):
        """The folder of its outputs, once every card has run kernels and the expected transports have been used."""
        YAML().dump(flow, self.simulation.folder / "flow.yaml")
        self.hpcflow("run", "flow.yaml", "--out", "out", *options)
        assert len(self.simulation.cards_that("launch")) == self.count
        assert self.simulation.transports() == (set() if "graph" in options else self.transports)
        return self.simulation.folder / "out"


def one_card(simulation, request):
    return Arrangement(simulation, "0", 1, set())


def four_cards(simulation, request):
    return Arrangement(simulation, "0,1,2,3", 4, {"cuda-ipc"})


def cpus_beside_gpus(simulation, request):
    return Arrangement(simulation, "0,1", 2, {"cuda-ipc"}, {"kind": "cuda", "cpu_workers": 2, "dashboard": False})


def two_jobs_on_a_node(simulation, request):
    """As under SLURM's control groups, each job calls its own card number 0, and cannot see the other's."""
    jobs = BATCH | {"jobs": {"min": 2, "max": 2}, "setup": ["export SIMULATED_GPUS=$((SLURM_JOB_ID % 2))"]}
    return Arrangement(simulation, "", 2, {"shared-memory"}, jobs, **request.getfixturevalue("queue"))


def two_hosts(simulation, request):
    """Each job has a host name and processes of its own, so that it can reach the other only over the network."""
    if subprocess.run([*NEW_HOST, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    inside = f'hostname "node$SLURM_JOB_ID" && exec {shlex.quote(sys.executable)} "$@"'
    (python := simulation.folder / "python").write_text(
        f"#!/bin/sh\nexec {shlex.join(NEW_HOST)} sh -c '{inside}' - \"$@\""
    )
    python.chmod(0o700)
    jobs = BATCH | {"jobs": {"min": 2, "max": 2}, "workers": 2, "python": str(python)}
    jobs["setup"] = ["export SIMULATED_GPUS=0,1"]
    return Arrangement(simulation, "", 4, {"cuda-ipc", "connections"}, jobs, **request.getfixturevalue("queue"))


ARRANGEMENTS = [one_card, four_cards, cpus_beside_gpus, two_jobs_on_a_node, two_hosts]


def example(path, params=None, sweep=None, **more_arguments):
    flow = YAML(typ="safe").load(path)
    flow["params"] |= params or {}
    if sweep:
        flow["sweep"] = sweep
    for step, arguments in more_arguments.items():
        flow["steps"][step] |= arguments
    return flow


def assert_as_on_cpus(arrangement, flow, values, client, tolerance, *options):
    flow["outputs"] = {f"{number}.npy": value for number, value in enumerate(values)}
    found, expected = arrangement.run(flow, *options), arrangement.simulation.folder / "cpu"
    run_workflow(flow, out=expected, client=client)
    for name in flow["outputs"]:
        right = np.load(expected / name)
        assert np.abs(right).max() > 0
        np.testing.assert_allclose(np.load(found / name), right, rtol=0, atol=tolerance * np.abs(right).max())


@pytest.mark.parametrize("arrange", ARRANGEMENTS, ids=lambda arrange: arrange.__name__)
def test_chromas_pion(arrange, simulation, request, shared):
    arrangement = arrange(simulation, request)
    blocks = {"blocks": [1, 1, 1, arrangement.count]}
    config = {"config": str(shared / "data/gauge/weak_field.lime")}
    assert_is_chromas(
        "wilson", arrangement.run(example(shared / "examples/wilson_pion.yaml", config, gauge=blocks, quark=blocks))
    )


def test_the_pion_campaign(simulation, request, client):
    small = {"dims": [4, 4, 4, 8], "thermalisation": 2, "separation": 1, "kappa": 0.11, "window": [2, 4]}
    blocks = {"blocks": [1, 1, 1, 2]}
    flow = example(WORKFLOWS / "pion.yaml", small, {"seed": [1, 2, 3]}, thermalised=blocks, gauge=blocks, quark=blocks)
    values = ["$plaquette.mean", "$pion", "$mass.mass"]
    assert_as_on_cpus(cpus_beside_gpus(simulation, request), flow, values, client, 1e-7)


@pytest.mark.parametrize("arrange", [four_cards, two_jobs_on_a_node], ids=lambda arrange: arrange.__name__)
def test_heat(arrange, simulation, request, client):
    arrangement = arrange(simulation, request)
    plate = {"blocks": [2, arrangement.count // 2], "every": 20, "snapshots": {"film": {"field": "u", "every": 50}}}
    flow = example(WORKFLOWS / "heat.yaml", {"size": 24, "spread": 0.1}, plate=plate)
    values = ["$plate.u", "$plate.film", "$plate.steps", "$(max(plate.u))"]
    assert_as_on_cpus(arrangement, flow, values, client, 1e-12)


@pytest.mark.parametrize("lowering", ["gang", "graph"])
def test_shots(simulation, request, client, lowering):
    small = {"width": 400, "depth": 200, "sponge": 50, "duration": 0.03, "frequency": 100}
    flow = example(WORKFLOWS / "shots.yaml", small, {"shot_x": [200]}, shot={"blocks": [2, 2]})
    values = ["$shot.record", "$shot.p"]
    assert_as_on_cpus(two_hosts(simulation, request), flow, values, client, 1e-5, "--lowering", lowering)


def test_ccsd(simulation, request, client):
    flow = example(WORKFLOWS / "ccsd.yaml", {"sites": 8}, {"u": [2.0]}, mp2={"workers": 2}, ccsd={"workers": 2})
    values = ["$mp2.energy", "$ccsd.energy", "$ccsd.t2"]
    assert_as_on_cpus(two_jobs_on_a_node(simulation, request), flow, values, client, 1e-7)


def test_shortest_paths(simulation, request, client):
    flow = example(WORKFLOWS / "shortest_paths.yaml", {"nodes": 60, "density": 0.2}, draw={"blocks": [4, 1]})
    for step in ("graph", "paths"):
        flow["steps"][step]["workers"] = 4
    assert_as_on_cpus(four_cards(simulation, request), flow, ["$paths.D", "$paths.diameter"], client, 1e-14)


def test_the_doctor_tries_every_worker_and_transport(simulation, request):
    arrangement = two_hosts(simulation, request)
    done = arrangement.hpcflow("doctor", "--json")
    checks = json.loads(done.stdout)
    assert sum(name.startswith("worker ") and check["state"] == "ok" for name, check in checks.items()) == 4
    assert len(simulation.cards_that("compile")) == 4
    assert simulation.transports() == {"cuda-ipc", "shared-memory", "connections"}
