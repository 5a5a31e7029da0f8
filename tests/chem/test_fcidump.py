import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcflow import chem
from hpcflow.errors import InputError
from tests.chem.twins import fcidump_text, molecule

ONE, TWO, HF = molecule(3, 1)
TEXT = fcidump_text(ONE, TWO, 2)
HEADER, BODY = TEXT.split("&END\n")
LINES = BODY.splitlines(keepends=True)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("fcidump") / "FCIDUMP"

    def read(contents, **options):
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return chem.fcidump(path, **options)

    return read


SPELLINGS = {
    "as written": TEXT,
    "Windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "no last newline": TEXT.rstrip(),
    "slash": TEXT.replace("&END", " /"),
    "dollars": TEXT.replace("&", "$"),
    "one line without commas": "&fci norb = 3 nelec = 2 ms2 = 0 uhf=.false. orbsym=1 1 1 /\n" + BODY,
    "Fortran exponents": HEADER + "/\n" + BODY.replace("e", "D") + "0.1-100 1 0 0 0\n",
    "commas and tabs": HEADER + "/\n" + BODY.replace(" ", ",\t"),
    "comments": "# water, 1/2\n" + TEXT.replace("ISYM=1,", "! NORB=7 /").replace("&END\n", "&END\n\n! two\n"),
    "core first": HEADER + "/\n" + "".join(LINES[::-1]),
    "listed twice": TEXT + re.sub(r"(\d) (\d) ([1-9]) (\d)\n", r"\4 \3 \1 \2\n", BODY),
    "orbital energies": TEXT + "-7.0 1 0 0 0\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(read, spelling):
    found = read(SPELLINGS[spelling])
    assert found.hf == pytest.approx(HF + 1.25, abs=1e-12)
    np.testing.assert_allclose(found.ovvv, TWO[:1, 1:, 1:, 1:], atol=1e-15)


REFUSALS = [
    (TEXT.replace("MS2=0", "MS2=2"), "MS2=2, but only closed shells"),
    (TEXT.replace("ISYM=1", "UHF=.TRUE."), "only closed shells"),
    (TEXT.replace("ISYM=1", "IUHF=1"), "only closed shells"),
    (TEXT.replace("NELEC=2", "NELEC=3"), "odd NELEC=3"),
    (TEXT.replace("NELEC=2", "NELEC=8"), "hold 2 to 6"),
    (TEXT.replace("NELEC=2,", ""), "whole number for NELEC"),
    (TEXT.replace("ISYM=1", "NORB=4"), "NORB twice"),
    (TEXT.replace("NORB=3", "NORB=2"), "line 10: orbitals count from 1 to NORB=2"),
    (TEXT.replace("NORB=3", "NORB=4"), "no integral of orbital 4"),
    (TEXT + "0.5 1 1 1 1\n", "integral 1 1 1 1 as both"),
    (TEXT + "0.0 0 0 0 0\n", "integral 0 0 0 0 as both"),
    (TEXT + "(0.5,0.1) 1 1 1 1\n", "line 32: expected a real number"),
    (TEXT + "0,5 1 1 1 1\n", "decimal point"),
    (TEXT + "nan 1 1 1 1\n", "finite"),
    (TEXT + "0.5 0 1 1 1\n", "counted from 1"),
    (HEADER + "/\n" + "".join(LINES[:1] + LINES[2:]), "or integrals are missing"),
    (TEXT.encode("utf-16"), "not UTF-8"),
    (BODY, "no header"),
]


@pytest.mark.parametrize(("text", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusals(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize("options", [{"frozen": 2}, {"occupied": [4]}, {"occupied": [1, 1]}])
def test_impossible_choices(read, options):
    with pytest.raises(InputError, match=next(iter(options))):
        read(TEXT, **options)


def test_a_file_cut_anywhere_is_refused(read):
    for length in range(0, len(TEXT) - 1, 3):
        with pytest.raises(InputError, match="cut short"):
            read(TEXT[:length])


@pytest.mark.parametrize("orbitals", [150, 512, 10**6, 10**30])
def test_a_header_that_claims_a_huge_size_allocates_nothing(read, orbitals):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="NORB"):
            read(TEXT.replace("NORB=3", f"NORB={orbitals}"))
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**6
    finally:
        tracemalloc.stop()


JUNK = st.binary(max_size=4) | st.text("0123456789 \n.,-+eD&/=!", max_size=5).map(str.encode)


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 50) | st.integers(0, len(TEXT)), st.integers(0, 6), JUNK), min_size=1, max_size=3)
)
def test_damage_gives_integrals_or_a_message(read, edits):
    data = TEXT.encode()
    for start, length, junk in edits:
        data = data[:start] + junk + data[start + length :]
    try:
        assert np.isfinite(read(data).hf)
    except InputError as error:
        assert len(str(error)) < 500


def test_an_integral_on_the_headers_last_line_is_not_dropped(tmp_path):
    (path := tmp_path / "joined.fcidump").write_text("&FCI NORB=1,NELEC=2 &END 0.5 1 1 1 1\n-1 1 1 0 0\n0 0 0 0 0\n")
    with pytest.raises(InputError, match="after its header's end on line 1"):
        chem.fcidump(path)


@pytest.mark.parametrize("orbitals", [2, 3])
def test_physicists_order_is_refused_where_it_breaks_no_symmetry(read, orbitals):
    one, (p, q), two = np.diag(np.arange(orbitals) - 2.0), np.indices((orbitals,) * 2), np.zeros((orbitals,) * 4)
    two[p, q, p, q] = two[p, q, q, p] = 0.18
    two[p, p, q, q] = 0.66
    text = fcidump_text(one, two, 2)
    assert read(text).hf == pytest.approx(1.25 - 4 + 0.66)
    with pytest.raises(InputError, match="physicists' order"):
        read(re.sub(r"([1-9]) ([1-9]) (\d)\n", r"\2 \1 \3\n", text))


def test_a_file_without_two_electron_integrals_is_refused(read):
    with pytest.raises(InputError, match="no two-electron integrals"):
        read(HEADER + "/\n" + "".join(line for line in LINES if line.endswith(" 0 0\n")))
