"""HDF5 and Zarr outputs as xarray sees them, and the same dimensions in CSV."""

import csv
import json
import os
import resource
import shutil
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

from hpcflow.workflow import run_workflow

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:xarray")

COUNTER = """
    sweep: {dt: %s}
    steps:
      run:
        op: stencil.evolve
        shape: [4]
        fields: {u: 0}
        update: u = u + 1
        steps: 12
        receivers: {record: {at: [1]}}
        snapshots: {film: {every: 4}}
        axes: {n: {name: time, step: $dt}}
    outputs: {run.h5: $run, run.zarr: $run, run.csv: $run}
    """


def opened(project, stem):
    """The same output, through each of xarray's readers."""
    yield xr.load_dataset(project.out / f"{stem}.zarr", engine="zarr")
    yield xr.load_dataset(project.out / f"{stem}.h5", engine="netcdf4", auto_complex=True)


def test_parts_that_are_sampled_differently_keep_their_own_axes(project):
    project.run(COUNTER % [0.5])
    for data in opened(project, "run"):
        assert data.record.dims == ("dt", "time") and data.film.dims == ("dt", "time_film", "i")
        assert data.u.dims == ("dt", "i") and data.steps.dims == ("dt",)
        assert data.record.values.tolist() == [list(range(1, 13))] and list(data.time) == list(np.arange(1, 13) / 2)
        assert data.film.sel(dt=0.5, time_film=4.0).values.tolist() == [8] * 4
    with (project.out / "run.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["i"] == "0"]
    assert [float(row["record"]) for row in rows] == list(range(1, 13))
    assert {row["time"]: row["film"] for row in rows if row["film"]} == {"2.0": "4.0", "4.0": "8.0", "6.0": "12.0"}


def test_labels_that_differ_between_points_are_each_points_own(project):
    project.run(COUNTER % [0.5, 2.0])
    for data in opened(project, "run"):
        assert "time" not in data.coords
        assert list(data.record.sel(dt=2.0)["record.time"]) == list(range(2, 26, 2))
        assert list(data.film.sel(dt=0.5)["film.time_film"]) == [2, 4, 6]


def test_awkward_names_and_types_open_in_xarray(project):
    project.write(
        "g.py",
        """
        import numpy as np

        def f(i, r):
            return {"short": np.arange(2) * r, "long": np.ones((3, 3)) * i * 1j, "j": 7, "yes": True, "text": "ü",
                    "none": np.empty((0, 2)), "a/b": np.float16([1, 2])}
        """,
    )
    project.run("""
        sweep: {i: [1, 2], geometry: [{r: 0.5, file: a}, {r: 1.5, file: b}, {r: 2.5, file: c}]}
        steps:
          a: {op: python, call: g.py:f, with: {i: $i, r: $geometry.r}}
          lone: {op: array.random, shape: [2, 3], seed: 1}
        outputs: {a.h5: $a, a.zarr: $a, a.csv: $a.short, lone.h5: $lone, lone.zarr: $lone}
        """)
    for data in opened(project, "a"):
        assert set(data.data_vars) == {"short", "long", "j", "yes", "text", "none", "a_b"}
        assert data.short.dims == data.a_b.dims == ("i", "geometry", "i_short") and data.long.shape == (2, 3, 3, 3)
        picked = data.sel(i=2).swap_dims(geometry="geometry.r").sel({"geometry.r": 1.5})
        assert list(picked.short) == [0, 1.5] and (picked.long == 2j).all() and picked["geometry.file"] == "b"
        assert (picked.j, picked.yes, picked.text) == (7, True, "ü")
    for data in opened(project, "lone"):
        assert dict(data.sizes) == {"i": 2, "j": 3} and list(data.variables) == ["lone"]
    assert (project.out / "a.csv").read_text().splitlines()[0] == "i,geometry.r,geometry.file,i_short,short"


def test_a_propagator_is_written_with_its_origin_and_boundary(project):
    project.run("""
        sweep: {t: [1, 3]}
        steps:
          gauge: {op: qcd.generate, dims: [2, 2, 2, 4], start: cold, seed: 1}
          source: {op: qcd.source, gauge: $gauge, at: [1, 0, 0, $t]}
          quark: {op: qcd.propagator, gauge: $gauge, source: $source, mass: 2, time_boundary: periodic}
        outputs: {"q${t}.h5": $quark, "q${t}.zarr": $quark, all.h5: $quark, all.zarr: $quark}
        """)
    with h5py.File(project.out / "q3.h5") as file:
        for array in (file["quark"], zarr.open(project.out / "q3.zarr")["quark"]):
            assert list(array.attrs["origin"]) == [1, 0, 0, 3] and array.attrs["time_boundary"] == "periodic"
            assert np.argmax(np.abs(array[...]).sum(axis=tuple(range(1, 8)))) == 3
    for data in opened(project, "all"):
        assert json.loads(data.quark.sel(t=1)["quark.origin"].item()) == [1, 0, 0, 1]
        assert data.quark.dims[:3] == ("t", "t_quark", "z")


@pytest.mark.parametrize("name", ["x.npy", "x.h5", "x.zarr", "x.png"])
def test_a_field_of_many_blocks_is_never_held_whole(project, monkeypatch, name):
    monkeypatch.setattr("hpcflow.workflow.output.table.PIECE_BYTES", 1 << 20)
    steps = "steps: {x: {op: array.random, shape: [64, 256, 256], seed: 1, blocks: [2, 4, 4], keep: true}}\n"
    values = project.run(steps + f"outputs: {{warm{name}: $x}}").value("x")
    project.write("flow.yaml", "hpcflow: 1\n" + steps + f"outputs: {{{name}: $x}}")
    tracemalloc.start()
    try:
        run_workflow(project.file, out=project.out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < values.nbytes * (0.8 if name == "x.png" else 0.4)  # Matplotlib takes 20 MB.
    if name != "x.png":
        written = np.load(project.out / name) if name == "x.npy" else xr.load_dataset(project.out / name).x
        assert np.array_equal(written, values)


def test_a_command_writes_a_field_that_is_larger_than_its_memory_limit(project):
    steps = "steps: {x: {op: array.random, shape: [200, 500, 500], seed: 1, blocks: [2, 4, 4], keep: true}}\n"
    project.run(steps)
    project.write("flow.yaml", "hpcflow: 1\n" + steps + "outputs: {x.npy: $x}")
    subprocess.run(
        [sys.executable, "-m", "hpcflow_cli", "run", project.file, "--out", project.out],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each of its threads reserves addresses.
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (350_000_000,) * 2),
        check=True,
    )
    stream = np.random.Generator(np.random.Philox(1))
    written = np.load(project.out / "x.npy", mmap_mode="r")
    assert written.nbytes == 400_000_000 and all(np.array_equal(rows, stream.random(rows.shape)) for rows in written)
    shutil.rmtree(project.out)


def test_small_pieces_add_up_in_every_format(project, monkeypatch):
    monkeypatch.setattr("hpcflow.workflow.output.table.PIECE_BYTES", 4000)
    monkeypatch.setattr("hpcflow.workflow.output.writers.JSON_ITEMS", 500)
    monkeypatch.setattr("hpcflow.store.stored_array.WINDOW_BYTES", 40)
    project.write("g.py", "import numpy as np\ndef f(k): return (k * np.arange(9000.0).reshape(100, 30, 3)).T")
    project.run("""
        sweep: {s: [1, 2]}
        steps: {x: {op: python, call: g.py:f, with: {k: $s}}}
        outputs: {x.npy: $x, x.h5: $x, x.zarr: $x, x.json: {x: $x}, x.csv: $x, x.txt: $x}
        """)
    expected = np.stack([k * np.arange(9000.0).reshape(100, 30, 3).T for k in (1, 2)])
    written = [np.load(project.out / "x.npy"), *(data.x for data in opened(project, "x"))]
    written.append([point["x"] for point in json.loads((project.out / "x.json").read_text())])
    written.append(list(map(json.loads, (project.out / "x.txt").read_text().splitlines())))
    written.append(np.loadtxt(project.out / "x.csv", delimiter=",", skiprows=1, usecols=-1).reshape(expected.shape))
    assert all(np.array_equal(each, expected) for each in written)


def test_an_unknown_format_is_not_taken_for_a_typo(project):
    [problem] = project.problems("steps: {a: {op: array.random, shape: [2], seed: 1}}\noutputs: {shot.sgy: $a}")
    assert "'.sgy' is no output format" in str(problem) and "did you mean" not in str(problem)


def test_labels_are_numbers_and_keep_their_spelling_beside_them(project):
    project.run(
        """
        sweep: {id: [0043, 1.10, 2], n: [1, 2], set: [{kappa: 0.120}]}
        outputs: {a.h5: $(id * n + set.kappa), a.zarr: $(id * n + set.kappa)}
        steps: {idle: {op: shell, run: [echo]}}
        """
    )
    for data in opened(project, "a"):
        assert data["id"].values.tolist() == [43, 1.1, 2] and "n.text" not in data.coords
        assert data.coords["id.text"].values.tolist() == ["0043", "1.10", "2"]
        assert data.coords["set.kappa.text"].values.tolist() == ["0.120"]
