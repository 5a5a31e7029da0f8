"""The tensor and chemistry ops, and the workflows that ship with them."""

import subprocess
import sys
from importlib.resources import files

import numpy as np
import pytest
import zarr
from scipy.sparse.csgraph import floyd_warshall

from hpcflow import chem
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow
from tests.chem.twins import fcidump_text, molecule

SHIPPED = files("hpcflow_workflows")


def workflow(**steps):
    return {"hpcflow": 1, "steps": steps}


def test_paths_of_two_edges(shared, client, tmp_path):
    run_workflow(shared / "examples/shortest_paths.yaml", out=tmp_path, client=client)
    assert np.load(tmp_path / "paths.npy").tolist() == [[0, 1, 3], [6, 0, 2], [4, 5, 0]]


def test_all_pairs_shortest_paths(client, tmp_path):
    done = run_workflow(SHIPPED / "shortest_paths.yaml", {"nodes": 90}, out=tmp_path, client=client)
    np.testing.assert_allclose(
        np.load(tmp_path / "distances.npy"), floyd_warshall(np.array(done.value("graph.lengths")))
    )


def test_the_chemistry_workflow_needs_no_data(client, tmp_path):
    run_workflow(SHIPPED / "ccsd.yaml", {"sites": 2}, out=tmp_path, client=client)
    u, energy = np.loadtxt(tmp_path / "ccsd.csv", delimiter=",", skiprows=1).T
    np.testing.assert_allclose(energy, u / 2 - np.sqrt(u**2 / 4 + 4), atol=1e-7)


def test_a_user_may_adapt_the_equations_of_a_method(client, tmp_path):
    one, two, hf = molecule()
    (tmp_path / "FCIDUMP").write_text(fcidump_text(one, two, 4, core=0))
    steps = workflow(
        ints={"op": "chem.fcidump", "path": str(tmp_path / "FCIDUMP")},
        ccsd={"op": "chem.ccsd", "integrals": "$ints"},
        own={"op": "tensor.equations", "tensors": "$ints", **chem.equations_of("ccsd")},
    )
    done = run_workflow(steps | {"params": {"tolerance": 1e-8}}, out=tmp_path, client=client)
    assert done.value("ints.hf") == pytest.approx(hf)
    assert done.value("own.energy") == done.value("ccsd.energy") < 0


def test_contract_takes_files_factors_and_an_own_semiring(client, tmp_path):
    a = zarr.create_array(tmp_path / "a.zarr", data=np.random.default_rng(0).random((500, 400)), chunks=(100, 100))[:]
    on_disk, widest = {"path": str(tmp_path / "a.zarr")}, {"add": "max(a, b)", "multiply": "min(a, b)", "zero": -np.inf}
    steps = workflow(
        x={"op": "array.random", "shape": [400, 400], "seed": 1, "blocks": [3, 2]},
        trace={"op": "tensor.contract", "spec": "ii", "operands": ["$x"]},
        gram={
            "op": "tensor.contract",
            "spec": "ai,aj",
            "operands": [on_disk] * 2,
            "alpha": "$trace",
            "beta": 2,
            "into": "$x",
        },
        wide={"op": "tensor.contract", "spec": "ik,k", "operands": [on_disk, [0.5] * 400], "semiring": widest},
    )
    run_workflow(
        steps | {"outputs": {f"{name}.npy": f"${name}" for name in steps["steps"]}}, out=tmp_path, client=client
    )
    x = np.load(tmp_path / "x.npy")
    np.testing.assert_allclose(np.load(tmp_path / "gram.npy"), x.trace() * a.T @ a + 2 * x)
    np.testing.assert_array_equal(np.load(tmp_path / "wide.npy"), np.minimum(a, 0.5).max(axis=1))


def test_mistakes_are_found_before_anything_runs(tmp_path):
    (tmp_path / "flow.yaml").write_text("""hpcflow: 1
steps:
  a: {op: tensor.contract, spec: "ij,jk->ik", operands: [[[1, 2]], [[1], [2], [3]]]}
  b:
    op: tensor.equations
    tensors: {x: [1, 2]}
    statements:
      - y[i] = x[i] + z[i]
  c: {op: chem.hubbard, sites: 3, u: 1}
  d: {op: tensor.contract, spec: i, operands: [[1]], semiring: minplus}
  e: {op: tensor.contract, spec: i, operands: [{path: nowhere.zarr}]}
""")
    with pytest.raises(WorkflowError) as caught:
        check_workflow(tmp_path / "flow.yaml")
    found = {problem.line: problem for problem in caught.value.problems}
    assert "index j has length 2 in operand 1, but 3" in found[3].message
    assert ("'z' is read before" in found[8].message, found[8].column) == (True, 23)
    assert "even number of sites" in found[9].message
    assert "did you mean 'min-plus'" in found[10].message
    assert "nowhere.zarr" in found[11].message


def test_plan_shows_the_tree_without_dask_or_llvm(tmp_path):
    script = f"""
import atexit, sys
from hpcflow_cli.main import main
atexit.register(lambda: print("loaded:", sorted({{"dask", "distributed", "llvmlite"}} & set(sys.modules))))
sys.argv = ["hpcflow", "plan", {str(SHIPPED / "shortest_paths.yaml")!r}, "--set", "nodes=9000", "--workers", "4"]
main()
"""
    shown = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, check=True
    ).stdout
    assert all(text in shown for text in ("grid i:2 x j:2, C stays", "panels of k", "loaded: []"))
