"""Single files: written whole or not at all, and read only if their checksum matches."""

from __future__ import annotations

import io
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from hpcflow.errors import HpcflowError, InputError

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAPPED_BYTES = 16 << 20
"""An array of more bytes than this is memory-mapped instead of being read."""


class StoreError(HpcflowError):
    """The store cannot be used."""


class CorruptError(StoreError):
    """A stored file is gone, or is not what was written."""


class Checksum(NamedTuple):
    """A file's name in its entry's folder, its size and its CRC-32."""

    name: str
    size: int
    crc: int


def _partial(name: str) -> str:
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}.{last}.{os.urandom(4).hex()}.partial"


def remove_path(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)


def write_whole(name: str, content: bytes) -> None:
    """Write a small file atomically, making its folder if need be. It is quicker than `replacing`."""
    partial = _partial(name)
    try:
        try:
            file = io.FileIO(partial, "x")
        except FileNotFoundError:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            file = io.FileIO(partial, "x")
        with io.BufferedWriter(file) as writer:
            writer.write(content)
        os.replace(partial, name)  # noqa: PTH105
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file or a folder atomically: yield a temporary path, and rename it to `path` on success."""
    partial = Path(_partial(str(path)))
    try:
        yield partial
        partial.replace(path)
    except BaseException:
        remove_path(partial)
        raise


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write to a path that the user chose into an `InputError` that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to '{path}': {error.strerror}") from None


class _ChecksumWriter:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.crc = file, 0

    def write(self, data: Any) -> None:
        self.crc = zlib.crc32(data, self.crc)
        self.file.write(data)


def write_array(folder: Path, name: str, array: NDArray[Any]) -> Checksum:
    """Write a .npy file. The checksum is of the bytes in memory, so it also finds a write that went wrong."""
    import numpy as np

    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / name) as partial, partial.open("wb") as file:
        np.lib.format.write_array(writer := _ChecksumWriter(file), array, allow_pickle=False)
        return Checksum(name, file.tell(), writer.crc)


def adopt_file(folder: Path, name: str, source: Path, move: bool) -> Checksum:
    """Move or copy a file into an entry's folder, read-only."""
    target = folder / name
    target.parent.mkdir(parents=True, exist_ok=True)
    # A link is copied, because someone could change its contents through the other name.
    if move and not source.is_symlink() and source.stat().st_nlink == 1:
        shutil.move(source, target)
    else:
        shutil.copy(source, target)
    target.chmod(target.stat().st_mode & ~0o222)
    return Checksum(name, *_size_and_crc(target))


def _size_and_crc(path: Path) -> tuple[int, int]:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return file.tell(), crc


def verify(folder: Path, checksum: Checksum) -> Path:
    """Return the file's path if its size and CRC match, and otherwise raise `CorruptError`."""
    path = folder / checksum.name
    try:
        if _size_and_crc(path) == (checksum.size, checksum.crc):
            return path
    except FileNotFoundError:
        raise CorruptError(f"the stored file {path} is gone") from None
    raise CorruptError(f"the stored file {path} does not match its checksum")


def read_array(folder: Path, checksum: Checksum, mapped: bool = True) -> NDArray[Any]:
    import numpy as np

    mapped = mapped and checksum.size > MAPPED_BYTES
    array = np.asarray(np.load(verify(folder, checksum), mmap_mode="r" if mapped else None, allow_pickle=False))
    array.flags.writeable = False
    return array
