"""Works out what a program or a compiled library reads, from its arguments, its scripts and its environment."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from hpcflow.ops.user_code.packages import reached
from hpcflow.ops.user_code.undeclared import env_variables
from hpcflow.ops.user_code.undeclared.named_files import folders_above, mentioned, suffixes_in, targets_in, words_in
from hpcflow.ops.user_code.undeclared.program_text import Text, text_of
from hpcflow.ops.user_code.undeclared.tracking import RECORD, Watch
from hpcflow.store.undeclared_inputs import PROGRAM

MAX_NAMES = 2000
"""The search of the folders under a program's argument ends after so many files and folders."""

_IMPORT = re.compile(r"(?:^|[\s;'\"])(?:import|-m)\s+([\w.]+)|\bfrom\s+(\w[\w.]*)\s+import\s+(\w*)")


def follow_command(watch: Watch, words: Sequence[str], cwd: str | None = None) -> None:
    """Note a program, what its arguments name, and what the scripts and decks among those name in turn."""
    program, starts = shutil.which(words[0], path=watch.environment.get("PATH")) or "", [cwd] if cwd else []
    if program not in ("", words[0]) and "PATH" not in watch.env and watch.counts(program):
        watch.note([PROGRAM + words[0]])
    given = (watch.env[name] for name in env_variables.counting(watch.env, watch.env))
    for folder in (arguments := [*(word.rpartition("=")[2] for word in words[1:]), *given]):
        if folder.startswith("/"):
            _list_tree(watch, folder.rstrip("/"))
    line = " ".join(words)
    own = [Text(program, line), *map(Text, words)]
    if own[0].reads_environment:
        own.append(Text(line, line))
    files = follow_texts(watch, own, starts) | _follow_imports(watch, line if "python" in line else "")
    files |= (declared := watch.declared.intersection([*words, *watch.env.values()]))
    if any(name.endswith(".py") for name in declared):  # The modules beside a script are declared with it.
        files |= {name for name in watch.declared if name.endswith(".py")}
    scripts = _follow_files(watch, files, own, starts)
    _follow_files(watch, follow_prefixes(watch, arguments, [*own, *scripts], starts), own, starts)


def _follow_files(watch: Watch, files: set[str], own: Sequence[Text], starts: list[str]) -> list[Text]:
    """Note what these files name, and so on, and give their texts. Their folders are added to `starts`."""
    seen: list[Text] = []
    while texts := {file: text for file in files if any(text := text_of(file))}:
        seen += texts.values()
        for file, text in texts.items():
            starts += starts_of(watch, file, text.whole)
        files = follow_texts(watch, [*own, *texts.values()], starts)
        for file, text in texts.items():
            if "python" in text.whole or file.endswith(".py"):
                files |= _follow_imports(watch, text.whole, file.rpartition("/")[0])
    return seen


def starts_of(watch: Watch, script: str, text: str) -> list[str]:
    """The folders at which the names in a script may start: its own, and those that it climbs to."""
    if not watch.counts(f"{(folder := script.rpartition('/')[0])}/*"):
        return []
    return [folder, *filter(watch.may_list, folders_above(folder, text))]


def follow_prefixes(watch: Watch, arguments: Sequence[str], texts: Collection[Text], starts: Sequence[str]) -> set[str]:
    """Note the files whose names begin with an argument, and give those that are new.

    They end as the texts say. A path that names nothing also stands for all that begin with it, as a program may add
    endings that no text shows.
    """
    suffixes, run = suffixes_in(word for text in texts for word in (text.names, *text.constants)), watch.task.run
    stems = {word for word in arguments if re.fullmatch(r"[^\0\n*?]{1,1000}", word)}
    found = mentioned({stem + suffix for stem in stems for suffix in suffixes}, starts, run, watch.counts)
    prefixes = {stem for stem in stems if stem.startswith("/") and not os.path.lexists(stem)}
    for prefix in prefixes - targets_in(text.whole for text in texts):
        found |= mentioned({prefix + suffix for suffix in suffixes}, (), run, watch.counts, missing=True)
        if prefix.rpartition("/")[0] and watch.counts(prefix):
            # cfg_1 is not the beginning of cfg_10.
            found.add(glob.escape(os.path.normpath(prefix)) + ("[!0-9]*" if prefix[-1].isdigit() else "?*"))
    return watch.note(found)


def follow_texts(watch: Watch, texts: Collection[Text], folders: Iterable[str] = ()) -> set[str]:
    """Note the variables that the texts read and the files that either names, and give the files that are new."""
    watch.is_opaque, run = True, watch.task.run
    values = watch.looked_up(name for text in texts for name in env_variables.read_by(text))
    names = [*(text.names for text in texts), *values, *watch.env.values()]
    names += [env_variables.expanded(text, watch.environment) for text in names if "$" in text]
    beside = {name.rpartition("/")[0] for name in watch.declared}
    starts = [*folders, *(folder for folder in beside if watch.counts(f"{folder}/*"))]
    found = mentioned(words := words_in(names), starts, run, watch.counts, missing=True)
    if constants := words_in(word for text in texts for word in text.constants):
        libraries = words_in(watch.environment.get("LD_LIBRARY_PATH", "").split(":"))
        found |= mentioned(words | constants | libraries, starts, run, watch.counts)
    if new := watch.note(found):
        targets = targets_in({*names, *(text.whole for text in texts)})
        starts += {pattern.rpartition("/")[0] for pattern in new}
        watch.written |= mentioned(targets, starts, run, watch.counts, missing=True)
    return new


def _list_tree(watch: Watch, top: str) -> None:
    """A folder and those under it, but none that is hidden or that a run writes its outputs to."""

    def is_wanted(folder: str) -> bool:
        return os.path.isdir(folder) and watch.may_list(folder)  # noqa: PTH112 - never raises

    left = MAX_NAMES
    for folder, inner, files in os.walk(top) if is_wanted(top) else ():
        watch.listed(folder, top)
        if (left := left - len(inner) - len(files)) < 0:
            return
        inner[:] = [name for name in inner if name[0] != "." and is_wanted(f"{folder}/{name}")]
        inner[:] = [name for name in inner if not os.path.lexists(f"{folder}/{name}/{RECORD}")]


def _follow_imports(watch: Watch, text: str, *folders: str) -> set[str]:
    """Note the user's modules that a Python program imports, and give those that are new."""
    if not (modules := frozenset(plain or f"{top}.{name}" for plain, top, name in _IMPORT.findall(text))):
        return set()
    path = (*folders, *filter(None, watch.environment.get("PYTHONPATH", "").split(":")))
    return watch.note(glob.escape(file) for file in _module_files(modules, path, watch.task.run) if watch.counts(file))


@lru_cache(64)
def _module_files(modules: frozenset[str], path: tuple[str, ...], run: str) -> list[str]:
    """Once in each run."""
    return list(map(str, reached(modules, path=path).values()))
