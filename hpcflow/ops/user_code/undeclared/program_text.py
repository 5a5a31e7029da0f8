"""The text in a program, a script or an input deck: where it has the names of the files and variables that it uses."""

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
from hpcflow.ops.user_code.installed_software import is_installed
from hpcflow.ops.user_code.source_code import literals_of

MAX_TEXT = 1 << 18
"""Anything longer is data."""
_MAX_CONSTANTS = 64 << 20

_COMMENT = re.compile(r"(?m)^[ \t]*#(?!!).*")
_ELF = b"\x7fELF\x02\x01"
"""A compiled program or library, for a little-endian machine of 64 bits."""
_CONSTANT = re.compile(rb"[\w./%+$-]{3,}")
_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|f|f90|f95|f03|rs|go)$", re.IGNORECASE)
_ENVIRONMENT = re.compile(r"(?i:environ|getenv|printenv|expandvars)|\bENV\b")


class Text(NamedTuple):
    """`names` may name files, and `whole` is what a reader would see. A compiled program has only constants."""

    names: str = ""
    whole: str = ""
    constants: tuple[str, ...] = ()

    @property
    def reads_environment(self) -> bool:
        return bool(_ENVIRONMENT.search(self.whole))


def text_of(path: str) -> Text:
    """What a file says, without its comment lines. Data, and what cannot be read, says nothing."""
    try:
        found = Path(path).stat()
        return _read(path, found.st_size, found.st_ctime_ns) if stat.S_ISREG(found.st_mode) else Text()
    except (OSError, ValueError, struct.error, IndexError):
        return Text()


@lru_cache(256)
def _read(path: str, size: int, changed: int) -> Text:
    with Path(path).open("rb") as file:
        if file.read(len(_ELF)) == _ELF:
            return Text() if is_installed(path) else Text(constants=tuple(set(_constants(file))))
    if size > MAX_TEXT or b"\0" in (content := Path(path).read_bytes()):
        return Text()
    whole = _COMMENT.sub("", os.fsdecode(content))
    try:
        return Text(literals_of(Path(path)) if path.endswith(".py") else whole, whole)
    except InputError:
        return Text(whole, whole)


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
