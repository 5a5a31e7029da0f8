"""The other files that an HDF5 dataset's values lie in. HDF5 itself gives zeros for those that it does not find."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcflow.errors import InputError

PACKING = ("scale_factor", "add_offset")


class LinkedFile(NamedTuple):
    """A file, with the name of a dataset in it, or with none if it is raw storage."""

    path: Path
    dataset: str = ""


def text_of(attribute: Any) -> str:
    """An attribute's text, which writers store as text, as bytes, or as an array of one of those."""
    value = attribute.item() if isinstance(attribute, np.ndarray) and attribute.size == 1 else attribute
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def sources_of(dataset: Any, within: tuple[LinkedFile, ...] = ()) -> list[LinkedFile]:
    """Where a dataset lies, and then all that it reads, however deep. Whatever is missing or too short is an error."""
    here = LinkedFile(Path(dataset.file.filename).absolute(), dataset.name)
    if here in within:
        raise InputError(f"the virtual dataset '{dataset.name}' of '{here.path}' is a source of itself")
    sources = [here, *_external_storage(dataset)]
    if dataset.is_virtual:
        for mapping in dataset.virtual_sources():
            sources += _mapped_sources(dataset, mapping, (*within, here))
    return list(dict.fromkeys(sources))


def follow(group: Any, name: str) -> Any:
    """What a path names, or None. A link on the way that leads nowhere is an error."""
    import h5py

    for word in filter(None, name.split("/")):
        if not isinstance(group, h5py.Group) or (link := group.get(word, getlink=True)) is None:
            return None
        if (found := group.get(word)) is None:
            target = f"'{link.path}'" + (f" in '{link.filename}'" if isinstance(link, h5py.ExternalLink) else "")
            raise InputError(f"'{word}' in '{group.file.filename}' is a link to {target}, which cannot be opened")
        group = found
    return group


def with_storage_beside(dataset: Any) -> Any:
    """The dataset, opened so that its raw files are those beside it. HDF5 looks only in the current directory."""
    import h5py

    folder = Path(dataset.file.filename).absolute().parent
    names = [Path(name) for name, _, _ in dataset.external or () if not Path(name).is_absolute()]
    if not names or not all((folder / name).exists() for name in names) or os.environ.get("HDF5_EXTFILE_PREFIX"):
        return dataset
    for name in names:
        if name.exists() and not name.samefile(folder / name):
            raise InputError(
                f"the values of '{dataset.name}' lie in '{name}', and both '{folder}' and the current directory have "
                "such a file; run from the folder that has the right one, or set HDF5_EXTFILE_PREFIX to it"
            )
    file, name, access = dataset.file, dataset.name, h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    dataset.id.close()  # All handles on a dataset must agree about the prefix.
    access.set_efile_prefix(os.fsencode(folder))
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode(), access))


def _external_storage(dataset: Any) -> Iterator[LinkedFile]:
    if not (pieces := dataset.external):
        return
    prefix, left = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), dataset.nbytes
    for name, offset, size in pieces:
        if left <= 0:
            break
        path, needed = Path(prefix, name).absolute(), offset + min(size, left)
        if not path.is_file():
            raise InputError(f"the values of '{dataset.name}' lie in '{path}', which is missing")
        if (found := path.stat().st_size) < needed:
            raise InputError(f"'{dataset.name}' needs {needed:,} bytes of '{path}', which has only {found:,}")
        left -= size
        yield LinkedFile(path)


def _mapped_sources(dataset: Any, mapping: Any, within: tuple[LinkedFile, ...]) -> Iterator[LinkedFile]:
    """With %b in its names, a mapping stands for the sources 0, 1, 2 and so on, as far as they exist."""
    import h5py

    numbered = "%b" in re.findall("%.", f"{mapping.file_name} {mapping.dset_name}")
    for number in count() if numbered else [0]:
        file_name, name = (_with_number(text, number) for text in (mapping.file_name, mapping.dset_name))
        described = f"the virtual dataset '{dataset.name}' takes values from '{name}' in '{file_name}'"
        with _source_file(dataset, file_name) as file:
            if not isinstance(source := None if file is None else follow(file, name), h5py.Dataset):
                if number:
                    return
                raise InputError(f"{described}, but that {'file' if file is None else 'dataset'} is missing")
            if not numbered and not _covers(source, mapping):
                raise InputError(f"{described}, whose shape {list(source.shape)} does not fit the part that it takes")
            for key in PACKING:
                if key in source.attrs and np.any(np.ravel(source.attrs[key]) != dataset.attrs.get(key)):
                    raise InputError(f"{described}, but does not have that source's {key}")
            yield from sources_of(source, within)


def _with_number(pattern: str, number: int) -> str:
    return "%".join(part.replace("%b", str(number)) for part in pattern.split("%%"))


def _covers(source: Any, mapping: Any) -> bool:
    """Whether a source still has the cells that are mapped. A mapping without a limit takes what there is."""
    from h5py import h5s

    for space in (mapping.vspace, mapping.src_space):
        regular = space.get_select_type() == h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
        if regular and any(h5s.UNLIMITED in each for each in space.get_regular_hyperslab()):
            return True
    if mapping.src_space.get_select_type() == h5s.SEL_ALL:
        return bool(source.size == mapping.vspace.get_select_npoints())
    if (bounds := mapping.src_space.get_select_bounds()) is None:
        return True
    return len(bounds[1]) == source.ndim and all(np.less(bounds[1], source.shape))


@contextmanager
def _source_file(dataset: Any, name: str) -> Iterator[Any]:
    """The file that HDF5 takes a source from, or None: searched for and opened as its H5F_prefix_open_file does."""
    import h5py

    if name == ".":
        yield dataset.file
        return
    own, given = Path(dataset.file.filename).absolute(), Path(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep)
    prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
    folders = [*(Path(prefix) for prefix in prefixes if prefix), own.parent, Path.cwd(), own.resolve().parent]
    places = [given] * given.is_absolute() + [
        Path(each, given.name if given.is_absolute() else given) for each in folders
    ]
    if (path := next((place for place in places if place.is_file()), None)) is None:
        yield None
        return
    parent = dataset.file.id
    try:
        opened = h5py.h5f.open(os.fsencode(path), parent.get_intent(), parent.get_access_plist())
    except OSError as error:
        raise InputError(f"cannot open '{path}', a source of the virtual dataset '{dataset.name}': {error}") from None
    with h5py.File(opened) as file:
        yield file
