import json
import os
import signal
import ssl
import stat
import subprocess
import sys
import urllib.error
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
import threadpoolctl

from hpcflow.cluster import describe, local_cluster
from hpcflow.cluster.workers.cpu_topology import teams
from hpcflow.cluster.workers.gpu_probe import Card
from hpcflow.cluster.workers.worker_specs import divide_machine
from hpcflow.errors import InputError


@pytest.fixture(scope="module")
def own():
    with local_cluster(1, threads=2, device="cpu") as client:
        yield client


def get(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode() + str(error.headers)


def test_a_worker_is_a_team_of_threads(own):
    def team():
        np.ones(2) @ np.ones(2)
        with threadpoolctl.threadpool_limits(1):
            limited = threadpoolctl.threadpool_info()[0]["num_threads"]
        return os.environ["HPCFLOW_THREADS"], threadpoolctl.threadpool_info()[0]["num_threads"], limited

    assert own.submit(team).result() == ("2", min(2, os.cpu_count()), 1)
    assert list(own.nthreads().values()) == [1]
    assert str(describe(own)) == "1 CPU worker"


def test_the_scheduler_and_workers_want_the_key(own):
    (worker,) = own.nthreads()
    stranger = distributed.Security.temporary().get_connection_args("client")
    stranger["ssl_context"].verify_mode = ssl.CERT_NONE

    async def ask(address, **arguments):
        comm = await distributed.comm.connect(address, timeout=0.2, **arguments)
        await comm.write({"op": "identity"})
        return await comm.read()

    for address in (own.scheduler.address, worker):
        assert own.sync(ask, address, **own.connection_args)["type"] in ("Scheduler", "Worker")
        with pytest.raises(OSError):
            own.sync(ask, address, **stranger)


def test_a_worker_listens_only_for_dask_and_keeps_its_files_private(own):
    ((address, pid),) = own.run(os.getpid).items()
    listening = [each.laddr for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"]
    assert [f"tls://{host}:{port}" for host, port in listening] == [address] and listening[0].ip == "127.0.0.1"
    folder = Path(own.submit(lambda: distributed.get_worker().local_directory).result()).parents[1]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_the_dashboard_answers_only_under_its_secret(own):
    link = own.dashboard_link
    root, secret = link.rsplit("/", 2)[:2]
    assert root.startswith("http://127.0.0.1:") and link == describe(own).dashboard
    for path in ("status", "", "contexts", "health", "info/main/workers.html"):
        assert get(f"{root}/{secret}/{path}")[0] == 200
    for path in (
        "",
        "status",
        "sitemap.json",
        "metrics",
        "contexts.json",
        "json/identity.json",
        f"{secret[:-1]}/health",
    ):
        code, text = get(f"{root}/{path}")
        assert code == 404 and secret not in text


def test_a_dead_worker_is_replaced(own):
    first = own.submit(os.getpid, pure=False).result()
    os.kill(first, signal.SIGKILL)
    assert own.submit(os.getpid, pure=False).result() != first


@pytest.mark.parametrize("leave", [os._exit, sys.exit])
def test_a_worker_that_a_task_ends_politely_is_replaced(own, leave):
    with pytest.raises(distributed.KilledWorker):
        own.submit(leave, 0).result(30)
    assert own.submit(abs, -1, pure=False).result(30) == 1


STUCK = """
import json, subprocess, sys, time, numpy.random, distributed
from hpcflow.cluster import local_cluster

def stuck():
    subprocess.Popen(["sleep", "600"])
    sum(range(10**15))  # holds the GIL

with local_cluster(2, device="cpu") as client:
    draws = list(client.run(lambda: numpy.random.rand()).values())
    folder = client.submit(lambda: distributed.get_worker().local_directory).result()
    print(json.dumps([folder, draws, "bokeh" in sys.modules]), flush=True)
    busy = client.submit(stuck)
    time.sleep(600)
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_nothing_outlives_the_command(ending, eventually):
    def alive(process):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as command:
        try:
            folder, draws, bokeh = json.loads(command.stdout.readline())
            eventually(lambda: len(psutil.Process(command.pid).children(recursive=True)) == 4)
            family = psutil.Process(command.pid).children(recursive=True)
            command.send_signal(ending)
            command.wait(20)
        finally:
            command.kill()
    eventually(lambda: not any(map(alive, family)) and not Path(folder).parents[1].exists())
    assert draws[0] != draws[1] and not bokeh


WITHOUT_WITH = """
import gc, sys, distributed, hpcflow

hpcflow.local_cluster(2, device="cpu")
gc.collect()
client = distributed.get_client()
print(client.submit(lambda: distributed.get_worker().local_directory).result(), flush=True)
exec(sys.stdin.readline(), {"client": client})
"""


@pytest.mark.parametrize("last_line", ["pass", "client.close(); print(flush=True); input()"])
def test_a_cluster_without_with_lasts_until_it_is_closed_or_the_script_ends(last_line):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WITHOUT_WITH], text=True, **pipes) as script:
        folder = Path(script.stdout.readline().strip()).parents[1]
        family = psutil.Process(script.pid).children(recursive=True)
        assert len(family) == 3 and folder.exists()
        print(last_line, file=script.stdin, flush=True)
        script.stdout.readline()
        assert not any(process.is_running() for process in family) and not folder.exists()
        assert script.communicate("\n", 20) == ("", "") and script.returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"workers": 0}, "1 or more"), ({"workers": 10**6}, "Ask for fewer"), ({"device": "tpu"}, "auto, cpu or gpu")],
)
def test_impossible_clusters_are_refused(options, message):
    with pytest.raises(InputError, match=message), local_cluster(**{"device": "cpu"} | options):
        pass


@pytest.mark.skipif(find_spec("cupy") is not None, reason="CuPy is installed")
def test_a_gpu_without_cupy_is_a_clear_error():
    with pytest.raises(InputError, match="No GPU can be used: CuPy is not installed"), local_cluster(device="gpu"):
        pass


def test_workers_take_the_cards_in_turn_and_divide_their_memory():
    specs = divide_machine([Card("3", "A", 80), Card("5", "A", 80)], 3, None, cpu_workers=1, memory=4 << 30)
    assert [([card.index for card in spec.cards], spec.device_memory) for spec in specs] == [
        ([], 0),
        (["3", "5"], 40),
        (["5", "3"], 80),
        (["3", "5"], 40),
    ]
    assert {spec.memory for spec in specs} == {1 << 30}


def test_teams_are_neighbours_and_pinned_only_on_a_full_machine(tmp_path, monkeypatch):
    for core in range(8):
        (tmp_path / f"cpu{core}/node{core % 2}").mkdir(parents=True)
        (cache := tmp_path / f"cpu{core}/cache/index3").mkdir(parents=True)
        (cache / "shared_cpu_list").write_text(f"{core % 4},{core % 4 + 4}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert teams(4, 2, tmp_path) == [(0, 4), (2, 6), (1, 5), (3, 7)]
    assert teams(2, 2, tmp_path) == [(), ()]


def test_restart_brings_new_workers_even_while_one_is_busy(own, eventually):
    (before,) = own.run(os.getpid).values()
    busy = own.submit(signal.pause)
    eventually(lambda: any(own.run(lambda dask_worker: dask_worker.state.executing_count).values()))
    own.restart(timeout=20)
    assert busy.cancelled() and own.submit(os.getpid).result() != before and not psutil.pid_exists(before)


def test_counts_may_be_numpy_integers_and_memory_is_in_bytes():
    assert len(divide_machine([], np.int64(3), None)) == 3
    with pytest.raises(InputError, match="memory, in bytes, is '4GB'"):
        divide_machine([], 1, 1, memory="4GB")
