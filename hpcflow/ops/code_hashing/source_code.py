"""Users' Python code as it was when the run began: found, read and hashed without running any of it."""

from __future__ import annotations

import ast
import hashlib
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import decode_source, find_spec
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.ops.code_hashing.installed_software import is_installed

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
_REFLECTION = frozenset({"globals", "locals", "vars", "eval", "exec", "modules", "__doc__", "__globals__", "inspect"})
"""Code with any of these names may reach any function or docstring, so all of those count in its digest."""
_ENVIRONMENT = frozenset({"environ", "environb", "getenv", "expandvars"})
_OPAQUE_FUNCTIONS = frozenset({"mmread", "mminfo"})
"""These open their files in compiled code, although their library is transparent."""
_TRANSPARENT = (sys.stdlib_module_names | {"h5py", "hpcflow", "matplotlib", "numpy", "scipy"}) - {
    *("concurrent", "ctypes", "dbm", "multiprocessing", "shelve", "sqlite3")
}
"""The libraries whose use of files the audit hooks see. Any other is opaque."""
_LIBRARY_TRACKING = 2
"""The version of the tracking of libraries that are not installed. It counts in the digest of code that may use one."""


@dataclass(frozen=True)
class Code:
    """A user's function. `sources` has the path and text of its file, and of the modules beside it that it imports.

    - `digest` ignores comments, layout, docstrings, and the functions in the file that this one cannot reach.
    - `signature` is the parameters that it needs, and those that it accepts, or None for any or if that is unknown.
    - `literals` are the string literals that it can reach, with `*` for each value in an f-string. They may name files
      that an opaque library opens, and are None if it imports no such library.
    - `variables` are the same literals if it looks up environment variables, and None otherwise.

    The name of this class is part of the keys of steps.
    """

    module: str
    function: str
    sources: Mapping[str, tuple[Path, str]]
    digest: str
    signature: tuple[tuple[str, ...], tuple[str, ...] | None]
    literals: str | None
    variables: str | None

    def __key__(self) -> str:
        return f"{self.function} {self.digest}"


def read_code(path: Path, function: str) -> Code:
    main, folder = path.stem.replace(".", "_"), path.parent
    sources: dict[str, tuple[Path, str]] = {}
    trees: dict[str, ast.Module] = {}
    compiled: dict[str, str] = {}
    waiting = [(main, path)]
    while waiting:
        name, file = waiting.pop()
        if name in sources or name in compiled:
            continue
        if file.name.endswith(tuple(EXTENSION_SUFFIXES)):
            compiled[name] = hashlib.sha256(file.read_bytes()).hexdigest()
            continue
        text, trees[name] = _read(file)
        sources[name] = (file, text)
        waiting += _imported_beside(name, file, trees[name], folder)
    signature = _signature(trees[main], function, path)
    words = {word for tree in trees.values() for word in _identifiers(tree)}
    if not words & _REFLECTION:
        if not any(main in _imported(tree, "") for tree in trees.values()):
            _drop_unreachable(trees[main], function)
        for tree in trees.values():
            _drop_docstrings(tree)
    literals = "\n".join(map(_quoted_literals, trees.values()))
    variables = literals if any(_ENVIRONMENT.intersection(_identifiers(tree)) for tree in trees.values()) else None
    libraries = {module.partition(".")[0] for tree in trees.values() for module in _imported(tree, "")}
    normalised = [ast.unparse(trees.pop(main)), *sorted((name, ast.unparse(tree)) for name, tree in trees.items())]
    opaque = (libraries - sources.keys() - _TRANSPARENT) | (words & _OPAQUE_FUNCTIONS)
    own = "import_module" in words or edits_path(repr(normalised)) or any(map(_is_users, opaque - {*compiled}))
    hashed = [normalised, sorted(compiled.items()), *[_LIBRARY_TRACKING] * own]
    digest = hashlib.sha256(repr(hashed).encode()).hexdigest()[:40]
    return Code(main, function, sources, digest, signature, literals if opaque else None, variables)


def edits_path(text: str) -> bool:
    """Whether code may change where Python looks for modules."""
    return "sys.path" in text or "addsitedir" in text


def _is_users(library: str) -> bool:
    """Whether a library is on Python's path, and is not installed."""
    try:
        spec = find_spec(library)
    except ValueError:  # It is imported already, and has no spec.
        return False
    places = [spec.origin] if spec and spec.origin else (spec and spec.submodule_search_locations) or []
    return not all(map(is_installed, places))


def modules_beside(script: Path) -> list[Path]:
    """The files that a script imports from its own folder. Python itself reports one that it cannot read."""
    found = [(script.stem, script)]
    for name, file in found:
        with suppress(InputError):
            found += [pair for pair in _imported_beside(name, file, _read(file)[1], script.parent) if pair not in found]
    return [file for _, file in found[1:] if file.is_file()]


