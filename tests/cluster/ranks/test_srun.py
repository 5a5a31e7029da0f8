"""Allocations of a real SLURM, on two test hosts."""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster import slurm
from tests.cluster.launching import ENDLESS_JOB, HPCFLOW, QUICKLY, RUN, TIDY_SCRIPT
from tests.cluster.site import LONG_JOB, wait_for
from tests.hosts import network

pytestmark = pytest.mark.skipif(bool(slurm.missing_programs()), reason=slurm.missing_programs())

BRIEF_JOB = LONG_JOB.replace("0.05", "0")
PROFILE = "kind: slurm\nhost: node0\nwalltime: 5m\nmemory: 4GB\ndashboard: false\nnodes: 2\n"


@pytest.fixture(scope="module")
def allocation():
    with network(2) as made, slurm.across(made.hosts) as configuration:
        yield made.hosts[0], configuration


@pytest.fixture
def head(allocation, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(allocation[1]))
    return allocation[0]


def test_without_the_interface_of_its_mpi_there_is_one_message(head, folder):
    folder.flow(BRIEF_JOB)
    printed = folder.run(head.command("srun", "--mpi=none", "-N", 2, *RUN), 2)
    assert printed.count("cannot form one MPI world") == 1 and "srun --mpi=pmix" in printed
    assert len(printed.splitlines()) < 5 and not (folder.path / "out").exists()


@pytest.mark.parametrize("launcher", [["srun", "-n", 1], ["sbatch", "-n", 3, "-o", "log", "--wrap"]])
def test_a_single_task_or_a_command_in_a_script_runs_on_its_node(head, folder, launcher):
    folder.flow(BRIEF_JOB)
    command = [*RUN, "--workers", "2", "--device", "cpu"]
    folder.run(head.command(*launcher, *(command if launcher[0] == "srun" else [shlex.join(command)])))
    wait_for(lambda: not head.run("squeue", "--noheader"))
    assert (folder.record()["cluster"], folder.result("mean.json")) == ("2 CPU workers", 62)


def test_a_step_can_start_a_step_of_slurm(head, folder):
    folder.flow("steps: {a: {op: shell, run: [srun, --overlap, --label, hostname]}}\noutputs: {said.json: $a.stdout}")
    folder.run(head.command("srun", "--mpi=pmix", "-N", 2, *RUN, "--device", "cpu"))
    assert sorted(folder.result("said.json").splitlines()) == ["0: node0", "1: node1"]


