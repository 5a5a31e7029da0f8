"""Workers, links and schedulers that go silent. Each is named, and the wait for it ends."""

import html
import os
import signal
import time

import dask
import distributed
import psutil
import pytest

import hpcflow
from hpcflow.cluster import local_cluster
from hpcflow.program import Program, Run, run
from hpcflow.workflow import run_workflow
from tests.cluster.site import FUNCTIONS, LONG_JOB, site, wait_for
from tests.hosts import network

BRISK = {"notice": 2, "silence": 5, "no_workers": 4}


def test_when_the_last_worker_dies_the_run_says_so_and_ends_and_can_resume(tmp_path):
    with site(tmp_path, **BRISK) as cluster:
        [worker] = cluster.joined(cluster.worker())
        command = cluster.start(LONG_JOB, "--checkpoint", 0)
        wait_for(lambda: list(tmp_path.glob("out/.store/*/checkpoints/*/*.json")))
        worker.kill()
        record = wait_for(lambda: "add" in (record := cluster.record()).get("waits", ()) and record, 10)
        assert (record["cluster"], record["waits"]["add"]) == ("no workers", "a worker, and the cluster has none")
        printed = cluster.finish(command, code=1, seconds=30)
        assert f"Lost the worker {worker.address}" in printed and "No worker came in 4 s" in printed
        assert "No worker came in 4 s" in cluster.hpcflow("status")
        cluster.joined(cluster.worker())
        cluster.run(LONG_JOB)
        assert cluster.result("mean.json") == 62


def one():
    return (yield Program("one", 1, [Run(lambda block: 1, makes="x")], scalars=["x"])).scalars["x"][0]


@pytest.mark.timeout(60)
def test_a_python_caller_is_told_that_there_is_no_worker_and_does_not_wait_for_ever(tmp_path, caplog):
    with site(tmp_path) as cluster, distributed.Client(cluster.address):
        with (
            dask.config.set({"hpcflow.timeouts.first-worker": "1s"}),
            pytest.raises(hpcflow.HpcflowError, match="came"),
        ):
            run(one, name="mine")
        assert "mine waits for a worker, and the cluster has none" in caplog.text
        cluster.worker()
        assert run(one) == 1


def test_a_scheduler_that_stops_is_named_and_given_up(tmp_path):
    with site(tmp_path, **BRISK) as cluster:
        cluster.joined(cluster.worker())
        command = cluster.start(LONG_JOB.replace("60", "600"))
        wait_for(cluster.is_adding)
        cluster.scheduler.send_signal(signal.SIGSTOP)
        printed = cluster.finish(command, code=1, seconds=60)
        assert "The scheduler does not answer" in printed and "did not answer for 5 s" in printed


@pytest.mark.timeout(90)
def test_on_this_machine_a_stopped_worker_is_replaced_and_one_that_holds_the_gil_is_not(tmp_path):
    (tmp_path / "f.py").write_text(f"{FUNCTIONS}\ndef stop_once(mark):\n{STOP_ONCE}")
    (tmp_path / "flow.yaml").write_text(f"""
hpcflow: 1
steps:
  held: {{op: python, call: "f.py:hold_the_gil", with: {{seconds: 6}}}}
  stopped: {{op: python, call: "f.py:stop_once", with: {{mark: {tmp_path}/mark}}}}
""")
    brisk = {"hpcflow.timeouts": {"notice": "1s", "silence": "3500ms"}}
    with dask.config.set(brisk), local_cluster(2, device="cpu", dashboard=False) as client:
        before = client.run(os.getpid)
        done = run_workflow(tmp_path / "flow.yaml", out=tmp_path / "out", client=client)
        [stopped] = [address for address, pid in before.items() if str(pid) == (tmp_path / "mark").read_text()]
        client.wait_for_workers(2)
        assert before.keys() - client.run(os.getpid).keys() == {stopped}
    told = [item["text"] for item in done.summary.incidents if stopped in item["text"]]
    assert "is stopped" in told[0] and "was stopped for 3.5 s. Its work on stopped starts again" in told[-1]
    assert (done.value("held"), done.value("stopped"), done.summary.lost_workers) == (6, "went on", 1)


STOP_ONCE = """
    if not Path(mark).exists():
        Path(mark).write_text(str(os.getpid()))
        os.kill(os.getpid(), 19)
    return "went on"
"""


