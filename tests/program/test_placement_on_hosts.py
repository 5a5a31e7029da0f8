"""Where steps run, on two test hosts with two workers each."""

import socket
import subprocess
import sys

import numpy as np

from hpcflow import tensor
from hpcflow.cluster import local_cluster
from hpcflow.field import Distribution, Field
from hpcflow.program import Program, Repeat, Run, Survey, run
from tests.hosts import network


def hosts_of(blocks, distribution=None):
    loop = Repeat([Run(lambda block: socket.gethostname(), makes="host")], limit=1)
    return (yield Program("where", blocks, [loop], scalars=["host"], distribution=distribution)).scalars["host"]


def survey():
    return (yield Survey())


def on_rank_zero():
    with local_cluster(threads=1, device="cpu", dashboard=False):
        assert run(survey).hosts == (2, 2)
        assert len(set(run(lambda: hosts_of(2)))) == 1
        a, b, c, d = run(lambda: hosts_of(4, Distribution.even((4, 16), (2, 2))))
        assert a == c != b == d
        matrix = np.random.default_rng(1).random((1000, 1000))
        assert tensor.plan("ij,ij->ij", matrix, matrix).machine.workers == 2
        field = Field.from_numpy(matrix)
        assert np.allclose(tensor.contract("ik,kj->ij", field, field), matrix @ matrix)
        found = tensor.equations({"A": matrix}, statements=["s = sum(A[i,k] * A[k,j] * A[j,i])"])
        assert np.isclose(found["s"], np.trace(matrix @ matrix @ matrix))


def test_steps_keep_to_one_host_and_large_faces_stay_inside_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCFLOW_CACHE", str(tmp_path))  # The test hosts' rates must serve no other cluster.
    with network(2) as made:
        call = "from tests.program.test_placement_on_hosts import on_rank_zero; on_rank_zero()"
        done = subprocess.run(made.mpirun(sys.executable, "-c", call, ranks_per_host=2), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
