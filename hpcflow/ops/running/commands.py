"""Runs a `shell` step."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from hpcflow.formula import suggest
from hpcflow.ops.running.reads import Watch
from hpcflow.ops.running.task import StepError, current_task, ending, supervise

MAX_STDOUT = 16 << 20
SHOWN_BYTES = 2000


def run_command(run: Sequence[str], files: Mapping[str, str], folder: Path, declared: Sequence[Path]) -> dict[str, Any]:
    """Run a program in an empty folder. `folder` is the workflow's, and `declared` are the files in the key."""
    task = current_task()
    (work := task.scratch).mkdir(parents=True)
    watch = Watch(task, folder, declared)
    watch.command(run)
    with TemporaryFile(dir=work) as stdout, TemporaryFile(dir=work) as stderr:
        try:
            code = supervise(run, task, cwd=work, stdout=stdout, stderr=stderr)
        except (FileNotFoundError, PermissionError) as error:
            advice = "`run` is a list: the program, then each argument" if " " in run[0] else _ADVICE
            raise StepError(f"cannot run '{run[0]}': {error.strerror}; {advice}") from None
        if code:
            stream = stderr if stderr.seek(0, os.SEEK_END) else stdout
            stream.seek(max(stream.seek(0, os.SEEK_END) - SHOWN_BYTES, 0))
            said = stream.read().decode(errors="replace").rstrip()
            raise StepError("\n".join(filter(None, [f"'{run[0]}' {ending(code)}", said, _unmarked(run, folder)])))
        if stdout.seek(0, os.SEEK_END) > MAX_STDOUT:
            raise StepError(f"'{run[0]}' printed over {MAX_STDOUT >> 20} MiB; write a file, and name it under `files`")
        stdout.seek(0)
        result: dict[str, Any] = {"stdout": stdout.read().decode(errors="replace")}
    for part, name in files.items():
        if not (work / name).is_file():
            written = sorted(str(path.relative_to(work)) for path in work.rglob("*") if path.is_file())
            raise StepError(f"'{run[0]}' did not write the file '{name}'{suggest(name, written)}")
        result[part] = work / name
    task.reads.update(watch.used())
    return result


_ADVICE = "a program is on the workers' PATH, or is an executable file beside the workflow, written ./name"


def _unmarked(run: Sequence[str], folder: Path) -> str:
    for word in run[1:]:
        if not Path(word).is_absolute() and os.path.isfile(folder / word):  # noqa: PTH113 - never raises
            return f"The program runs in an empty folder: write {{file: {word}}} to give it that file."
    return ""
