"""Batch clusters, through a real SLURM."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial

import dask
import numpy as np
import pytest
from hpcflow_cli.doctor_cluster import examine_cluster

import hpcflow
from hpcflow.cluster import open_cluster
from hpcflow.cluster.batch import autoscaler
from hpcflow.cluster.connecting import from_profile
from hpcflow.cluster.profile import Batch, read_profile
from hpcflow.errors import HpcflowError
from hpcflow.program import Program, Repeat, Run, Survey, run, update
from tests.cluster import slurm
from tests.cluster.launching import RUN

pytestmark = pytest.mark.skipif(bool(slurm.obstacle()), reason=slurm.obstacle())

PROFILE = "kind: slurm\nhost: 127.0.0.1\nwalltime: 5m\nmemory: 4GB\ndashboard: false\n"

WORKFLOW = """
hpcflow: 1
steps:
  gauge: {op: qcd.generate, dims: [4, 4, 4, 8], seed: 1, start: weak}
  source: {op: qcd.source, gauge: $gauge, at: [0, 0, 0, 0]}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: 0.1, blocks: [1, 1, 1, 2],
          policy: fused/connections}
  pion: {op: qcd.meson, quark: $quark, gamma: g5}
  job: {op: shell, run: [sh, -c, "env | sed -n s/^SLURM_JOB_ID=//p"]}
