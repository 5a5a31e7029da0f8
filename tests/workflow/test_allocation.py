"""What `hpcflow plan --cluster` estimates, and what it learns from a store."""

import json
from dataclasses import replace

import pytest

from hpcflow.errors import InputError
from hpcflow.workflow import plan_workflow

SITE = "kind: slurm\nwalltime: 10h\nmemory: 400GB\nworkers: 4\ndevice: gpu\ngpu_memory: 80GB\n"
SOLVES = """
params: {dims: [4, 4, 4, 8], kappa: 0.1, seeds: 2}
sweep: {seed: {range: [0, $seeds]}}
steps:
  gauge: {op: qcd.generate, dims: $dims, seed: $seed, start: hot}
  source: {op: qcd.source, gauge: $gauge}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: $kappa}
  pion: {op: qcd.meson, quark: $quark}
outputs: {pion.npy: $pion}
"""
LARGE = {"dims": [64, 64, 64, 128], "seeds": 100}
SITES = 64**3 * 128


def allocate(project, text, site, **values):
    project.write("site.yaml", site)
    plan = plan_workflow(project._file(text), values, out=project.out)
    allocation = plan.allocation(project.folder / "site.yaml")
    return allocation, {step.name: step for step in allocation.steps}


def test_a_campaign_on_gpus_adds_up(project):
    allocation, steps = allocate(project, SOLVES, SITE + "nodes: 2\njobs: {max: 16}", **LARGE)
    quark = steps["quark"]
    assert quark.memory > 2 * 2304 * SITES and quark.workers * 64e9 >= quark.memory > (quark.workers - 2) * 64e9
    assert quark.nodes == -(-quark.workers // 4) and quark.at_once == 128 // quark.workers and quark.nodes_held == 32
    ideal = 100 * quark.seconds * quark.workers / 4 / 3600
    assert ideal <= quark.node_hours < 1.1 * ideal
    assert allocation.gpu_hours == pytest.approx(4 * sum(step.node_hours for step in steps.values()))
    assert allocation.store_bytes == pytest.approx(100 * 576 * SITES, rel=1e-3), "propagators are not kept"
    assert allocation.output_bytes == 100 * 128 * 16
    assert "200 iterations" in quark.guessed and not quark.learned and not allocation.too_large


def test_a_kept_result_takes_disk_and_a_step_may_need_more_nodes_than_there_are(project):
    _, steps = allocate(project, SOLVES.replace("kappa: $kappa", "kappa: $kappa, keep: true"), SITE, **LARGE)
    assert steps["quark"].stored_bytes == pytest.approx(100 * 2304 * SITES, rel=1e-3)
    allocation, _ = allocate(project, None, SITE.replace("80GB", "16GB"), **LARGE)
    assert any("'quark' needs" in text and "allows 1; raise jobs.max" in text for text in allocation.too_large)


def test_a_chain_runs_one_point_at_a_time_and_pays_for_whole_jobs(project):
    text = """
    sweep: {n: {range: [0, 10]}}
    steps:
      first: {op: qcd.generate, dims: [8, 8, 8, 8], seed: 1, start: hot}
      gauge: {op: qcd.generate, start: {previous: $gauge, along: n, first: $first}, seed: $n, beta: 6, sweeps: 1000}
    """
    gauge = allocate(project, text, SITE + "nodes: 3\njobs: {max: 5}")[1]["gauge"]
    assert (gauge.workers, gauge.at_once, gauge.nodes_held) == (1, 1, 3)
    assert gauge.node_hours == pytest.approx(3 * gauge.hours) == pytest.approx(30 * gauge.seconds / 3600)


def test_iterations_and_rates_are_learned_and_other_cases_are_called_guesses(project):
    run = project.run(SOLVES.replace("pion.npy: $pion", "pion.npy: $pion, n.json: $quark.iterations"))
    iterations, store = run.value("quark.iterations"), run.plan.store
    for node in run.plan.graph.nodes["quark"]:  # As if each had taken 100 seconds of one worker.
        entry = store.read(node.key)
        assert entry.provenance["work"]["seconds"] > 0
        store.write(replace(entry, provenance=entry.provenance | {"work": entry.provenance["work"] | {"seconds": 100}}))
    site = "kind: slurm\nwalltime: 1h\nmemory: 100GB"
    quark = allocate(project, None, site, seeds=11)[1]["quark"]
    assert (quark.points, quark.iterations, quark.guessed) == (9, sum(iterations) / 2, [])
    assert quark.seconds == pytest.approx(100, rel=0.05) and quark.node_hours == pytest.approx(0.25, rel=0.05)
    other = allocate(project, None, site, kappa=0.12)[1]["quark"]
    assert other.iterations == max(iterations) and "other settings" in other.guessed[0]
    larger = allocate(project, None, site, dims=[16] * 4)[1]["quark"]
    assert "another size" in json.dumps(larger.guessed) and larger.seconds < 100, "a tiny run's rate is not scaled up"
    on_gpus = allocate(project, None, SITE, seeds=3)[1]["quark"]
    assert on_gpus.seconds == pytest.approx(1, rel=0.05) and "scaled for a typical GPU" in on_gpus.guessed[0]


def test_a_function_has_no_time_until_it_has_run(project):
    text = """
    params: {stop: 1001}
    sweep: {n: {range: [1000, $stop]}}
    steps: {ramp: {op: python, call: "f.py:ramp", with: {n: $n}}}
    """
    allocation, _ = allocate(project, text, SITE)
    assert allocation.unknown == ["ramp"] and allocation.node_hours == 0
    project.run()
    allocation, steps = allocate(project, None, SITE, stop=1011)
    assert not allocation.unknown and steps["ramp"].seconds > 0 and steps["ramp"].stored_bytes > 10 * (8000 + 4096)


@pytest.mark.parametrize("cluster", ["standing", "tls://127.0.0.1:1", "scheduler.yaml"])
def test_a_cluster_that_would_have_to_be_asked_is_refused(project, cluster, monkeypatch):
    project.write("scheduler.yaml", "kind: scheduler\nfile: f.py")
    monkeypatch.chdir(project.folder)
    with pytest.raises(InputError, match="needs a profile that describes the nodes"):
        plan_workflow(project._file(SOLVES), out=project.out).allocation(cluster)


MEASURES = """
params: {dims: [4, 4, 4, 8], power: 1}
steps:
  gauge: {op: qcd.generate, dims: $dims, seed: 1, start: hot}
  copy: {op: qcd.measure, call: "m.py:copy", with: {U: $gauge}}
  trace: {op: qcd.measure, call: "m.py:link", with: {U: $copy, power: $power}}
  plaquette: {op: qcd.plaquette, gauge: $copy}
  gathered: {op: python, call: "f.py:same", with: {x: $gauge}}
  number: {op: python, call: "f.py:same", with: {x: $trace}}
outputs: {copy.npy: $copy}
"""
FORMULAS = """
from hpcflow import qcd
from hpcflow.lattice import trace
def copy(U): return qcd.Gauge([U[mu] for mu in range(4)])
def link(U, power): return trace(U[0]).real.mean() * power
"""


def test_what_is_learned_of_users_functions_grows_with_the_lattice(project):
    project.write("m.py", FORMULAS)
    site, growth = "kind: slurm\nwalltime: 1h\nmemory: 400GB\nworkers: 1", SITES // 512
    assert {"copy", "trace"} <= set(allocate(project, MEASURES, site)[0].unknown)
    plan = project.run().plan
    for name in ("copy", "trace", "gathered", "number"):  # As if each had taken 10 seconds of one worker.
        said = (entry := plan.store.read(plan.graph.nodes[name][0].key)).provenance
        work = said["work"] and said["work"] | {"seconds": 10, "threads": 1}
        plan.store.write(replace(entry, provenance=said | {"work": work, "stop": said["start"] + 10}))
    allocation, steps = allocate(project, None, site, dims=LARGE["dims"])
    for name in ("copy", "trace", "gathered"):
        assert steps[name].seconds == pytest.approx(10 * growth, rel=0.05) and steps[name].memory >= 576 * SITES
        assert "65,536 times" in json.dumps(steps[name].guessed) and not steps[name].learned
    for size in (steps["copy"].stored_bytes, steps["gathered"].stored_bytes, allocation.output_bytes):
        assert size == pytest.approx(576 * SITES, rel=1e-2)
    assert steps["trace"].stored_bytes < 10_000 and steps["number"].seconds == pytest.approx(10)
    assert steps["plaquette"].seconds == pytest.approx(5e-7 * SITES, rel=0.05) and steps["plaquette"].guessed
    assert "other settings" in json.dumps(allocate(project, None, site, power=2)[1]["trace"].guessed)


def test_an_output_of_a_source_is_a_whole_propagator(project):
    allocation, _ = allocate(project, SOLVES.replace("pion.npy: $pion", "source.npy: $source"), SITE, **LARGE)
    assert allocation.output_bytes == 100 * 2304 * SITES
