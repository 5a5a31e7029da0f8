import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
import zarr

from hpcflow.errors import InputError
from hpcflow.stencil import evolve
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow
from tests.conftest import ROOT

GOSA = 3.295447663432e-3


@pytest.fixture
def run(client, tmp_path):
    return lambda workflow, **values: run_workflow(workflow, values, out=tmp_path, client=client)


def test_the_himeno_example(run, shared, tmp_path):
    run(shared / "examples/himeno.yaml")
    assert json.loads((tmp_path / "gosa.json").read_text()) == pytest.approx(GOSA, rel=1e-9)


def test_the_full_himeno_benchmark(run):
    assert run(ROOT / "workflows/himeno.yaml", dtype="float64").value("jacobi.gosa") == pytest.approx(GOSA, rel=1e-9)


def test_the_plate_keeps_its_heat_while_it_evens_out(run, tmp_path):
    result, (i, j) = run(ROOT / "workflows/heat.yaml", size=48), np.indices((48, 48))
    assert result.value("plate.mean") == pytest.approx(np.exp(-((i - 24) ** 2 + (j - 12) ** 2) / 36).mean(), rel=1e-12)
    assert np.ptp(np.asarray(result.value("plate.u"))) == result.value("plate.range") < 0.02
    assert zarr.open(tmp_path / "film.zarr")["film"].shape == (result.value("plate.steps") // 2000, 48, 48)


def test_the_sea_floor_echoes_on_time_and_the_edges_do_not(run, tmp_path):
    flat = {"speed": 2400, "bottom": 5000, "dip": 0}
    run(ROOT / "workflows/shots.yaml", shot_x=[2000], h=10.0, dt=0.001, frequency=10, depth=900, sediment=flat)
    with h5py.File(tmp_path / "records.h5") as file:
        [records] = [each[...] for each in file.values() if each.ndim == 3]
        assert file["receiver x (m)"][160] == 2000
        trace, seconds = abs(records[0, :, 160]), file["time (s)"][...] - 0.15
    assert seconds[seconds > 0.25][trace[seconds > 0.25].argmax()] == pytest.approx(2 * 300 / 1500, abs=0.03)
    # The bottom's echo would come at 0.9 s, between the sea floor's first multiple and its second.
    assert trace[(seconds > 0.95) & (seconds < 1.08)].max() < 0.03 * trace[seconds > 0.25].max()
    assert (tmp_path / "record.png").stat().st_size > 10_000


def test_pictures_and_tables_have_the_axes_coordinates(run, tmp_path):
    axes = {"i": {"name": "depth", "start": 700, "step": 10}, "n": {"name": "time", "step": 0.1}}
    step = {"op": "stencil.evolve", "shape": [20, 20], "fields": {"u": "i"}, "update": "u = u + 1", "steps": 3}
    step |= {"receivers": {"trace": {"at": [2, 0]}}}
    outputs = {"u.svg": "$s", "trace.csv": "$s.trace"}
    run({"hpcflow": 1, "steps": {"s": step | {"axes": axes}}, "outputs": outputs})
    assert all(f"<!-- {text} -->" in (tmp_path / "u.svg").read_text() for text in ("depth", "800", "j"))
    assert (tmp_path / "trace.csv").read_text().split() == ["time,trace", "0.1,3.0", "0.2,4.0", "0.3,5.0"]
    with pytest.raises(WorkflowError, match="same name"):
        check_workflow({"hpcflow": 1, "steps": {"s": step | {"axes": {"i": {"name": "j"}}}}})


def test_arrays_flow_in_and_pictures_out(run, tmp_path):
    cut = {"shape": [6, 5, 4], "seed": 1, "dtype": "float32", "blocks": [1, 2, 1]}
    steps = {
        "start": {"op": "array.random", **cut},
        "moved": {"op": "stencil.evolve", "fields": {"u": "$start"}, "update": "u = u[1, 0, 0]", "steps": 1},
        "halo": {
            "op": "halo.reflect",
            "array": "$start",
            "shadow": [1, [2, 0], 0],
            "periodic": True,
            "blocks": [2, 1, 1],
        },
    }
    outputs = {f"{name}.npy": f"${name}" for name in ("start", "moved.u", "halo", "halo.padded")}
    run({"hpcflow": 1, "steps": steps, "outputs": outputs | {"slice.png": "$moved"}})
    start, moved, whole, padded = (np.load(tmp_path / name) for name in outputs)
    np.testing.assert_array_equal(moved, np.pad(start[1:], [(0, 1), (0, 0), (0, 0)]), strict=True)
    np.testing.assert_array_equal(whole, np.pad(start, [(1, 1), (2, 0), (0, 0)], "wrap"), strict=True)
    np.testing.assert_array_equal(padded, np.concatenate([whole[:5], whole[3:]]))
    assert (tmp_path / "slice.png").exists()


def test_mistakes_are_found_with_their_places_before_anything_runs(tmp_path):
    (file := tmp_path / "bad.yaml").write_text("""hpcflow: 1
steps:
  a:
    op: stencil.evolve
    shape: [4, 4]
    fields: {u: {init: [1, 2]}}
    update:
      - u = u + u[1]
      - u = u * rate
    steps: 1
  b: {op: halo.reflect, array: [1, 2], shadow: 1, width: 2}
""")
    with pytest.raises(WorkflowError) as caught:
        check_workflow(file)
    for expected in (":6:", "has the shape [2]", ":8:17", "expected 2 offsets", ":9:17", "'rate'", "width of [2, 2]"):
        assert expected in str(caught.value)


def test_checking_imports_neither_dask_nor_llvm():
    code = "import sys, hpcflow.ops.builtin.halo, hpcflow.workflow as w; w.check_workflow(sys.argv[1])"
    code += "; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, ROOT / "workflows/shots.yaml"], capture_output=True, check=True)
    assert {b"hpcflow.stencil", b"dask", b"llvmlite"} & set(done.stdout.split()) == {b"hpcflow.stencil"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"every": 0}, "expected a number of at least 1, but found 0"),
        ({"shape": [4, True]}, "expected a number, but found true"),
        ({"dtype": "float46"}, "but found \"float46\"; did you mean 'float64'?"),
        ({"receivers": {"r": {"field": "u"}}}, "'at' is missing"),
        ({"receivers": {"r": {"at": {"from": [0, 0], "to": [1, 1], "count": 2.5}}}}, "a whole number, but found 2.5"),
        ({"snapshots": {"s": {"evry": 1}}}, "unknown key 'evry'; did you mean 'every'?"),
    ],
)
def test_a_workflow_and_a_python_caller_get_the_same_message(change, message):
    arguments = {"shape": [4, 5], "fields": {"u": 0}, "update": "u = u + 1", "steps": 2} | change
    with pytest.raises(WorkflowError) as in_workflow:
        check_workflow({"steps": {"a": {"op": "stencil.evolve", **arguments}}})
    with pytest.raises(InputError) as in_python:
        evolve(**arguments)
    assert str(in_workflow.value).endswith(message) and str(in_python.value).endswith(message)


def test_python_callers_may_give_numpys_numbers_and_types():
    shape, start = np.array([3, 2]), {"u": np.float32(1)}
    result = evolve(shape=shape, dtype=np.float32, fields=start, update="u += 1", steps=np.int8(2), interior=np.False_)
    np.testing.assert_array_equal(np.asarray(result["u"]), np.full((3, 2), 3, np.float32), strict=True)
