import re

import numpy as np
import psutil
import pytest

import hpcflow
from hpcflow.errors import InputError
from hpcflow.workflow import RunFailed


def messages(run):
    return {failure["step"]: failure["message"] for failure in run.summary.failures}


def test_a_failure_stops_only_what_depends_on_it(project):
    text = """
        sweep: {x: [1, 2]}
        steps:
          inverse: {op: python, call: f.py:inverse, with: {x: $x}}
          total: {op: python, call: f.py:total, with: {values: $inverse}, over: x}
          other: {op: python, call: f.py:same, with: {x: $x}}
        outputs: {total.json: $total, other.json: $other}
        """
    project.run(text)
    run = project.fail(values={"x": [0, 4]})
    [failure] = run.summary.failures
    assert (failure["step"], failure["point"]) == ("inverse", "x=0")
    assert "return 1 / x" in failure["message"] and failure["message"].count("File ") == 1
    assert run.summary.steps["inverse"].ran == 1 and (project.out / "other.json").read_text() == "[0, 4]\n"
    assert not (project.out / "total.json").exists() and (project.out / "total.json.stale").read_text() == "1.5\n"


def test_retries(project):
    (folder := project.folder / "tries").mkdir()
    text = f"steps: {{a: {{op: python, call: f.py:third_time, with: {{folder: {folder}}}, retries: 1}}}}"
    assert "not yet" in messages(project.fail(text))["a"] and len(list(folder.iterdir())) == 2
    (folder / "try1").unlink()
    assert project.run().value("a") == 3


