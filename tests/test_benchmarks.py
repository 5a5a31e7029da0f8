from benchmarks import wide_gang
from benchmarks.ops.cases import CASES
from hpcflow.ops import all_ops


def test_every_op_has_a_benchmark_case():
    assert CASES.keys() == all_ops().keys()


def test_mock_workers_still_speak_the_schedulers_protocol(monkeypatch):
    monkeypatch.setattr("hpcflow.program.lowering.gang_client.WIDE_GANG", 2)
    burst = wide_gang.measure(4)
    assert min(burst) > 0
