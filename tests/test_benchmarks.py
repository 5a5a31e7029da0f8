from benchmarks.ops.cases import CASES
from hpcflow.ops import all_ops


def test_every_op_has_a_benchmark_case():
    assert CASES.keys() == all_ops().keys()