def test_timeouts_stop_functions_programs_and_jobs(project, eventually):
    run = project.fail(f"""
        steps:
          function: {{op: python, call: f.py:nap, with: {{seconds: 600}}, timeout: 0.5}}
          program: {{op: shell, run: [sh, -c, 'sleep 600 & echo $! > {project.folder}/pid; wait'], timeout: 0.3}}
          fill: {{op: toy.fill, value: 1}}
          job: {{op: toy.add, array: $fill.field, steps: 100000, pause: 0.01, timeout: 0.3}}
          quick: {{op: python, call: f.py:ramp, with: {{n: 1000}}, timeout: 60}}
          crash: {{op: python, call: f.py:crash, timeout: 60}}
        """)
    assert {name for name, text in messages(run).items() if "timeout" in text} == {"function", "program", "job"}
    assert "exited with code 3" in messages(run)["crash"] and run.value("quick").sum() == 499500
    pid = int((project.folder / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


def test_a_shell_step_takes_values_and_gives_files(project):
    project.write("tool.sh", '#!/bin/sh\nprintf "%s|" "$@" > out.txt; echo 2.5')
    (project.folder / "tool.sh").chmod(0o755)
    run = project.run("""
        sweep: {word: ["a b; touch $$HOME/x", "`id` *"]}
        steps:
          tool: {op: shell, run: [./tool.sh, $word, 1.50, 007], files: [out.txt]}
          joined: {op: shell, run: [cat, $tool.out.txt], over: word}
          text: {op: python, call: f.py:text_of, with: {path: {from: $tool.out.txt, at: {word: "`id` *"}}}}
          twice: {op: python, call: f.py:same, with: {x: $(2 * float(tool.stdout))}}
        outputs:
          copy.dat: {from: $tool.out.txt, at: {word: "`id` *"}}
        """)
    assert run.value("joined.stdout") == "a b; touch $HOME/x|1.50|007|`id` *|1.50|007|"
    assert run.value("text") == (project.out / "copy.dat").read_text() == "`id` *|1.50|007|"
    assert run.value("twice") == [5, 5]
    project.write("tool.sh", "#!/bin/sh\necho oh no >&2; exit 4")
    assert "exited with code 4\noh no" in messages(project.fail())["tool"]


def test_what_goes_wrong_in_users_steps_is_explained(project):
    project.write(
        "g.py",
        """
        import sys
        def odd(): return {"a": [1, {2}]}
        def leave(): sys.exit(0)
        def scribble(x): x[0] = 1
        """,
    )
    found = messages(
        project.fail("""
        steps:
          odd: {op: python, call: g.py:odd}
          leave: {op: python, call: g.py:leave}
          fill: {op: toy.fill, value: 1}
          scribble: {op: python, call: g.py:scribble, with: {x: $fill.field}}
          half: {op: python, call: f.py:same, with: {x: {n: 6999.99}}}
          late: {op: toy.fill, value: $half.n}
          part: {op: toy.fill, value: $half.m}
          absent: {op: shell, run: [no-such-program]}
          unmarked: {op: shell, run: [cat, f.py]}
          lazy: {op: shell, run: [touch, out.text], files: [out.txt]}
        """)
    )
    expected = {
        "odd": "a set at ['a', 1]",
        "leave": "SystemExit",
        "scribble": "read-only",
        "late": "expected a whole number, but found 6999.99",
        "part": "no part 'm'",
        "absent": "cannot run 'no-such-program'",
        "unmarked": "{file: f.py}",
        "lazy": "did you mean 'out.text'?",
    }
    assert found.keys() == expected.keys()
    assert all(words in found[name] for name, words in expected.items()), found


def test_python_steps_take_and_return_fields(project):
    project.write(
        "g.py",
        """
        import numpy as np
        from hpcflow.qcd import Gauge
        def unit(): return Gauge(np.broadcast_to(np.eye(3, dtype=complex), (4, 2, 2, 2, 4, 3, 3)))
        def facts(x): return [type(x).__name__, list(x.shape), x.flags.writeable, complex(x.sum())]
        def large(): return np.ones(3_000_000)
        """,
    )
    run = project.run("""
        steps:
          gauge: {op: python, call: g.py:unit}
          facts: {op: python, call: g.py:facts, with: {x: $gauge}}
          large: {op: python, call: g.py:large}
          mapped: {op: python, call: g.py:facts, with: {x: $large}}
          sent: {op: python, call: g.py:facts, with: {x: $(2 * large)}}
          fill: {op: toy.fill, value: 2}
          remote: {op: python, call: g.py:facts, with: {x: $fill.field}}
        """)
    assert run.value("facts") == ["ndarray", [4, 2, 2, 2, 4, 3, 3], False, 384]
    assert [run.value(name)[2:] for name in ("mapped", "sent", "remote")] == [[False, 3e6], [False, 6e6], [False, 4e4]]
    with pytest.raises(InputError, match="keep: true"):
        run.value("fill.field")


def test_a_stopped_job_goes_on_from_its_checkpoint(project):
    text = """
        params: {pause: 0.02}
        steps:
          fill: {op: toy.fill, value: 1}
          add: {op: toy.add, array: $fill.field, steps: 60, pause: $pause}
        """

    def stop(summary):
        if list(project.out.glob(".store/*/checkpoints/*/*.json")):
            raise KeyboardInterrupt

    project.plan(text)
    with pytest.raises(KeyboardInterrupt):
        project.run(checkpoint=0.1, watch=stop)
    assert project.plan()["add"].reasons == {"resumes from its checkpoint": 1}
    run = project.run(values={"pause": 0})
    assert 0 < run.value("add.first") < 60 and np.all(run.value("add.field") == 61)
    assert not list(project.out.glob(".store/*/checkpoints/*/*.json"))


def test_a_context_hears_of_its_steps_flops(project, client):
    with hpcflow.context("counted") as context:
        project.run("""
            sweep: {k: [1, 2, 3]}
            contexts: {counted: {}}
            steps: {fill: {op: toy.fill, value: $k, context: counted}}
            """)
        counters = context.status().counters
    assert (counters.finished_flops, counters.pending_flops) == (3e6, 0)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ('call: "f.py:nap", with: {seconds: $(0 * n)}', "gave nothing; does the function of that step lack a `return`"),
        ('call: "f.py:ramp", with: {n: $n}', "differ in shape, as [2] and [3] do"),
    ],
)
def test_points_that_make_no_array_say_why(project, step, message):
    with pytest.raises(RunFailed, match=re.escape(message)):
        project.run(f"""
            sweep: {{n: [2, 3]}}
            steps:
              x: {{op: python, {step}}}
              mean: {{op: stats.mean, values: $x, over: n}}
        """)
