"""Points of a sweep that start from the one before."""

import numpy as np
import pytest

from hpcflow import qcd
from hpcflow.workflow import plan_workflow
from tests.workflow import toy

SUMS = """
sweep: {start: [0, 100], n: {range: [1, 5]}}
steps:
  total: {op: python, call: "f.py:add", with: {a: {previous: $total, along: n, first: $start}, b: $n}}
outputs: {total.npy: $total}
"""
HEATBATH = """
sweep: {stream: [1, 2], n: {range: [0, 3]}}
steps:
  warm: {op: qcd.generate, dims: [2, 2, 2, 4], seed: $stream, start: hot, beta: 5.7, sweeps: 3}
  gauge: {op: qcd.generate, start: {previous: $gauge, along: n, first: $warm}, beta: 5.7, sweeps: 2}
  plaquette: {op: qcd.plaquette, gauge: $gauge}
outputs: {gauge.npy: $gauge}
"""


def test_each_stream_goes_on_from_its_last_point_and_a_longer_sweep_reuses_it(project):
    assert project.ran(SUMS) == {"total": 8}
    assert project.ran(values={"n": {"range": [1, 7]}}) == {"total": 4}
    assert np.array_equal(np.load(project.out / "total.npy"), np.add.outer([0, 100], np.cumsum(range(1, 7))))


def test_a_chain_of_gauge_fields_is_one_long_run(project):
    project.run(HEATBATH, {"n": [0]})
    assert project.ran() == {"gauge": 4, "plaquette": 4}
    for seed, fields in enumerate(np.load(project.out / "gauge.npy"), 1):
        assert np.array_equal(fields[2], qcd.generate((2, 2, 2, 4), seed, "hot", 5.7, 9))


def test_a_chain_may_pass_through_several_steps_and_gather_its_streams(project):
    project.run("""
        sweep: {n: [0, 1, 2], k: [1, 2]}
        steps:
          own: {op: python, call: "f.py:add", with: {a: {previous: $(2 * all), along: n, first: 0}, b: $k}}
          all: {op: python, call: "f.py:total", with: {values: $own}, over: k}
        outputs: {all.npy: $all, before.npy: {previous: $all, along: n, first: -1}}
    """)
    assert np.load(project.out / "all.npy").tolist() == [3, 15, 63]
    assert np.load(project.out / "before.npy").tolist() == [-1, 3, 15]


def test_a_failed_point_stops_only_the_rest_of_its_stream_which_resumes_there(project):
    project.write(
        "g.py", "from pathlib import Path\ndef step(x, mended): return x + 1 / (x != 2 or Path(mended).exists())"
    )
    run = project.fail(f"""
        sweep: {{start: [0, 10], n: {{range: [0, 5]}}}}
        steps:
          x:
            op: python
            call: g.py:step
            with: {{x: {{previous: $x, along: n, first: $start}}, mended: "{project.folder}/mended"}}
    """)
    step = run.summary.steps["x"]
    assert (step.ran, step.failed, step.blocked) == (7, 1, 2)
    project.write("mended", "")
    assert project.ran() == {"x": 3}


@pytest.mark.parametrize("order", ["a, b", "b, a"])
def test_a_long_chain_is_planned_with_few_recipes_and_no_recursion(project, monkeypatch, order):
    steps = {
        "a": {"op": "toy.mean", "array": {"previous": "$b", "along": "n", "first": 0}},
        "b": {"op": "toy.mean", "array": "$a"},
    }
    steps = {
        "last": {"op": "toy.mean", "array": {"previous": {"from": "$b", "at": {"n": 1999}}, "along": "k", "first": 0}}
    } | {name: steps[name] for name in order.split(", ")}
    calls = []
    monkeypatch.setattr(toy.Mean, "mistakes", lambda op: calls.append(op) or ())
    plan = plan_workflow({"sweep": {"n": {"range": [0, 2000]}, "k": [0, 1]}, "steps": steps}, out=project.out)
    assert len(plan.queue.todo) == 4002
    assert len(calls) <= 2 * 4002
    assert plan.queue.independent_points("a") == 1


def test_the_fields_of_a_chain_are_stored_and_freed_and_measured_as_it_goes(project):
    toy.PEAKS.clear()
    run = project.run("""
        sweep: {n: {range: [0, 12]}}
        steps:
          x: {op: toy.fill, value: {previous: $(int(x.value) + 1), along: n, first: 0}}
          mean: {op: toy.mean, array: $x.field}
    """)
    assert run.value("mean") == list(range(12))
    assert max(toy.PEAKS) <= 5
    assert project.plan()["x"].to_run == 0
    assert np.asarray(run.value("x.field")).shape == (12, toy.CELLS)


def test_each_point_of_a_users_own_update_is_a_new_configuration(project):
    project.plan("""
        sweep: {n: [0, 1, 2]}
        steps:
          start: {op: qcd.generate, dims: [2, 2, 2, 2]}
          gauge: {op: python, call: "f.py:same", with: {x: {previous: $gauge, along: n, first: $start}}}
          plaquette: {op: qcd.plaquette, gauge: $gauge}
    """)
    nodes = plan_workflow(project.file, out=project.out).graph.nodes["plaquette"]
    assert len({node.lineage.configurations for node in nodes}) == 3


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("$x", "for a chain write {previous"),
        ("{previous: $x, along: n}", "is written {previous"),
        ("{previous: $x, along: $n, first: 0}", "did you mean 'n'"),
        ("{previous: $x, along: n, first: $x}", "in a circle"),
        ("{previous: {from: $x, at: {n: 2}}, along: n, first: 0}", "points use each other in a circle"),
    ],
)
def test_mistakes_in_a_chain_are_named(project, value, message):
    problems = project.problems(f"sweep: {{n: [0, 1, 2]}}\nsteps:\n  x: {{op: toy.mean, array: {value}}}")
    assert len(problems) == 1
    assert message in str(problems[0])


def test_a_chain_from_a_smeared_field_needs_a_seed_before_anything_runs(project):
    smeared = HEATBATH.replace("$warm}", "$fat}").replace(
        "steps:", "steps:\n  fat: {op: qcd.stout, gauge: $warm, rho: 0.1}"
    )
    assert "give a seed" in str(project.problems(smeared)[0])
