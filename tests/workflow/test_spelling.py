"""A number such as 0043 or 1.10 may be a name. Text and commands get it as it was typed, and all else its value."""

import json
import subprocess
import sys

import pytest

from hpcflow.workflow import plan_workflow


def keys(project, text):
    project.write("flow.yaml", f"hpcflow: 1\n{text}")
    nodes = plan_workflow(project.file, out=project.out).graph.nodes
    return {name: [node.key for node in each] for name, each in nodes.items()}


def test_params_keep_their_spelling_in_text_and_commands(project):
    project.write("0100", "a hundred")
    run = project.run("""
        params:
          id: 0100
          version: 1.10
          again: $id
          odd: [1e5, 12345e678, 2024_01_15, 0x1F, +5, -0, .5, True]
          mixed: [1, 2.5]
          nested: {run: 007}
        steps:
          words: {op: shell, run: [echo, $id, $version, $again, $odd, $nested.run, "${id}_${version}", $(id + 1)]}
          picked: {op: shell, run: [echo, "${odd[1 + 1]}", "${id if version > 1 else 0}", "${mixed[0]}", "${id:_>6}"]}
          formats: {op: shell, run: [echo, "${id:d}", "${version:.3f}"]}
          file: {op: shell, run: [cat, {file: $id}, {file: 0100}]}
          values: {op: python, call: f.py:same, with: {x: [$id, $version, $nested, "${id}", 0100, $odd.7]}}
          formula: {op: toy.mean, array: [$id, 0100], plus: "${id} + id"}
        """)
    assert run.value("words.stdout") == "0100 1.10 0100 1e5 12345e678 2024_01_15 0x1F +5 -0 .5 True 007 0100_1.10 101\n"
    assert run.value("picked.stdout") == "2024_01_15 0100 1 __0100\n"
    assert (run.value("formats.stdout"), run.value("file.stdout")) == ("100 1.100\n", "a hundred" * 2)
    assert json.dumps(run.value("values")) == '[100, 1.1, {"run": 7}, "0100", 100, true]'
    assert run.value("formula") == 300


def test_axes_keep_theirs_in_labels_and_names_too(project):
    for name in ("0010", "0020", "0030"):
        project.write(f"cfg.{name}", name)
    run = project.run("""
        sweep:
          beta: [5.70, 6]
          size: [1, 2.5]
          n: {range: [098, 101]}
          cfg: {glob: "cfg.{n}", exclude: [20]}
          pair: [{id: 01, r: 1.0}]
        steps:
          each: {op: shell, run: [echo, $beta]}
          all: {op: shell, run: [echo, $beta, $size, $n, $cfg.n, $pair.id], over: [beta, size, n, cfg, pair]}
          total: {op: python, call: f.py:total, with: {values: $n}, over: n}
          one: {op: python, call: f.py:same, with: {x: {from: $each.stdout, at: {beta: 5.7}}}}
          capture: {op: python, call: f.py:same, with: {x: $cfg.n}}
          part: {op: python, call: f.py:same, with: {x: $pair.id}}
        outputs:
          "b${beta}.txt": $each.stdout
          "c${cfg.n}.json": $capture
        """)
    assert run.value("all.stdout") == "5.70 6 1 2.5 098 099 100 0010 0030 01\n"
    assert (run.value("total"), run.value("one")) == (297, "5.70\n")
    written = {path.name: path.read_text() for path in project.out.glob("[bc]*")}
    assert written == {"b5.70.txt": "5.70\n", "b6.txt": "6\n", "c0010.json": "10\n", "c0030.json": "30\n"}
    labels = [node.label for name in ("each", "part") for node in run.plan.graph.nodes[name]]
    assert labels == ["beta=5.70", "beta=6", 'pair={"id": 01, "r": 1.0}']


def test_a_table_has_the_labels_as_typed(project):
    text = "sweep: {v: [%s, -0.50]}\nsteps: {a: {op: python, call: f.py:same, with: {x: $v}}}\noutputs: {a.csv: $a}"
    for typed in ("0043", "43"):
        project.run(text % typed)
        assert (project.out / "a.csv").read_text().split() == ["v,a", f"{typed},43", "-0.50,-0.5"]


def test_a_spelling_picks_among_files(project):
    for name in ("1.1", "1.10", "07", "7"):
        project.write(f"v/{name}", name)
    run = project.run("""
        sweep: {v: {glob: "v/{name}", exclude: [1.10]}}
        steps: {a: {op: python, call: f.py:text_of, with: {path: {from: $v, at: {v: 07}}}}}
        """)
    assert run.value("a") == "07" and run.plan.workflow.axes["v"].values == ["v/1.1", "v/07", "v/7"]


def test_a_key_changes_only_where_the_spelling_reaches_the_result(project):
    text = """
params: {n: %s}
steps:
  number: {op: python, call: f.py:same, with: {x: [$n, "${n:.2f}", $(2 * n)]}}
  formula: {op: toy.mean, array: [1], plus: "${n} + n"}
  text: {op: python, call: f.py:same, with: {x: "${n}"}}
  command: {op: shell, run: [echo, $n]}
"""
    short, long = keys(project, text % "1.1"), keys(project, text % "1.10")
    assert {name for name in short if short[name] != long[name]} == {"text", "command"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("sweep: {v: [1.1, 1.10]}\nsteps: {a: {op: shell, run: [echo, $v]}}", "quote them if they are names"),
        ("params: {v: 007}\nsteps: {a: {op: toy.size, path: $v}}", '"${name}"'),
    ],
)
def test_what_could_be_either_is_refused(project, text, words):
    [problem] = project.problems(text)
    assert words in problem.message


def test_set_on_the_command_line(project):
    project.write(
        "flow.yaml",
        """
        hpcflow: 1
        params: {ensemble: 1}
        sweep: {v: [1]}
        steps: {a: {op: shell, run: [echo, $ensemble, $v, $(ensemble + 1)], over: v}}
        outputs: {"e${ensemble}.txt": $a.stdout}
        """,
    )
    line = ["run", project.file, "--out", project.out, "--workers=1", "--set", "ensemble=0043", "--set", "v=[1.10, 02]"]
    subprocess.run([sys.executable, "-m", "hpcflow_cli", *line], check=True, capture_output=True)
    assert (project.out / "e0043.txt").read_text() == "0043 1.10 02 44\n"
