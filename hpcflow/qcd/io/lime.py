"""ILDG and SciDAC files: LIME records of XML around one record of big-endian links or quarks."""

from __future__ import annotations

import math
import re
import struct
from typing import BinaryIO

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io.site_storage import SiteStorage, other_group

MAGIC = bytes.fromhex("456789ab")
_HEADER = struct.Struct(">4sHHQ128s")
_BEGINS, _ENDS = 0x8000, 0x4000
_DATA = ("ildg-binary-data", "scidac-binary-data")
_PRIVATE_RECORD = "scidac-private-record-xml"
_MOST_RECORDS, _LONGEST_XML = 1000, 2**16
_GAUGE_FIELD = re.compile(r"su\d+gauge|colou?rmatrix|gaugefield|lattice", re.IGNORECASE)
_COLOURS = re.compile(r"(?:^su|_[FD]|_[FD]Nc|ColourMatrix)(\d{1,3})", re.IGNORECASE)
"""As in su3gauge, QDP_F3_ColorMatrix, QUDA_DNc3_GaugeField and GRID_D_LorentzVector4_ColourMatrix3."""


def _records(file: BinaryIO, size: int) -> dict[str, list[tuple[int, int]]]:
    """The offset and length of each record, by its type."""
    records: dict[str, list[tuple[int, int]]] = {}
    offset = 0
    for _ in range(_MOST_RECORDS):
        if offset >= size:
            return records
        file.seek(offset)
        header = file.read(_HEADER.size)
        if not MAGIC.startswith(header[:4]):
            raise InputError(f"no LIME record begins at byte {offset:,}, where one should: it is damaged")
        *_, length, name = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if (end := offset + _HEADER.size + length) > size:
            raise InputError(
                f"it has {size:,} bytes, but a LIME record reaches to byte {end:,}: it is truncated, so copy it again"
            )
        records.setdefault(name.partition(b"\0")[0].decode("latin-1"), []).append((offset + _HEADER.size, length))
        offset = end + -length % 8
    raise InputError(f"it has over {_MOST_RECORDS} LIME records, but a lattice field has a few")


class LimeFile:
    """The records of a file, and the values in those that are XML."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.file, self.records = file, _records(file, size)

    def text(self, record: str) -> str:
        offset, length = self.records.get(record, [(0, 0)])[-1]
        self.file.seek(offset)
        return self.file.read(min(length, _LONGEST_XML)).decode("latin-1")

    def tag(self, record: str, name: str) -> str | None:
        """The text of an XML element. Real files have ill-formed XML, which a parser would refuse."""
        found = re.search(f"<{name}>([^<]*)</", self.text(record))
        return found[1].strip() if found else None

    def integers(self, record: str, *names: str, base: int = 10) -> list[int]:
        try:
            return [int(word, base) for name in names for word in (self.tag(record, name) or "missing").split()]
        except ValueError:
            raise InputError(f"its {record} record lacks a readable {', '.join(names)}: it is damaged") from None

    def data(self, expected: str) -> tuple[str, int, int]:
        """The type, offset and length of the one binary record."""
        data = [(kind, *place) for kind in _DATA for place in self.records.get(kind, [])]
        if len(data) != 1:
            advice = "it is another kind of LIME file" if data else "it is truncated, or another kind of LIME file"
            raise InputError(f"it has {len(data)} records of binary data, but {expected} has one: {advice}")
        return data[0]

    def checksum(self) -> tuple[int, ...] | None:
        has_one = "scidac-checksum" in self.records
        return tuple(self.integers("scidac-checksum", "suma", "sumb", base=16)) if has_one else None

    def holds_propagator(self) -> bool:
        """Whether its record is QDP++'s LatticePropagator, which has no datatype of its own but is told by its size."""
        datatype, precision, size = (self.tag(_PRIVATE_RECORD, name) for name in ("datatype", "precision", "typesize"))
        return datatype == "Lattice" and (precision, size) in (("F", "1152"), ("D", "2304"))


def read_header(file: BinaryIO, size: int, dims: tuple[int, ...] | None) -> SiteStorage:
    lime = LimeFile(file, size)
    records, tag, integers = lime.records, lime.tag, lime.integers
    kind, offset, length = lime.data("a gauge file")
    if lime.holds_propagator():
        raise InputError("it holds a propagator: read it with qcd.load_propagator")
    _require_su3_links(tag("ildg-format", "field") or tag(_PRIVATE_RECORD, "datatype") or "su3gauge")
    if "ildg-format" in records:
        dims = check_dims(integers("ildg-format", "lx", "ly", "lz", "lt"))
    elif "scidac-private-file-xml" in records:
        dims = check_dims(integers("scidac-private-file-xml", "dims"))
    elif dims is None:
        raise InputError("it does not say how large its lattice is: give dims, as [x, y, z, t]")
    rows = 2 if tag("ildg-format", "rows") == "2" else 3
    precision = tag("ildg-format", "precision") or tag(_PRIVATE_RECORD, "precision")
    single = precision in ("32", "F") if precision else length / (32 * math.prod(dims)) in (3 * rows, 2 * 2)
    name = "ILDG" if kind == _DATA[0] else "SciDAC"
    storage = SiteStorage(name, dims, np.dtype(">c8" if single else ">c16"), (4, rows, 3), offset, lime.checksum())
    storage.require_size(length, is_whole=True)
    return storage


