import gzip
import re
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.io.format_detection import read_header
from tests.qcd import twins

DIMS = (2, 3, 2, 4)
LINKS = twins.random_links(DIMS)
L4444 = (1.7946751560761731 / 3, 1.7744257976067317 / 3, 0.64675873741896339)
L4448 = (1.7237482807974562 / 3, 1.6905860654166089 / 3, 0.069216590060585517)
PUBLISHED = {  # Spatial and temporal plaquette and link trace, from the outputs of MILC and Chroma.
    "lat.sample.l4444": L4444,
    "lat.sample.l4444.ildg": L4444,
    "lat.sample.l4448": L4448,
    "lat.sample.l4448.scidac": L4448,
    "lat.sample.l4448.foreign": L4448,
    "lat.sample.l6666": (1.9827179876982366 / 3, 1.9811715330156219 / 3, 0.90159201231658637),
    "weak_field.lime": (0.994798578341304, 0.994809686192097, 0.379449348715193),
}


def rotated(words):
    sums = [0, 0]
    for i, word in enumerate(map(int, words)):
        for k, turn in enumerate((i % 29, i % 31)):
            sums[k] ^= (word << turn | word >> 32 - turn) & 0xFFFFFFFF
    return sums


def milc_bytes(links, order=">"):
    sums = rotated(links.astype(np.complex64).view(np.uint32).ravel())
    return struct.pack(f"{order}5i64xi2I", 20103, *links.shape[3::-1], 0, *sums) + links.astype(f"{order}c8").tobytes()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gauge")
    for format in ("ildg", "nersc"):
        qcd.save(qcd.Gauge(LINKS), folder / format, format)
    (folder / "milc").write_bytes(milc_bytes(LINKS))
    return folder


def load_bytes(folder, data, **more):
    (folder / "changed").write_bytes(data)
    return qcd.load(folder / "changed", **more)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("blocks", [None, (2, 1, 1, 1), (1, 2, 2, 1), (1, 1, 1, 3)])
def test_other_programs_files_give_their_plaquettes(shared, name, blocks):
    found = qcd.plaquette(qcd.load(shared / "data/gauge" / name, blocks=blocks))
    tolerance = 1e-13 if name == "weak_field.lime" else 5e-8
    assert_allclose([found.spatial, found.temporal, found.link_trace], PUBLISHED[name], atol=tolerance, rtol=0)


def test_milcs_old_format_gives_its_plaquette_in_either_byte_order(shared, tmp_path):
    words = np.fromfile(shared / "data/gauge/lat.sample.inst", "<u4")
    for order in "<>":
        found = qcd.plaquette(load_bytes(tmp_path, words.astype(f"{order}u4").tobytes(), blocks=(1, 2, 1, 1)))
        assert_allclose(
            [3 * found.spatial, 3 * found.temporal, found.link_trace], [2.973028, 2.973028, 0.9916278], 2e-7
        )


@pytest.mark.parametrize(("name", "mean"), [("periodic", 0.0016696811441035), ("open", 0.7665845200107655)])
def test_openqcds_files_give_their_plaquettes(shared, name, mean, caplog):
    gauge = qcd.load(shared / f"data/gauge/openqcd_{name}", blocks=(1, 2, 1, 2))
    assert qcd.plaquette(gauge).mean == pytest.approx(mean, abs=1e-14)
    assert gauge.open_time is (name == "open")
    assert not caplog.text


@pytest.mark.parametrize("blocks", [(1, 1, 1, 1), (2, 1, 2, 1), (1, 3, 3, 2)])
def test_an_openqcd_file_has_the_links_around_each_odd_site(client, tmp_path, blocks):
    links, records = twins.random_links((2, 4, 6, 2)), []
    for t, x, y, z in np.ndindex(2, 2, 4, 6):
        for mu in (3, 0, 1, 2) if (t + x + y + z) % 2 else ():
            records += [links[t, z, y, x, mu], np.roll(links, 1, 3 - mu)[t, z, y, x, mu]]
    qcd.save(twins.gauge(links, blocks), tmp_path / "cfg.openqcd")
    data = (tmp_path / "cfg.openqcd").read_bytes()
    assert struct.unpack_from("<4i", data) == (2, 2, 4, 6)
    assert data[24:] == np.array(records, "<c16").tobytes()
    assert_array_equal(qcd.load(tmp_path / "cfg.openqcd", blocks=blocks), links)


