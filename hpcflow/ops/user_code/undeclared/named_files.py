"""Finds the files that a text names: a step's arguments, the literals of its function, a script or an input deck.

We cannot see other programs and compiled libraries open files, but they get the names from such texts. A name with a
placeholder, as in `cfg.$n.h5` or `f"cfg.{n}.h5"`, stands for every file that matches. Finding too many files is safe,
since it costs only a recomputation.
"""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path

from hpcflow.ops.user_code.undeclared.program_text import MAX_TEXT

_MAX_DEPTH = 16
"""The most nested folders to follow, since a link may lead back to its own folder."""

_PLACEHOLDER = re.compile(r"\$?\{[^{}\s/]*\}|\$\w+|%\d*[sd]")
_WORD = re.compile(r"[\w.~/*?+@-]+")
_QUOTED = re.compile(r"""(["'])([^"'\n]{1,4000})\1""")
_FILE_NAME = re.compile(r"\*?/[\w./*?+@ -]*\w|[\w./*?+@-]*[\w*]\.[^\W\d]\w{0,7}")
"""A path from the root or from a variable's folder, or a name with an extension."""
_TARGET = re.compile(
    r"""(?:>+|\b(?:tee|touch|rm)(?:\s+-\w+)*\s|\s-o\s|--(?:out|log)[\w-]*[=\s]|\bof=)\s*("[^"\n]+"|'[^'\n]+'|\S+)"""
    r"""|\bopen\(([^,\n]+),\s*["'][wax]"""
)
_SUFFIX = re.compile(r"(?:\*(?=[._-])|(?=[._]))([\w.-]*\w)")
_UP = re.compile(r"(?<![\w.])\.\.(?![\w.])|\bpardir\b")
_FOLDER_OF = re.compile(r"\bdirname\b|\.parent\b|%/\*|\.parents\[(\d)\]")
_MAX_PARENTS = 4


class _PathKind(Enum):
    FILE = auto()
    FOLDER = auto()
    NOTHING = auto()


def mentioned(
    words: Collection[str], folders: Iterable[str], run: str, counts: Callable[[str], bool], missing: bool = False
) -> set[str]:
    """The existing files that the words name, as globs. Only names for which `counts` holds are taken.

    A relative name may start at any of `folders`, or at a folder that the words name. With `missing`, files that do not
    exist are included, since a program may behave differently once they do.
    """
    found, starts = set(), list(dict.fromkeys(["/", *folders]))
    for start in starts:
        for word in words:
            for name, kind in _matches(start, word, run, missing):
                if not counts(name):
                    continue
                if kind is not _PathKind.FOLDER:
                    found.add(glob.escape(name) if "*" not in word and "?" not in word else name)
                elif name not in starts and start.count("/") <= _MAX_DEPTH:
                    starts.append(name)
    return found


def words_in(texts: Iterable[str]) -> set[str]:
    return {word for text in texts if len(text) <= MAX_TEXT for word in _words(text)}


def targets_in(texts: Iterable[str]) -> set[str]:
    """The words that plainly name what is written, as those after `>`, `tee` and `--output` do."""
    return words_in(after or opened for text in texts for after, opened in _TARGET.findall(text))


def suffixes_in(texts: Iterable[str]) -> set[str]:
    """What may be appended to another name, as in `$1.txt`, `"%s_meta.json"` and `stem + ".txt"`."""
    return {found[1] for word in words_in(texts) if (found := _SUFFIX.fullmatch(word))}


@lru_cache(256)
def folders_above(folder: str, text: str) -> tuple[str, ...]:
    """The parents of `folder` that a script there may reach with `..`, `dirname` or `parents[1]`."""
    from_file = sum(1 + int(index or 0) for index in _FOLDER_OF.findall(text))
    height = len(_UP.findall(text)) + max(from_file - 1, 0)
    return tuple(map(str, Path(folder).parents[: min(height, _MAX_PARENTS)]))


@lru_cache(256)
def _words(text: str) -> frozenset[str]:
    """The possible file names in a text. A name may hold spaces, so the whole text and quoted parts count too."""
    text = _PLACEHOLDER.sub("*", text)
    words = {text, *_WORD.findall(text), *(quoted for _, quoted in _QUOTED.findall(text))}
    return frozenset(word for word in words if len(word) < 4096 and "\0" not in word and re.search(r"[^\W\d]", word))


def _matches(start: str, word: str, run: str, missing: bool) -> Iterator[tuple[str, _PathKind]]:
    """The path or glob that a word gives from the folder `start`, if it exists or `missing` is set."""
    word = os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111
    if start == "/" and not word.startswith("/"):
        return
    is_absolute = word.startswith("/") and word[1:].partition("/")[0] in _names("/", run)
    missing = missing and is_absolute == (start == "/") and bool(_FILE_NAME.fullmatch(word))
    word = word.removeprefix("*/").lstrip("/")  # As after $HERE or $(dirname $0).
    first = word.partition("/")[0]
    if "*" in word or "?" in word:
        pattern = os.path.normpath(f"{glob.escape(start.rstrip('/'))}/{word}")
        # Words such as `/tmp/$name` and `${n}s` match too much, and wildcards in many folders could walk a whole disk.
        few = sum(map(glob.has_magic, pattern.split("/"))) <= 2
        if few and re.search(r"(\.[^\W\d]|\w\.|\w/[^/]*\w)[^/]*$", word) and (missing or _has_match(pattern, run)):
            yield pattern, _PathKind.FILE
    elif missing or first in (".", "..") or first in _names(start, run):
        path = os.path.normpath(f"{start.rstrip('/')}/{word}")
        try:
            mode = Path(path).stat().st_mode
        except (OSError, ValueError) as error:
            if missing and isinstance(error, FileNotFoundError):
                yield path, _PathKind.NOTHING
            return
        if stat.S_ISREG(mode):
            yield path, _PathKind.FILE
        elif stat.S_ISDIR(mode) and ".." not in word:
            yield path, _PathKind.FOLDER


@lru_cache(64)
def _names(folder: str, run: str) -> frozenset[str]:
    """A folder's entries. They are listed once in each run, which saves a `stat` for nearly every word."""
    return frozenset(glob.iglob("*", root_dir=folder, include_hidden=True))  # noqa: PTH207


@lru_cache(1024)
def _has_match(pattern: str, run: str) -> bool:
    return any(map(os.path.isfile, glob.iglob(pattern)))  # noqa: PTH207
