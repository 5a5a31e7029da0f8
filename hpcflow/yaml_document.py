"""Reads a YAML file as plain values, and collects the mistakes found in it, each with its line and column."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from hpcflow.errors import InputError, Mistake, Place

MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_QUOTE = "inside {...} or [...], put quotes around text that holds a comma, a bracket or a brace"
_LOOKALIKES = {
    "\N{NO-BREAK SPACE}": "a no-break space; type a plain one",
    "\N{LEFT DOUBLE QUOTATION MARK}": "curly quotes; type plain ones",
    "\N{LEFT SINGLE QUOTATION MARK}": "curly quotes; type plain ones",
    "\N{MINUS SIGN}": "a typeset minus sign; type '-'",
    "```": "a Markdown fence; remove it",
}
_TAG = "tag:yaml.org,2002:"


class Spelled(str):
    """A number or a boolean that was typed otherwise than it prints, such as 0043, 1.10 or True, and its `value`.

    It may be meant as a name, and only its use tells. Text and commands take the spelling, and everything else takes
    the value.
    """

    value: int | float

    @classmethod
    def of(cls, value: float, text: str) -> Any:
        """A `Spelled`, or just the value if it prints as that text."""
        if text == str(value).lower():
            return value
        spelled = cls(text)
        spelled.value = value
        return spelled


def unspelled(data: Any) -> Any:
    """The data with each `Spelled` replaced by its value, in lists and mappings too."""
    if isinstance(data, Spelled):
        return data.value
    if isinstance(data, dict):
        return {name: unspelled(item) for name, item in data.items()}
    return list(map(unspelled, data)) if isinstance(data, list) else data


class SourceError(InputError):
    """All the mistakes in a file. Each kind of file has a subclass, which gives its name and its largest size."""

    subject = "file"
    max_bytes = 4 << 20

    @property
    def problems(self) -> list[Mistake]:
        """The mistakes, in the order of their lines."""
        return self.mistakes


@dataclass
class YamlDocument:
    """A file's `data`, and the `problems` noted in it so far. `check` raises them together, as the type `error`."""

    name: str
    data: Any = None
    error: type[SourceError] = SourceError
    problems: list[Mistake] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    root: Node | None = None
    _pairs: dict[int, dict[str, tuple[Node, Node]]] = field(default_factory=dict)

    @classmethod
    def read(
        cls, path: str | os.PathLike[str], error: type[SourceError] = SourceError, spelled: bool = False
    ) -> YamlDocument:
        """Read a file. Numbers stay `Spelled` only with `spelled`."""
        source, most = cls(str(path), error=error), error.max_bytes
        try:
            with Path(path).open("rb") as file:
                content = file.read(most + 1)
            if len(content) > most:
                size = f"{most >> 20} MiB" if most >> 20 else f"{most >> 10} KiB"
                source.refuse(f"a {error.subject} has at most {size}; keep data and scripts in files of their own")
            text = content.decode("utf-8-sig")
        except OSError as cause:
            source.refuse(f"cannot read the {error.subject}: {cause.strerror}")
        except UnicodeDecodeError as cause:
            source.refuse("the text is not UTF-8; save the file as UTF-8", content.count(b"\n", 0, cause.start) + 1, 1)
        source = cls.parse(text, source.name, error)
        source.data = source.data if spelled else unspelled(source.data)
        return source

    @classmethod
    def parse(cls, text: str, name: str, error: type[SourceError] = SourceError) -> YamlDocument:
        source = cls(name, error=error, lines=text.splitlines())
        yaml = YAML(typ="safe", pure=True)
        yaml.composer.warn_double_anchors = False
        try:
            if re.search(rf"(?:[\[{{]\s*+){{{MAX_DEPTH + 1}}}", text):  # The YAML scanner would take long to notice.
                raise RecursionError
            documents = [node for node in yaml.compose_all(text) if node.value != ""]
            if len(documents) > 1:
                source.refuse("found a second YAML document; a file holds one", documents[1].start_mark.line + 1, 1)
            if documents:
                source.root = documents[0]
                source.data = _Builder(source, yaml).build(source.root, 0)
        except RecursionError:
            source.refuse(f"values nest at most {MAX_DEPTH} deep")
        except MarkedYAMLError as cause:
            mark = cause.problem_mark or cause.context_mark
            advice = _QUOTE if "flow" in str(cause.context) else "check the indentation, and quote text with ': ' in it"
            if "\t" in "".join(source.lines[mark.line : mark.line + 1]):
                advice = "use spaces, not tabs"
            source.refuse(
                f"this is not YAML: {cause.problem or cause.context}; {advice}", mark.line + 1, mark.column + 1
            )
        except YAMLError as cause:
            line = text.count("\n", 0, getattr(cause, "position", 0)) + 1
            source.refuse(f"this is not YAML: {str(cause).splitlines()[0]}", line, 1)
        return source

    def refuse(self, message: str, line: int = 0, column: int = 0) -> None:
        """Note a mistake after which nothing more can be checked, and raise."""
        self.note(message, line, column)
        self.check()

    def check(self) -> None:
        if self.problems:
            raise self.error.of(sorted(set(self.problems), key=attrgetter("line", "column", "message")))

    def report(self, mistake: Mistake) -> None:
        """Note a mistake whose place starts at the top of the document."""
        self.complain(mistake.at, mistake.message, mistake.offset, mistake.at_key)

    def complain(self, place: Place, message: str, offset: int = 0, at_key: bool = False) -> None:
        """Note a mistake in the value at a place, or in the nearest that exists. `offset` counts into its text."""
        if self.root is None:
            self.note(f"{'.'.join(map(str, place))}: {message}" if place else message)
            return
        key, node, found = self._find(self.root, place)
        if not found:
            at_key, offset = isinstance(node, MappingNode), 0
        if key is not None and (at_key or isinstance(node, MappingNode) or node.value == ""):
            self.complain_at(key, message)
        else:
            exact = offset and isinstance(node, ScalarNode) and node.start_mark.line == node.end_mark.line
            self.complain_at(node, message, offset + bool(node.style) if exact else 0)  # type: ignore[attr-defined]

    def _find(self, node: Node, place: Place) -> tuple[Node | None, Node, bool]:
        """The key and the value at a place or nearest to it, and whether the place itself exists."""
        key = None
        for word in place:
            if isinstance(node, MappingNode) and word in (pairs := self._pairs.get(id(node), {})):
                key, node = pairs[str(word)]
            elif isinstance(node, SequenceNode) and isinstance(word, int) and word < len(node.value):
                key, node = None, node.value[word]
            else:
                return key, node, False
        return key, node, True

    def as_typed(self, place: Place, value: Any) -> Any:
        """The value at a place, with each number, boolean and null as the text that was typed, in lists too."""
        if isinstance(value, list):
            return [self.as_typed((*place, index), item) for index, item in enumerate(value)]
        if self.root is None or not isinstance(value, int | float | None):
            return value
        return self._find(self.root, place)[1].value or value

    def complain_at(self, node: Node, message: str, offset: int = 0) -> None:
        self.note(message, node.start_mark.line + 1, node.start_mark.column + 1 + offset)

    def note(self, message: str, line: int = 0, column: int = 0) -> None:
        text = self.lines[line - 1] if 0 < line <= len(self.lines) else ""
        message += next((f". The line has {what}" for sign, what in _LOOKALIKES.items() if sign in text), "")
        self.problems.append(Mistake(message, file=self.name, line=line, column=column, text=text))


