"""Reads stored results in the command's own process, for outputs and for the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from hpcflow.errors import InputError
from hpcflow.store import Checksum, CorruptError, Entry, Store, verify
from hpcflow.workflow.plan.nodes import Dependency, StepNode
from hpcflow.workflow.plan.output_files import OutputFile
from hpcflow.workflow.plan.step_queue import Unavailable
from hpcflow.workflow.plan.sweep_graph import SweepGraph
from hpcflow.workflow.records.codec import decode, subtree
from hpcflow.workflow.records.leaves import SMALL_FIELD, field_of, read_leaf


class ResultReader:
    """Reads stored results, and notes what the store says about each value that it returns.

    `fields` says how the blocks of large fields are given: read into memory, mapped, or left on disk until a region is
    asked for. With `arrays_as_fields`, large NumPy arrays are given as such fields too. Arrays inside records never
    are, because a record's own methods expect NumPy.

    `facts` maps a value's `id` to the value and to its op, axes and labels. `missing` collects the points that dropped
    out on the way to these results.
    """

    def __init__(
        self, store: Store, fields: Literal["read", "mapped", "on disk"] = "read", arrays_as_fields: bool = False
    ) -> None:
        self.store, self.fields, self.arrays_as_fields = store, fields, arrays_as_fields
        self.facts: dict[int, tuple[Any, dict[str, Any]]] = {}
        self.missing: dict[str, None] = {}

    def read(self, entry: Entry, parts: tuple[str, ...] = (), op: str | None = None, owner: str = "") -> Any:
        tree = subtree(entry.tree, parts, owner)
        streamed = {"field", "npy"} if self.arrays_as_fields and not _holds_record(tree) else {"field"}

        def leaf(facts: Mapping[str, Any]) -> Any:
            if facts["leaf"] not in entry.files:
                raise InputError(f"the fields of '{owner}' were freed after their last use; give the step `keep: true`")
            folder, checksums = self.store.data(entry.folder), entry.files[facts["leaf"]]
            if self.fields != "read" and facts["is"] in streamed and sum(each.size for each in checksums) > SMALL_FIELD:
                return self._stored_field(folder, facts, checksums)
            return read_leaf(folder, facts, checksums)

        value = decode(tree, leaf, self._note)
        self.missing.update(dict.fromkeys(entry.provenance["missing"]))
        if op and not parts and not isinstance(value, int | float | str | None):
            self._note(value, {"op": op})
        return value

    def _stored_field(self, folder: Path, facts: Mapping[str, Any], checksums: Sequence[Checksum]) -> Any:
        from hpcflow.store.stored_array import StoredArray

        arrays = [StoredArray(verify(folder, checksum)) for checksum in checksums]
        return field_of(facts, [array.mapped() for array in arrays] if self.fields == "mapped" else arrays)

    def _note(self, value: Any, facts: Mapping[str, Any]) -> None:
        self.facts.setdefault(id(value), (value, {}))[1].update(facts)

    def values(self, output: OutputFile, graph: SweepGraph, entries: Mapping[StepNode, Any]) -> list[Any]:
        """The output's value at each of its points. `entries` is `StepQueue.results`."""

        def fetch(use: Dependency) -> Any:
            try:
                return self.read(entries[use.node].entry, use.parts, use.node.step.settings.op, str(use.node))
            except CorruptError as error:
                raise Unavailable([use.node], str(error), corrupt=True) from None

        resolver = graph.resolver(fetch)
        return [resolver(output.template, point) for point in output.points()]


def _holds_record(tree: Any) -> bool:
    match tree:
        case {"is": "record"}:
            return True
        case {"parts": parts}:
            return any(map(_holds_record, parts.values()))
        case {"items": items} | [*items]:
            return any(map(_holds_record, items))
    return False
