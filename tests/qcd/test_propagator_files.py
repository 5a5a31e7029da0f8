"""Propagators in SciDAC and HDF5 files."""

import tracemalloc
import zlib
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.program.driver.in_process import run_inline
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow
from tests.qcd import twins
from tests.qcd.fermions.twin import random_quark
from tests.qcd.test_files import lime_bytes, rotated

VALUES = random_quark(1, (4, 2, 3, 2))
ACTION = qcd.Action(mass=0.1, csw=(1.1, 0.9), twisted_mass=0.2, anisotropy=(2.5, 0.9), time_boundary="openqcd", cf=0.9)
FACTS = {"origin": (1, 2, 0, 1), "action": ACTION, "source": "z2 seed 7", "configuration": 0.123456789}
CHROMA = """<?xml version="1.0"?><Propagator><version>1</version>
<ForwardProp><FermionAction><FermAct>CLOVER</FermAct><Kappa>0.115</Kappa><clovCoeff>1.17</clovCoeff>
  <clovCoeffR>0.91</clovCoeffR><clovCoeffT>1.07</clovCoeffT>
  <AnisoParam><anisoP>true</anisoP><t_dir>3</t_dir><xi_0>2.464</xi_0><nu>0.95</nu></AnisoParam>
  <FermionBC><FermBC>SIMPLE_FERMBC</FermBC><boundary>1 1 1 -1</boundary></FermionBC></FermionAction></ForwardProp>
<PropSource><Source><SourceType>SHELL_SOURCE</SourceType><j_decay>3</j_decay><t_srce>1 2 0 3</t_srce></Source>
  <j_decay>3</j_decay><t_source>3</t_source></PropSource></Propagator>"""


def chroma_file(path, xml):
    """A LatticePropagator in single precision, as QDP++ writes it."""
    stored = VALUES.astype(">c8")
    sums = rotated(zlib.crc32(site.tobytes()) for site in stored.reshape(-1, 144))
    records = {
        b"scidac-private-file-xml": b"<dims>2 3 2 4 </dims><volfmt>0</volfmt>\0",
        b"scidac-private-record-xml": b"<datatype>Lattice</datatype><precision>F</precision><typesize>1152</typesize>",
        b"scidac-record-xml": xml.encode(),
        b"scidac-binary-data": stored.tobytes(),
        b"scidac-checksum": "<suma>{:x}</suma><sumb>{:x}</sumb>".format(*sums).encode(),
    }
    path.write_bytes(lime_bytes(records))
    return path