def read_propagator_header(file: BinaryIO, size: int) -> tuple[SiteStorage, str]:
    """How a SciDAC file stores its propagator, and the XML that describes it."""
    lime = LimeFile(file, size)
    _, offset, length = lime.data("a propagator as Chroma writes it")
    if not lime.holds_propagator():
        found = lime.tag("ildg-format", "field") or lime.tag(_PRIVATE_RECORD, "datatype") or "field of unknown type"
        raise InputError(f"it holds a {found[:40]!r}, but expected a LatticePropagator, as Chroma and QDP++ write it")
    dtype = np.dtype(">c8" if lime.tag(_PRIVATE_RECORD, "precision") == "F" else ">c16")
    dims = check_dims(lime.integers("scidac-private-file-xml", "dims"))
    if lime.tag("scidac-private-file-xml", "volfmt") not in ("0", None):
        raise InputError("it is one of several parts: write it with the file_volfmt SINGLEFILE")
    storage = SiteStorage("SciDAC", dims, dtype, (4, 4, 3, 3), offset, lime.checksum())
    storage.require_size(length, is_whole=True)
    return storage, lime.text("scidac-record-xml")


def _require_su3_links(content: str) -> None:
    """`content` is ILDG's name for the field, or a SciDAC record's datatype, which each program spells its own way."""
    if not _GAUGE_FIELD.search(content) or "spin" in content.lower():
        raise InputError(f"it holds a {content[:40]!r}, but expected an SU(3) gauge field")
    if (colours := _COLOURS.search(content)) and colours[1] != "3":
        raise InputError(other_group(colours[1]))


def _header(name: str, length: int, flags: int = 0) -> bytes:
    return _HEADER.pack(MAGIC, 1, flags, length, name.encode())


def _text(name: str, text: str, flags: int = 0) -> bytes:
    data = text.encode()
    return _header(name, len(data), flags) + data + bytes(-len(data) % 8)


def tags(**contents: object) -> str:
    """An XML element for each keyword."""
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in contents.items())


def _xml(name: str, root: str, flags: int = 0, attributes: str = "", **contents: object) -> bytes:
    return _text(name, f'<?xml version="1.0" encoding="UTF-8"?><{root}{attributes}>{tags(**contents)}</{root}>', flags)


def _opening(storage: SiteStorage, file_root: str, datatype: str, spins: int, count: int) -> bytes:
    """QIO's records up to the user's own description of the field. `datatype` may have {} for the precision."""
    letter, dims = "F" if storage.dtype.itemsize == 8 else "D", " ".join(map(str, storage.dims))
    record = {"version": "1.1", "date": "", "recordtype": 0, "datatype": datatype.format(letter), "precision": letter}
    record |= {"colors": 3, "spins": spins, "typesize": storage.site_bytes // count, "datacount": count}
    return (
        _xml("scidac-private-file-xml", "scidacFile", _BEGINS, version="1.1", spacetime=4, dims=dims, volfmt=0)
        + _xml("scidac-file-xml", file_root, _ENDS, creator="hpcflow")
        + _xml(_PRIVATE_RECORD, "scidacRecord", _BEGINS, "", **record)
    )


def _sums(storage: SiteStorage) -> list[str]:
    assert storage.checksum is not None
    return [f"{word:08x}" for word in storage.checksum]


def _closing(storage: SiteStorage) -> bytes:
    suma, sumb = _sums(storage)
    return _xml("scidac-checksum", "scidacChecksum", _ENDS, version="1.0", suma=suma, sumb=sumb)


def header_and_trailer(storage: SiteStorage) -> tuple[bytes, bytes]:
    """The bytes before the links and after them: the records that Grid and QIO, and so Chroma and MILC, expect.

    Their length does not depend on the checksum. The file is in no catalogue, so its logical name is made from that.
    """
    x, y, z, t = storage.dims
    ildg = {"version": "1.0", "field": "su3gauge", "precision": 4 * storage.dtype.itemsize}
    before = [
        _opening(storage, "info", "QDP_{}3_ColorMatrix", spins=1, count=4),
        _xml("scidac-record-xml", "info", plaquette=f"{storage.plaquette:.15f}"),
        _xml("ildg-format", "ildgFormat", 0, ' xmlns="http://www.lqcd.org/ildg"', **ildg, lx=x, ly=y, lz=z, lt=t),
        _text("ildg-data-lfn", f"lfn://hpcflow/{''.join(_sums(storage))}"),
        _header(_DATA[0], storage.nbytes),
    ]
    return b"".join(before), _closing(storage)


def propagator_header_and_trailer(description: str, storage: SiteStorage) -> tuple[bytes, bytes]:
    """The bytes around a propagator, as QDP++ writes a LatticePropagator with this XML."""
    before = _opening(storage, "propagator", "Lattice", spins=4, count=1) + _text("scidac-record-xml", description)
    return before + _header(_DATA[1], storage.nbytes), _closing(storage)
