"""ILDG and SciDAC files: LIME records of XML around one record of big-endian links."""

from __future__ import annotations

import math
import re
import struct
from typing import BinaryIO

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io.link_storage import LinkStorage, other_group

MAGIC = bytes.fromhex("456789ab")
_HEADER = struct.Struct(">4sHHQ128s")
_BEGINS, _ENDS = 0x8000, 0x4000
_LINKS = ("ildg-binary-data", "scidac-binary-data")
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
    raise InputError(f"it has over {_MOST_RECORDS} LIME records, but a gauge file has a few")


def read_header(file: BinaryIO, size: int, dims: tuple[int, ...] | None) -> LinkStorage:
    records = _records(file, size)

    def tag(record: str, name: str) -> str | None:
        """The text of an XML element. Real files have ill-formed XML, which a parser would refuse."""
        if record not in records:
            return None
        offset, length = records[record][-1]
        file.seek(offset)
        found = re.search(f"<{name}>([^<]*)</", file.read(min(length, _LONGEST_XML)).decode("latin-1"))
        return found[1].strip() if found else None

    def integers(record: str, *names: str, base: int = 10) -> list[int]:
        try:
            return [int(word, base) for name in names for word in (tag(record, name) or "missing").split()]
        except ValueError:
            raise InputError(f"its {record} record lacks a readable {', '.join(names)}: it is damaged") from None

    data = [(kind, *place) for kind in _LINKS for place in records.get(kind, [])]
    if len(data) != 1:
        advice = "it is another kind of LIME file" if data else "it is truncated, or another kind of LIME file"
        raise InputError(f"it has {len(data)} records of binary data, but a gauge file has one: {advice}")
    kind, offset, length = data[0]
    content = tag("ildg-format", "field") or tag("scidac-private-record-xml", "datatype") or "su3gauge"
    _require_su3_links(content)
    if "ildg-format" in records:
        dims = check_dims(integers("ildg-format", "lx", "ly", "lz", "lt"))
    elif "scidac-private-file-xml" in records:
        dims = check_dims(integers("scidac-private-file-xml", "dims"))
    elif dims is None:
        raise InputError("it does not say how large its lattice is: give dims, as [x, y, z, t]")
    rows = 2 if tag("ildg-format", "rows") == "2" else 3
    precision = tag("ildg-format", "precision") or tag("scidac-private-record-xml", "precision")
    single = precision in ("32", "F") if precision else length / (32 * math.prod(dims)) in (3 * rows, 2 * 2)
    checksum = tuple(integers("scidac-checksum", "suma", "sumb", base=16)) if "scidac-checksum" in records else None
    name = "ILDG" if kind == _LINKS[0] else "SciDAC"
    storage = LinkStorage(name, dims, np.dtype(">c8" if single else ">c16"), rows, offset, checksum)
    storage.require_size(length, is_whole=True)
    return storage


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


def _xml(name: str, root: str, flags: int = 0, attributes: str = "", **tags: object) -> bytes:
    body = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags.items())
    return _text(name, f'<?xml version="1.0" encoding="UTF-8"?><{root}{attributes}>{body}</{root}>', flags)


def header_and_trailer(storage: LinkStorage) -> tuple[bytes, bytes]:
    """The bytes before the links and after them: the records that Grid and QIO, and so Chroma and MILC, expect.

    Their length does not depend on the checksum. The file is in no catalogue, so its logical name is made from that.
    """
    assert storage.checksum is not None
    letter, (x, y, z, t) = "F" if storage.dtype.itemsize == 8 else "D", storage.dims
    record = {"version": "1.1", "date": "", "recordtype": 0, "datatype": f"QDP_{letter}3_ColorMatrix"}
    record |= {"precision": letter, "colors": 3, "spins": 1, "typesize": storage.site_bytes // 4, "datacount": 4}
    ildg = {"version": "1.0", "field": "su3gauge", "precision": 4 * storage.dtype.itemsize}
    suma, sumb = (f"{word:08x}" for word in storage.checksum)
    before = [
        _xml(
            "scidac-private-file-xml",
            "scidacFile",
            _BEGINS,
            version="1.1",
            spacetime=4,
            dims=f"{x} {y} {z} {t}",
            volfmt=0,
        ),
        _xml("scidac-file-xml", "info", _ENDS, creator="hpcflow"),
        _xml("scidac-private-record-xml", "scidacRecord", _BEGINS, "", **record),
        _xml("scidac-record-xml", "info", plaquette=f"{storage.plaquette:.15f}"),
        _xml("ildg-format", "ildgFormat", 0, ' xmlns="http://www.lqcd.org/ildg"', **ildg, lx=x, ly=y, lz=z, lt=t),
        _text("ildg-data-lfn", f"lfn://hpcflow/{suma}{sumb}"),
        _header(_LINKS[0], storage.nbytes),
    ]
    return b"".join(before), _xml("scidac-checksum", "scidacChecksum", _ENDS, version="1.0", suma=suma, sumb=sumb)