@pytest.mark.parametrize("workers_too", [False, True], ids=["Ctrl-Z", "a laptop's sleep"])
def test_a_command_that_was_suspended_blames_nobody(tmp_path, workers_too):
    with site(tmp_path, **BRISK) as cluster:
        (tmp_path / "flow.yaml").write_text(f"hpcflow: 1\n{LONG_JOB}")
        arguments = ["-m", "hpcflow_cli", "run", tmp_path / "flow.yaml", "--out", tmp_path / "out", "--workers", 2]
        command = psutil.Process((started := cluster.python(arguments, None)).pid)
        wait_for(cluster.is_adding)
        asleep = [command, *command.children(recursive=True) * workers_too]
        for process in asleep:
            process.suspend()
        time.sleep(BRISK["silence"] + 3)
        for process in asleep:
            process.resume()
        cluster.finish(started)
        assert (cluster.record()["incidents"], cluster.result("mean.json")) == ([], 62)


@pytest.fixture
def hosts(tmp_path):
    """The scheduler and the command on the first of three hosts, and a worker on each of the others."""
    with network(3) as made, site(tmp_path, made.hosts[0], **BRISK | {"silence": 10}) as cluster:
        yield made, cluster, cluster.joined(*map(cluster.worker, made.hosts[1:]))


@pytest.mark.parametrize("fault", ["stopped", "crashed", "cut off from its peer"])
def test_a_run_recovers_from_a_silent_host_and_tells_of_it_everywhere(hosts, fault):
    made, cluster, (first, second) = hosts
    command = cluster.start(LONG_JOB, "--checkpoint", 0)
    wait_for(lambda: list(cluster.folder.glob("out/.store/*/checkpoints/*/*.json")))
    if fault == "stopped":
        second.process.suspend()
    elif fault == "crashed":
        made.crash(second.host)
    else:
        made.cut(first.host, second.host)
    printed = cluster.finish(command, seconds=90)
    assert cluster.result("mean.json") == 62
    named, lost = {
        "stopped": (f"{second.address} on node2 is stopped", "was stopped for 10 s"),
        "crashed": (f"{second.address} on node2 does not answer", "did not answer for 10 s"),
        "cut off from its peer": ("cannot reach each other", f"was cut off from {first.address} on node1 for 10 s"),
    }[fault]
    cluster.hpcflow("report")
    for text in (printed, cluster.hpcflow("status"), html.unescape((cluster.folder / "out/report.html").read_text())):
        assert named in text and f"Lost the worker {second.address} on node2, which {lost}" in text, text
        assert "add starts again" in text and "on 1 CPU worker, having lost 1 worker" in text, text
    wait_for(lambda: not second.process.is_running() or second.process.status() == "zombie", 20)


def test_on_another_host_holding_the_gil_is_no_death(hosts):
    _, cluster, _ = hosts
    began = time.monotonic()
    printed = cluster.run('steps: {held: {op: python, call: "f.py:hold_the_gil", with: {seconds: 13}}}')
    assert time.monotonic() - began > 13 and "on 2 CPU workers\n" in printed and "Lost" not in printed


def test_a_head_node_that_is_cut_off_ends_the_run(hosts):
    made, cluster, _ = hosts
    command = cluster.start(LONG_JOB)
    wait_for(cluster.is_adding)
    made.cut(made.hosts[0])
    printed = cluster.finish(command, code=1, seconds=60)
    assert printed.count("Lost the worker") == 2 and "No worker came" in printed


def test_a_transfer_between_two_workers_that_are_cut_apart_does_not_wait_for_ever(hosts):
    made, cluster, (first, second) = hosts
    made.cut(first.host, second.host)
    script = f"""
import distributed, hpcflow
with distributed.Client("{cluster.address}") as client:
    hpcflow.contexts.contexts()
    parts = [client.submit(abs, -k, workers=[w], allow_other_workers=True) for k, w in enumerate(client.nthreads(), 1)]
    distributed.wait(parts)
    assert len({{holders[0] for holders in client.who_has(parts).values()}}) == 2
    print(client.submit(sum, parts).result(40))
"""
    assert cluster.finish(cluster.python(["-c", script], cluster.head)).split()[-1] == "3"
