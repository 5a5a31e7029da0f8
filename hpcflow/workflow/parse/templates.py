"""Parses the `$` syntax. A value that holds a reference becomes a template, and any other stays as it is."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from hpcflow import formula
from hpcflow.errors import Place
from hpcflow.formula import FUNCTIONS, Expression, FormulaError
from hpcflow.formula.evaluation import unknown_function
from hpcflow.yaml_document import Spelled, YamlDocument

PREVIOUS_FORM = "{previous: $step, along: AXIS, first: VALUE}"

_WHOLE = re.compile(r"\$([^\W\d]\w*(?:\.[\w-]+)*)")
_PIECE = re.compile(r"\$(?:(\$)|\{([^{}:]*)(?::([^{}]*))?\}|(\(|\{|[^\W\d]\w*))")
_PADDING = re.compile(r"(.?[<>^]\d*)?")
"""The formats that only pad or align. A number keeps its spelling under these."""


class Spelling(Enum):
    """Where a number such as 0043 or 1.10 stays as it was typed."""

    NOWHERE = auto()
    """For an op's formula, whose text is parsed into numbers again."""
    IN_TEXT = auto()
    """For most arguments: the spelling is kept only where the number becomes part of a text."""
    EVERYWHERE = auto()
    """For a command's words, and for params and axes, which may yet be used in text."""


@dataclass(frozen=True)
class Template:
    """A value that depends on params, axes or steps. `place` and `offset` say where it stands in the file."""

    place: Place
    offset: int


@dataclass(frozen=True)
class Reference(Template):
    """`$name.part`. If it is `spelled`, a param or an axis gives its numbers as they were typed."""

    name: str
    parts: tuple[str, ...]
    spelled: bool = False


@dataclass(frozen=True)
class Arithmetic(Template):
    """`$(a + b.c)`."""

    expression: Expression
    references: tuple[Reference, ...]


@dataclass(frozen=True)
class TextTemplate(Template):
    """`"r${r:.2f}.dat"`: each piece with its format."""

    pieces: tuple[Any, ...]
    formats: tuple[str, ...]


@dataclass(frozen=True)
class Pick(Template):
    """`{from: $quark, at: {kappa: 0.125}}`."""

    value: Any
    at: dict[str, Any]


@dataclass(frozen=True)
class Previous(Template):
    """`{previous: $gauge, along: n, first: hot}`: a value at the point before this one, or `first` if there is none."""

    value: Any
    along: str
    first: Any


@dataclass(frozen=True)
class Container(Template):
    """A list or a mapping with a template somewhere inside."""

    items: list[Any] | dict[str, Any]


@dataclass(frozen=True)
class Gather(Template):
    """A value at every point of some axes, as its first dimensions."""

    value: Any
    axes: tuple[str, ...]


@dataclass(frozen=True)
class Broken(Template):
    """Replaces a value whose mistake has been reported, so that its users do not report the same mistake again."""


def compile_value(
    value: Any, place: Place, source: YamlDocument, names: frozenset[str], spelling: Spelling = Spelling.IN_TEXT
) -> Any:
    """The template for a value, or the value itself if it refers to nothing.

    `names` are the params, axes and steps that it may refer to.
    """

    def inner(item: Any, *words: str | int, spelling: Spelling = spelling) -> Any:
        return compile_value(item, (*place, *words), source, names, spelling)

    if isinstance(value, Spelled):
        return value if spelling is Spelling.EVERYWHERE else value.value
    if isinstance(value, str):
        try:
            return _text(value, place, names, spelling) if "$" in value else value
        except FormulaError as error:
            source.complain(place, str(error), error.offset)
            return Broken(place, 0)
    if isinstance(value, dict):
        if value.keys() == {"from", "at"} and isinstance(value["at"], dict):
            at = {axis: inner(item, "at", axis, spelling=Spelling.EVERYWHERE) for axis, item in value["at"].items()}
            return Pick(place, 0, inner(value["from"], "from"), at)
        if value.keys() >= {"previous", "along"}:
            if value.keys() != {"previous", "along", "first"} or not isinstance(value["along"], str):
                source.complain(place, f"the point before this one is written {PREVIOUS_FORM}")
                return Broken(place, 0)
            return Previous(
                place, 0, inner(value["previous"], "previous"), value["along"], inner(value["first"], "first")
            )
        if value.keys() == {"file"}:
            return contain({"file": inner(value["file"], "file", spelling=Spelling.EVERYWHERE)}, place)
        return contain({name: inner(item, name) for name, item in value.items()}, place)
    if isinstance(value, list | tuple):
        return contain([inner(item, index) for index, item in enumerate(value)], place)
    return value


