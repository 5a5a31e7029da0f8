"""Writes and reads the leaves of a result: its arrays, fields, files and folders.

A field whose blocks are on workers is written and read by those workers, and never passes through the command.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcflow.store import Checksum, adopt_file, adopt_folder, read_array, verify, verify_folder, write_array
from hpcflow.workflow.records.codec import leaves_of

if TYPE_CHECKING:
    from hpcflow.field import Field
    from hpcflow.program import Block, Job

SMALL_FIELD = 64 << 10
"""A field of fewer bytes than this is always stored, even if its step is bulky."""


@dataclass(frozen=True)
class KeepPolicy:
    """Which leaves of a result go to the store."""

    bulky: bool = False
    """Whether large fields are left out, apart from those that `parts` and `numbers` ask for."""
    parts: tuple[tuple[str, ...], ...] = ()
    """The parts that an output or `keep: true` needs in the store."""
    numbers: frozenset[int] = frozenset()
    """The leaves that the store already had, which the new entry must not lose."""

    def choose(self, tree: Any) -> set[int]:
        every = list(leaves_of(tree, on_request=True))
        small = {leaf["leaf"] for leaf in every if not self.bulky or leaf.get("bytes", 0) < SMALL_FIELD}
        wanted = {leaf["leaf"] for words in self.parts for leaf in leaves_of(tree, words)}
        return small | wanted | (self.numbers & {leaf["leaf"] for leaf in every})


def is_remote(leaf: Any) -> bool:
    """Whether a leaf is a field with blocks on workers."""
    return any(hasattr(block, "result") for block in getattr(leaf, "blocks", ()))


def write_leaf(folder: Path, number: int, leaf: Any, scratch: Path | None = None) -> tuple[Checksum, ...]:
    """Write a leaf that is in this process. A file under `scratch` is moved, and any other is copied."""
    if isinstance(leaf, Path):
        ours = scratch is not None and (leaf.parent == scratch or leaf.resolve().is_relative_to(scratch.resolve()))
        if leaf.is_dir():
            return adopt_folder(folder, f"{number}/{leaf.name}", leaf, move=ours)
        return (adopt_file(folder, f"{number}/{leaf.name}", leaf, move=ours),)
    if hasattr(leaf, "blocks"):
        return tuple(_write_block(index, block, folder, number) for index, block in enumerate(leaf.blocks))
    return (write_array(folder, f"{number}.npy", leaf),)


def read_leaf(folder: Path, facts: Mapping[str, Any], checksums: Sequence[Checksum]) -> Any:
    if facts["is"] == "file":
        return verify(folder, checksums[0])
    if facts["is"] == "folder":
        return verify_folder(folder, f"{facts['leaf']}/{facts['name']}", checksums)
    if facts["is"] == "npy":
        return read_array(folder, checksums[0])
    return field_of(facts, [read_array(folder, checksum) for checksum in checksums])


def write_field(folder: Path, number: int, field: Field) -> Job[tuple[Checksum, ...]]:
    """A job in which each worker writes its own blocks."""
    from hpcflow.program import Program, Run, read

    phase = Run(_write_phase, read("block"), folder, number, makes="check", label="store")
    outcome = yield Program("store", len(field.blocks), [phase], {"block": field.blocks}, scalars=["check"])
    return tuple(
        Checksum(_block_name(number, index), *map(int, sums)) for index, sums in enumerate(outcome.scalars["check"])
    )


def read_field(folder: Path, facts: Mapping[str, Any], checksums: Sequence[Checksum]) -> Job[Field]:
    """A job in which each worker reads its own blocks."""
    from hpcflow.program import Program, Run

    phase = Run(_read_phase, folder, list(checksums), makes="block", label="recall")
    outcome = yield Program("recall", len(checksums), [phase], outputs=["block"])
    return field_of(facts, outcome.outputs["block"])


def _block_name(number: int, index: int) -> str:
    return f"{number}.{index}.npy"


def _write_block(index: int, values: Any, folder: Path, number: int) -> Checksum:
    from hpcflow.kernel.arrays import to_host

    return write_array(folder, _block_name(number, index), to_host(values))


def _write_phase(block: Block, values: Any, folder: Path, number: int) -> Any:
    import numpy as np

    return np.array(_write_block(block.index, values, folder, number)[1:])


def _read_phase(block: Block, folder: Path, checksums: Sequence[Checksum]) -> Any:
    return read_array(folder, checksums[block.index], mapped=False)


def field_of(facts: Mapping[str, Any], blocks: Iterable[Any]) -> Field:
    """The field that a leaf describes. A plain array's leaf gives a field of one block."""
    import numpy as np

    from hpcflow.field import Distribution, Field

    chunks = facts["chunks"] if facts["is"] == "field" else [[length] for length in facts["shape"]]
    cut = Distribution(tuple(map(tuple, chunks)))
    return Field(cut, tuple(blocks), np.dtype(facts["dtype"]), tuple(facts.get("cell", ())))
