"""A store that release 0.1.0 wrote. Its archive also has an input, and the numbers that the release gave in the end."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from hpcflow.store import Store
from hpcflow.workflow import plan_workflow, run_workflow

RELEASE = Path(__file__).parent / "release_0_1_0"
PAUSED = ["paused_chain", "paused_quark", "paused_heat"]
MENDED = ["mean"]
"""Its errors now allow for autocorrelation."""


@pytest.fixture
def campaign(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    with tarfile.open(RELEASE / "store.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "campaign.yaml"


def test_its_results_are_reused_and_its_checkpoints_resumed(campaign, client):
    folders = {"out": campaign.parent / "out", "store": campaign.parent / "store"}
    nodes = plan_workflow(campaign, **folders).graph.nodes
    steps = run_workflow(campaign, client=client, **folders).summary.steps
    assert {name for name, step in steps.items() if step.ran} == {*MENDED, *PAUSED, "paused_plaquette", "paused_pion"}
    assert all(Store(folders["store"]).read(nodes[name][0].key).provenance["resumed"] for name in PAUSED)
    found = json.loads((folders["out"] / "numbers.json").read_text())
    for name, expected in json.loads((campaign.parent / "expected.json").read_text()).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-7, atol=1e-14, err_msg=name)


def test_new_steps_can_use_each_kind_of_its_results(campaign, client):
    more = """
  more_nucleon: {op: qcd.nucleon, quark: $quark, momentum: [[0, 0, 0]]}
  more_ccsd: {op: chem.ccsd, integrals: $chain, tolerance: 1.0e-9}
  more_halo: {op: python, call: "own.py:scaled", with: {values: $padded, factor: 1}}
  more_plaquette: {op: python, call: "own.py:scaled", with: {values: $(plaquette.mean + 0 * noise), factor: 1}}
"""
    campaign.write_text(campaign.read_text().partition("outputs:")[0] + more.lstrip("\n"))
    run = run_workflow(campaign, client=client, out=campaign.parent / "out", store=campaign.parent / "store")
    expected = json.loads((campaign.parent / "expected.json").read_text())
    assert not any(run.summary.steps[name].ran for name in ("quark", "chain", "padded", "plaquette"))
    np.testing.assert_allclose(np.real(run.value("$more_nucleon"))[0], expected["nucleon"], rtol=1e-12)
    assert run.value("$more_ccsd.energy") == pytest.approx(expected["ccsd"], abs=1e-7)
    np.testing.assert_array_equal(run.value("$more_halo.values"), np.pad(run.value("$noise"), 1, "wrap"))
    assert run.value("$more_plaquette.total") == pytest.approx(16 * expected["plaquette"])
