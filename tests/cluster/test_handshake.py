"""Workers that differ from the command: in their hpcflow, their libraries, their store or their inputs."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import distributed
import numpy as np
import pytest

import hpcflow
from hpcflow.contexts import connect
from hpcflow.contexts.client.handshake import shake_hands
from hpcflow.field import Distribution, Field
from hpcflow.program import redistribute, run
from tests.cluster.site import site, wait_for
from tests.hosts import SCRATCH, network

SQUARES = """
sweep: {x: [1, 2, 3, 4, 5, 6]}
steps: {square: {op: python, call: "f.py:square", with: {x: $x}}}
outputs: {squares.json: $square}
"""


@pytest.fixture
def edited(tmp_path):
    """The path for a worker whose hpcflow has the same version, and one more line."""
    copy = tmp_path / "edited/hpcflow"
    shutil.copytree(Path(hpcflow.__file__).parent, copy)
    with (copy / "stats/fits.py").open("a") as file:
        file.write("EDITED = True\n")
    return str(copy.parent)


def transposed():
    whole = np.arange(16.0).reshape(4, 4)
    rows, columns = Field.from_numpy(whole, Distribution.even([4, 4], [2, 1])), Distribution.even([4, 4], [1, 2])
    return np.array_equal(run(lambda: redistribute.job(rows, columns), "gang"), whole)


def test_a_worker_with_another_hpcflow_is_refused_by_name(tmp_path, edited):
    with site(tmp_path) as cluster:
        good, bad = cluster.joined(cluster.worker(), cluster.worker(PYTHONPATH=edited))
        printed = cluster.run(SQUARES, code=2)
        assert f"{bad.address} on " in printed and "runs another hpcflow" in printed and good.address not in printed
        assert not list(tmp_path.glob("out/.store/*/results/*/*"))
        with (
            distributed.Client(cluster.address),
            pytest.raises(hpcflow.HpcflowError, match=f"{bad.address} on .* another"),
        ):
            transposed()


def test_first_calls_that_come_together_are_all_refused(tmp_path, edited):
    async def together(client):
        return await asyncio.gather(*(shake_hands(client) for _ in range(4)), return_exceptions=True)

    with site(tmp_path) as cluster, distributed.Client(cluster.address) as client:
        [bad] = cluster.joined(cluster.worker(PYTHONPATH=edited))
        client.sync(connect, client)
        assert [bad.address in str(outcome) for outcome in client.sync(together, client)] == [True] * 4
        with pytest.raises(hpcflow.HpcflowError, match="runs another hpcflow"):
            client.sync(shake_hands, client)


def test_a_late_worker_with_another_hpcflow_gets_no_work(tmp_path, edited):
    flow = f"""