def test_an_openqcd_file_is_guarded_by_its_size_and_its_plaquette(tmp_path):
    qcd.save(qcd.Gauge(twins.random_links((2, 2, 2, 4))), tmp_path / "cfg", "openqcd")
    data = (tmp_path / "cfg").read_bytes()
    swapped = data[:24] + data[168:312] + data[24:168] + data[312:]
    for changed, message in [(data[:-8], "truncated"), (data[:20], "truncated"), (swapped, "plaquette")]:
        with pytest.raises(InputError, match=message):
            load_bytes(tmp_path, changed)
    for options, message in [({}, "even extents"), ({"precision": 32}, "64 bits")]:
        with pytest.raises(InputError, match=message):
            qcd.save(qcd.Gauge(LINKS), tmp_path / "cfg", "openqcd", **options)


def test_a_nersc_file_of_two_rows_gives_its_plaquette(shared, client):
    found = qcd.plaquette(qcd.load(shared / "data/gauge/t_nersc.cfg", blocks=(1, 2, 1, 1)))
    assert_allclose([found.mean, found.link_trace], [0.0382422893, 0.4630322094], atol=1e-8)


def test_a_bare_record_needs_dims_and_is_reported_as_unguarded(shared, caplog):
    path = shared / "data/gauge/wilson_b5.7_k0.141139.ildg"
    with pytest.raises(InputError, match="give dims"):
        qcd.load(path)
    with pytest.raises(InputError, match=r"SU\(3\)"):
        qcd.load(path, (4, 4, 4, 8))
    assert qcd.plaquette(qcd.load(path, (4, 4, 4, 4))).mean == pytest.approx(0.5658002268452863, abs=1e-14)
    assert "has no checksum" in caplog.text


def test_a_written_ildg_file_has_the_links_and_the_checksum_of_chromas(shared, tmp_path):
    original = shared / "data/gauge/weak_field.lime"
    qcd.save(qcd.load(original, blocks=(1, 2, 1, 2)), tmp_path / "copy")
    assert read_header(tmp_path / "copy").checksum == read_header(original).checksum == (0xA2C41090, 0x11193C39)


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("precision", [32, 64])
@pytest.mark.parametrize("order", ["big", "little"])
def test_every_kind_of_nersc_file_comes_back(device, tmp_path, rows, precision, order):
    path = tmp_path / "cfg.nersc"
    run_inline(qcd.save.job(twins.gauge(LINKS, (2, 1, 1, 2)), path, None, precision, rows, order), device)
    header, data = path.read_bytes().split(b"END_HEADER\n")
    mark = ">" if order == "big" else "<"
    assert data == LINKS[..., :rows, :].astype(f"{mark}c{precision // 4}").tobytes()
    assert f"CHECKSUM = {sum(np.frombuffer(data, f'{mark}u4').tolist()) % 2**32:08x}".encode() in header
    found = run_inline(qcd.load.job(path, blocks=(1, 3, 1, 1)), device)
    assert_allclose(found, LINKS, atol=1e-14 if precision == 64 else 2e-7)
    as_others_write = re.sub(b"BIG|LITTLE", b"", header).replace(b" = ", b"=").replace(b"\n", b"\r\n")
    assert_allclose(load_bytes(tmp_path, as_others_write + b"END_HEADER\r\n" + data), found, atol=1e-15)


@pytest.mark.parametrize("precision", [32, 64])
def test_workers_write_and_read_an_ildg_file(client, tmp_path, precision):
    qcd.save(twins.gauge(LINKS, (1, 1, 2, 2)), tmp_path / "cfg", precision=precision)
    stored = LINKS.astype(f">c{precision // 4}")
    sums = rotated(zlib.crc32(site.tobytes()) for site in stored.reshape(-1, 36))
    assert "<suma>{:08x}</suma><sumb>{:08x}</sumb>".format(*sums).encode() in (tmp_path / "cfg").read_bytes()
    assert_array_equal(qcd.load(tmp_path / "cfg", blocks=(2, 1, 1, 1)), stored)
    assert [path.name for path in tmp_path.iterdir()] == ["cfg"]


