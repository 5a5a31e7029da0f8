"""Works out what a program or a compiled library reads, from its arguments, its scripts and its environment."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence

from hpcflow.ops.code_hashing.packages import imported_files_in_run
from hpcflow.ops.user_code.undeclared import env_variables
from hpcflow.ops.user_code.undeclared.named_files import folders_above, mentioned, suffixes_in, targets_in, words_in
from hpcflow.ops.user_code.undeclared.program_text import ProgramText, text_of
from hpcflow.ops.user_code.undeclared.tracking import RECORD, InputTracker
from hpcflow.store.undeclared_inputs import PROGRAM

MAX_NAMES = 2000
"""The search of the folders under a program's argument ends after so many files and folders."""

_IMPORT = re.compile(r"(?:^|[\s;'\"])(?:import|-m)\s+([\w.]+)|\bfrom\s+(\w[\w.]*)\s+import\s+(\w*)")


def follow_command(tracker: InputTracker, words: Sequence[str], cwd: str | None = None) -> None:
    """Note a program, what its arguments name, and what the scripts and decks among those name in turn."""
    program, starts = shutil.which(words[0], path=tracker.environment.get("PATH")) or "", [cwd] if cwd else []
    if program not in ("", words[0]) and "PATH" not in tracker.env and tracker.counts(program):
        tracker.note([PROGRAM + words[0]])
    given = (tracker.env[name] for name in env_variables.relevant(tracker.env, tracker.env))
    for folder in (arguments := [*(word.rpartition("=")[2] for word in words[1:]), *given]):
        if folder.startswith("/"):
            _list_tree(tracker, folder.rstrip("/"))
    line = " ".join(words)
    own = [ProgramText(program, line), *map(ProgramText, words)]
    if own[0].reads_environment:
        own.append(ProgramText(line, line))
    files = follow_texts(tracker, own, starts) | _follow_imports(tracker, line if "python" in line else "")
    files |= (declared := tracker.declared.intersection([*words, *tracker.env.values()]))
    if any(name.endswith(".py") for name in declared):  # The modules beside a script are declared with it.
        files |= {name for name in tracker.declared if name.endswith(".py")}
    scripts = _follow_files(tracker, files, own, starts)
    _follow_files(tracker, follow_prefixes(tracker, arguments, [*own, *scripts], starts), own, starts)


def _follow_files(
    tracker: InputTracker, files: set[str], own: Sequence[ProgramText], starts: list[str]
) -> list[ProgramText]:
    """Note what these files name, and so on, and give their texts. Their folders are added to `starts`."""
    seen: list[ProgramText] = []
    while texts := {file: text for file in files if any(text := text_of(file))}:
        seen += texts.values()
        for file, text in texts.items():
            starts += base_folders(tracker, file, text.whole)
        files = follow_texts(tracker, [*own, *texts.values()], starts)
        for file, text in texts.items():
            if "python" in text.whole or file.endswith(".py"):
                files |= _follow_imports(tracker, text.whole, file.rpartition("/")[0])
    return seen


def base_folders(tracker: InputTracker, script: str, text: str) -> list[str]:
    """The folders that a script's relative names may start from: its own, and the parents that it refers to."""
    if not tracker.counts(f"{(folder := script.rpartition('/')[0])}/*"):
        return []
    return [folder, *filter(tracker.may_list, folders_above(folder, text))]


def follow_prefixes(
    tracker: InputTracker, arguments: Sequence[str], texts: Collection[ProgramText], starts: Sequence[str]
) -> set[str]:
    """Note the files whose names begin with an argument, and give those that are new.

    Their endings are those that the texts mention. An absolute path that does not exist stands for every file that
    begins with it, since a program may add endings that no text shows.
    """
    suffixes, run = suffixes_in(word for text in texts for word in (text.names, *text.constants)), tracker.task.run
    stems = {word for word in arguments if re.fullmatch(r"[^\0\n*?]{1,1000}", word)}
    found = mentioned({stem + suffix for stem in stems for suffix in suffixes}, starts, run, tracker.counts)
    prefixes = {stem for stem in stems if stem.startswith("/") and not os.path.lexists(stem)}
    for prefix in prefixes - targets_in(text.whole for text in texts):
        found |= mentioned({prefix + suffix for suffix in suffixes}, (), run, tracker.counts, missing=True)
        if prefix.rpartition("/")[0] and tracker.counts(prefix):
            # cfg_1 is not the beginning of cfg_10.
            found.add(glob.escape(os.path.normpath(prefix)) + ("[!0-9]*" if prefix[-1].isdigit() else "?*"))
    return tracker.note(found)


def follow_texts(tracker: InputTracker, texts: Collection[ProgramText], folders: Iterable[str] = ()) -> set[str]:
    """Note the variables that the texts read and the files that texts or variables name. Give the new files."""
    tracker.is_opaque, run = True, tracker.task.run
    values = tracker.looked_up(name for text in texts for name in env_variables.read_by(text))
    names = [*(text.names for text in texts), *values, *tracker.env.values()]
    names += [env_variables.expanded(text, tracker.environment) for text in names if "$" in text]
    beside = {name.rpartition("/")[0] for name in tracker.declared}
    starts = [*folders, *(folder for folder in beside if tracker.counts(f"{folder}/*"))]
    found = mentioned(words := words_in(names), starts, run, tracker.counts, missing=True)
    if constants := words_in(word for text in texts for word in text.constants):
        libraries = words_in(tracker.environment.get("LD_LIBRARY_PATH", "").split(":"))
        found |= mentioned(words | constants | libraries, starts, run, tracker.counts)
    if new := tracker.note(found):
        targets = targets_in({*names, *(text.whole for text in texts)})
        starts += {pattern.rpartition("/")[0] for pattern in new}
        tracker.written |= mentioned(targets, starts, run, tracker.counts, missing=True)
    return new


def _list_tree(tracker: InputTracker, top: str) -> None:
    """Note the listings of a folder and its subfolders, except hidden ones and those that hold a run's outputs."""

    def is_wanted(folder: str) -> bool:
        return os.path.isdir(folder) and tracker.may_list(folder)  # noqa: PTH112 - never raises

    left = MAX_NAMES
    for folder, inner, files in os.walk(top) if is_wanted(top) else ():
        tracker.listed(folder, top)
        if (left := left - len(inner) - len(files)) < 0:
            return
        inner[:] = [name for name in inner if name[0] != "." and is_wanted(f"{folder}/{name}")]
        inner[:] = [name for name in inner if not os.path.lexists(f"{folder}/{name}/{RECORD}")]


def _follow_imports(tracker: InputTracker, text: str, *folders: str) -> set[str]:
    """Note the user's modules that a Python program imports, and give those that are new."""
    if not (modules := frozenset(plain or f"{top}.{name}" for plain, top, name in _IMPORT.findall(text))):
        return set()
    path = (*folders, *filter(None, tracker.environment.get("PYTHONPATH", "").split(":")))
    files = map(str, imported_files_in_run(modules, path, tracker.task.run).values())
    return tracker.note(glob.escape(file) for file in files if tracker.counts(file))
