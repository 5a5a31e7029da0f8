import gc
import json

import pytest
from distributed import Client

from hpcflow.contexts import contexts
from hpcflow.workflow import run_workflow
from tests.workflow import toy


def test_the_shared_example_and_its_extension(shared, tmp_path, two_workers):
    for values, totals, ran in (({}, [14, 36], 6), ({"base": [1, 2, 3, 4]}, [30, 100], 2)):
        run = run_workflow(shared / "examples/sweep.yaml", values, out=tmp_path, client=two_workers)
        assert json.loads((tmp_path / "totals.json").read_text()) == totals
        assert run.summary.steps["power"].ran == ran


def test_a_step_repeats_only_over_the_axes_that_it_needs(project):
    run = project.run("""
        params: {n: 2, twice: $(2 * n)}
        sweep:
          a: {range: [0, $twice, 2]}
          b: {range: [0.1, 0.4, 0.1]}
          geometry: [{r: 0.9, name: x}, {r: 1.1, name: y}]
        steps:
          sum: {op: python, call: f.py:add, with: {a: $a, b: $b}}
          text: {op: python, call: f.py:same, with: {x: "r${geometry.r:.2f}${geometry.name}$$ $1"}}
          row: {op: python, call: f.py:same, with: {x: {from: $sum, at: {b: 0.3}}}}
          one: {op: python, call: f.py:same, with: {x: {from: $text, at: {geometry: {name: y}}}}}
          grid: {op: python, call: f.py:shape, with: {x: [$sum, $a, 1, 2]}, over: [b, a]}
          late: {op: toy.fill, value: $(round(row) + 1)}
          named: {op: toy.mean, array: [1, 2], plus: n * a}
        """)
    assert run.value("sum") == [[0.1, 0.2, 0.3], [2.1, 2.2, 2.3]]
    assert run.value("text") == ["r0.90x$ $1", "r1.10y$ $1"]
    assert (run.value("row"), run.value("one"), run.value("grid")) == ([0.3, 2.3], "r1.10y$ $1", [3, 2, 4])
    assert (run.value("late.value"), run.value("named")) == ([1, 3], [1.5, 5.5])


def test_globs_sort_naturally_and_set_paths_start_here(project, monkeypatch):
    for n in (1000, 200, 30):
        project.write(f"e/cfg.{n}.dat", f"{n}!")
    project.write("elsewhere/cfg.7.dat", "seven")
    text = """
        params: {extra: f.py}
        sweep: {cfg: {glob: "e/cfg.{n}.dat", exclude: [30]}}
        steps:
          text: {op: python, call: f.py:text_of, with: {path: $cfg}}
          size: {op: toy.size, path: $extra}
        outputs: {text.csv: $text}
        """
    assert project.run(text).value("text") == ["200!", "1000!"]
    assert (project.out / "text.csv").read_text().splitlines()[:2] == ["cfg,cfg.n,text", "e/cfg.200.dat,200,200!"]
    monkeypatch.chdir(project.folder / "elsewhere")
    run = project.run(values={"cfg": {"glob": "cfg.{n}.dat"}, "extra": "cfg.7.dat"})
    assert (run.value("text"), run.value("size")) == (["seven"], 5)


def test_gathered_integers_stay_exact(project):
    run = project.run(f"""
        sweep: {{x: [{2**62}, {2**62 + 1}]}}
        steps: {{total: {{op: python, call: f.py:total, with: {{values: $x}}, over: x}}}}
        """)
    assert run.value("total") == 2**63 + 1


def test_failed_points_may_drop_out_and_are_listed(project):
    text = """
        params: {allowed: 1}
        sweep: {x: [1, 0, 4]}
        steps:
          inverse: {op: python, call: f.py:inverse, with: {x: $x}}
          both: {op: python, call: f.py:add, with: {a: $inverse, b: $x}, over: x, allow_missing: $allowed}
          after: {op: python, call: f.py:same, with: {x: {values: $both}}}
        outputs: {after.json: $after}
        """
    for ran in (1, 0):
        with pytest.warns(UserWarning, match=r"dropped out.*\ninverse\[x=0\]"):
            assert project.run(text).summary.steps["both"].ran == ran
        assert json.loads((project.out / "after.json").read_text()) == {"values": [2, 4.25], "missing": ["both: x=0"]}
        assert json.loads((project.out / "after.json.missing.json").read_text()) == ["both: x=0"]
    assert project.fail(text.replace("{after.json", "{all.json: $inverse, after.json")).summary.steps["both"].reused
    assert project.fail(text, {"allowed": 0}).summary.steps["after"].blocked == 1
    assert not (project.out / "after.json").exists()
    project.run(values={"x": [1, 4]})
    assert {path.name for path in project.out.glob("after*")} == {"after.json"}


@pytest.mark.parametrize("first", ["kappa: [1, 2]", "cfg: {range: [0, 24]}"])
def test_fields_die_early_whatever_the_order_of_the_axes(project, request, first):
    toy.PEAKS.clear()
    gc.collect()
    gc.disable()  # A field in a cycle would hold its workers' memory for as long as the collector liked.
    request.addfinalizer(gc.enable)
    other = "kappa: [1, 2]" if "cfg" in first else "cfg: {range: [0, 24]}"
    run = project.run(f"""
        sweep: {{{first}, {other}}}
        steps:
          gauge: {{op: toy.fill, value: $cfg}}
          pion: {{op: toy.mean, array: $gauge.field, plus: kappa}}
          plaquette: {{op: toy.mean, array: $gauge.field}}
          pions: {{op: python, call: f.py:total, with: {{values: $pion}}, over: cfg}}
          small: {{op: python, call: f.py:add, with: {{a: $plaquette, b: $gauge.value}}, over: cfg}}
        """)
    assert run.value("pions") == [276 + 24, 276 + 48]
    assert len(toy.PEAKS) == 24 and max(toy.PEAKS) <= 8 and not toy.ALIVE
    assert not list(project.out.rglob("*.npy"))


def test_a_workflow_built_in_python(project, two_workers):
    steps = {"joined": {"op": "python", "call": shout, "with": {"word": "$word"}}}
    run = run_workflow({"sweep": {"word": ["a", "b"]}, "steps": steps}, out=project.out, client=two_workers)
    assert run.value("joined") == ["A", "B"]


def shout(word):
    return word.upper()


def test_on_a_plain_dask_client_of_threads(project):
    with Client(
        processes=False, n_workers=2, threads_per_worker=2, dashboard_address=None, set_as_default=False
    ) as own:
        text = """
            sweep: {k: {range: [0, 6]}}
            contexts: {first: {inheritor: second, workers: {min: 1}}, second: {}}
            steps:
              fill: {op: toy.fill, value: $k, context: first}
              add: {op: toy.add, array: $fill.field, steps: 2, context: second}
              total: {op: python, call: f.py:total, with: {values: $add.field}}
              echo: {op: shell, run: [echo, $total], over: k}
            """
        run = project.run(text, client=own)
        assert run.value("echo.stdout").split() == [str(20000.0 * (k + 2)) for k in range(6)]
        with own.as_current():
            assert not {"first", "second"} & {context.name for context in contexts()}


def test_fields_that_must_all_wait_do_not_stall_the_run(project):
    run = project.run("""
        sweep: {k: {range: [0, 8]}}
        steps:
          fill: {op: toy.fill, value: $k}
          mean: {op: toy.mean, array: $fill.value, over: k}
          centred: {op: toy.mean, array: $fill.field, plus: $(-mean)}
        """)
    assert run.value("centred") == [k - 3.5 for k in range(8)]
