import json
import os
import sys

import numpy as np
import pytest

from hpcflow.errors import InputError
from hpcflow.workflow import WorkflowError, write_report

CHAIN = """
    params: {n: 1000, scale: 2, plus: 0}
    steps:
      ramp: {op: python, call: f.py:ramp, with: {n: $n, scale: $scale}}
      mean: {op: toy.mean, array: $ramp, plus: $plus}
      other: {op: python, call: f.py:same, with: {x: 1}}
    outputs: {mean.json: $mean}
    """


def edit(path, old, new):
    """In place, keeping the modification time."""
    before = path.stat()
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_only_what_changed_runs_again_and_the_plan_says_why(project):
    assert project.plan(CHAIN)["ramp"].reasons == {"new": 1}
    assert project.ran() == {"ramp": 1, "mean": 1, "other": 1}
    edit(project.file, "steps:", "# a comment\nsteps:")
    edit(project.file, "{x: 1}", "{x: 1}, retries: 2, timeout: 60")
    edit(project.folder / "f.py", "def ramp", "# a comment\ndef ramp")
    edit(project.folder / "f.py", "1 / x", "2 / x")
    assert project.run().summary.outputs["mean.json"].state == "current" and project.ran() == {}

    plan = project.plan(values={"scale": 3})
    assert [plan[name].reasons for name in ("ramp", "mean", "other")] == [
        {"scale: 2 -> 3": 1},
        {"array changed": 1},
        {},
    ]
    edit(project.folder / "f.py", "scale * np", "scale + np")
    assert project.plan()["ramp"].reasons == {"its code changed": 1}
    assert project.ran() == {"ramp": 1, "mean": 1}
    assert (project.out / "mean.json").read_text() == "501.5\n"


def test_equal_looking_values_are_different_keys(project):
    run = project.run("""
        sweep: {x: [1, 1.0, "1", true]}
        steps:
          flat: {op: python, call: f.py:kind, with: {x: $x}}
          deep: {op: python, call: f.py:same, with: {x: {a: [[$x]]}}}
        """)
    assert run.value("flat") == ["int", "float", "str", "bool"]
    assert json.dumps([value["a"][0][0] for value in run.value("deep")]) == '[1, 1.0, "1", true]'


def test_files_and_imported_modules_count_by_content(project):
    project.write("lib/factor.py", "FACTOR = 2")
    project.write("g.py", "from lib.factor import FACTOR\ndef f(path): return FACTOR * int(path.read_text())")
    project.write("x.dat", "3")
    project.write("y.dat", "12")
    text = """
        steps:
          g: {op: python, call: g.py:f, with: {path: {file: x.dat}}}
          name: {op: python, call: f.py:same, with: {x: y.dat}}
          size: {op: toy.size, path: $name}
        """
    assert project.run(text).value("g") == 6
    (project.folder / "x.dat").touch()
    assert project.ran() == {}
    edit(project.folder / "x.dat", "3", "4")
    edit(project.folder / "y.dat", "12", "123")
    run = project.run()
    assert (run.value("g"), run.value("size")) == (8, 3)
    edit(project.folder / "lib/factor.py", "2", "5")
    assert project.run().value("g") == 20


def test_a_file_that_changes_under_a_step_stores_nothing(project):
    project.write("x.dat", "a")
    run = project.fail("""steps: {a: {op: shell, run: [sh, -c, 'echo b >> "$1"', sh, {file: x.dat}]}}""")
    assert "changed while the step was reading it" in run.summary.failures[0]["message"]


def test_bulky_fields_are_freed_and_a_stored_result_spares_them(project):
    text = """
        params: {keep: null, plus: 0}
        steps:
          fill: {op: toy.fill, value: 3, keep: $keep}
          mean: {op: toy.mean, array: $fill.field, plus: $plus}
        outputs: {mean.json: $mean, value.json: $fill.value}
        """
    assert project.ran(text) == {"fill": 1, "mean": 1}
    assert project.ran() == {} and not list(project.out.rglob("*.npy"))
    assert project.plan(values={"plus": 1})["fill"].reasons == {"its fields were freed, and are needed again": 1}
    assert project.ran(values={"keep": True}) == {"fill": 1}
    assert project.ran(values={"plus": 1}) == {"mean": 1}
    assert (project.out / "mean.json").read_text() == "4.0\n"


