"""The transports between hosts, here between the workers of one machine."""

import os
import shutil
import socket
import subprocess
import sys

import distributed
import psutil
import pytest

from hpcflow.cluster import local_cluster
from hpcflow.errors import InputError
from hpcflow.program.lowering.worker_traits import WorkerTraits, reaches_of
from tests import simulated_gpu
from tests.hosts import MPIRUN
from tests.program.transports import cases
from tests.simulated_gpu import event_log


@pytest.fixture(scope="module")
def three():
    with local_cluster(3, device="cpu", dashboard=False) as client:
        yield client


def named(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


@named(cases.CHECKS)
def test_over_tls(three, check):
    check(three, "connections")


def test_unlike_parts_are_an_error_within_a_host_too(three):
    cases.unlike_parts_are_an_error(three, "shared-memory")


@pytest.mark.gpu
@named(cases.ON_ANY_DEVICE)
def test_between_gpus_through_pinned_memory(two_gpu_workers, check):
    check(two_gpu_workers, "connections")


@pytest.mark.parametrize("protocol", ["tcp", "inproc"])
def test_over_other_protocols(protocol):
    """Messages take the same way over `inproc` as over UCX. Two gangs may share a worker, as it has two threads."""
    options = {"processes": False, "threads_per_worker": 2, "dashboard_address": None}
    where = {"host": "127.0.0.1"} if protocol == "tcp" else {}
    with distributed.Client(n_workers=3, protocol=protocol, **options, **where) as client:
        for check in (*cases.ON_ANY_DEVICE, cases.a_slow_receiver_holds_back_its_sender):
            check(client, "connections")


def _streams(dask_worker):
    return {
        (each.name, each.stream._tls.version(), bool(each.stream._tls.getpeercert()))
        for each in dask_worker.extensions["hpcflow-streams"]._idle
    }


def _listening():
    found = psutil.Process().net_connections()
    return [f"tls://{each.laddr.ip}:{each.laddr.port}" for each in found if each.status == psutil.CONN_LISTEN]


def test_streams_are_authenticated_tls_that_outlasts_a_gang_and_opens_no_port(three):
    cases.scalars(three, cases.passing(3, 10, 1, "connections"))
    before = three.run(_streams)
    cases.scalars(three, cases.passing(3, 10, 1, "connections"))
    assert three.run(_streams) == before
    assert {stream[1:] for streams in before.values() for stream in streams} == {("TLSv1.3", True)}
    assert three.run(_listening) == {address: [address] for address in before}


def _break_streams(dask_worker):
    for each in dask_worker.extensions["hpcflow-streams"]._outgoing.values():
        each.result()._socket.shutdown(socket.SHUT_RDWR)


def test_streams_that_broke_between_two_gangs_are_replaced(three, eventually, caplog):
    cases.scalars(three, cases.passing(3, 10, 1, "connections"))
    three.run(_break_streams)
    assert cases.scalars(three, cases.passing(3, 10, 2, "connections"))["ends"] == cases.passed(3, 2)
    assert "starts again" not in caplog.text


def on_ranks(count, device, environment):
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun, from Debian's openmpi-bin")
    script = f"from {cases.__name__} import over_mpi; over_mpi({device!r})"
    command = [*MPIRUN, "-n", str(count), sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.count("passed")


def test_over_mpi():
    assert on_ranks(3, "cpu", os.environ) == len(cases.CHECKS)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("device_buffers", [None, True])
def test_over_mpi_between_gpus(tmp_path, device_buffers):
    """Debian's MPI takes no device buffers, but it can read those of the simulated cards when it is told to."""
    chosen = {"DASK_HPCFLOW__MPI__DEVICE_BUFFERS": "True"} if device_buffers else {}
    log = tmp_path / "event_log"
    assert on_ranks(2, "gpu", simulated_gpu.environment("0,1", log, **chosen)) == len(cases.ON_ANY_DEVICE)
    assert any(entry.event == "allocate pinned" for entry in event_log.read(log)) != bool(device_buffers)
    assert event_log.faults(log) == []


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [(None, ["shared-memory", "mpi", "connections"]), ("connections", ["connections"] * 3)],
)
def test_a_member_takes_shared_memory_in_its_host_and_mpi_in_its_world(wanted, expected):
    places = [("a", "first", 7), ("a", "first", 2), ("b", "first", 5), ("c", "second", 0)]
    team = [WorkerTraits(1, 64, host, world=world, rank=rank) for host, world, rank in places]
    reach = reaches_of(team, wanted)[0]
    assert [reach.transport_to(member) for member in (1, 2, 3)] == expected
    assert reach.mpi_ranks == ({} if wanted else {0: 7, 1: 2, 2: 5})
    with pytest.raises(InputError, match="ranks of one MPI world"):
        reaches_of(team, "mpi")
