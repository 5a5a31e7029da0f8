"""A folder that is part of a result: each of its files is stored and checked as a single file is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.store.files import Checksum, CorruptError, adopt_file, verify


def adopt_folder(folder: Path, name: str, source: Path, move: bool) -> tuple[Checksum, ...]:
    """Move or copy a folder into an entry's folder. A link becomes a copy of what it leads to."""
    if folder.resolve().is_relative_to(source.resolve()):
        raise InputError(f"the folder '{source}' holds the store, so it cannot be kept in it")
    paths = list(_under(source, ()))
    move = move and not any(path.is_symlink() for path in (source, *paths))
    (folder / name).mkdir(parents=True)
    checksums = []
    for path in paths:
        inner = f"{name}/{path.relative_to(source)}"
        if path.is_dir():
            (folder / inner).mkdir()
        else:
            checksums.append(adopt_file(folder, inner, path, move))
    return tuple(checksums)


def verify_folder(folder: Path, name: str, checksums: Sequence[Checksum]) -> Path:
    """Return the folder's path if it holds exactly these files, and otherwise raise `CorruptError`."""
    if not (top := folder / name).is_dir():
        raise CorruptError(f"the stored folder {top} is gone")
    known = {verify(folder, checksum) for checksum in checksums}
    for path in top.rglob("*"):
        if path not in known and not path.is_dir() and path.parent.name != "__pycache__":
            raise CorruptError(f"the stored folder {top} has gained the file {path.name}")
    return top


def _under(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """All that a folder holds, each folder before its own contents."""
    if any(other.is_relative_to(folder.resolve()) for other in above):
        raise InputError(f"'{folder.name}' is a link to a folder that holds it, so it cannot be kept; remove it")
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir():
            yield from _under(path, (*above, folder.resolve()))
        elif not path.is_file():
            raise InputError(f"'{path.name}' is a broken link, a pipe or a device, so it cannot be kept; remove it")
