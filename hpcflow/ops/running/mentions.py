"""The files that text names: a step's arguments, the literals of its function, or a script or an input deck.

Other programs and compiled libraries open files unseen, but they learn the names from such text. A name that is built,
as in `cfg.$n.h5` or `f"cfg.{n}.h5"`, stands for all that could fit. Naming too much costs only a recomputation.
"""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

MAX_TEXT = 1 << 18
"""Anything longer is data."""
_DEEPEST = 16
"""A link may lead back to its own folder."""

_COMMENT = re.compile(r"(?m)^[ \t]*#(?!!).*")
_BUILT = re.compile(r"\$?\{[^{}\s/]*\}|\$\w+|%\d*[sd]")
_WORD = re.compile(r"[\w.~/*?+@-]+")
_QUOTED = re.compile(r"""(["'])([^"'\n]{1,4000})\1""")


def mentioned(texts: Iterable[str], folders: Iterable[str], run: str, counts: Callable[[str], bool]) -> set[str]:
    """Globs of files that exist. A relative name may start at any of `folders`, or at a folder that the texts name."""
    words = {word for text in texts if len(text) <= MAX_TEXT for word in _words(text)}
    found, starts = set(), list(dict.fromkeys(["/", *folders]))
    for start in starts:
        for word in words:
            for pattern, is_folder in _matches(start, word, run):
                if not counts(pattern):
                    continue
                if not is_folder:
                    found.add(glob.escape(pattern) if "*" not in word and "?" not in word else pattern)
                elif pattern not in starts and start.count("/") <= _DEEPEST:
                    starts.append(pattern)
    return found


def text_of(path: str) -> str:
    """A small text file without its comment lines, or nothing."""
    try:
        if not Path(path).is_file() or Path(path).stat().st_size > MAX_TEXT:
            return ""
        return _COMMENT.sub("", Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return ""


@lru_cache(256)
def _words(text: str) -> frozenset[str]:
    """The whole text and what it quotes count too, since a name may hold spaces."""
    text = _BUILT.sub("*", text)
    words = {text, *_WORD.findall(text), *(quoted for _, quoted in _QUOTED.findall(text))}
    return frozenset(word for word in words if len(word) < 4096 and "\0" not in word and re.search(r"[^\W\d]", word))


def _matches(start: str, word: str, run: str) -> Iterator[tuple[str, bool]]:
    """The path or glob, if it names anything, and whether it is a folder."""
    word = os.path.expanduser(word) if word.startswith("~/") else word  # noqa: PTH111
    if start == "/" and not word.startswith("/"):
        return
    word = word.removeprefix("*/").lstrip("/")  # As after $HERE or $(dirname $0).
    first = word.partition("/")[0]
    if "*" in word or "?" in word:
        pattern = os.path.normpath(f"{glob.escape(start.rstrip('/'))}/{word}")
        # Such words as `/tmp/$name` and `${n}s` say too little.
        if re.search(r"(\.[^\W\d]|\w\.|\w/[^/]*\w)[^/]*$", word) and _fits(pattern, run):
            yield pattern, False
    elif first in (".", "..") or first in _names(start, run):
        path = os.path.normpath(f"{start.rstrip('/')}/{word}")
        with suppress(OSError, ValueError):
            found = Path(path).stat()
            if ".." not in word if stat.S_ISDIR(found.st_mode) else found.st_size:  # A flag or a pipe holds nothing.
                yield path, stat.S_ISDIR(found.st_mode)


@lru_cache(64)
def _names(folder: str, run: str) -> frozenset[str]:
    """Once in each run, which spares a look on the disk for nearly every word."""
    return frozenset(glob.iglob("*", root_dir=folder, include_hidden=True))  # noqa: PTH207


@lru_cache(1024)
def _fits(pattern: str, run: str) -> bool:
    """One with wildcards in several folders' names could walk a whole disk."""
    few = sum(map(glob.has_magic, pattern.split("/"))) <= 2
    return few and any(map(os.path.isfile, glob.iglob(pattern)))  # noqa: PTH207
