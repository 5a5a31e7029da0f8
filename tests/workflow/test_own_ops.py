"""The code of an op from another package counts in its key, whatever its `version` says."""

import importlib
import json
import os
import subprocess
import sys
import time

import pytest

from hpcflow.workflow import plan_workflow

FILES = {
    "lab-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n",
    "lab-1.0.dist-info/entry_points.txt": "[hpcflow.ops]\nlab = lab.ops\n",
    "lab/__init__.py": "",
    "lab/ops.py": '''
        from hpcflow.ops import Op, Real
        class Scale(Op, name="lab.scale", runs="lab.work:scale"):
            x: Real
            """What is scaled."""
            def arguments(self): return {"x": self.x + 0}
        ''',
    "lab/work.py": """
        from .constants import FACTOR
        import lab_extras
        def scale(x): return FACTOR * x + lab_extras.SHIFT  # why
        def unused(): return 99
        """,
    "lab/constants.py": "FACTOR = 2",
    "lab_extras.py": "SHIFT = 0",
    "flow.yaml": "hpcflow: 1\nsteps: {a: {op: lab.scale, x: 5}}\noutputs: {a.json: $a}",
}


@pytest.fixture
def write(project):
    def write(old="", new=""):
        for name, text in FILES.items():
            project.write(name, text.replace(old, new))
        forget()

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("lab", "lab_extras")]:
            del sys.modules[name]

    yield write
    forget()


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("FACTOR * x", "FACTOR / x", True),
        ("FACTOR = 2", "FACTOR = 30", True),
        ("SHIFT = 0", "SHIFT = 10", True),
        ("self.x + 0", "self.x + 10", True),
        ("# why", "# because", False),
        ("What is scaled", "A number", False),
        ("99", "100", False),
    ],
)
def test_what_counts(project, write, old, new, counts):
    def key():
        return plan_workflow(project.file, out=project.out).graph.nodes["a"][0].key

    write()
    before = key()
    write(old, new)
    assert (key() != before) == counts


def test_an_edit_computes_again(project, write):
    line = [sys.executable, "-Bm", "hpcflow_cli", "run", project.file, "--out", project.out, "--workers=1"]
    path = {"PYTHONPATH": f"{project.folder}:{os.environ['PYTHONPATH']}"}
    for factor in (2, 30):
        write("FACTOR = 2", f"FACTOR = {factor}")
        subprocess.run(line, env=os.environ | path, check=True, capture_output=True)
        assert json.loads((project.out / "a.json").read_text()) == 5 * factor


def test_a_process_that_holds_the_old_code_says_so(project, write):
    write()
    project.plan()
    project.write("lab/ops.py", FILES["lab/ops.py"].replace("+ 0", "+ 1"))
    [problem] = project.problems()
    assert "ops.py' has changed since this process imported it" in problem.message


def test_so_does_one_that_imported_the_code_before_any_workflow_used_it(project, write, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write()
    assert importlib.import_module("lab_extras").SHIFT == 0
    time.sleep(1.1)
    project.write("lab_extras.py", "SHIFT = 10")
    [problem] = project.problems()
    assert "lab_extras.py' has changed since this process imported it" in problem.message