sweep: {{x: [1, 2, 3, 4]}}
steps: {{wait: {{op: python, call: "f.py:until", with: {{path: {tmp_path}/go, x: $x}}}}}}
outputs: {{all.json: $wait}}
"""
    with site(tmp_path) as cluster:
        cluster.joined(cluster.worker())
        command = cluster.start(flow)
        wait_for(lambda: list(tmp_path.glob("go.*")))
        [bad] = cluster.joined(cluster.worker(PYTHONPATH=edited))
        wait_for(lambda: f"{bad.address} on " in command.log.read_text(), 20)
        assert len(list(tmp_path.glob("go.*"))) == 1
        cluster.joined(cluster.worker())
        wait_for(lambda: len(list(tmp_path.glob("go.*"))) == 2)
        (tmp_path / "go").touch()
        assert "on 2 CPU workers" in cluster.finish(command)


def test_a_worker_that_cannot_import_hpcflow_or_a_library_is_refused_by_name(tmp_path):
    (tmp_path / "broken/hpcflow").mkdir(parents=True)
    (tmp_path / "broken/hpcflow/__init__.py").write_text("import a_library_that_is_not_installed")
    (tmp_path / "libraries").mkdir()
    (tmp_path / "libraries/only_here.py").write_text("TWO = 2")
    (tmp_path / "g.py").write_text('"""Mine."""\nimport only_here\ndef two(): return only_here.TWO')
    with site(tmp_path) as cluster:
        good, bad = cluster.joined(cluster.worker(), cluster.worker(PYTHONPATH=str(tmp_path / "broken")))
        assert f"{bad.address} cannot import hpcflow" in cluster.run(SQUARES, code=2)
        bad.kill()
        cluster.environment["PYTHONPATH"] += f":{tmp_path}/libraries"
        printed = cluster.run('steps: {two: {op: python, call: "g.py:two"}}', code=2)
        assert good.address in printed and "cannot import only_here" in printed


def test_a_worker_that_keeps_an_old_copy_of_an_op_is_refused(tmp_path):
    text = "from hpcflow.ops import Op\nclass N(Op, name='mine.n', runs='my_work:n'): pass"
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hpcflow.ops]\nmine = mine\n")
    flow = "steps: {n: {op: mine.n}}\noutputs: {n.json: $n}"
    with site(tmp_path) as cluster:
        [worker] = cluster.joined(cluster.worker())
        (tmp_path / "mine.py").write_text(text)
        (tmp_path / "my_work.py").write_text("def n(): return 1")
        cluster.run(flow)
        (tmp_path / "my_work.py").write_text("def n(): return 22")
        printed = cluster.run(flow, code=2)
        assert worker.address in printed and "runs other code for mine.n" in printed


@pytest.fixture(scope="module")
def three_hosts(tmp_path_factory):
    """The scheduler and the command on the first, and a worker on each of the others."""
    with network(3) as made, site(tmp_path_factory.mktemp("hosts"), made.hosts[0], no_workers=5) as cluster:
        yield cluster, made.hosts, cluster.joined(*map(cluster.worker, made.hosts[1:]))


def save(host, name, values):
    host.run(sys.executable, "-c", f"import numpy; numpy.save('{SCRATCH / name}', {values})")


def test_workers_that_cannot_see_the_store_are_refused_by_name(three_hosts):
    cluster, hosts, workers = three_hosts
    hosts[1].run("mkdir", "-p", SCRATCH / "store/format-1/data")  # Another store at the same path is no better.
    printed = cluster.run(SQUARES, "--store", SCRATCH / "store", code=2)
    assert "cannot see the store" in printed and all(worker.address in printed for worker in workers)


@pytest.mark.parametrize(
    "steps",
    [
        'sum: {op: python, call: "f.py:total", with: {path: {file: FILE}}}',
        "x: {op: array.load, path: FILE}, sum: {op: toy.mean, array: $x}",
    ],
    ids=["task", "job"],
)
def test_an_input_must_be_the_file_that_the_command_hashed(three_hosts, steps, request):
    cluster, (head, *others), workers = three_hosts
    name, right = f"{request.node.callspec.id}.npy", {"task": 12.0, "job": 4.0}[request.node.callspec.id]
    flow = f"steps: {{{steps.replace('FILE', str(SCRATCH / name))}}}\noutputs: {{sum.json: $sum}}"
    save(head, name, [3.0, 4.0, 5.0])
    for host in others:
        save(host, name, [1.0, 1.0, 1.0])
    printed = cluster.run(flow, code=1)
    assert f"has other contents in '{SCRATCH / name}'" in printed
    assert any(f"{worker.address} on {worker.host.name}" in printed for worker in workers)
    for host in others:
        save(host, name, [3.0, 4.0, 5.0])
    cluster.run(flow)
    assert cluster.result("sum.json") == right


def test_provenance_has_the_hosts_that_did_the_work(three_hosts):
    cluster, _, _ = three_hosts
    cluster.run("steps: {fill: {op: toy.fill, value: 7}, add: {op: toy.add, array: $fill.field, steps: 2}}")
    entries = (json.loads(path.read_text())["entry"] for path in cluster.folder.glob("out/.store/*/results/*/*"))
    hosts = {entry["provenance"]["step"]: entry["provenance"]["hosts"] for entry in entries}
    assert hosts["add"] == ["node1", "node2"] and set(hosts["fill"]) <= {"node1", "node2"}


def test_a_step_that_cannot_fit_the_cluster_is_refused_with_the_numbers(three_hosts):
    cluster, _, _ = three_hosts
    printed = cluster.run("steps: {fill: {op: toy.fill, value: 8, memory: 5000000000}}", code=2)
    assert "'fill' needs about 5.0 GB of memory, and the workers have 4.0 GB" in printed


def test_a_large_step_waits_for_the_workers_that_are_still_joining(tmp_path):
    with site(tmp_path, no_workers=100) as cluster:
        cluster.joined(cluster.worker())
        command = cluster.start("steps: {fill: {op: toy.fill, value: 8, memory: 3000000000}}")
        wait_for(lambda: "more workers" in cluster.record().get("waits", {}).get("fill", "") or command.poll())
        cluster.worker()
        assert "on 2 CPU workers" in cluster.finish(command)


def test_a_worker_that_restarts_on_the_same_port_serves(tmp_path):
    with site(tmp_path) as cluster, distributed.Client(cluster.address) as client:
        _, second = cluster.joined(cluster.worker(), cluster.worker())
        assert transposed()
        second.kill()
        wait_for(lambda: len(client.nthreads()) == 1)
        [again] = cluster.joined(cluster.worker(port=second.address.rpartition(":")[2]))
        assert again.address == second.address and transposed()
