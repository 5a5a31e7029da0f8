"""A result as a JSON tree with numbered leaves, and back. Never pickle: reading a store runs no code from it.

None, booleans, integers, floats, text and lists stand as they are. Anything else is a mapping whose "is" says
what: a complex, tuple, dict, record (a dataclass), small array, or a leaf: an npy array, a field, a file
or a folder.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from hpcflow.errors import InputError
from hpcflow.ops import Sketch
from hpcflow.ops.registry import outside_families
from hpcflow.store import StoreError
from hpcflow.workflow.parse.template_values import descend

INLINE_ITEMS = 256
MAX_DEPTH = 64

_PLAIN = (type(None), bool, int, float, str)


def encode(value: Any, sketch: Sketch) -> tuple[Any, list[Any]]:
    """A result's tree and its leaves.

    The sketch supplies the names of axes, and says which properties of a record are stored as parts.
    """
    leaves: list[Any] = []
    numbers: dict[int, int] = {}

    def leaf(kind: str, thing: Any, **facts: Any) -> dict[str, Any]:
        if numbers.setdefault(id(thing), len(leaves)) == len(leaves):
            leaves.append(thing)
        return {"is": kind, "leaf": numbers[id(thing)], **facts}

    return _tree(leaf, value, sketch, ()), leaves


def _tree(leaf: Callable[..., Any], value: Any, sketch: Sketch | None, path: tuple[Any, ...]) -> Any:
    """Encode one value.

    This is not nested in `encode`, because a closure that calls itself is a reference cycle, which would keep whole
    fields alive until the next garbage collection.
    """
    if type(value) in _PLAIN:
        return value
    import numpy as np

    from hpcflow.field import Field
    from hpcflow.kernel.arrays import on_gpu, to_host

    if on_gpu(value):
        value = to_host(value)
    if len(path) > MAX_DEPTH:
        raise InputError(f"a result nests at most {MAX_DEPTH} deep, and cannot hold itself")
    known, tree = (sketch and sketch.parts) or {}, partial(_tree, leaf)

    def parts(named: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tree(item, known.get(name), (*path, name)) for name, item in named.items()}

    axes = {}
    if sketch and sketch.axes:
        labels = {name: [tree(label, None, ()) for label in values] for name, values in sketch.labels.items()}
        axes = {"axes": sketch.axes, "labels": labels}
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU" and value.dtype.char not in "gG":
        return tree(value.item(), None, path)
    if isinstance(value, np.ndarray) and type(value).__name__ != "MaskedArray":
        if value.dtype == object or (value.ndim == 0 and value.dtype.char not in "gG"):
            return tree(value.tolist(), None, (*path, "[]"))
        facts = {"dtype": value.dtype.str, "shape": value.shape, **axes}
        if value.size > INLINE_ITEMS or value.dtype.kind not in "biufc" or value.dtype.char in "gG":
            if not value.dtype.hasobject:
                return leaf("npy", value, **facts)
        else:
            return {"is": "array", **facts, "values": np.ravel(value).view(value.real.dtype).tolist()}
    if isinstance(value, Field):
        chunks = [list(map(int, lengths)) for lengths in value.distribution.chunks]
        if any(map(on_gpu, value.blocks)):  # A step made it on its worker's GPU, and it may go to the command.
            value = dataclasses.replace(value, blocks=tuple(map(to_host, value.blocks)))
        return leaf(
            "field",
            value,
            dtype=value.dtype.str,
            chunks=chunks,
            cell=value.cell,
            bytes=value.nbytes,
            **axes,
        )
    if isinstance(value, Path) and (value.is_file() or value.is_dir()):
        return leaf("folder" if value.is_dir() else "file", value, name=value.name)
    if isinstance(value, complex):
        return {"is": "complex", "values": [value.real, value.imag]}
    if isinstance(value, list | tuple):
        items = [tree(item, None, (*path, index)) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"is": "tuple", "items": items}
    if isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {"is": "dict", "parts": parts(value)}
    if dataclasses.is_dataclass(value) and _is_trusted(type(value).__module__):
        names = [part.name for part in dataclasses.fields(value)]
        named = {name: getattr(value, name) for name in (*names, *known)}
        kind = f"{_home(type(value).__module__)}:{type(value).__qualname__}"
        apart = [part.name for part in dataclasses.fields(value) if part.metadata.get("on_request")]
        record = {"is": "record", "class": kind, "fields": names, "parts": parts(named), **axes}
        return record | {"on_request": apart} if apart else record
    if isinstance(value, str):
        return str.__str__(value)
    found = "a dict whose keys are not all text" if isinstance(value, dict) else f"a {type(value).__name__}"
    raise InputError(
        f"the result holds {found}{f' at {list(path)}' * bool(path)}; it may hold numbers, text, NumPy or CuPy arrays, "
        "fields, files and folders that exist, and lists and dicts of them"
    )


def decode(tree: Any, leaf: Callable[[Any], Any], labelled: Callable[[Any, Any], None] | None = None) -> Any:
    """Rebuild a value from its tree.

    `leaf` is given each leaf's mapping, and returns its array, field or path. `labelled` is called with each value
    whose axes have names, and with that value's tree.
    """
    value_of = partial(decode, leaf=leaf, labelled=labelled)
    if isinstance(tree, list):
        return list(map(value_of, tree))
    if not isinstance(tree, dict):
        return tree
    value: Any
    match tree["is"]:
        case "complex":
            value = complex(*tree["values"])
        case "tuple":
            value = tuple(map(value_of, tree["items"]))
        case "dict":
            value = {name: value_of(part) for name, part in tree["parts"].items()}
        case "array":
            import numpy as np

            real = np.empty(0, tree["dtype"]).real.dtype
            value = np.array(tree["values"], real).view(tree["dtype"]).reshape(tree["shape"])
        case "record":
            value = object.__new__(_class(tree["class"]))
            for name in tree["fields"]:
                part = None if name in tree.get("on_request", ()) else value_of(tree["parts"][name])
                object.__setattr__(value, name, part)
        case _:
            value = leaf(tree)
    if labelled and "axes" in tree:
        labelled(value, tree)
    return value


def _is_trusted(module: str) -> bool:
    """Whether a store may name a class of this module: only hpcflow and the packages that add ops are imported."""
    package = module.partition(".")[0]
    return package == "hpcflow" or package in {name.partition(".")[0] for name in outside_families().values()}


def _home(module: str) -> str:
    """The module in which a stored class is looked up.

    For hpcflow's own classes it is the public package, so that stored results outlive the moving of a file.
    """
    return ".".join(module.split(".")[:2]) if module.startswith("hpcflow.") else module


def _class(path: str) -> type[Any]:
    module, _, name = path.partition(":")
    found = getattr(import_module(_home(module)), name, None) if _is_trusted(module) else None
    if not (isinstance(found, type) and dataclasses.is_dataclass(found)):
        raise StoreError(f"a stored result is a {path}, which no installed op makes; install the package that did")
    return found


def subtree(tree: Any, words: tuple[str, ...], owner: str) -> Any:
    """The tree of the part that `words` name. `owner` names the result in the error if there is no such part."""
    while words:
        parts = {}
        if isinstance(tree, list) or (isinstance(tree, dict) and tree["is"] == "tuple"):
            parts = {str(index): item for index, item in enumerate(tree if isinstance(tree, list) else tree["items"])}
        elif isinstance(tree, dict):
            parts = tree.get("parts", {})
        tree, words = descend(parts, words, owner)
    return tree


def leaves_of(tree: Any, words: tuple[str, ...] = (), on_request: bool = False) -> Iterator[Mapping[str, Any]]:
    """The leaves under a part. A part that does not exist has none, and the error is left to whoever reads it.

    The parts that a record gives only `on_request` are left out, unless that is set or `words` names them.
    """
    try:
        stack = [subtree(tree, words, "")]
    except InputError:
        return
    while stack:
        match stack.pop():
            case {"leaf": _} as found:
                yield found
            case {"parts": parts, "on_request": apart} if not on_request:
                stack += (part for name, part in parts.items() if name not in apart)
            case {"parts": parts}:
                stack += parts.values()
            case {"items": items} | [*items]:
                stack += items
