"""Libraries that are not installed, which outlive the steps that import them."""

import importlib
import os
import shutil
import subprocess
import sys

import pytest

from hpcflow.ops.code_hashing.source_code import read_code

OPS = ["python", "qcd.measure"]
READ = "int(Path(__file__).with_name('z.txt').read_text())"


def sweep(op):
    return f"sweep: {{k: [1, 2, 3, 4]}}\nsteps: {{a: {{op: {op}, call: g.py:f, with: {{k: $k}}}}}}"


@pytest.fixture
def library(project, monkeypatch):
    """A folder on Python's path, below the workflow's. Steps that run at once overlap in `g.py`."""
    project.write("g.py", "import time, own_lib\ndef f(k): return time.sleep(0.02) or own_lib.value(k)")
    (folder := project.folder / "ext").mkdir()
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("own_lib", "own_inner"):
        sys.modules.pop(name, None)


def values(project, op):
    return list(project.run(sweep(op), client=None, workers=1).value("a"))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("text", [f"Z = {READ}\ndef z(): return Z", f"@functools.cache\ndef z(): return {READ}"])
def test_a_file_that_a_library_keeps_counts_for_every_point(project, library, op, text):
    project.write("ext/own_lib.py", f"import functools\nfrom pathlib import Path\n{text}\ndef value(k): return k * z()")
    for z in (1, 2):
        project.write("ext/z.txt", str(z))
        assert values(project, op) == [z, 2 * z, 3 * z, 4 * z]
        assert project.plan()["a"].to_run == 0


def test_points_do_not_count_the_files_that_a_library_read_for_others(project, library):
    project.write("ext/own_lib.py", "def value(k): return int(open(f'{__file__}.{k}').read())")
    for k in "1234":
        project.write(f"ext/own_lib.py.{k}", k)
    assert values(project, "python") == [1, 2, 3, 4]
    project.write("ext/own_lib.py.1", "7")
    assert project.plan()["a"].to_run == 1


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("lookup", ["__import__", "importlib.import_module"])
def test_a_session_that_imports_a_library_and_then_edits_it(project, library, op, lookup):
    project.write("g.py", f"import importlib\ndef f(k): return k * {lookup}('own_lib').N")
    project.write("ext/own_lib.py", "from own_inner import N")
    project.write("ext/own_inner.py", "N = 1")
    sessions = importlib.import_module("own_lib")
    for n in (2, 3):
        project.write("ext/own_inner.py", f"N = {n}")
        assert values(project, op) == [n, 2 * n, 3 * n, 4 * n]
    assert sys.modules["own_lib"] is sessions and sessions.N == 1


def test_a_standing_cluster_runs_an_edited_library(project, tmp_path_factory):
    library = tmp_path_factory.mktemp("library") / "edited_often.py"
    project.write(
        "g.py", f"import sys\nsys.path.append('{library.parent}')\nfrom edited_often import N\ndef f(k): return N"
    )
    for n in (1, 2, 3):
        library.write_text(f"N = {n}")
        os.utime(library, (1e9, 1e9))  # As if all edits came within a second, which Python's bytecode cannot tell.
        subprocess.run([sys.executable, "-m", "compileall", "-q", library.parent], check=True)
        assert list(project.run(sweep("python")).value("a")) == [n] * 4


def test_a_hidden_import_fails_each_of_its_own_points_and_no_other_step(project):
    project.write("model.py", "N = 1")
    project.write(
        "g.py", "import importlib, time\ndef f(k): return importlib.import_module('model').N, time.sleep(0.1)"
    )
    project.write("h.py", "import time\ndef f(k): return time.sleep(0.2) or k")
    text = sweep("qcd.measure")[:-1] + ", b: {op: qcd.measure, call: h.py:f, with: {k: $k}}}"
    steps = project.fail(text).summary.steps
    assert (steps["a"].ran, steps["b"].ran) == (0, 4)


def test_a_package_with_a_compiled_module_asks_for_a_restart(project, library):
    compiled = pytest.importorskip("_bisect").__dict__.get("__file__") or pytest.skip("it is built into Python")
    project.write("ext/own_lib/__init__.py", "from . import _bisect\ndef value(k): return k")
    shutil.copy(compiled, library / "own_lib")
    project.write("flow.yaml", "hpcflow: 1\n" + sweep("qcd.measure"))
    session = """
from hpcflow.workflow import run_workflow
print(sum(run_workflow("flow.yaml", workers=1).value("a")))
open("ext/own_lib/__init__.py", "a").write(" + 1")
run_workflow("flow.yaml", workers=1)
"""
    environment = os.environ | {"PYTHONPATH": f"{library}:{os.environ['PYTHONPATH']}"}
    done = subprocess.run([sys.executable, "-c", session], cwd=project.folder, env=environment, capture_output=True)
    assert done.stdout == b"10\n" and b"restart Python" in done.stderr


def test_only_code_that_uses_such_a_library_has_the_tracking_in_its_key(project, library):
    """Results that were stored without it may be stale."""
    missing = read_code(project.folder / "g.py", "f").digest
    project.write("ext/own_lib.py", "")
    importlib.invalidate_caches()
    assert read_code(project.folder / "g.py", "f").digest != missing


def test_a_formula_from_a_python_step_points_to_measure(project):
    project.write(
        "g.py",
        """
        from hpcflow import lattice, qcd
        def f(k): return {"mean": [lattice.ones(qcd.generate((2, 2, 2, 2), seed=k, start="weak")).mean()]}
        """,
    )
    [failure] = project.fail("steps: {a: {op: python, call: g.py:f, with: {k: 1}}}").summary.failures
    assert "op: qcd.measure" in failure["message"]