def damage(path, how):
    content = bytearray(path.read_bytes())
    content[-3 if path.suffix == ".npy" else content.index(b'"shape": [') + 10] ^= 1
    path.unlink()
    if how != "gone":
        path.write_bytes(content if how == "flipped" else content[: len(content) // 2])


@pytest.mark.filterwarnings("ignore:ramp will be computed again")
@pytest.mark.parametrize("how", ["flipped", "cut", "gone"])
@pytest.mark.parametrize("what", ["*.npy", "*.json"])
def test_a_corrupt_entry_is_made_again_and_nothing_else_is(project, what, how):
    key = next(iter(project.run(CHAIN).plan.graph.nodes["ramp"])).key
    [path] = [path for path in project.out.rglob(what) if key in str(path)]
    damage(path, how)
    assert project.ran(values={"plus": 1}) == {"ramp": 1, "mean": 1}
    assert (project.out / "mean.json").read_text() == "1000.0\n"


def test_corruption_is_found_by_a_worker_and_by_an_output(project):
    text = """
        params: {plus: 0, name: a}
        steps:
          x: {op: array.random, shape: [400, 400], seed: 1, blocks: [2, 1]}
          mean: {op: toy.mean, array: $x, plus: $plus}
        outputs: {"${name}.npy": $x}
        """
    mean = project.run(text).value("mean")
    for values in ({"plus": 1}, {"plus": 1, "name": "b"}):
        damage(next((project.out / ".store").rglob("0.1.npy")), "flipped")
        with pytest.warns(UserWarning, match="x will be computed again.*checksum"):
            run = project.run(values=values)
        assert run.summary.steps["x"].ran == 1
        assert run.value("mean") == mean + 1
    assert np.array_equal(np.load(project.out / "a.npy.stale"), np.load(project.out / "b.npy"))


@pytest.mark.filterwarnings("ignore:.*was moved to")
def test_an_edited_or_deleted_output_is_written_again(project):
    project.run(CHAIN)
    for spoil in (lambda path: path.write_text("mine"), lambda path: path.unlink()):
        spoil(project.out / "mean.json")
        assert project.ran() == {} and (project.out / "mean.json").read_text() == "999.0\n"
    assert [path.read_text() for path in project.out.glob(".hpcflow/replaced/*/*")] == ["mine"]


def test_no_module_or_script_changes_unnoticed(project):
    project.write("model.py", "N = 1")
    project.write("prog.py", "import model; print(model.N)")
    project.write("g.py", "import importlib\ndef f(): return importlib.import_module('model').N")
    text = f"steps: {{a: {{op: shell, run: [{sys.executable}, -B, {project.folder}/prog.py]}}}}"
    assert project.run(text).value("a.stdout") == "1\n"
    project.write("model.py", "N = 22")
    assert project.run().value("a.stdout") == "22\n"
    [failure] = project.fail("steps: {a: {op: python, call: g.py:f}}").summary.failures
    assert "imported 'model'" in failure["message"]


def test_equal_steps_are_computed_once(project):
    step = "{op: python, call: f.py:nap, with: {seconds: 0.05}}"
    assert sum(project.ran(f"steps: {{a: {step}, b: {step}}}").values()) == 1


def test_code_counts_even_where_a_step_names_the_function(project):
    project.write("g.py", "def f(): return 1")
    text = "steps: {name: {op: python, call: f.py:same, with: {x: g.py:f}}, late: {op: python, call: $name}}"
    assert project.run(text).value("late") == 1 and project.ran() == {}
    project.write("g.py", "def f(): return 2")
    assert project.run().value("late") == 2


def test_the_plan_sees_an_edited_input(project):
    project.write("data.txt", "one")
    project.run("steps: {a: {op: shell, run: [cat, {file: data.txt}]}}")
    project.write("data.txt", "two")
    assert project.plan()["a"].to_run == 1


def test_a_globs_file_counts_inside_built_text(project):
    project.write("d.1.txt", "one")
    flow = f"""
        sweep: {{cfg: {{glob: "{project.folder}/d.*.txt"}}}}
        steps: {{a: {{op: shell, run: [dd, "if=${{cfg}}"]}}}}
        """
    assert project.run(flow).value("a.stdout") == ["one"]
    project.write("d.1.txt", "two")
    assert project.run().value("a.stdout") == ["two"]


def test_neither_an_output_nor_a_report_replaces_an_input(project):
    project.write("data.txt", "raw")
    project.run("steps: {a: {op: shell, run: [cat, {file: data.txt}]}}\noutputs: {data.txt: $a.stdout}")
    with pytest.raises(WorkflowError, match="a file that a step reads"):
        project.run(out=project.folder)
    with pytest.raises(InputError, match="is HTML"):
        write_report(project.out, project.folder / "data.txt")
    assert (project.folder / "data.txt").read_text() == "raw"