@pytest.mark.parametrize(("name", "precision"), [("q.scidac", 64), ("q.lime", 32), ("q.h5", 64), ("q.hdf5", 32)])
def test_a_propagator_comes_back_with_all_that_it_knows(device, tmp_path, name, precision):
    quark = twins.quark(VALUES, (1, 2, 1, 2), None, iterations=12, residual=1e-11, **FACTS)
    run_inline(qcd.save_propagator.job(quark, tmp_path / name, precision=precision), device)
    found = run_inline(qcd.load_propagator.job(tmp_path / name, blocks=(2, 1, 2, 1)), device)
    assert_array_equal(found, VALUES.astype(f"c{precision // 4}"))
    assert (found.facts, found.iterations, found.residual) == (quark.facts, 12, 1e-11)
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2] ^= 1
    for changed, message in [(data, "checksum"), (data[: len(data) // 2], "truncated")]:
        (tmp_path / name).write_bytes(changed)
        with pytest.raises(InputError, match=message):
            qcd.load_propagator(tmp_path / name)


def test_workers_write_an_hdf5_file_that_h5py_reads(client, tmp_path):
    qcd.save_propagator(twins.quark(VALUES, (2, 1, 1, 2), None, **FACTS), tmp_path / "q.h5")
    with h5py.File(tmp_path / "q.h5") as file:
        assert_array_equal(file["quark"], VALUES)
        assert qcd.Propagator(file["quark"]).action == ACTION
    assert_array_equal(qcd.load_propagator(tmp_path / "q.h5", blocks=(1, 2, 1, 1)), VALUES)


def test_chromas_description_is_read_and_written(tmp_path):
    quark = qcd.load_propagator(chroma_file(tmp_path / "q", CHROMA))
    assert_array_equal(quark, VALUES.astype(np.complex64))
    assert quark.action == qcd.Action(0.115, csw=(0.91, 1.07), anisotropy=(2.464, 0.95))
    assert (quark.origin, quark.source, quark.time_boundary) == ((1, 2, 0, 3), "point", "antiperiodic")
    qcd.save_propagator(quark, tmp_path / "copy", precision=32)
    data = (tmp_path / "copy").read_bytes()
    assert VALUES.astype(">c8").tobytes() in data
    ours = ElementTree.fromstring(data[data.index(b"<Propagator>") : data.index(b"</Propagator>") + 13])
    for path in (
        "FermAct",
        "Kappa",
        "clovCoeffR",
        "clovCoeffT",
        "AnisoParam/xi_0",
        "FermionBC/boundary",
        "Source/t_srce",
    ):
        assert ours.findtext(f".//{path}") == ElementTree.fromstring(CHROMA).findtext(f".//{path}")


def test_what_a_file_does_not_say_is_not_guessed(tmp_path):
    twisted = qcd.load_propagator(chroma_file(tmp_path / "q", CHROMA.replace("1 1 1 -1", "-1 1 1 -1")))
    assert (twisted.origin, twisted.time_boundary, twisted.action) == ((1, 2, 0, 3), None, None)
    with pytest.raises(InputError, match="leave origin out"):
        qcd.load_propagator(tmp_path / "q", origin=(0, 0, 0, 0))
    sequential = chroma_file(tmp_path / "q", f"<SequentialProp><SeqSource></SeqSource>{CHROMA}</SequentialProp>")
    assert qcd.load_propagator(sequential).origin is None
    given = qcd.load_propagator(sequential, origin=(0, 1, 0, 2), time_boundary="periodic")
    assert (given.origin, given.time_boundary) == ((0, 1, 0, 2), "periodic")


def test_files_of_other_kinds_are_named(tmp_path):
    qcd.save(qcd.Gauge(twins.random_links((2, 2, 2, 2))), tmp_path / "gauge")
    with h5py.File(tmp_path / "many.h5", "w") as file:
        file.create_dataset("light/u", data=VALUES, compression="gzip")
        file.update(sweep=VALUES[None], real=VALUES.real, nan=VALUES * np.nan, dirac=VALUES)
        file["dirac"].attrs["gamma_basis"] = "Dirac"
    assert_array_equal(qcd.load_propagator(tmp_path / "many.h5", "light/u", blocks=(1, 2, 1, 2)), VALUES)
    refused = {
        None: "name one as dataset",
        "sweep": "whole sweep",
        "real": "not complex",
        "nan": "NaN",
        "dirac": "basis",
    }
    for dataset, message in refused.items():
        with pytest.raises(InputError, match=message):
            qcd.load_propagator(tmp_path / "many.h5", dataset)
    with pytest.raises(InputError, match="holds a 'su3gauge'"):
        qcd.load_propagator(tmp_path / "gauge")
    with pytest.raises(InputError, match="load_propagator"):
        qcd.load(chroma_file(tmp_path / "q", CHROMA))


@pytest.mark.parametrize("name", ["q.scidac", "q.h5"])
def test_no_field_is_gathered_or_copied(tmp_path, name, monkeypatch):
    monkeypatch.setattr("hpcflow.qcd.io.site_storage._RUN_BYTES", 2**16)
    quark = twins.quark(np.ones((16, 8, 8, 4, 4, 4, 3, 3), complex), (1, 1, 1, 2))
    qcd.save_propagator(quark, tmp_path / name)
    for call, most in [(qcd.save_propagator, 0.25), (lambda _, path: qcd.load_propagator(path), 1.5)]:
        tracemalloc.start()
        call(quark, tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < most * quark.values.nbytes


def test_a_workflow_reads_its_own_outputs_and_checks_them_before_it_runs(two_workers, tmp_path):
    def load(path):
        return {"op": "qcd.load_propagator", "path": str(tmp_path / path)}

    chroma_file(tmp_path / "q", CHROMA)
    first = {"steps": {"quark": load("q")}, "outputs": {"q.h5": "$quark", "q.scidac": "$quark"}}
    quark = run_workflow(first, out=tmp_path / "out", client=two_workers).value("quark")
    steps = {
        "u": load("out/q.h5"),
        "d": load("out/q.scidac"),
        "pion": {"op": "qcd.meson", "quark": "$u", "antiquark": "$d"},
    }
    pion = run_workflow({"steps": steps}, out=tmp_path / "again", client=two_workers).value("pion")
    assert np.allclose(pion, np.roll((abs(np.asarray(quark)) ** 2).reshape(4, -1).sum(1), -3))
    chroma_file(tmp_path / "elsewhere", CHROMA.replace("1 2 0 3", "0 0 0 3"))
    with pytest.raises(WorkflowError, match="from one site"):
        check_workflow({"steps": steps | {"d": load("elsewhere")}})