outputs: {pion.npy: $pion, job.json: $job.stdout}
"""


@pytest.fixture(scope="module")
def node():
    with slurm.single_node() as configuration:
        yield configuration


@pytest.fixture
def profile(node, state, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(node))

    def write(more):
        (tmp_path / "slurm.yaml").write_text(PROFILE + more)
        return tmp_path / "slurm.yaml"

    return write


def queue():
    return subprocess.run(["squeue", "--noheader", "--format=%i"], capture_output=True, text=True).stdout.split()


def job_id(*_):
    return os.environ["SLURM_JOB_ID"]


def test_a_workflow_runs_a_gang_over_dasks_connections(profile, hpcflow_command, tmp_path, state, eventually):
    (flow := tmp_path / "flow.yaml").write_text(WORKFLOW)
    hpcflow_command("run", flow, "--cluster", profile("workers: 2"), "--lowering", "gang", "--out", tmp_path / "out")
    assert int(json.loads((tmp_path / "out/job.json").read_text())) > 0
    hpcflow_command("run", flow, "--workers", "1", "--device", "cpu", "--out", tmp_path / "here")
    np.testing.assert_allclose(np.load(tmp_path / "out/pion.npy"), np.load(tmp_path / "here/pion.npy"), rtol=1e-7)
    eventually(lambda: not queue())
    assert not list(state.rglob("job-spec")), "the key is gone"


def test_jobs_come_and_go_with_demand(profile, eventually):
    with open_cluster(profile("jobs: {max: 2}\nidle: 0.5s")) as client:
        with hpcflow.context("pair") as context:
            assert len(set(client.gather(context.gang(job_id, size=2)))) == 2
        eventually(lambda: not client.nthreads() and not queue())


def test_work_starts_once_the_least_number_of_jobs_has(profile, hpcflow_command):
    late = "setup: ['sleep $((SLURM_JOB_ID % 2 * 2))']"
    found = json.loads(
        hpcflow_command("doctor", "--json", "--cluster", profile(f"jobs: {{min: 2, max: 2}}\n{late}")).stdout
    )
    assert sum(name.startswith("worker ") for name in found) == 2
    assert "every worker of 2 jobs" in str(found["jobs"])


def test_the_doctor_says_what_it_could_not_try(profile, monkeypatch):
    def jobs(settings):
        path = profile(settings)
        with closing(examine_cluster(partial(open_cluster, path), "cpu", str(path))) as findings:
            return next(finding for finding in findings if finding.name == "jobs")

    assert "set jobs.min to 2" in jobs("jobs: {max: 2}").detail
    monkeypatch.setattr(autoscaler, "LAST_WORKER_WAIT", 0)
    monkeypatch.setattr(Batch, "workers_per_job", 2)  # The job starts one.
    found = jobs("")
    assert found.state == "FAILED" and "only 1 of 2 workers" in found.detail


def test_a_step_that_needs_more_jobs_asks_for_them_and_says_so(profile, folder):
    folder.flow("steps: {fill: {op: toy.fill, value: 2, memory: 5000000000}}")
    printed = folder.run([*RUN, "--cluster", profile("jobs: {max: 3}\nsetup: [sleep 1]")])
    assert "fill waits for the workers of 2 jobs, as it needs about 5.0 GB of memory. SLURM has yet to" in printed
    assert folder.record()["cluster"] == "2 CPU workers (from SLURM)"


def test_ucx_needs_its_package(profile, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed_ucxx", None)
    with pytest.raises(HpcflowError, match="Install distributed-ucxx"):
        open_cluster(profile("protocol: ucx")).__enter__()


def start_count(block, value):
    return np.array([value], float)


def count_slowly(block, count):
    time.sleep(0.02)
    count += 1


def test_a_step_hands_over_before_its_job_ends(profile):
    """On notice, a successor is queued and the step moves there, without a restart."""
    starts, jobs = [], []

    def counting():
        starts.append(None)
        count = 0.0
        while len(set(jobs)) < 2:
            yield Survey()
            phases = [Run(start_count, count, makes="n"), Repeat([Run(count_slowly, update("n"))], limit=30)]
            outcome = yield Program("count", 1, [*phases, Run(job_id, makes="job")], scalars=["n", "job"])
            count = outcome.scalars["n"][0].item()
            jobs.append(outcome.scalars["job"][0])
        return count

    def give_notice(dask_worker):
        dask_worker.plugins["hpcflow-contexts"]._give_notice()
        return dask_worker.lifetime

    with open_cluster(profile("jobs: {max: 2}")) as client, client.as_current():
        (lifetime,) = client.run(give_notice).values()
        assert 150 < lifetime < 270, "it retires before the wall time of 300 s"
        assert run(counting) == 30 * len(jobs)
    assert len(starts) == 1


def test_a_job_that_cannot_start_is_reported_with_its_log(profile):
    with pytest.raises(HpcflowError, match=r"(?s)ended before any worker joined.*no such module"):
        open_cluster(profile("setup: ['echo no such module', 'exit 1']")).__enter__()


def test_a_job_cancelled_in_the_queue_is_noticed(profile, monkeypatch):
    monkeypatch.setattr(autoscaler, "QUEUE_INTERVAL", 0.2)
    done = threading.Event()

    def cancel():
        while not done.wait(0.1):
            subprocess.run(["scancel", "--partition=main"])

    threading.Thread(target=cancel).start()
    try:
        with pytest.raises(HpcflowError, match="ended before any worker joined"):
            open_cluster(profile("directives: [--hold]")).__enter__()
    finally:
        done.set()


def test_a_queue_that_refuses_is_reported(profile):
    with pytest.raises(HpcflowError, match="nvalid partition"):
        open_cluster(profile("queue: nowhere")).__enter__()


def test_a_run_says_that_it_waits_for_the_queue(profile, hpcflow_command, tmp_path, eventually):
    (tmp_path / "flow.yaml").write_text(WORKFLOW)
    command = [sys.executable, "-m", "hpcflow_cli", "run", "flow.yaml", "--cluster", profile("directives: [--hold]")]
    waiting, log = "Waiting for SLURM to start the first job", tmp_path / "log"
    with log.open("w") as output, subprocess.Popen(command, cwd=tmp_path, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: waiting in log.read_text(), 40)
            eventually(lambda: waiting in hpcflow_command("status", tmp_path / "results/flow").stdout)
        finally:
            process.terminate()


def test_a_wait_for_a_queue_whose_jobs_all_fail_ends(profile, monkeypatch):
    def surveying():
        yield Survey()

    monkeypatch.setattr(autoscaler, "BACK_OFF", 0.5)
    failing = read_profile(profile("setup: ['echo no such module', 'exit 1']"))
    with (
        dask.config.set({"hpcflow.timeouts.no-workers": "500ms"}),
        from_profile(failing, wait=False),
        pytest.raises(HpcflowError, match=r"(?s)SLURM gives no workers.*no such module"),
    ):
        run(surveying)