def imports_of(name: str, file: Path) -> list[str]:
    """The modules that the module `name` may import."""
    return list(_imported(_read(file)[1], _package(name, file))) if file.suffix == ".py" else []


def literals_of(script: Path) -> str:
    """A script's string literals, each quoted on a line of its own."""
    _drop_docstrings(tree := _read(script)[1])
    return _quoted_literals(tree)


def module_digest(file: Path, function: str | None = None) -> str:
    """A hash of a module without comments and docstrings, and without the functions that `function` cannot reach."""
    if file.suffix != ".py":
        return hashlib.sha256(file.read_bytes()).hexdigest()
    tree = _read(file)[1]
    if not _REFLECTION.intersection(_identifiers(tree)):
        if function:
            _drop_unreachable(tree, function)
        _drop_docstrings(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):  # The text under an argument is documentation too.
                node.body = [
                    s for s in node.body if not (isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant))
                ]
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()


def _read(file: Path) -> tuple[str, ast.Module]:
    try:
        text = "" if file.name == "__init__.py" and not file.exists() else decode_source(file.read_bytes())
        return text, ast.parse(text, file)
    except SyntaxError as error:
        raise InputError(f"{file}:{error.lineno or 1}:{error.offset or 1}: {error.msg}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read '{file}' as Python: {getattr(error, 'strerror', error)}") from None


def _imported_beside(name: str, file: Path, tree: ast.Module, folder: Path) -> list[tuple[str, Path]]:
    modules = _imported(tree, _package(name, file))
    return list(dict.fromkeys(found for module in modules for found in _beside(module, folder)))


def _package(name: str, file: Path) -> str:
    return name if file.name == "__init__.py" else name.rpartition(".")[0]


def _imported(tree: ast.Module, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            words = package.split(".")[: package.count(".") + 2 - node.level] if node.level and package else []
            base = [*words, node.module] if node.module else words
            yield from (".".join(name) for name in [base, *([*base, alias.name] for alias in node.names)] if name)


def _beside(module: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """The files of a module and of its packages, if they are in the folder."""
    words = module.split(".")
    if words[0] in sys.stdlib_module_names or words[0] == "hpcflow":
        return
    bare: list[tuple[str, Path]] = []
    for count in range(1, len(words) + 1):
        name, stem = ".".join(words[:count]), folder.joinpath(*words[:count])
        files = [stem / "__init__.py", *(Path(f"{stem}{suffix}") for suffix in (*EXTENSION_SUFFIXES, ".py"))]
        if file := next((file for file in files if file.is_file()), None):
            yield from [*bare, (name, file)]
        else:
            # A folder without __init__.py is a package only if it holds the module: numpy/ may just hold data.
            bare.append((name, files[0]))


def _identifiers(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Name):
            yield inner.id
        elif isinstance(inner, ast.Attribute):
            yield inner.attr


def _quoted_literals(tree: ast.Module) -> str:
    return "\n".join(f'"{text}"' for text in _literals(tree))


def _literals(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield "".join(str(piece.value) if isinstance(piece, ast.Constant) else "*" for piece in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _drop_unreachable(tree: ast.Module, function: str) -> None:
    """Remove the functions that `function` cannot reach. Every other statement runs at import, and so must stay."""

    def inert(node: ast.stmt) -> bool:
        return (
            isinstance(node, _Definition)
            and not node.decorator_list
            and not any(isinstance(inner, ast.Call | ast.NamedExpr) for inner in ast.walk(node.args))
        )

    unreached = [node for node in tree.body if isinstance(node, _Definition) and inert(node)]
    reached = {function, *(word for node in tree.body if not inert(node) for word in _identifiers(node))}
    while needed := [node for node in unreached if node.name in reached]:
        unreached = [node for node in unreached if node.name not in reached]
        reached.update(word for node in needed for word in _identifiers(node))
    tree.body = [node for node in tree.body if node not in unreached]


def _drop_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | _Definition) and ast.get_docstring(node) is not None:
            del node.body[0]


def _signature(tree: ast.Module, function: str, path: Path) -> tuple[tuple[str, ...], tuple[str, ...] | None]:
    defined = {node.name: node for node in tree.body if isinstance(node, _Definition)}
    others = {getattr(node, field, None) for node in ast.walk(tree) for field in ("name", "asname")}
    assigned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    if function not in others | assigned and "*" not in others:
        raise InputError(f"{path.name} has no function '{function}'{suggest(function, defined)}")
    if function not in defined or defined[function].decorator_list or function in assigned:
        return (), None
    given = defined[function].args
    needed = [arg.arg for arg in given.args[: len(given.args) - len(given.defaults)]]
    needed += [arg.arg for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if default is None]
    return tuple(needed), None if given.kwarg else tuple(arg.arg for arg in given.args + given.kwonlyargs)
