"""The FCIDUMP format: a Fortran namelist, then lines of a value and four orbitals, which count from 1."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import psutil
from numpy.typing import NDArray

from hpcflow.chem.conventions import ROUNDING, require_chemists_order, require_real_orbitals
from hpcflow.errors import InputError

MAX_ORBITALS = 512
TRANSFORM_NOISE = 1e-4
"""How far (pq|rs) and (rs|pq) may differ. Their rounding errors grow as the fourth power of the orbitals'
coefficients, which reach a thousand in a diffuse basis."""
_LONGEST_HEADER = 2**20
_LINES_AT_ONCE = 2**16
_END = re.compile(r"[&$]\s*END\b|[/&$]\s*$", re.IGNORECASE)
_FORTRAN = str.maketrans("Dd,;!\N{MINUS SIGN}", "ee  #-")
_BARE_EXPONENT = re.compile(r"-(?<=\d-)(?=\d{3}\s)")
"""Fortran writes an exponent of three digits without its E, as in 1.5-100."""
_OPEN_SHELL = "only closed shells in restricted orbitals are supported"
_REFUSED = {
    "MS2": _OPEN_SHELL,
    "UHF": _OPEN_SHELL,
    "IUHF": _OPEN_SHELL,
    "TREL": "relativistic integrals are not supported",
    "ST": "similarity-transformed integrals lack the usual symmetry, and are not supported",
}


@dataclass(frozen=True)
class FcidumpHeader:
    orbitals: int
    electrons: int
    lines: int

    @property
    def peak_bytes(self) -> int:
        """The memory for reading the file: the packed integrals, and the largest block twice while it is rotated."""
        return 8 * (self.orbitals**4 // 4 + 2 * self.orbitals**4)


@dataclass(frozen=True)
class Hamiltonian:
    """The integrals over all orbitals.

    `one[p, q]` is h[p,q], and `two[pair(p, q), pair(r, s)]` is (pq|rs). `energies` are the orbital energies, if the
    source gives them.
    """

    electrons: int
    core: float
    one: NDArray[np.float64]
    two: NDArray[np.float64]
    energies: NDArray[np.float64] | None = None


def pair(p: Any, q: Any) -> Any:
    """The place of (p, q) or (q, p) in a lower triangle."""
    high = np.maximum(p, q)
    return high * (high + 1) // 2 + np.minimum(p, q)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """An open file, whose name is put at the start of any error from reading it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except InputError as error:
        raise InputError(f"'{path}' {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"'{path}' is not UTF-8 text: unpack it if it is compressed, or save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}") from None


def _header(file: TextIO) -> FcidumpHeader:
    text, size = list[str](), 0
    while not (text and _END.search(text[-1])):
        line = file.readline(_LONGEST_HEADER)
        if not line or (size := size + len(line)) >= _LONGEST_HEADER:
            raise InputError("has no header from &FCI to &END or /: it is no FCIDUMP file, or it is cut short")
        text.append(re.split("[!#]", line)[0].rstrip())
    if re.search(r"\d", rest := _END.split(text[-1], maxsplit=1)[1]):
        raise InputError(f"has {rest.strip()[:80]!r} after its header's end on line {len(text)}: start a new line")
    found: dict[str, str] = {}
    for key, value in re.findall(r"\b([A-Z]\w*)\s*=\s*([^\s,;/&$]*)", " ".join(text).upper()):
        if found.setdefault(key, value) != value:
            raise InputError(f"gives {key} twice in its header, as {found[key]:.20} and {value:.20}")
    for key, why in _REFUSED.items():
        if not re.fullmatch(r"[+-]?0+|\.?F.*", found.get(key, "0")):
            raise InputError(f"has {key}={found[key]:.20}, but {why}")
    for key in ("NORB", "NELEC"):
        if not re.fullmatch(r"\+?[0-9]{1,18}", found.get(key, "")):
            raise InputError(f"needs a whole number for {key} in its header, but has {found.get(key) or 'none':.20}")
    header = FcidumpHeader(int(found["NORB"]), int(found["NELEC"]), len(text))
    if not 1 <= header.orbitals <= MAX_ORBITALS:
        raise InputError(f"has NORB={header.orbitals}, but the limits are 1 and {MAX_ORBITALS}")
    if header.electrons % 2:
        raise InputError(f"has an odd NELEC={header.electrons}, but {_OPEN_SHELL}")
    if not 0 < header.electrons <= 2 * header.orbitals:
        raise InputError(f"has NELEC={header.electrons}, but its orbitals hold 2 to {2 * header.orbitals} electrons")
    return header


def read_header(path: Path) -> FcidumpHeader:
    with _opened(path) as file:
        return _header(file)


def _rows(text: str, orbitals: int) -> NDArray[np.float64]:
    """Lines of a value and four orbitals as an array. If a line is bad, a `ValueError` says why, but not which."""
    text = _BARE_EXPONENT.sub("e-", text.translate(_FORTRAN))
    try:
        with warnings.catch_warnings(action="ignore"):
            rows = np.loadtxt(io.StringIO(text), ndmin=2)
        rows = rows.reshape(len(rows), 5)
    except ValueError:
        raise ValueError("expected a real number, with a decimal point, and four orbitals") from None
    indices = rows[:, 1:]
    if not np.isfinite(rows).all() or np.abs(rows).max(initial=0) > 1e12:
        raise ValueError("expected finite numbers, below 1e12")
    if ((indices < 0) | (indices > orbitals) | (indices != np.floor(indices))).any():
        raise ValueError(f"orbitals count from 1 to NORB={orbitals}")
    if not np.isin((indices > 0) @ [8, 4, 2, 1], [0b1111, 0b1100, 0b1000, 0]).all():
        raise ValueError("expected the orbitals 'i j k l', 'i j 0 0', 'i 0 0 0' or '0 0 0 0', counted from 1")
    return rows


