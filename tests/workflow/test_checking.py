import pytest

from hpcflow.workflow import WorkflowError, check_workflow, plan_workflow

SAME = "{op: python, call: f.py:same, with: {x: %s}}"


def test_every_mistake_is_reported_at_once_where_it_stands(project):
    problems = project.problems(
        """
        params: {n: 3, n: 4}
        sweep: {seed: {range: [0, 3]}}
        contexts: {bulk: {priorty: 1}, fast: {workers: {min: 3, max: 1}}}
        steps:
          a: {op: array.randm, shape: [2], seed: 1}
          b: {op: array.random, shape: [2], sed: 1}
          c: {op: array.random, shape: [6999.99], seed: $sead}
          d: {op: array.load, path: f.pyy}
          e: {op: toy.mean, array: $f}
          f: {op: toy.mean, array: $e}
          g: {op: toy.mean, array: [1], plus: ij,jk->ik}
          h: {op: toy.mean, array: $a, context: bulky, over: sed}
        outputs: {../x.json: $a, y.xls: $a}
        """,
        {"m": 1},
    )
    lines = project.file.read_text().splitlines()
    found = [(lines[p.line - 1][p.column - 1 :] if p.line else "", p.message) for p in problems]
    expected = [
        ("", "cannot set 'm'"),
        ("n: 4", "given twice, first on line 2"),
        ("priorty", "did you mean 'priority'?"),
        ("workers", "min <= max"),
        ("array.randm", "did you mean 'array.random'?"),
        ("sed", "did you mean 'seed'?"),
        ("6999.99", "expected a whole number"),
        ("$sead", "did you mean 'seed'?"),
        ("f.pyy", "did you mean 'f.py'?"),
        ("$f", "e -> f -> e"),
        ("jk->ik", "put quotes"),
        ("bulky", "did you mean 'bulk'?"),
        ("sed", "no axis"),
        ("../x.json", "leaves --out"),
        ("y.xls", "no output format"),
    ]
    assert len(found) == len(expected), found
    for (text, message), (start, words) in zip(found, expected, strict=True):
        assert text.startswith(start) and words in message, (text, message)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("{op: toy.fill, value: true}", "expected a number, but found true"),
        ("{op: toy.fill, value: '3'}", "expected a number"),
        ("{op: toy.fill, value: $ok.field}", "found an array of shape [20000]"),
        ("{op: toy.fill, value: $ok.valu}", "did you mean 'value'?"),
        ("{op: toy.fill}", "'value' is missing"),
        ("{op: toy.fill, value:3}", "needs a space after its colon"),
        ("{op: toy.fill, value: 1, retrys: 2}", "did you mean 'retries'?"),
        ("{op: toy.fill, value: 1, over: k}", "nothing to gather"),
        ("{op: toy.fill, value: 1, allow_missing: 1}", "needs `over`"),
        ("{op: toy.fill, value: $(1 / (k - 2))}", "division by zero (at k=2)"),
        ("{op: toy.fill, value: $(9 ** 9 ** 9)}", "at most 4096 bits"),
        ("{op: toy.fill, value: $(sqr(4))}", "did you mean 'sqrt'?"),
        ("{op: toy.fill, value: {from: $k, at: {k: 7}}}", "no points of 'k' match 7"),
        ("{op: toy.fill, value: {from: $k, at: {j: 1}}}", "does not vary along 'j'"),
        ("{op: toy.mean, array: $ok}", "name one of its parts: field, value"),
        ("{op: toy.mean, array: ok}", "is written $ok"),
        ("{op: toy.mean, array: [[1], [1, 2]]}", "rows of one length"),
        ("{op: array.random, shape: [2], seed: 1, dtype: flaot32}", "did you mean 'float32'?"),
        ("{op: python, call: f.py:sam}", "did you mean 'same'?"),
        ("{op: python, call: f.py:add, with: {a: 1}}", "also needs b"),
        ("{op: python, call: f.py:same, with: {y: 1}}", "takes no 'y'"),
        (SAME % "{file: nowhere.dat}", "No such file"),
        (SAME % "cfg.$k.dat", "Write ${k}"),
        (SAME % "'${k:99999999}'", "too wide"),
        (SAME % "!!python/object/apply:os.getcwd []", "no tags"),
        (SAME % "[max(1, 2)]", "a comma cuts off"),
        (SAME % "u[1]", "put quotes"),
        ("{op: shell, run: echo hello}", "expected a list"),
        ("{op: shell, run: [echo, {a: 1}]}", "found a record"),
        ("{op: shell, run: [echo], files: [../x]}", "leaves the step's folder"),
        ("{op: toy.fill, value: \N{MINUS SIGN}1}", "a typeset minus sign"),
        ("toy.fill", "a step is a mapping"),
    ],
)
def test_one_mistake_gives_one_message(project, step, words):
    problems = project.problems(f"sweep: {{k: [1, 2]}}\nsteps:\n  ok: {{op: toy.fill, value: 1}}\n  bad: {step}\n")
    assert {problem.line for problem in problems} == {5}
    assert any(words in problem.message for problem in problems), problems
    assert len(problems) == 1 or "value:3" in step or "!!" in step


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#" * (5 << 20), "at most 4 MiB"),
        ("params: {a: " + "[" * 5000 + "]" * 5000 + "}", "nest at most"),
        ("params: {a: &a [*a]}", "hold itself"),
        ("params:\n a0: &a0 [1]\n" + "".join(f" a{k + 1}: &a{k + 1} [*a{k}, *a{k}]\n" for k in range(40)), "aliases"),
        ("params:\n a0: [1]\n" + "".join(f" a{k + 1}: [$a{k}, $a{k}, $a{k}]\n" for k in range(40)), "holds at most"),
        ("params:\n a0: x\n" + "".join(f" a{k + 1}: ${{a{k}}}${{a{k}}}\n" for k in range(40)), "text has at most"),
        ("sweep: {a: {range: [0, 1e18]}}", "1 to 1,000,000 points"),
        ("sweep: {a: {range: [0, 9999]}, b: {range: [0, 9999]}}\nsteps: {s: " + SAME % "[$a, $b]" + "}", "limits"),
        ("sweep: {a: [1, 2, 1]}", "a=1 is listed twice"),
        ("sweep: {a: {glob: '*.lime'}}", "matches nothing"),
        ("sweep: {a: {glob: '{n}.py', exclude: [g]}}", "no file or capture"),
        ("params: {a: 1}\nsweep: {a: [1]}", "already a name"),
        ("contexts: {a: {parent: b}, b: {parent: a}}", "cycle"),
        ("contexts: {a: {policy: fifi}}", "fifo"),
        ("steps:\n\ta: 1", "not tabs"),
        ("step: {}", "did you mean 'steps'?"),
        ("---\nsteps: {}", "second YAML document"),
        ("outputs: {a.json: [1], ./a.json: [2]}", "collides"),
        ("outputs: {.hpcflow/run.json: [1]}", "own files"),
        ("outputs: {/tmp/a.json: [1]}", "leaves --out"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused(project, text, words):
    assert words in "\n".join(map(str, project.problems(text)))


def test_an_output_cannot_leave_through_a_link_or_replace_a_folder(project):
    (project.out / "mine.zarr").mkdir(parents=True)
    (project.out / "link").symlink_to(project.folder)
    project.write("flow.yaml", "hpcflow: 1\nsteps: {a: " + SAME % 1 + "}\noutputs: {link/a.json: $a, mine.zarr: $a}")
    with pytest.raises(WorkflowError, match=r"(?s)through a link.*would replace the folder"):
        plan_workflow(project.file, out=project.out)


def test_a_bom_crlf_and_other_alphabets_change_no_key(project):
    text = "hpcflow: 1\nparams: {κ: 1e-1, lambda: 2}\nsteps:\n  größe: " + SAME % "$(κ * lambda)" + "\n"
    keys = []
    for content in (text, "\ufeff" + text.replace("\n", "\r\n"), text.replace("$(κ * lambda)", "0.2")):
        (file := project.folder / "π ü.yaml").write_bytes(content.encode())
        keys += [node.key for node in plan_workflow(file, out=project.out).graph]
    assert len(keys) == 3 and len(set(keys)) == 1


def test_checking_and_planning_run_no_code_and_write_nothing(project):
    project.write("loud.py", f"open({str(project.folder / 'ran')!r}, 'w')\ndef f(): pass")
    assert project.plan("steps: {a: {op: python, call: loud.py:f}}")["a"].to_run == 1
    assert check_workflow(project.file) == {"a": 1}
    assert not (project.folder / "ran").exists() and not project.out.exists()


def test_a_broken_axis_has_no_echo(project):
    [problem] = project.problems("""
        sweep: {cfg: {glob: "{n}.lime"}}
        steps:
          a: {op: toy.fill, value: 1, context: default}
          b: {op: toy.size, path: $cfg}
          c: {op: stats.mean, values: $b, over: cfg}
          d: {op: toy.mean, array: {from: $b, at: {cfg: 200}}}
        outputs: {b.csv: $b}
        """)
    assert "matches nothing" in problem.message