@pytest.mark.parametrize("order", "<>")
def test_milc_files_load_in_either_byte_order_and_in_short_runs(tmp_path, order, monkeypatch):
    monkeypatch.setattr("hpcflow.qcd.io.site_storage._RUN_BYTES", 5000)
    assert_array_equal(load_bytes(tmp_path, milc_bytes(LINKS, order)), LINKS.astype(np.complex64))


@pytest.mark.parametrize("format", ["ildg", "nersc", "milc"])
def test_damage_is_named(folder, format):
    data = (folder / format).read_bytes()
    flipped = bytearray(data)
    flipped[read_header(folder / format).offset + 7] ^= 1
    for changed, message in [(flipped, "checksum"), (data[:-20], "truncated"), (gzip.compress(data), "unpack")]:
        with pytest.raises(InputError, match=message):
            load_bytes(folder, changed)
    with pytest.raises(InputError, match="leave dims out"):
        qcd.load(folder / format, (4, 2, 3, 2))


@pytest.mark.parametrize(("factor", "message"), [(1.001, "from SU"), (1j, "from SU"), (np.nan, "not finite")])
def test_one_link_far_from_su3_is_refused_despite_a_right_checksum(tmp_path, factor, message):
    links = LINKS.copy()
    links[-1, -1, -1, -1, -1] *= factor
    with pytest.raises(InputError, match=message):
        load_bytes(tmp_path, milc_bytes(links), blocks=(1, 1, 1, 2))


def test_swapped_extents_in_a_nersc_header_are_caught_by_its_plaquette(folder):
    data = (folder / "nersc").read_bytes().replace(b"_1 = 2", b"_1 = 3").replace(b"_2 = 3", b"_2 = 2")
    with pytest.raises(InputError, match="plaquette"):
        load_bytes(folder, data)


@pytest.mark.parametrize("extent", [2**8, 2**31 - 1, -4, 0])
def test_a_huge_header_is_refused_before_allocating(tmp_path, extent):
    tracemalloc.start()
    with pytest.raises(InputError, match=r"truncated|limit|positive"):
        load_bytes(tmp_path, struct.pack(">5i76x", 20103, *[extent] * 4) + bytes(288))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22


def test_what_is_no_gauge_file_is_refused(tmp_path):
    for data, message in [(b"", "empty"), (b"version https://git-lfs", "expected an ILDG")]:
        with pytest.raises(InputError, match=message):
            load_bytes(tmp_path, data)
    for path, message in [(tmp_path, "not a regular file"), (tmp_path / "absent", "No such file")]:
        with pytest.raises(InputError, match=message):
            qcd.load(path)
    with pytest.raises(InputError, match="cannot write"):
        qcd.save(qcd.Gauge(LINKS), tmp_path / "absent/cfg")


@pytest.mark.parametrize("format", ["ildg", "nersc", "milc"])
@settings(max_examples=150)
@given(data=st.data())
def test_a_mangled_file_is_refused_or_gives_the_same_links(folder, format, data):
    original, layout = (folder / format).read_bytes(), read_header(folder / format)
    end = layout.offset + layout.nbytes
    start = data.draw(st.integers(0, layout.offset) | st.integers(0, len(original)) | st.integers(end, len(original)))
    new = data.draw(st.binary(max_size=8) | st.text("0123456789-<>/= \n", max_size=8).map(str.encode))
    length = data.draw(st.sampled_from([len(new), len(new), 0, 1, len(original)]))
    try:
        found = load_bytes(folder, original[:start] + new + original[start + length :])
    except InputError as error:
        assert "changed" in str(error)
    else:
        assert_array_equal(found, LINKS.astype(layout.dtype))


