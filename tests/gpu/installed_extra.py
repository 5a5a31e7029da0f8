"""What must hold where the extra cuda13 has been installed, with the real CuPy and no card. .ci/installs runs it."""

import ast
import json
import os
import pickle
import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import cupy
import numpy as np
import pytest
from distributed.protocol import dask_serialize, deserialize

from hpcflow.contexts.gpu_transfers import serialise_device_arrays

SIMULATION = Path(__file__).parents[1] / "simulated_gpu"
HPCFLOW = Path(sys.executable).with_name("hpcflow")


def hpcflow(folder, *arguments, **options):
    done = subprocess.run([HPCFLOW, *arguments], cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_dask_cuda_imports():
    assert import_module("dask_cuda").LocalCUDACluster


def test_dask_can_serialise_cupys_arrays():
    """No real one can be made without a card, so one that only knows its values stands in on the sending side."""
    serialise_device_arrays()
    values = np.arange(6.0).reshape(2, 3)
    header, frames = dask_serialize.dispatch(cupy.ndarray)(type("Held", (), {"get": lambda _, order: values})())
    arrived = deserialize(
        {"serializer": "dask", "type-serialized": pickle.dumps(cupy.ndarray), "sub-header": header}, frames
    )
    assert arrived.tolist() == values.tolist()


@pytest.mark.skipif(cupy.cuda.is_available(), reason="this machine has a card")
def test_the_cpu_path_still_runs(tmp_path):
    hpcflow(tmp_path, "new", "ccsd")
    summary = json.loads(hpcflow(tmp_path, "run", "ccsd.yaml", "--set", "u=1", "--json"))
    assert summary["state"] == "done" and "CPU worker" in summary["cluster"] and "no GPU: " in summary["cluster"]
    assert json.loads(hpcflow(tmp_path, "doctor", "--json"))["gpu"]["state"] == "none"


def test_the_installed_packages_pass_the_doctor_on_simulated_cards(tmp_path):
    simulated = runpy.run_path(str(SIMULATION / "__init__.py"))["environment"]("0,1", tmp_path / "event_log")
    (tmp_path / "only").mkdir(), (tmp_path / "only/tests").symlink_to(SIMULATION.parent)
    simulated["PYTHONPATH"] = os.pathsep.join([str(SIMULATION / "names"), str(tmp_path / "only")])
    checks = json.loads(hpcflow(tmp_path, "doctor", "--device", "gpu", "--json", env=simulated))
    assert checks["gpu"]["state"] == checks["GPU cuda-ipc"]["state"] == "ok"


def public_names(path):
    """Those that a module defines, or imports under another name."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (each.id for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.asname for alias in node.names if alias.asname)


@pytest.mark.parametrize("path", sorted(SIMULATION.glob("names/**/*.py")), ids=lambda path: path.name)
def test_the_simulation_offers_nothing_that_the_real_packages_lack(path):
    real = resolve_name(
        ".".join(path.relative_to(SIMULATION / "names").with_suffix("").parts).removesuffix(".__init__")
    )
    assert [name for name in public_names(path) if name[0] != "_" and not hasattr(real, name)] == []


def test_the_simulation_lacks_what_cupy_lacks():
    [listed] = (
        n for n in ast.parse((SIMULATION / "arrays.py").read_text()).body if ast.unparse(n).startswith("LACKING")
    )
    assert set(listed.value.func.value.value.split()) >= {n for n in dir(np) if n[0] != "_" and not hasattr(cupy, n)}