def submit_job_script(head, folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    assert "next: sbatch slurm_job.sh FILE" in folder.run([*HPCFLOW, "new", "slurm_job"])
    options = ["--parsable", "--ntasks-per-node=1", "--cpus-per-task=1", "-o", "log"]
    return head.run("sbatch", *options, "slurm_job.sh", "flow.yaml", "--out", "out", "--device", "cpu").strip()


def hurry_next_turn(head, job):
    """SLURM holds a requeued job for two minutes."""
    wait_for(lambda: head.run("squeue", "--noheader", "--format=%T %r").strip() == "PENDING BeginTime")
    head.run("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_the_job_script_has_a_limited_number_of_turns(head, folder, monkeypatch):
    (folder.path / "srun").write_text("#!/bin/sh\necho turn of $SLURM_NTASKS tasks; exit 75")
    (folder.path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder.path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MAX_TURNS", "2")
    hurry_next_turn(head, submit_job_script(head, folder, monkeypatch))
    wait_for(lambda: not head.run("squeue", "--noheader"))
    log = (folder.path / "log").read_text()
    assert log.count("turn of 2 tasks") == 2 and log.count("the job's last turn") == 1, log


def test_the_job_script_checkpoints_on_its_signal_and_its_next_turn_goes_on(head, folder, monkeypatch):
    folder.flow(ENDLESS_JOB)
    job = submit_job_script(head, folder, monkeypatch)
    folder.wait_until_adding()
    folder.flow(BRIEF_JOB)
    head.run("scancel", "--signal=USR1", job)
    hurry_next_turn(head, job)
    wait_for(lambda: not head.run("squeue", "--noheader"))
    log = (folder.path / "log").read_text()
    assert "interrupted after" in log and "done in" in log and log.count("running on 2 CPU workers") == 2, log
    made = folder.provenance()["add"]
    assert (folder.result("mean.json"), made["resumed"], made["hosts"]) == (62, True, ["node0", "node1"])


def test_the_sigterm_at_the_end_of_a_job_has_the_run_checkpoint(head, folder):
    folder.flow(ENDLESS_JOB)
    command = shlex.join(["srun", "--mpi=pmix", *RUN, "--device", "cpu"])
    job = head.run("sbatch", "--parsable", "-N", 2, "-o", "log", "--wrap", command).strip()
    folder.wait_until_adding()
    head.run("scancel", job)
    wait_for(lambda: not head.run("squeue", "--noheader"))
    assert "interrupted after" in (folder.path / "log").read_text()
    folder.run([*RUN, *QUICKLY, "--device", "cpu"])
    assert folder.result("mean.json") == 62 and folder.provenance()["add"]["resumed"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_program_that_ends_tidily_with_its_workers_job_runs_again(head, folder, monkeypatch, nodes):
    monkeypatch.setenv("MARK", str(mark := folder.scratch / "mark"))
    (folder.path / "site.yaml").write_text(
        PROFILE.replace("nodes: 2", "nodes: 2\nlauncher: srun --mpi=pmix" * (nodes - 1))
    )
    (folder.path / "count.sh").write_text(TIDY_SCRIPT)
    folder.flow("steps: {a: {op: shell, run: [sh, {file: count.sh}, '0']}}\noutputs: {a.json: $(int(a.stdout))}")
    process = folder.start(head.command(*RUN, "--cluster", "site.yaml"))
    wait_for(mark.exists)
    head.run("scancel", *head.run("squeue", "--noheader", "--format=%i").split())
    assert "starts again" in folder.finish(process) and folder.result("a.json") == 60
    wait_for(lambda: not head.run("squeue", "--noheader"), 15)


def test_a_job_of_several_nodes_is_one_mpi_world(head, folder):
    (folder.path / "site.yaml").write_text(PROFILE + "launcher: srun --mpi=pmix")
    (folder.path / "f.py").write_text("def size():\n    from mpi4py import MPI\n    return MPI.COMM_WORLD.size")
    folder.flow(
        BRIEF_JOB.replace("steps:\n", "steps:\n  size: {op: python, call: 'f.py:size'}\n").replace(
            "$mean}", "$mean, size.json: $size}"
        )
    )
    folder.run(head.command(*RUN, "--cluster", "site.yaml"))
    assert (folder.result("mean.json"), folder.result("size.json")) == (62, 2)
    assert folder.record()["cluster"] == "2 CPU workers (from SLURM)"
    wait_for(lambda: not head.run("squeue", "--noheader"), 15)


def test_a_cancelled_job_of_several_nodes_leaves_at_once_and_is_replaced(head, folder):
    """SLURM would kill it only after 30 s."""
    (folder.path / "site.yaml").write_text(PROFILE + "launcher: srun --mpi=pmix")
    folder.flow(ENDLESS_JOB.replace("pause: 0.5", "pause: 0.2"))
    process = folder.start(head.command(*RUN, "--cluster", "site.yaml", "--checkpoint", 0))
    wait_for(folder.checkpoints)
    [job] = head.run("squeue", "--noheader", "--format=%i").split()
    head.run("scancel", job)
    wait_for(lambda: job not in head.run("squeue", "--noheader", "--format=%i").split(), 10)
    assert "add starts again" in folder.finish(process)
    assert folder.result("mean.json") == 62 and folder.provenance()["add"]["resumed"]
    wait_for(lambda: not head.run("squeue", "--noheader"), 15)


def test_ucx_carries_a_gang_between_two_jobs(head, folder):
    """UCX listens on every interface and asks for no key, so it is tried only on test hosts."""
    if not find_spec("distributed_ucxx"):
        pytest.skip("needs distributed-ucxx")
    settings = "protocol: ucx\njobs: {min: 2, max: 2}\ndirectives: [--exclusive]"
    (folder.path / "site.yaml").write_text(PROFILE.replace("nodes: 2", settings))
    fields = "{u: {init: i, boundary: periodic}}"
    shift = f"{{op: stencil.evolve, shape: [8], fields: {fields}, update: 'u = u[1]', steps: 3, blocks: [2]}}"
    folder.flow(f"steps: {{shift: {shift}}}\noutputs: {{u.json: $shift.u}}")
    folder.run(head.command(*RUN, "--cluster", "site.yaml"))
    assert folder.result("u.json") == [3, 4, 5, 6, 7, 0, 1, 2]
    assert folder.provenance()["shift"]["hosts"] == ["node0", "node1"]
    assert "worker ucx://" in folder.run(head.command(*HPCFLOW, "doctor", "--cluster", "site.yaml"))