def test_an_ildg_file_of_two_rows_loads(tmp_path):
    def record(name, data):
        return struct.pack(">IHHQ128s", 0x456789AB, 1, 0, len(data), name) + data + bytes(-len(data) % 8)

    xml = b"<field> su3gauge </field><rows>2</rows><precision>64</precision><lx>2</lx><ly>3</ly><lz>2</lz><lt>4</lt>\0"
    data = record(b"ildg-format", xml) + record(b"ildg-binary-data", LINKS[..., :2, :].astype(">c16").tobytes())
    assert_allclose(load_bytes(tmp_path, data), LINKS, atol=1e-14)
    with pytest.raises(InputError, match=r"holds SU\(2\)"):
        load_bytes(tmp_path, data.replace(b"su3gauge", b"su2gauge"))


def lime_bytes(records):
    headers = (struct.pack(">IHHQ128s", 0x456789AB, 1, 0, len(data), name) for name, data in records.items())
    return b"".join(head + data + bytes(-len(data) % 8) for head, data in zip(headers, records.values(), strict=True))


def scidac_bytes(datatype, links, record=b"scidac-binary-data"):
    return lime_bytes(
        {
            b"scidac-private-file-xml": b"<scidacFile><dims>2 3 2 4 </dims></scidacFile>\0",
            b"scidac-private-record-xml": f"<datatype>{datatype}</datatype><precision>D</precision>\0".encode(),
            record: links.astype(">c16").tobytes(),
        }
    )


@pytest.mark.parametrize(
    ("datatype", "record"),
    [
        ("GRID_D_LorentzVector4_ColourMatrix3", b"ildg-binary-data"),
        ("QUDA_DNc3_GaugeField", b"scidac-binary-data"),
        ("USQCD_D3_ColorMatrix", b"scidac-binary-data"),
    ],
)
def test_each_programs_name_for_a_gauge_field_is_read(tmp_path, datatype, record):
    assert_array_equal(load_bytes(tmp_path, scidac_bytes(datatype, LINKS, record)), LINKS)


SU2 = np.broadcast_to(np.eye(2), (*LINKS.shape[:5], 2, 2))
NERSC = "BEGIN_HEADER\nDATATYPE = {}\n" + "".join(f"DIMENSION_{k} = {n}\n" for k, n in enumerate(DIMS, 1))


@pytest.mark.parametrize(
    "data",
    [
        scidac_bytes("QDP_D2_ColorMatrix", SU2),
        scidac_bytes("GRID_D_LorentzVector4_ColourMatrix2", SU2),
        scidac_bytes("QUDA_DNc2_GaugeField", SU2),
        scidac_bytes("Lattice", SU2),
        lime_bytes({b"ildg-binary-data": SU2.astype(">c8").tobytes()}),
        milc_bytes(np.ascontiguousarray(SU2)),
        (NERSC.format("4D_SU2_GAUGE") + "END_HEADER\n").encode() + SU2.astype(">c8").tobytes(),
        (NERSC.format("4D_SU3_GAUGE_3x3") + "END_HEADER\n").encode() + SU2.astype(">c8").tobytes(),
    ],
    ids=range(8),
)
def test_a_whole_su2_file_is_called_that(tmp_path, data):
    with pytest.raises(InputError, match=r"holds SU\(2\)") as refused:
        load_bytes(tmp_path, data, dims=DIMS)
    assert "truncated" not in str(refused.value)


def test_other_whole_lime_files_are_not_called_truncated(tmp_path):
    with pytest.raises(InputError, match="holds a 'GRID_D_SpinMatrix4_ColourMatrix3'"):
        load_bytes(tmp_path, scidac_bytes("GRID_D_SpinMatrix4_ColourMatrix3", LINKS))
    with pytest.raises(InputError, match="header does not fit its data"):
        load_bytes(tmp_path, scidac_bytes("QDP_D3_ColorMatrix", LINKS[..., 0, :, :]))


def test_an_ildg_file_has_the_records_that_grid_insists_on(folder):
    data, names = (folder / "ildg").read_bytes(), []
    while data:
        *_, length, name = struct.unpack_from(">IHHQ128s", data)
        names.append(name.rstrip(b"\0").decode())
        data = data[144 + length + -length % 8 :]
    assert names[-4:] == ["ildg-format", "ildg-data-lfn", "ildg-binary-data", "scidac-checksum"]
