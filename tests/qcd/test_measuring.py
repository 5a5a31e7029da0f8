"""`qcd.measure`: a user's formulas in a workflow."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ruamel.yaml import YAML

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.lattice import trace
from hpcflow.program.driver.in_process import run_inline
from hpcflow.program.plain_functions import as_job
from hpcflow.workflow import RunFailed, run_workflow
from tests.qcd import twins

PAGE = (Path(__file__).parents[2] / "docs/formulas.md").read_text()
GAUGE = {"op": "qcd.generate", "dims": [4, 2, 2, 4], "seed": 1, "start": "weak", "blocks": [1, 1, 1, 2]}
MINE = """
from pathlib import Path

import numpy as np

from hpcflow import qcd
from hpcflow.lattice import adj, coordinate, trace, where
from hpcflow.qcd import gamma


def sink(S):
    source = where(coordinate(S, 3) == 3, gamma.five @ S)
    return {"source": source, "vector": S.spin(0, 0) @ np.ones(3), "real": trace(S).real}


def sums(vector, real, S):
    return [(adj(vector) @ vector).by_time(), real.sum(), trace(S).by_time()]


def smooth_plaquette(U):
    rho = float((Path(__file__).parent / "rho.txt").read_text())
    return {"eager": qcd.plaquette(qcd.stout(U, rho)).mean, "lazy": trace(U[0]).mean()}


def mistaken(U):
    return U[0] * U[1]


def endless(U):
    while True:
        trace(U[0]).sum().compute()
"""


@pytest.fixture
def run(tmp_path, client):
    (tmp_path / "mine.py").write_text(MINE)

    def run_steps(steps, outputs=(), **options):
        YAML().dump(
            {"hpcflow": 1, "steps": {"gauge": GAUGE, **steps}, "outputs": dict(outputs)}, tmp_path / "flow.yaml"
        )
        return run_workflow(tmp_path / "flow.yaml", out=tmp_path / "out", client=client, **options)

    return run_steps


def measure(function, **given):
    return {"op": "qcd.measure", "call": f"mine.py:{function}", "with": given}


def test_the_tutorials_workflow_gives_what_its_functions_do(tmp_path, client):
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.S | re.M))
    functions = re.findall(r"^(?:(?:from|import) .*\n|def .*\n(?:(?: .*)?\n)+)", code, re.M)
    (tmp_path / "mine.py").write_text("".join(functions))
    flow = re.search(r"^```yaml\n(.*?)^```", PAGE, re.S | re.M)[1].replace("sweeps: 20", "sweeps: 1")
    (tmp_path / "flow.yaml").write_text(f"hpcflow: 1\n{flow}  loops.npy: $loop\n".replace("steps: 25", "steps: 2"))
    run_workflow(tmp_path / "flow.yaml", out=tmp_path / "out", client=client)
    u = np.asarray(qcd.stout(qcd.generate([4, 4, 4, 8], 3, "weak", 5.7, 1), 0.04 / 400, 400))  # Euler's scheme
    x, t = u[..., 0, :, :], u[..., 3, :, :]
    two = x @ twins.ahead(x, 0)
    loop = np.trace(two @ twins.ahead(t, 0, 2) @ twins.dagger(t @ twins.ahead(two, 3)), 0, -1, -2).real.mean() / 3
    assert np.load(tmp_path / "out/loops.npy")[2] == pytest.approx(loop, rel=1e-4)


@pytest.mark.parametrize("lowering", ["auto", "graph"])
def test_fields_go_from_one_function_to_other_steps_and_through_the_store(run, tmp_path, lowering):
    steps = {
        "source": {"op": "qcd.source", "gauge": "$gauge", "at": [0, 1, 0, 1], "smear": {"width": 1, "steps": 3}},
        "quark": {"op": "qcd.dslash", "gauge": "$gauge", "quark": "$source", "kappa": 0.1},
        "twice": {"op": "qcd.dslash", "gauge": "$gauge", "quark": "$quark", "kappa": 0.1, "keep": True},
        "sink": measure("sink", S="$twice"),
        "again": {"op": "qcd.dslash", "gauge": "$gauge", "quark": "$sink.source", "kappa": 0.1},
    }
    outputs = {"twice.npy": "$twice", "again.npy": "$again", "real.npy": "$sink.real"}
    run(steps, outputs, lowering=lowering)
    later = {"sums": measure("sums", vector="$sink.vector", real="$sink.real", S="$sink.source")}
    by_time, total, traces = run(steps | later, outputs, lowering=lowering).value("sums")
    s = np.load(tmp_path / "out/twice.npy")
    assert_allclose(np.load(tmp_path / "out/real.npy"), np.einsum("...iiaa", s).real, atol=1e-12)
    assert_allclose(by_time, np.roll((abs(s[..., 0, 0, :, :].sum(-1)) ** 2).sum((1, 2, 3, 4)), -1), atol=1e-12)
    assert total == pytest.approx(np.einsum("...iiaa", s).real.sum())
    assert_allclose(traces, [0, 0, np.einsum("zyxiiaa,i->", s[3], [1, 1, -1, -1]), 0], atol=1e-12)
    assert np.load(tmp_path / "out/again.npy")[3].any()


def test_the_function_may_call_jobs_and_its_files_count_in_the_key(run, tmp_path):
    gauge = qcd.generate([4, 2, 2, 4], 1, "weak")
    for rho in (0.1, 0.05):
        (tmp_path / "rho.txt").write_text(str(rho))
        found = run({"mine": measure("smooth_plaquette", U="$gauge")}).value("mine")
        assert found["eager"] == pytest.approx(np.mean(twins.plaquettes(twins.stout(np.asarray(gauge), rho, range(4)))))
    assert found["lazy"] == pytest.approx(np.trace(np.asarray(gauge)[..., 0, :, :], 0, -1, -2).mean())


def test_a_mistake_is_reported_at_the_users_line(run):
    with pytest.raises(RunFailed) as caught:
        run({"mine": measure("mistaken", U="$gauge")})
    line = MINE.splitlines().index("    return U[0] * U[1]") + 1
    assert f'mine.py", line {line}' in str(caught.value) and "write @" in str(caught.value)
    assert "expression.py" not in str(caught.value)


def test_a_function_is_stopped_at_its_timeout(run, eventually):
    with pytest.raises(RunFailed, match="timeout"):
        run({"mine": measure("endless", U="$gauge") | {"timeout": 1}})
    eventually(lambda: not any(thread.name == "hpcflow-function" for thread in threading.enumerate()))


def test_from_python_it_computes_what_the_function_returns():
    links = twins.random_links((2, 3, 2, 2))
    found = qcd.measure(lambda U, mu: [trace(U[mu]), "text"], qcd.Gauge(links), mu=2)
    assert_allclose(found[0], np.trace(links[..., 2, :, :], 0, -1, -2))
    assert found[1] == "text"


def test_a_function_can_catch_the_error_of_a_job():
    def function():
        with pytest.raises(InputError, match="rho"):
            qcd.stout(qcd.generate([2, 2, 2, 2]), -1)
        return 1

    assert run_inline(as_job(function)) == 1


def test_a_flow_in_place_of_its_gauge_field_is_told_to_name_that(run):
    steps = {"flow": {"op": "qcd.flow", "gauge": "$gauge", "time": 0.02, "step": 0.02}}
    with pytest.raises(RunFailed, match=r"as in \$flow.gauge"):
        run(steps | {"loop": measure("mistaken", U="$flow")}, {"loop.npy": "$loop"})