def contain(items: list[Any] | dict[str, Any], place: Place) -> Any:
    """Wrap a list or a mapping in a `Container` if any of its items is a template."""
    values = items.values() if isinstance(items, dict) else items
    return Container(place, 0, items) if any(isinstance(item, Template) for item in values) else items


def _text(text: str, place: Place, names: frozenset[str], spelling: Spelling) -> Any:
    if whole := _WHOLE.fullmatch(text.strip()):
        return replace(_reference(whole[1], place, 0, names), spelled=spelling is Spelling.EVERYWHERE)
    if text.startswith("$(") and text.rstrip().endswith(")"):
        return _formula(text.rstrip()[2:-1], place, 2, names, spelled=spelling is Spelling.EVERYWHERE)
    pieces: list[tuple[Any, str]] = []
    end = 0
    for found in _PIECE.finditer(text):
        dollar, body, spec, stray = found.groups()
        if stray:
            fix = "${" + stray + "}" if stray[0] not in "({" else "${a + b}"
            raise FormulaError(
                f"'${stray}' stands inside text. Write {fix} to build text, "
                "$(a + b) for arithmetic, or $$ for a dollar",
                found.start(),
            )
        if re.search(r"\d{4}", spec or ""):
            raise FormulaError(f"the format '{spec:.20}' is too wide; widths go up to 999", found.start())
        spelled = spelling is not Spelling.NOWHERE and bool(_PADDING.fullmatch(spec or ""))
        piece = "$" if dollar else _formula(body, place, found.start(2), names, spelled)
        pieces += [(text[end : found.start()], ""), (piece, spec or "")]
        end = found.end()
    values, formats = zip(*pieces, (text[end:], ""), strict=True)
    return TextTemplate(place, 0, values, formats) if any(isinstance(v, Template) for v in values) else "".join(values)


def _reference(dotted: str, place: Place, offset: int, names: frozenset[str]) -> Reference:
    name, *parts = dotted.split(".")
    if name not in names:
        raise FormulaError(f"'{name}' is no param, axis or step{formula.suggest(name, sorted(names))}", offset)
    return Reference(place, offset, name, tuple(parts))


def _formula(text: str, place: Place, offset: int, names: frozenset[str], spelled: bool) -> Template:
    try:
        expression = formula.parse(text)
        for node in formula.walk(expression):
            if isinstance(node, formula.Call) and node.function not in FUNCTIONS:
                raise FormulaError(unknown_function(node.function, FUNCTIONS, bool(node.arguments)), node.offset)
    except FormulaError as error:
        raise FormulaError(str(error), offset + error.offset) from None
    chosen = set(_choices(expression)) if spelled else set()
    references = {
        node.name: replace(_reference(node.name, place, offset + node.offset, names), spelled=node.name in chosen)
        for node in formula.walk(expression)
        if isinstance(node, formula.Name | formula.Index) and (node.name in names or node.name not in formula.CONSTANTS)
    }
    if isinstance(expression, formula.Name) and references:
        return references[expression.name]
    return Arithmetic(place, offset, expression, tuple(references.values()))


def _choices(expression: Expression) -> Iterator[str]:
    """The names whose values a formula may return unchanged, as `a`, `a[k]` and `a if c else b` do."""
    match expression:
        case formula.Name(name=name) | formula.Index(name=name):
            yield name
        case formula.Operation(operator="if", operands=(_, yes, no)):
            yield from (*_choices(yes), *_choices(no))


def children(value: Any) -> Iterator[Any]:
    match value:
        case Arithmetic(references=inner) | TextTemplate(pieces=inner):
            yield from inner
        case Pick():
            yield from (value.value, *value.at.values())
        case Previous():
            yield from (value.value, value.first)
        case Container():
            yield from value.items.values() if isinstance(value.items, dict) else value.items
        case Gather():
            yield value.value


def descendants(value: Any) -> Iterator[Template]:
    if isinstance(value, Template):
        yield value
        for child in children(value):
            yield from descendants(child)


def references(value: Any) -> Iterator[Reference]:
    return (template for template in descendants(value) if isinstance(template, Reference))


def references_by_point(value: Any, along: tuple[str, ...] = ()) -> Iterator[tuple[Reference, tuple[str, ...]]]:
    """Each reference, with the axes along which it names an earlier point. For the same point there are none."""
    if isinstance(value, Reference):
        yield value, along
    elif isinstance(value, Previous):
        yield from references_by_point(value.value, (*along, value.along))
        yield from references_by_point(value.first, along)
    else:
        for child in children(value):
            yield from references_by_point(child, along)
