from pathlib import Path

import numpy as np
import pytest

from hpcflow.workflow import RunFailed, WorkflowError, check_workflow, run_workflow

REDUCTION = Path(__file__).parents[2] / "workflows/reduction.yaml"
KERNELS = """
def fill(thread, n, y):
    for i in thread.partition(n):
        y[i] = 1.0

def branch(thread, n, y):
    if thread.rank < n:
        y[0] = 1.0
"""


@pytest.mark.parametrize("workers", ["two_workers", pytest.param("two_gpu_workers", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("values", [{"n": 100_003}, {"n": 5, "blocks": 3, "width": 12}])
def test_the_reduction_equals_numpys(request, tmp_path, workers, values):
    run = run_workflow(REDUCTION, values, out=tmp_path, client=request.getfixturevalue(workers))
    x = np.random.Generator(np.random.Philox(1)).random(values["n"])
    assert run.value("squares.total") == pytest.approx(x @ x, rel=1e-13)


@pytest.fixture
def flow(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)

    def make(function="fill", **changes):
        step = {"op": "kernel.launch", "call": f"{tmp_path}/k.py:{function}", "with": {"n": 5}}
        return {"steps": {"a": step | {"out": {"y": {"shape": [4]}}} | changes}}

    return make


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"threads": "pra(4)"}, "did you mean 'par'?"),
        ({"threads": "4"}, "expected par"),
        ({"threads": "par(4, con(width))"}, "unknown name 'width'"),
        ({"out": {"z": {}}}, r"steps.a.out.z: fill\(\) takes no 'z'"),
        ({"with": {"n": 1, "y": 2}}, "both `with` and `out`"),
    ],
)
def test_mistakes_are_found_before_it_runs(flow, changes, words):
    with pytest.raises(WorkflowError, match=words):
        check_workflow(flow(**changes))


@pytest.mark.parametrize(("function", "words"), [("fill", "^a: fill used index 4"), ("branch", "if thread.rank < n")])
def test_a_wrong_kernel_fails_its_step(flow, tmp_path, two_workers, function, words):
    with pytest.raises(RunFailed, match=words):
        run_workflow(flow(function), out=tmp_path, client=two_workers)
