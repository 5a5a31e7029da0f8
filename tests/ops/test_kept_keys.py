"""Version 2 of an op computes again only what version 1 could have got wrong. The keys are from stores of version 1."""

import pytest

from hpcflow.workflow import plan_workflow

RING, SHOT = {"init": "i", "boundary": "periodic"}, [{"at": [3], "signal": "sin(n)"}]
HEAT = {"op": "stencil.evolve", "shape": [8], "fields": {"u": "sin(i)"}, "update": "u += rate * laplace(u)", "steps": 3}
FLUX = HEAT | {"update": ["flux = D * (u[1] - u)", "u += flux - flux[-1]"]}
WAVE = {"fields": {"u": 0, "old": 0, "c": "0.1 + 0.01 * i"}, "update": "u, old = 2 * u - old + c * laplace(u), u"}
EQUATIONS = {"op": "tensor.equations", "tensors": {"x": [1.0, 2.0]}}
CCSD = {"op": "chem.ccsd", "integrals": "$chain"}


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "own.py").write_text("def unknown(): ...\n")
    others = {
        "chain": {"op": "chem.hubbard", "sites": 4, "u": 2},
        "unknown": {"op": "python", "call": f"{tmp_path}/own.py:unknown"},
    }

    def of(step):
        graph = plan_workflow({"params": {"rate": 0.1}, "steps": others | {"step": step}}, out=tmp_path).graph
        return graph.recipe(graph.nodes["step"][0])

    return of


@pytest.mark.parametrize(
    ("step", "key"),
    [
        (HEAT, "1e2f77f5f722"),
        (HEAT | {"fields": {"u": RING}}, "4a2aa9c3da42"),
        (HEAT | WAVE | {"sources": SHOT}, "94743f779f6d"),
        (FLUX | {"fields": {"u": RING, "D": {"init": 0.2, "boundary": 0.0}}}, "310ad499b98d"),
        (EQUATIONS | {"statements": ["e = rate * x[i] * x[i]"]}, "f583bd392eef"),
        (EQUATIONS | {"repeat": ["x = x / 2"], "until": "max(abs(x)) < rate"}, "67bedc9f0a17"),
        (CCSD, "5ebfc8040029"),
    ],
)
def test_what_no_fault_touched_keeps_its_key(recipe, step, key):
    assert recipe(step).key.startswith(key)


@pytest.mark.parametrize(
    "step",
    [
        FLUX | {"fields": {"u": RING, "D": 0.2}},
        HEAT | {"fields": {"c": 0.1, "u": 0}, "update": "u += c * laplace(u)", "sources": SHOT},
        HEAT | {"steps": "$unknown"},
        EQUATIONS | {"tensors": "$unknown", "statements": ["e = x[i] * y[i] / (x[i] * x[i])"]},
        EQUATIONS | {"tensors": "$unknown", "statements": ["e = x[i] * y[i] / x[i] ** power"]},
        EQUATIONS | {"tensors": "$unknown", "repeat": ["x = x / 2"], "until": "x[i] * y[i] / (x[i] * x[i]) < 1"},
        EQUATIONS | {"statements": "$unknown"},
        CCSD | {"integrals": "$unknown"},
    ],
)
def test_what_a_fault_could_have_touched_is_computed_again(recipe, step):
    assert recipe(step).content["version"] == 2