class _Builder:
    """Builds values from YAML's nodes. Keys and dates stay text, and no tag makes an object."""

    def __init__(self, source: YamlDocument, yaml: YAML) -> None:
        self.source, self.constructor = source, yaml.constructor
        self.sizes: dict[int, int] = {}
        self.size(source.root, 0)

    def size(self, node: Any, depth: int) -> int:
        """How many values a node holds once its aliases are expanded."""
        if isinstance(node, ScalarNode):
            return 1 + len(node.value) // 100
        line, column = node.start_mark.line + 1, node.start_mark.column + 1
        if depth > MAX_DEPTH:
            self.source.refuse(f"values nest at most {MAX_DEPTH} deep, and none can hold itself", line, column)
        if id(node) not in self.sizes:
            children = [value for _, value in node.value] if isinstance(node, MappingNode) else node.value
            self.sizes[id(node)] = 1 + sum(self.size(child, depth + 1) for child in children)
            if self.sizes[id(node)] > MAX_VALUES:
                self.source.refuse(f"a file has at most {MAX_VALUES:,} values, aliases expanded", line, column)
        return self.sizes[id(node)]

    def build(self, node: Any, depth: int) -> Any:
        self.size(node, depth)
        tag = str(node.tag).removeprefix(_TAG)
        if tag == "map" and isinstance(node, MappingNode):
            return {name: self.build(value, depth + 1) for name, (_, value) in self.pairs(node).items()}
        if tag == "seq" and isinstance(node, SequenceNode):
            for item in node.value[:-1] if node.flow_style else ():
                if _is_plain(item) and item.value.count("(") > item.value.count(")"):
                    self.source.complain_at(item, f"a comma cuts off '{item.value}'; {_QUOTE}")
            return [self.build(item, depth + 1) for item in node.value]
        if tag in ("str", "timestamp", "value", "merge") and isinstance(node, ScalarNode):
            return str(node.value)
        try:
            if tag in ("int", "float", "bool", "null"):
                value = self.constructor.construct_object(node)
                return None if value is None else Spelled.of(value, node.value)
        except (ValueError, KeyError, IndexError, YAMLError):
            self.source.complain_at(node, f"cannot read '{node.value!s:.40}' as a number; quote it if it is text")
        else:
            self.source.complain_at(node, f"expected no tags, but found '{tag}'; quote text that starts with '!'")
        return None

    def pairs(self, node: MappingNode) -> dict[str, tuple[Node, Node]]:
        if id(node) in self.source._pairs:
            return self.source._pairs[id(node)]
        merged: dict[str, tuple[Node, Node]] = {}
        own: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                self.source.complain_at(key, f"a key must be text; {_QUOTE}")
            elif key.tag == _TAG + "merge":
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    if isinstance(other, MappingNode):
                        merged = self.pairs(other) | merged
                    else:
                        self.source.complain_at(key, "'<<' merges mappings, as in '<<: *defaults'")
            elif node.flow_style and _is_plain(value) and value.value == "" and not self.has_colon(key):
                cause = "needs a space after its colon" if ":" in key.value else f"follows a comma; {_QUOTE}"
                self.source.complain_at(key, f"'{key.value}' has no value: it {cause}")
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                self.source.complain_at(key, f"'{key.value}' is given twice, first on line {first}; remove one")
            else:
                own[key.value] = (key, value)
        return self.source._pairs.setdefault(id(node), merged | own)

    def has_colon(self, key: Node) -> bool:
        line = "".join(self.source.lines[key.end_mark.line : key.end_mark.line + 1])
        return line[key.end_mark.column :].lstrip().startswith(":")


def _is_plain(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.style
