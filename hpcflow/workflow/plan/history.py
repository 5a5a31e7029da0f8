"""What a store's earlier results tell about times and iteration counts. Only estimates use it, and never a run."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from hpcflow.store import Entry, Store
from hpcflow.workflow.records.codec import leaves_of

_READ_BY_STEP = 64
_READ_AT_RANDOM = 2000
"""How many results are read besides, to find those of other runs. Keys are hashes, so the first are a fair sample."""


@dataclass(frozen=True)
class Work:
    """What a result's provenance says of its cost.

    It took `seconds`, summed over its workers. Its op `expected` so many seconds on one core, for so many `iterations`.
    """

    seconds: float
    workers: int = 1
    device: str = "cpu"
    threads: int = 1
    expected: float = 0.0
    iterations: int = 0


@dataclass(frozen=True)
class EarlierResult:
    """`numbers` are its parts that are whole numbers, and `seconds` is its time from start to stop.

    The arrays and fields that it took had `input_bytes`, and lay on a lattice of so many `sites`, or else that is 0.
    """

    step: str
    settings: str
    numbers: Mapping[str, int]
    seconds: float
    hosts: tuple[str, ...]
    resumed: bool
    work: Work | None
    input_bytes: int
    sites: int
    entry: Entry

    def bytes_of(self, parts: tuple[str, ...], growth: float) -> float:
        """The size that a part would have on a lattice with `growth` times the sites."""
        leaves = {leaf["leaf"]: leaf for leaf in leaves_of(self.entry.tree, parts)}.values()
        return sum(_bytes(self.entry, leaf) * (growth if _sites(leaf) == self.sites else 1) for leaf in leaves)


def settings_of(recipe: Mapping[str, Any]) -> str:
    """A recipe's plain arguments, such as a mass, and its user's function, without the results and files it names."""
    return json.dumps([_plain(recipe["arguments"]), recipe["scope"]], sort_keys=True)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if name == "$Code" or not name.startswith("$")}
    return list(map(_plain, value)) if isinstance(value, list) else value


class History:
    """A sample of a store's results. `keys` has some that it is likely to hold, in a list for each step."""

    def __init__(self, store: Store, keys: Iterable[list[str]]) -> None:
        known = (key for each in keys for key in each[:: max(1, len(each) // _READ_BY_STEP) | 1])
        self._by_op: dict[str, list[EarlierResult]] = defaultdict(list)
        for key in dict.fromkeys(chain(known, islice(_stored_keys(store), _READ_AT_RANDOM))):
            if entry := store.read(key):
                self._by_op[entry.provenance["recipe"]["op"]].append(_earlier(store, entry))

    def of(self, op: str) -> list[EarlierResult]:
        return self._by_op.get(op, [])


def _stored_keys(store: Store) -> Iterator[str]:
    for folder in sorted((store.base / "results").glob("??")):
        yield from sorted(path.stem for path in folder.glob("*.json"))


def _earlier(store: Store, entry: Entry) -> EarlierResult:
    said, parts = entry.provenance, entry.tree.get("parts", {}) if isinstance(entry.tree, dict) else {}
    taken = list(_taken_leaves(store, said["recipe"]["arguments"]))
    return EarlierResult(
        said["step"],
        settings_of(said["recipe"]),
        {name: value for name, value in parts.items() if type(value) is int},
        said["stop"] - said["start"],
        tuple(said.get("hosts", ())),
        said.get("resumed", False),
        Work(**said["work"]) if said.get("work") else None,
        sum(_bytes(*each) for each in taken),
        max((_sites(leaf) for _, leaf in taken), default=0),
        entry,
    )


def _taken_leaves(store: Store, arguments: Any) -> Iterator[tuple[Entry, Mapping[str, Any]]]:
    """The arrays, fields and files of the results that a recipe names, each with its result."""
    for origin in set(re.findall(r'"\$result": "([^"]+)"', json.dumps(arguments))):
        key, *parts = origin.split(".")
        if entry := store.read(key):
            yield from ((entry, leaf) for leaf in leaves_of(entry.tree, tuple(parts)))


def _sites(leaf: Mapping[str, Any]) -> int:
    """The sites of an array or a field that fills a lattice, or else 0. A source has only one time slice."""
    shape = leaf.get("shape") or [sum(lengths) for lengths in leaf.get("chunks", ())]
    return math.prod(shape[:4]) if len(shape) >= 4 and shape[0] > 1 else 0


def _bytes(entry: Entry, leaf: Mapping[str, Any]) -> int:
    """A field has a size even if it was not stored."""
    return int(leaf.get("bytes") or sum(checksum.size for checksum in entry.files.get(leaf["leaf"], ())))
