import csv
import json

import h5py
import numpy as np
import pytest
import zarr
from matplotlib.image import imread

from hpcflow.workflow.output.figures import plots_of
from hpcflow.workflow.output.table import Table
from hpcflow.workflow.parse.sweeps import Axis


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_every_format_holds_the_same_numbers(project):
    extensions = ("json", "csv", "npy", "h5", "zarr", "png", "svg")
    text = f"""
        sweep: {{name: [x, ü], k: [1, 2, 4]}}
        steps:
          ramp: {{op: python, call: f.py:ramp, with: {{scale: $(k * (1 + 0.5j) * len(name)), n: 2}}}}
        outputs: {{{", ".join(f"sub/c.{extension}: $ramp" for extension in extensions)}, "k${{k}}.json": $ramp}}
        """
    project.run(text, {"k": [7]})
    project.run()
    expected = np.broadcast_to(np.outer([1, 2, 4], [0, 1 + 0.5j]), (2, 3, 2))
    out = project.out / "sub"
    assert {path.name for path in out.iterdir()} == {f"c.{extension}" for extension in extensions}
    assert np.array_equal(np.load(out / "c.npy"), expected)
    assert np.array_equal(np.array(json.loads((out / "c.json").read_text())) @ [1, 1j], expected)
    assert json.loads((project.out / "k4.json").read_text()) == [[[0, 0], [4, 2]]] * 2
    table = rows(out / "c.csv")
    assert (table[0], table[-1], len(table)) == (
        ["name", "k", "i", "ramp.re", "ramp.im"],
        ["ü", "4", "1", "4.0", "2.0"],
        13,
    )
    with h5py.File(out / "c.h5") as file:
        assert np.array_equal(file["ramp"], expected)
        assert [dimension.label for dimension in file["ramp"].dims] == ["name", "k", "i"]
        assert list(file["ramp"].dims[1][0]) == [1, 2, 4] and list(file["name"].asstr()) == ["x", "ü"]
    array = zarr.open(out / "c.zarr")["ramp"]
    assert np.array_equal(array[...], expected) and array.attrs["labels"]["k"] == [1, 2, 4]
    assert imread(out / "c.png").std() > 0 and "<svg" in (out / "c.svg").read_text()


def test_records_become_columns_and_text_stays_text(project):
    project.run("""
        sweep: {text: ["=1+1", "@SUM(A1)", "-2+3", " +x", "a,\\"b"]}
        steps:
          a: {op: python, call: f.py:same, with: {x: {"=h": $text, n: -1.5, v: {w: [1, 2]}}}}
          fill: {op: toy.fill, value: 2}
        outputs: {a.csv: $a, a.h5: $a, a.zarr: $a, field.csv: $fill.field}
        """)
    table = rows(project.out / "a.csv")
    assert table[0] == ["text", "i", "'=h", "n", "v.w"]
    assert [row[2] for row in table[1::2]] == ["'=1+1", "'@SUM(A1)", "'-2+3", "' +x", 'a,"b']
    assert table[2] == ["'=1+1", "1", "'=1+1", "-1.5", "2"]
    assert zarr.open(project.out / "a.zarr")["v.w"].shape == (5, 2)
    assert rows(project.out / "field.csv")[:2] == [["x", "field"], ["0", "2.0"]]


def test_an_output_that_cannot_be_written_fails_alone(project):
    run = project.fail("""
        sweep: {n: [1, 2]}
        steps: {ramp: {op: python, call: f.py:ramp, with: {n: $n}}}
        outputs: {ragged.npy: $ramp, ragged.json: $ramp}
        """)
    assert "differ between points" in run.summary.failures[0]["message"]
    assert [path.name for path in project.out.glob("*ragged*")] == ["ragged.json"]


def test_a_swept_number_plots_against_its_axis():
    axes = [Axis("beta", [5.7, 6.0]), Axis("geometry", [{"file": "a", "r": r} for r in (0.9, 1.1, 1.3)])]
    [plot] = plots_of(Table("energy", axes, [{"value": k, "error": 0.5} for k in range(6)]))
    assert plot.x_label == "geometry.r" and [series.label for series in plot.series] == ["beta=5.7", "beta=6.0"]
    assert (list(plot.series[1].x), list(plot.series[1].y)) == ([0.9, 1.1, 1.3], [3, 4, 5])
    assert list(plot.series[1].error) == [0.5] * 3


def test_json_outputs_are_json(project):
    project.run("""
        steps: {a: {op: python, call: f.py:same, with: {x: [.nan, .inf, -.inf, 'say "NaN"']}}}
        outputs: {a.json: $a}
        """)
    assert json.loads((project.out / "a.json").read_text(), parse_constant=pytest.fail) == [
        None,
        np.inf,
        -np.inf,
        'say "NaN"',
    ]


def test_large_fields_are_written_in_pieces(project, monkeypatch):
    monkeypatch.setattr("hpcflow.workflow.output.table.PIECE_BYTES", 500)
    run = project.run("""
        sweep: {seed: [1, 2]}
        steps: {x: {op: array.random, shape: [7, 5, 4], seed: $seed, blocks: [2, 2, 1]}}
        outputs: {x.npy: $x, x.h5: $x, x.zarr: $x}
        """)
    with h5py.File(project.out / "x.h5") as file:
        for written in (np.load(project.out / "x.npy"), file["x"], zarr.open(project.out / "x.zarr")["x"]):
            assert np.array_equal(written[...], run.value("x"))


def test_each_row_of_a_mean_keeps_its_error_bars():
    [plot] = plots_of(
        Table("mean", [], [{"value": np.ones((2, 3)), "error": np.arange(6).reshape(2, 3), "samples": 9}])
    )
    assert [list(series.error) for series in plot.series] == [[0, 1, 2], [3, 4, 5]]


def test_text_that_is_not_unicode(project):
    project.write("g.py", "def f(): return 'caf\\udce9'")
    run = project.fail("steps: {a: {op: python, call: g.py:f}}\noutputs: {a.json: $a, a.csv: $a, a.txt: $a, a.h5: $a}")
    assert json.loads((project.out / "a.json").read_text()) == "caf\udce9"
    [failure] = run.summary.failures
    assert "a.h5" in failure["step"] and "Traceback" not in failure["message"]


def test_numbered_parts_stand_in_text_and_in_arithmetic(project):
    run = project.run(
        """
        params: {l: [007, [2, 3]], m: {dims: [4, 8]}}
        steps: {a: {op: shell, run: [echo, "${l.0}", "x${l.1.1:02d}", $(m.dims.1 * l.1.0 + 1.e1), $(1 if 0 else.5)]}}
        """
    )
    assert run.value("a.stdout").split() == ["007", "x03", "26.0", "0.5"]
