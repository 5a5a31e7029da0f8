"""What a store's earlier results tell about times and iteration counts. Only estimates use it, and never a run."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from hpcflow.store import Entry, Store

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
    """`numbers` are its parts that are whole numbers, and `seconds` is its time from start to stop."""

    step: str
    settings: str
    numbers: Mapping[str, int]
    seconds: float
    stored_bytes: int
    hosts: tuple[str, ...]
    resumed: bool
    work: Work | None


def settings_of(recipe: Mapping[str, Any]) -> str:
    """A recipe's plain arguments, such as a mass and a tolerance, without those that name results or files."""
    plain = {name: value for name, value in recipe["arguments"].items() if '"$' not in json.dumps(value)}
    return json.dumps([plain, recipe["scope"]], sort_keys=True)


class History:
    """A sample of a store's results. `keys` has some that it is likely to hold, in a list for each step."""

    def __init__(self, store: Store, keys: Iterable[list[str]]) -> None:
        known = (key for each in keys for key in each[:: max(1, len(each) // _READ_BY_STEP) | 1])
        self._by_op: dict[str, list[EarlierResult]] = defaultdict(list)
        for key in dict.fromkeys(chain(known, islice(_stored_keys(store), _READ_AT_RANDOM))):
            if entry := store.read(key):
                self._by_op[entry.provenance["recipe"]["op"]].append(_earlier(entry))

    def of(self, op: str) -> list[EarlierResult]:
        return self._by_op.get(op, [])


def _stored_keys(store: Store) -> Iterator[str]:
    for folder in sorted((store.base / "results").glob("??")):
        yield from sorted(path.stem for path in folder.glob("*.json"))


def _earlier(entry: Entry) -> EarlierResult:
    said, parts = entry.provenance, entry.tree.get("parts", {}) if isinstance(entry.tree, dict) else {}
    return EarlierResult(
        said["step"],
        settings_of(said["recipe"]),
        {name: value for name, value in parts.items() if type(value) is int},
        said["stop"] - said["start"],
        sum(checksum.size for checksums in entry.files.values() for checksum in checksums),
        tuple(said.get("hosts", ())),
        said.get("resumed", False),
        Work(**said["work"]) if said.get("work") else None,
    )
