import math

import pytest

from benchmarks import scaling_model, wide_gang
from benchmarks.ops.cases import CASES
from hpcflow.ops import all_ops
from hpcflow.program import Resources


def test_every_op_has_a_benchmark_case():
    assert CASES.keys() == all_ops().keys()


def test_mock_workers_still_speak_the_schedulers_protocol(monkeypatch):
    monkeypatch.setattr("hpcflow.program.lowering.gang_client.WIDE_GANG", 2)
    found = wide_gang.measure(4)
    assert found.length == 0.4 and min(*found.burst, *found.program) > 0


def test_the_scaling_model_finds_the_faces_of_a_real_solve():
    """Two hosts of two GPUs, with t cut between the hosts and z inside them. BiCGStab hops four times an iteration."""
    resources = Resources(4, "gpu", 1, 2**36, 32, False, (2, 2))
    program = scaling_model.solve_program((32, 32, 32, 128), resources, blocks=(1, 1, 2, 2))
    sent = 4 * 2 * (32 * 32 * 16 // 2) * 12 * 6 * 8  # hops, faces, sites, right-hand sides and a half spinor's bytes
    free, slow = scaling_model.Link(0, math.inf), scaling_model.Link(1.0, 1e6)
    found = scaling_model.iteration(program, (2, 2), scaling_model.Hardware(math.inf, 0, free, slow))
    assert found.sent == sent and found.faces == pytest.approx(4 + sent / 1e6)
