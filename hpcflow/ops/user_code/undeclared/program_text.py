"""Reads from a program, a script or an input deck the text that may name the files and variables that it uses."""

from __future__ import annotations

import os
import re
import stat
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hpcflow.errors import InputError
from hpcflow.ops.code_hashing.installed_software import is_installed
from hpcflow.ops.code_hashing.source_code import literals_of

MAX_TEXT = 1 << 18
"""A file with more bytes than this is taken for data, and is not searched."""
_MAX_CONSTANTS = 64 << 20

_COMMENT = re.compile(r"(?m)^[ \t]*#(?!!).*")
_ELF = b"\x7fELF\x02\x01"
"""The first bytes of a compiled program or library for a little-endian machine of 64 bits."""
_CONSTANT = re.compile(rb"[\w./%+$-]{3,}")
_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|f|f90|f95|f03|rs|go)$", re.IGNORECASE)
_ENVIRONMENT = re.compile(r"(?i:environ|getenv|printenv|expandvars)|\bENV\b")


class ProgramText(NamedTuple):
    """`whole` is a file's text without comments, and `names` the part of it that may name files.

    For Python that part is the string literals. A compiled program has only `constants`.
    """

    names: str = ""
    whole: str = ""
    constants: tuple[str, ...] = ()

    @property
    def reads_environment(self) -> bool:
        return bool(_ENVIRONMENT.search(self.whole))


def text_of(path: str) -> ProgramText:
    """A file's text. It is empty for a data file, and for one that cannot be read."""
    try:
        found = Path(path).stat()
        return _read(path, found.st_size, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else ProgramText()
    except (OSError, ValueError, struct.error, IndexError):
        return ProgramText()


@lru_cache(256)
def _read(path: str, size: int, changed: int) -> ProgramText:
    with Path(path).open("rb") as file:
        if file.read(len(_ELF)) == _ELF:
            return ProgramText() if is_installed(path) else ProgramText(constants=tuple(set(_constants(file))))
    if size > MAX_TEXT or b"\0" in (content := Path(path).read_bytes()):
        return ProgramText()
    whole = _COMMENT.sub("", os.fsdecode(content))
    try:
        return ProgramText(literals_of(Path(path)) if path.endswith(".py") else whole, whole)
    except InputError:
        return ProgramText(whole, whole)


def _constants(file: BinaryIO) -> Iterator[str]:
    """The words among an ELF file's constants and libraries, less the source files that its assertions name."""

    def read(offset: int, size: int) -> bytes:
        return os.pread(file.fileno(), min(size, _MAX_CONSTANTS), min(offset, 1 << 62))

    start, width, count, names_at = struct.unpack("<40xQ10x3H", read(0, 64))
    sections = [struct.unpack("<I20x2Q", read(start + k * width, 40)) for k in range(count)]
    names = read(*sections[names_at][1:])
    for name, offset, size in sections:
        if names.startswith((b".rodata\0", b".dynstr\0"), name):
            words = map(bytes.decode, _CONSTANT.findall(read(offset, size)))
            yield from (word for word in words if (word.isupper() or {*word} & {*"./"}) and not _SOURCE.search(word))