def _batch(lines: list[str], first: int, orbitals: int) -> NDArray[np.float64]:
    """The rows of some lines, which start at line `first` of the file. A bad line is found by bisection."""
    try:
        return _rows("".join(lines), orbitals)
    except ValueError as error:
        if len(lines) == 1:
            cut = "" if lines[0].endswith("\n") else "; the file may be cut short"
            raise InputError(f"has {lines[0].strip()[:80]!r} on line {first}: {error}{cut}") from None
    half = len(lines) // 2
    return np.concatenate([_batch(lines[:half], first, orbitals), _batch(lines[half:], first + half, orbitals)])


def _symmetric(size: int, places: Any, values: Any, indices: Any, noise: float = ROUNDING) -> NDArray[np.float64]:
    """The symmetric matrix with these values at these places.

    A file may list an integral in several of its equivalent orders, and must then agree with itself. An element and its
    mirror image may differ by `noise`.
    """

    def first_conflict(kept: Any, tolerance: float) -> int | None:
        return next(iter(np.flatnonzero(abs(kept - values) > tolerance * (1 + abs(values)))[:1].tolist()), None)

    def fill() -> Any:
        matrix[high, low] = values
        matrix[low, high] = kept = matrix[high, low]
        return kept

    matrix, high, low = np.zeros((size, size)), np.maximum(*places), np.minimum(*places)
    if first_conflict(fill(), ROUNDING) is not None:
        matrix[*places] = values
        for kept, tolerance in ((matrix[*places], ROUNDING), (fill(), noise)):
            if (first := first_conflict(kept, tolerance)) is not None:
                raise InputError(
                    f"gives the integral {' '.join(map(str, indices[first]))} as both {values[first]} and "
                    f"{kept[first]}: expected one set of real, restricted orbitals, in chemists' order. Complex "
                    "orbitals, as of definite Lz or momentum, are not supported"
                )
    return matrix


def _core_energy(values: Any, indices: Any, given: float | None) -> float:
    if not len(values):
        if given is None:
            raise InputError(
                "has no line of the core energy, which ends in '0 0 0 0'. Either it is cut short, or its writer "
                "leaves that line out, as some do for models: then give the energy, as in `core: 0`"
            )
        return given
    found = _symmetric(1, indices.T[:2], values, indices).item()
    if given is not None and abs(given - found) > ROUNDING:
        raise InputError(f"has the core energy {found}, but `core` is {given}: leave `core` out")
    return found


def _orbital_energies(size: int, values: Any, indices: Any) -> NDArray[np.float64] | None:
    energies = np.full(size, np.nan)
    energies[indices[:, 0] - 1] = values
    return None if np.isnan(energies).any() else energies


def read_hamiltonian(path: Path, core: float | None = None) -> Hamiltonian:
    """Read a whole FCIDUMP file. `core` is the core energy, for a file that has no line for it."""
    with _opened(path) as file:
        header = _header(file)
        size, line, values, orbitals = header.orbitals, header.lines + 1, [np.empty(0)], [np.empty((0, 4), np.int32)]
        if header.peak_bytes > (memory := psutil.virtual_memory().total):
            raise InputError(f"has NORB={size}, which takes {header.peak_bytes:,} bytes, but there are {memory:,}")
        while lines := list(islice(file, _LINES_AT_ONCE)):
            rows, line = _batch(lines, line, size), line + len(lines)
            values.append(rows[:, 0].copy())
            orbitals.append(rows[:, 1:].astype(np.int32))
        value, indices = np.concatenate(values), np.concatenate(orbitals)
        del values, orbitals
        counts = np.count_nonzero(indices, axis=1)
        two, one, energy, constant = (counts == count for count in (4, 2, 1, 0))
        for name, found in {"one-electron": one, "two-electron": two}.items():
            if not found.any():
                raise InputError(f"has no {name} integrals and so seems to be cut short")
        core = _core_energy(value[constant], indices[constant], core)
        if (absent := np.setdiff1d(np.arange(1, size + 1), indices[one | two])).size:
            raise InputError(f"has NORB={size}, but no integral of orbital {absent[0]}")
        p, q, r, s = listed = indices[two].T - 1
        hamiltonian = Hamiltonian(
            header.electrons,
            core,
            _symmetric(size, indices[one].T[:2] - 1, value[one], indices[one]),
            _symmetric(size * (size + 1) // 2, (pair(p, q), pair(r, s)), value[two], indices[two], TRANSFORM_NOISE),
            _orbital_energies(size, value[energy], indices[energy]),
        )
        pairs = pair(*np.indices((size, size)))
        coulomb, exchange = hamiltonian.two[np.ix_(pairs.diagonal(), pairs.diagonal())], hamiltonian.two[pairs, pairs]
        require_chemists_order(coulomb, exchange)
        require_real_orbitals(hamiltonian.one, coulomb, exchange, listed)
        return hamiltonian
